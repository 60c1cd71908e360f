//! The git directory of a linked worktree or a submodule, which lies outside the `--in-place` workspace.

use std::path::{Path, PathBuf};

use git::GitCommand;

pub struct ExternalGitDir {
    /// The common git directory, which holds the objects, the refs and each linked worktree's own files.
    pub path: PathBuf,
    /// Whether commands may be given access without the user naming `path`. That needs a reference from the repository
    /// back to the working tree: an earlier agent could have written the `.git` file, to name any repository.
    pub is_grantable: bool,
}

impl ExternalGitDir {
    /// Returns `None` unless the canonical path `directory` has a `.git` file or symlink that points outside it.
    pub async fn find_for_workspace(directory: &Path) -> Option<Self> {
        let dot_git = directory.join(".git");
        if dot_git.symlink_metadata().ok()?.is_dir() {
            return None;
        }
        let git_command = |name| GitCommand::as_user(directory, name);
        let output = git_command("rev-parse").args(["--git-dir", "--git-common-dir"]).read_text().await.ok()?;
        let (git_dir, common_dir) = output.split_once('\n')?;
        let (git_dir, path) =
            (directory.join(git_dir).canonicalize().ok()?, directory.join(common_dir).canonicalize().ok()?);

        let resolves_to = |reference: &str, expected: &Path| {
            git_dir.join(reference.trim_end_matches('\n')).canonicalize().is_ok_and(|actual| actual == expected)
        };
        let has_back_reference = if git_dir == path {
            let worktree = git_command("config").args(["--get", "core.worktree"]).read_text().await;
            worktree.is_ok_and(|worktree| resolves_to(&worktree, directory))
        } else {
            git_dir.parent() == Some(&path.join("worktrees"))
                && std::fs::read_to_string(git_dir.join("gitdir")).is_ok_and(|gitdir| resolves_to(&gitdir, &dot_git))
        };
        // A colon separates the entries of AGENT_HOST_COMMAND_WRITABLE.
        let is_grantable = has_back_reference && !path.to_string_lossy().contains(':');
        (!path.starts_with(directory)).then_some(Self { path, is_grantable })
    }

    /// Tells the user whether the agent's git commands can use the directory.
    pub fn describe_access(&self, is_granted: bool) -> String {
        let path = self.path.display();
        if is_granted {
            format!("The agent's commands can also write its git directory, {path}")
        } else {
            format!("The agent can use git only if the host's AGENT_HOST_COMMAND_WRITABLE names {path}")
        }
    }
}
