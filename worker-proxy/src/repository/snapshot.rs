//! Commits a working tree as it is, without changing its files, its index or its refs.

use std::fs::File;
use std::io;
use std::path::Path;

use codec::ErrorCode;
use git::{GitError, ModifiedFiles, Staging};

use super::git_repository::Repository;
use crate::error::Error;

pub(super) const SNAPSHOT_SUBJECT: &str = "Uncommitted changes at the start of the run";

/// A commit whose tree equals the working tree.
pub(super) struct Snapshot {
    pub commit: String,
    /// False if `commit` is `HEAD`.
    pub has_uncommitted_changes: bool,
}

/// The git configuration that affects a snapshot.
struct SnapshotConfig {
    /// The filters that the repository's own configuration defines. An agent that worked in place could have added them.
    local_filters: Vec<String>,
    shows_untracked_files: bool,
}

impl SnapshotConfig {
    async fn read_config(repository: &Repository) -> Result<Self, GitError> {
        let output = repository.build_git_command("config").args(["--list", "--show-scope", "-z"]).read_bytes().await?;
        let mut config = Self { local_filters: Vec::new(), shows_untracked_files: true };
        let mut fields = output.split(|byte| *byte == 0);
        while let (Some(scope), Some(entry)) = (fields.next(), fields.next()) {
            let mut parts = entry.splitn(2, |byte| *byte == b'\n');
            let (key, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            if key == b"status.showuntrackedfiles" {
                config.shows_untracked_files = !matches!(value, b"no" | b"false" | b"off" | b"0");
            } else if key.starts_with(b"filter.") && !matches!(scope, b"global" | b"system") {
                let key = str::from_utf8(key).map_err(|_| io::Error::other("a filter's name is not UTF-8"))?;
                config.local_filters.extend(key.rsplit_once('.').map(|(filter, _)| filter.to_owned()));
            }
        }
        Ok(config)
    }

    /// Adds advice to an `error` that one of `local_filters` caused.
    fn explain_error(&self, error: GitError) -> Error {
        let cause = error.to_string();
        if self.local_filters.is_empty() || !cause.contains("filter") {
            return error.into();
        }
        let advice = "Filters from the repository's own .git/config are never run, because an agent could have \
                      written them. If that one is yours, commit the file first";
        Error::permanent(ErrorCode::WorkspaceFilterRefused, format!("{cause}. {advice}"))
    }
}

pub(super) async fn create_snapshot(repository: &Repository) -> Result<Snapshot, Error> {
    let head =
        repository.build_git_command("log").args(["-1", "--no-show-signature", "--format=%H %T", "--ignore-missing"]);
    let head = head.args(["HEAD", "--"]).read_text();
    let index_path = repository.build_git_command("rev-parse").args(["--git-path", "index"]).read_text();
    let (head, index_path, config) = tokio::try_join!(head, index_path, SnapshotConfig::read_config(repository))?;
    let (head_commit, head_tree) = head.split_once(' ').unzip();

    let tree = write_tree(repository, &config, &repository.directory().join(index_path), head_tree).await;
    let tree = tree.map_err(|error| config.explain_error(error))?;
    if let Some(commit) = head_commit.filter(|_| head_tree == Some(&tree)) {
        return Ok(Snapshot { commit: commit.to_owned(), has_uncommitted_changes: false });
    }
    let commit =
        repository.build_git_command("commit-tree").with_author(&repository.author.name, &repository.author.email);
    let commit = commit.args(head_commit.into_iter().flat_map(|parent| ["-p", parent]));
    let commit = commit.args(["-m", SNAPSHOT_SUBJECT, &tree]).read_text().await?;
    Ok(Snapshot { commit, has_uncommitted_changes: true })
}

/// Stages the working tree into a temporary copy of `index`, and returns the id of the resulting tree.
async fn write_tree(
    repository: &Repository,
    config: &SnapshotConfig,
    index: &Path,
    head_tree: Option<&str>,
) -> Result<String, GitError> {
    let temp_directory = tempfile::tempdir()?;
    let (root, temp_index) = (repository.directory(), temp_directory.path().join("index"));
    copy_index(index, &temp_index)?;

    let git_command = |name| {
        let mut git =
            repository.build_foreground_git_command(name).env("GIT_INDEX_FILE", &temp_index).env("GIT_WORK_TREE", root);
        // A local filter fails instead of being skipped, since it may be what keeps a file encrypted.
        for filter in &config.local_filters {
            for (key, value) in [("clean", ""), ("process", ""), ("required", "true")] {
                git = git.with_config(&format!("{filter}.{key}"), value);
            }
        }
        git.with_config("core.splitIndex", "false").with_config("core.safecrlf", "false")
    };
    // An untracked file may hold a credential, and a push to a server cannot be undone.
    let include_untracked = config.shows_untracked_files && repository.server.is_none();
    Staging { root, include_untracked, max_bytes: None, create_git_command: &|name| Ok(git_command(name)) }
        .stage_changes()
        .await?;
    let tree = git_command("write-tree").read_text().await?;
    let Some(head_tree) = head_tree.filter(|head_tree| *head_tree != tree) else { return Ok(tree) };

    let modified_files = ModifiedFiles::list(git_command("diff-index"), head_tree, root).await?;
    if modified_files.is_empty() {
        return Ok(tree);
    }
    let current_hashes = modified_files.hash_files(git_command("hash-object"), root).await?;
    modified_files
        .restore_unmodified(git_command("update-index"), &modified_files.list_base_blob_ids(), &current_hashes)
        .await?;
    git_command("write-tree").read_text().await
}

fn copy_index(index: &Path, copy: &Path) -> io::Result<()> {
    match std::fs::metadata(index) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // Git rereads the files that are as new as its index, so `copy` must keep the modification time.
        metadata => {
            let modified_at = metadata?.modified()?;
            std::fs::copy(index, copy)?;
            File::open(copy)?.set_modified(modified_at)
        }
    }
}
