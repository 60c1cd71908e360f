//! Fetches one commit, verifies it and checks it out.
//!
//! There are two git directories. The host's git reads only the host's, which the agent cannot access. The agent gets
//! a copy as `.git`, which it may modify or delete.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use codec::configure::{CheckoutSpec, CommitAuthor};
use git::{GitCommand, GitError, Remote};

use super::error::WorkspaceError;

/// The checkout is deleted with the pod, so nothing is synced to disk, and compression is minimal.
const HOST_GIT_CONFIG: &str = "\
[core]
\tfsync = none
\tcompression = 1
\tprotectHFS = true
\tlogAllRefUpdates = false
[checkout]
\tworkers = 0
[pack]
\twindow = 0
[fetch]
\tunpackLimit = 1
";

/// A copy of the index as it was after the checkout, in the host's git directory.
const INITIAL_INDEX_FILE: &str = "initial-index";

/// The files that the agent works on, and the host's git directory for them.
#[derive(Clone)]
pub(super) struct Checkout {
    pub root: PathBuf,
    pub git_dir: PathBuf,
}

impl Checkout {
    /// Fetches the commit in `spec` into the host's git directory, and verifies its id and its tree.
    pub async fn fetch_commit(&self, remote: &Remote, spec: &CheckoutSpec) -> Result<(), WorkspaceError> {
        create_git_dir(&self.git_dir, &spec.base_commit_sha, HOST_GIT_CONFIG)?;
        std::fs::write(self.git_dir.join("info/exclude"), spec.exclude_patterns.join("\n"))?;
        let fetch_command =
            self.build_bare_command("fetch").args(["--quiet", "--depth=1", "--no-tags", "--no-write-fetch-head"]);
        fetch_command.with_remote(remote).args([format!("+{}:refs/base", spec.source_ref)]).read_bytes().await?;

        let object_ids =
            self.build_bare_command("rev-parse").args(["refs/base^{commit}", "refs/base^{tree}"]).read_text().await?;
        let (commit, tree) = object_ids.split_once('\n').unwrap_or_default();
        if !commit.eq_ignore_ascii_case(&spec.base_commit_sha) {
            let expected = spec.base_commit_sha.clone();
            return Err(WorkspaceError::CommitMismatch { expected, actual: commit.to_owned() });
        }
        if !tree.eq_ignore_ascii_case(&spec.expected_tree_hash) {
            let expected = spec.expected_tree_hash.clone();
            return Err(WorkspaceError::TreeMismatch { expected, actual: tree.to_owned() });
        }
        Ok(())
    }

    /// Writes the files of the fetched `commit`, and the agent's `.git`, into the empty directory `root`.
    pub async fn write_files(&self, commit: &str, author: Option<&CommitAuthor>) -> Result<(), WorkspaceError> {
        let (host_git_dir, agent_git_dir) = (self.git_dir.clone(), self.root.join(".git"));
        let (name, email) = author.map_or(("Agent", "agent@localhost"), |author| (&author.name, &author.email));
        let identity = format!("[user]\n\tname = {}\n\temail = {}\n", quote_value(name), quote_value(email));
        create_git_dir(&agent_git_dir, commit, &identity)?;
        let copy_task = tokio::task::spawn_blocking(move || copy_objects(&host_git_dir, &agent_git_dir));
        self.build_work_tree_command(&self.root, "read-tree").args(["--reset", "-u", commit]).read_bytes().await?;
        copy_task.await.map_err(io::Error::other)??;
        for destination in [self.root.join(".git/index"), self.git_dir.join(INITIAL_INDEX_FILE)] {
            tokio::fs::copy(self.git_dir.join("index"), destination).await?;
        }
        // Set after the copy, because the agent's tools may be too old to read an index without a checksum.
        File::options().append(true).open(self.git_dir.join("config"))?.write_all(b"[index]\n\tskipHash = true\n")?;
        Ok(())
    }

