//! The repository that holds a run's branch, and its refs, locally and on a git server.

use std::path::{Path, PathBuf};

use codec::ErrorCode;
use codec::configure::CommitAuthor;
use git::{GitCommand, GitError, GitServer, Remote};

use crate::error::Error;

/// A git repository on the worker's machine. Hosts reach it by its path, or else through a git server.
#[derive(Clone, Debug)]
pub struct Repository {
    directory: PathBuf,
    pub(super) server: Option<GitServer>,
    pub(super) author: CommitAuthor,
}

/// The commit that a ref points to.
pub(super) struct RefTarget {
    pub commit: String,
    pub tree: String,
    /// The commit's parents, separated by spaces.
    pub parents: String,
    /// The path of the working tree in which the ref is checked out. Empty if there is none.
    pub worktree_path: String,
}

impl From<GitError> for Error {
    fn from(error: GitError) -> Self {
        Self::permanent(ErrorCode::WorkspaceGitFailed, error.to_string())
    }
}

/// The full ref name of the branch `name`.
pub(super) fn format_branch_ref(name: &str) -> String {
    format!("refs/heads/{name}")
}

impl Repository {
    /// Opens the repository whose root is `directory`. It may be bare.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        let directory = directory.as_ref();
        let create_missing_error =
            |error| Error::permanent(ErrorCode::WorkspaceSourceRepositoryMissing, format!("{directory:?}: {error}"));
        let author = CommitAuthor { name: "Turnbridge".into(), email: "turnbridge@localhost".into() };
        Ok(Self { directory: directory.canonicalize().map_err(create_missing_error)?, server: None, author })
    }

    /// Finds the repository that contains `directory`, if any.
    ///
    /// A subdirectory with no tracked file belongs to none: its ancestor may be a home directory that is kept in git.
    pub async fn discover(directory: &Path) -> Result<Option<Self>, Error> {
        let directory = Self::open(directory)?.directory;
        let Some(root) = directory.ancestors().find(|ancestor| ancestor.join(".git").exists()) else { return Ok(None) };
        let is_tracked =
            root == directory || !GitCommand::as_user(&directory, "ls-files").read_prefix(1).await?.is_empty();
        is_tracked.then(|| Self::open(root)).transpose()
    }

    /// For a worker that has no clone: keeps what it fetches from `server` in a bare repository at `directory`.
    pub async fn mirror(server: GitServer, directory: &Path) -> Result<Self, Error> {
        std::fs::create_dir_all(directory).map_err(GitError::from)?;
        GitCommand::as_user(directory, "init").args(["--quiet", "--bare", "--template="]).read_bytes().await?;
        Ok(Self::open(directory)?.through(server))
    }

    /// Makes hosts fetch from `server` and write back to it, so that they need no shared volume. Run branches are
    /// pushed there, and hosts get its token.
    #[must_use]
    pub fn through(self, server: GitServer) -> Self {
        Self { server: Some(server), ..self }
    }

    /// Sets the author of the commits that runs make. The default is `Turnbridge`.
    #[must_use]
    pub fn with_author(self, author: CommitAuthor) -> Self {
        Self { author, ..self }
    }

    /// The repository's root directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Checks that `name` is a valid branch name, and returns its full ref name.
    pub(super) async fn validate_branch_name(&self, name: &str) -> Result<String, Error> {
        let reference = format_branch_ref(name);
        match self.build_git_command("check-ref-format").args([&reference]).read_bytes().await {
            Ok(_) if !name.starts_with('-') && name != "HEAD" => Ok(reference),
            Err(error @ GitError::Io(_)) => Err(error.into()),
            _ => {
                let message = format!("{name:?} cannot name a git branch");
                Err(Error::permanent(ErrorCode::WorkspaceSourceRefInvalid, message))
            }
        }
    }

    pub(super) async fn resolve_commit(&self, reference: &str) -> Result<String, GitError> {
        self.build_git_command("show-ref").args(["--verify", "--hash", reference]).read_text().await
    }

    /// Returns `None` if `reference` does not exist.
    pub(super) async fn read_ref(&self, reference: &str) -> Result<Option<RefTarget>, GitError> {
        let format = "--format=%(refname)%00%(objectname)%00%(tree)%00%(parent)%00%(worktreepath)";
        let output = self.build_git_command("for-each-ref").args(["--count=1", format, reference]).read_text().await?;
        let mut fields = output.split('\0').map(str::to_owned);
        let [name, commit, tree, parents, worktree_path] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        Ok((name == reference).then_some(RefTarget { commit, tree, parents, worktree_path }))
    }

    pub(super) async fn read_branch_tip(&self, name: &str) -> Result<RefTarget, Error> {
        let create_deleted_error =
            || Error::permanent(ErrorCode::WorkspaceBranchMissing, format!("the branch {name} was deleted"));
        self.read_ref(&format_branch_ref(name)).await?.ok_or_else(create_deleted_error)
    }

    /// Fetches `remote_ref` into `local_ref`. Does nothing without a server.
    pub(super) async fn fetch_ref(&self, remote_ref: &str, local_ref: &str) -> Result<(), GitError> {
        if let Some(fetch) = self.build_server_command("fetch", &["--quiet", "--no-tags", "--no-write-fetch-head"]) {
            let is_write_back = !remote_ref.starts_with("refs/heads/");
            let fetch = fetch.with_config("fetch.fsckObjects", &is_write_back.to_string());
            let force_prefix = if local_ref.starts_with("refs/heads/") { "" } else { "+" };
            fetch.args([format!("{force_prefix}{remote_ref}:{local_ref}")]).read_bytes().await?;
        }
        Ok(())
    }

    /// Moves `reference` on the server from `old_commit` to `new_commit` by compare-and-swap. An empty commit means
    /// that the ref is absent. Does nothing without a server.
    pub(super) async fn push_ref(&self, reference: &str, old_commit: &str, new_commit: &str) -> Result<(), GitError> {
        let lease_flag = format!("--force-with-lease={reference}:{old_commit}");
        if let Some(push) =
            self.build_server_command("push", &["--quiet", "--no-follow-tags", "--no-signed", &lease_flag])
        {
            push.args([format!("{new_commit}:{reference}")]).read_bytes().await?;
        }
        Ok(())
    }

    fn build_server_command(&self, name: &'static str, options: &[&str]) -> Option<GitCommand> {
        let remote = Remote::Https(self.server.clone()?);
        Some(self.build_git_command(name).args(options).with_remote(&remote))
    }

    /// A git command in a process group of its own, so that a terminal's Ctrl-C cannot interrupt a write-back.
    pub(super) fn build_git_command(&self, name: &'static str) -> GitCommand {
        let mut command = self.build_foreground_git_command(name);
        command.command_mut().process_group(0);
        command
    }

    /// A git command in this process's group, which a terminal's Ctrl-C interrupts.
    pub(super) fn build_foreground_git_command(&self, name: &'static str) -> GitCommand {
        // Without `GIT_CEILING_DIRECTORIES`, git would use an enclosing repository if `directory` is not one.
        GitCommand::as_user(&self.directory, name)
            .env("GIT_CEILING_DIRECTORIES", self.directory.parent().unwrap_or(&self.directory))
    }
}
