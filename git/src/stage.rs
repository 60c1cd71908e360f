//! Brings an index up to date with a working tree whose content is untrusted.
//!
//! `git add` is not used: it runs `git status` inside each submodule, under whatever configuration is there, and it
//! records a nested repository as a gitlink to an unpublished commit. Here its files are staged as regular files.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::change::{Change, TreeEntryKind};
use crate::command::{GitCommand, GitError};

/// The maximum depth of nested repositories.
const MAX_NESTING_DEPTH: usize = 16;
/// Git looks inside a nested repository once the index has any path there, even one that is not on disk.
const PLACEHOLDER_FILE_NAME: &[u8] = b".turnbridge-placeholder";

/// A working tree, and how to run git on it and its index.
pub struct Staging<'a> {
    /// The root of the working tree.
    pub root: &'a Path,
    /// Whether untracked files are staged. Ignored files never are.
    pub include_untracked: bool,
    /// The limit on the total size of new and changed files, if any.
    pub max_bytes: Option<u64>,
    /// Creates the git command for a subcommand's name.
    pub create_git_command: &'a (dyn Fn(&'static str) -> io::Result<GitCommand> + Sync),
}

impl Staging<'_> {
    /// Updates the index. Its submodules are left as they are.
    pub async fn stage_changes(&self) -> Result<(), GitError> {
        let mut staged_bytes = 0;
        let resolve_path = |path: &[u8]| self.root.join(OsStr::from_bytes(path));
        for _ in 0..MAX_NESTING_DEPTH {
            let diff_output = (self.create_git_command)("diff-files")?.args(Change::DIFF_OPTIONS).read_bytes();
            let (diff_output, untracked_paths) = tokio::try_join!(diff_output, self.list_untracked_paths())?;

            let (mut removed_paths, mut existing_paths, mut nested_repositories) = (Vec::new(), Vec::new(), Vec::new());
            for Change { path, kind_before, kind_after } in Change::parse(&diff_output) {
                match kind_after {
                    TreeEntryKind::Submodule if kind_before == kind_after => {}
                    // Git cannot store a pipe or a socket, so a file that was replaced by one counts as deleted.
                    TreeEntryKind::File if is_file_or_link(&resolve_path(path)) => existing_paths.push(path),
                    TreeEntryKind::File | TreeEntryKind::Absent | TreeEntryKind::Submodule => removed_paths.push(path),
                }
            }
            for path in untracked_paths.split(|byte| *byte == 0).filter(|path| !path.is_empty()) {
                if path.ends_with(b"/") { &mut nested_repositories } else { &mut existing_paths }.push(path);
            }
            if let Some(limit) = self.max_bytes {
                staged_bytes += existing_paths
                    .iter()
                    .flat_map(|path| resolve_path(path).symlink_metadata())
                    .map(|metadata| metadata.len())
                    .sum::<u64>();
                if staged_bytes > limit {
                    return Err(GitError::TooLarge { limit });
                }
            }

            // A repository that replaced a file is listed only once that file has left the index.
            let is_last_round =
                nested_repositories.is_empty() && !removed_paths.iter().any(|path| resolve_path(path).is_dir());
            // Placeholders stay until the last round, or an empty repository would be listed again.
            removed_paths.retain(|path| is_last_round || !path.ends_with(PLACEHOLDER_FILE_NAME));
            self.update_index(&["--force-remove", "--stdin"], &removed_paths).await?;
            self.update_index(&["--add", "--remove", "--replace", "--stdin"], &existing_paths).await?;
            if is_last_round {
                return Ok(());
            }
            let entry =
                format!("100644 {}\t", (self.create_git_command)("hash-object")?.args(["--stdin"]).read_text().await?);
            let placeholders: Vec<_> =
                nested_repositories.iter().map(|dir| [entry.as_bytes(), dir, PLACEHOLDER_FILE_NAME].concat()).collect();
            self.update_index(&["--index-info"], &placeholders).await?;
        }
        let message = format!("repositories are nested more than {MAX_NESTING_DEPTH} deep");
        Err(GitError::Failed { command: "ls-files", message })
    }

    /// Stages the absolute `paths` even if they are ignored. Skips all but files and links, and paths below a link.
    pub async fn force_add(&self, paths: &[PathBuf]) -> Result<(), GitError> {
        let has_symlink_ancestor =
            |path: &Path| path.ancestors().skip(1).any(|directory| self.root.join(directory).is_symlink());
        let files = paths.iter().filter(|path| is_file_or_link(path)).flat_map(|path| path.strip_prefix(self.root));
        let files: Vec<_> =
            files.filter(|path| !has_symlink_ancestor(path)).map(|path| path.as_os_str().as_bytes()).collect();
        self.update_index(&["--add", "--replace", "--stdin"], &files).await
    }

    async fn list_untracked_paths(&self) -> Result<Vec<u8>, GitError> {
        match self.include_untracked {
            true => {
                (self.create_git_command)("ls-files")?.args(["-z", "--others", "--exclude-standard"]).read_bytes().await
            }
            false => Ok(Vec::new()),
        }
    }

    async fn update_index(&self, options: &[&str], lines: &[impl AsRef<[u8]>]) -> Result<(), GitError> {
        if !lines.is_empty() {
            let input: Vec<u8> = lines.iter().flat_map(|line| line.as_ref().iter().copied().chain([0])).collect();
            (self.create_git_command)("update-index")?
                .args(["-z"])
                .args(options)
                .with_input(input)
                .read_bytes()
                .await?;
        }
        Ok(())
    }
}

fn is_file_or_link(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file() || metadata.is_symlink())
}
