//! Finds the agent's changes in submodules. They are checked out empty, and the agent may have cloned them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use git::{GitCommand, GitError};

use super::checkout::Checkout;

/// A gitlink: a directory that refers to a commit of another repository.
#[derive(Clone)]
pub(super) struct Submodule {
    pub directory: PathBuf,
    commit: String,
}

#[derive(Default)]
struct SubmoduleStatus {
    /// Modified and untracked paths, relative to the submodule's directory, each terminated by NUL.
    changed_paths: Vec<u8>,
    nested_submodules: Vec<Submodule>,
}

impl Submodule {
    /// Runs `ls_tree` to list the submodules of `commit`, which is checked out at `root`.
    pub async fn list_in_commit(ls_tree: GitCommand, commit: &str, root: &Path) -> Result<Vec<Self>, GitError> {
        let output = ls_tree.args(["-r", "-d", "-z", commit]).read_bytes().await?;
        let submodules = output.split(|byte| *byte == 0).filter_map(|entry| {
            let mut fields = entry.strip_prefix(b"160000 commit ")?.splitn(2, |byte| *byte == b'\t');
            let commit = String::from_utf8_lossy(fields.next()?).into_owned();
            Some(Self { directory: root.join(OsStr::from_bytes(fields.next()?)), commit })
        });
        Ok(submodules.collect())
    }

    /// Lists the modified and untracked paths, recursively. Returns `None` if the submodule is unchanged. One that git
    /// cannot read counts as changed.
    pub async fn find_changes(&self, checkout: &Checkout) -> Option<Vec<PathBuf>> {
        let (mut pending_submodules, mut changes, mut has_error) = (vec![self.clone()], Vec::new(), false);
        while let Some(submodule) = pending_submodules.pop() {
            match submodule.read_status(checkout).await {
                Ok(SubmoduleStatus { changed_paths, nested_submodules }) => {
                    let paths = changed_paths.split(|byte| *byte == 0).filter(|path| !path.is_empty());
                    changes.extend(paths.map(|path| submodule.directory.join(OsStr::from_bytes(path))));
                    pending_submodules.extend(nested_submodules);
                }
                Err(_) => has_error = true,
            }
        }
        (has_error || !changes.is_empty()).then_some(changes)
    }

    /// Reads only the objects of the agent's clone, never its configuration or its index.
    async fn read_status(&self, checkout: &Checkout) -> Result<SubmoduleStatus, GitError> {
        let Self { directory, commit } = self;
        if directory.is_symlink() || !directory.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Ok(SubmoduleStatus::default());
        }
        let temp_directory = tempfile::tempdir_in(&checkout.git_dir)?;
        let index = temp_directory.path().join("index");
        let build_command = |subcommand| {
            checkout.build_confined_command(directory, subcommand).map(|git| git.env("GIT_INDEX_FILE", &index))
        };
        let options = ["-z", "--modified", "--others", "--exclude-standard"];
        if !directory.join(".git").exists() {
            let changed_paths = build_command("ls-files")?.args(options).read_bytes().await?;
            return Ok(SubmoduleStatus { changed_paths, nested_submodules: Vec::new() });
        }
        let clone_git_dir =
            directory.join(build_command("rev-parse")?.args(["--resolve-git-dir", ".git"]).read_text().await?);
        let build_command = |subcommand| build_command(subcommand).map(|git| git.env("GIT_WORK_TREE", directory));
        let build_command = |subcommand| {
            build_command(subcommand).map(|git| git.env("GIT_OBJECT_DIRECTORY", clone_git_dir.join("objects")))
        };
        build_command("read-tree")?.args([commit]).read_bytes().await?;
        let changed_paths = build_command("ls-files")?.args(options).read_bytes().await?;
        Ok(SubmoduleStatus {
            changed_paths,
            nested_submodules: Self::list_in_commit(build_command("ls-tree")?, commit, directory).await?,
        })
    }
}