    /// Writes the NUL-terminated `paths` into `directory`, with the bytes that [`Self::write_files`] gave them.
    pub async fn write_initial_files(&self, paths: Vec<u8>, directory: &Path) -> Result<(), GitError> {
        let command = self.build_work_tree_command(directory, "checkout-index").env("GIT_WORK_TREE", directory);
        let command = command.env("GIT_INDEX_FILE", self.git_dir.join(INITIAL_INDEX_FILE));
        command.args(["-z", "--stdin"]).with_input(paths).read_bytes().await.map(drop)
    }

    /// Lists the paths in the agent's own index that a `.gitignore` matches, as after `git add -f` or `git mv`. The
    /// result is empty if the agent has not written its index, or has made it unreadable.
    pub async fn list_force_added_paths(&self) -> io::Result<Vec<PathBuf>> {
        let (index, checkout_time) =
            (self.root.join(".git/index"), self.git_dir.join(INITIAL_INDEX_FILE).metadata()?.modified()?);
        let is_rewritten =
            |metadata: std::fs::Metadata| metadata.is_file() && metadata.modified().ok() > Some(checkout_time);
        if !index.symlink_metadata().is_ok_and(is_rewritten) {
            return Ok(Vec::new());
        }
        let command = self.build_confined_command(&self.root, "ls-files")?.env("GIT_INDEX_FILE", index);
        let command = command.args(["-z", "--cached", "--ignored", "--exclude-per-directory=.gitignore"]);
        let output = command.read_bytes().await.unwrap_or_default();
        let paths = output.split(|byte| *byte == 0).filter(|path| !path.is_empty());
        Ok(paths.map(|path| self.root.join(OsStr::from_bytes(path))).collect())
    }

    /// Whether the host's index has a `.gitattributes` file. Without one, git converts no file.
    pub async fn has_attributes_file(&self) -> Result<bool, GitError> {
        Ok(!self.build_bare_command("ls-files").args([":(glob)**/.gitattributes"]).read_prefix(1).await?.is_empty())
    }

    fn build_work_tree_command(&self, directory: &Path, subcommand: &'static str) -> GitCommand {
        GitCommand::new_isolated(directory, subcommand).env("GIT_DIR", &self.git_dir).env("GIT_WORK_TREE", &self.root)
    }

    /// A git command in the agent's `directory`, with the host's git directory. It is confined, because a running
    /// command could replace a file with a link to the host's keys between git's `lstat` and its `open`.
    pub fn build_confined_command(&self, directory: &Path, subcommand: &'static str) -> io::Result<GitCommand> {
        let mut git = self.build_work_tree_command(directory, subcommand);
        crate::sandbox::confine_files(git.command_mut(), &[&self.root, &self.git_dir]).map(|()| git)
    }

    /// A git command without a working tree, so it never reads the agent's files.
    pub fn build_bare_command(&self, subcommand: &'static str) -> GitCommand {
        GitCommand::new_isolated(&self.git_dir, subcommand)
            .env("GIT_DIR", &self.git_dir)
            .env("GIT_IMPLICIT_WORK_TREE", "0")
    }
}

/// Creates a git directory whose HEAD is detached at `commit`, as `git init` and `git checkout` would.
fn create_git_dir(git_dir: &Path, commit: &str, extra_config: &str) -> io::Result<()> {
    for directory in ["info", "objects/pack", "refs/heads"] {
        std::fs::create_dir_all(git_dir.join(directory))?;
    }
    let format = if commit.len() == 64 { "sha256" } else { "sha1" };
    let config = format!("[core]\n\trepositoryFormatVersion = 1\n[extensions]\n\tobjectFormat = {format}\n");
    std::fs::write(git_dir.join("config"), config + extra_config)?;
    std::fs::write(git_dir.join("HEAD"), commit.to_ascii_lowercase() + "\n")
}

/// Copies the packs. Hard links would let the agent rewrite the objects that the host reads.
fn copy_objects(source: &Path, destination: &Path) -> io::Result<()> {
    for pack in std::fs::read_dir(source.join("objects/pack"))? {
        let pack = pack?;
        std::fs::copy(pack.path(), destination.join("objects/pack").join(pack.file_name()))?;
    }
    match std::fs::copy(source.join("shallow"), destination.join("shallow")) {
        // Fetching a root commit creates no `shallow` file.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.map(drop),
    }
}

/// Quotes `value` for a git configuration file.
fn quote_value(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
}
