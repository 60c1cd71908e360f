//! The branch that receives a run's commits.

use std::time::Duration;

use codec::configure::CheckoutSpec;
use codec::{ErrorCode, Purpose, RunConfig, RunId, WorkspaceSpec, WriteBack, route};
use futures::TryFutureExt;
use git::{Change, GitCommand, TreeEntryKind};
use http::Method;
use serde::Serialize;

use super::excludes::read_exclude_patterns;
use super::git_repository::{Repository, format_branch_ref};
use super::snapshot::create_snapshot;
use super::write_back::{apply_unreported_write_back, apply_write_back};
use crate::error::{Error, ErrorKind};
use crate::run::Run;
use crate::turn::Outcome;

/// How long a host may take to commit and push the edits of an unfinished turn.
const WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(120);

/// A branch that hosts check out, and that their write-backs fast-forward.
#[derive(Clone, Debug)]
pub struct RunBranch {
    repository: Repository,
    name: String,
    pub(super) base_commit: String,
    snapshot_commit: Option<String>,
    /// The unapproved branch from which this one inherited its base commit.
    pub(super) continued_branch: Option<String>,
}

/// A path that differs between a run's base commit and its branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ChangedFile {
    /// The path from the repository's root. Bytes that are not UTF-8 are replaced.
    pub path: String,
    /// How it differs. A renamed file is one deleted and one added path.
    pub status: FileStatus,
}

/// How a path differs from the base commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FileStatus {
    /// Only the branch has it.
    Added,
    /// Its content, mode or type differs.
    Modified,
    /// Only the base commit has it.
    Deleted,
}

impl Repository {
    /// Creates the branch `name` at the tip of the branch `from`: the server's, if there is a server.
    pub async fn branch_from(&self, from: &str, name: &str) -> Result<RunBranch, Error> {
        let remote_ref = self.validate_branch_name(from).await?;
        let local_ref = match self.server {
            Some(_) => format!("refs/turnbridge/server/{from}"),
            None => remote_ref.clone(),
        };
        self.fetch_ref(&remote_ref, &local_ref).await?;
        self.create_branch(name, &self.resolve_commit(&local_ref).await?, false).await
    }

    /// Creates the branch `name` from the working tree, with its uncommitted changes. It includes the untracked files
    /// that `git status` shows, unless it goes through a server. The index, `HEAD` and the files are not changed.
    pub async fn branch_from_working_tree(&self, name: &str) -> Result<RunBranch, Error> {
        let snapshot = create_snapshot(self).await?;
        self.create_branch(name, &snapshot.commit, snapshot.has_uncommitted_changes).await
    }

    async fn create_branch(&self, name: &str, commit: &str, is_snapshot: bool) -> Result<RunBranch, Error> {
        let reference = self.validate_branch_name(name).await?;
        if self.read_ref(&reference).await?.is_some() {
            let message = format!("the branch {name} already exists");
            return Err(Error::permanent(ErrorCode::WorkspaceBranchExists, message));
        }
        self.build_git_command("update-ref").args([&reference, commit, ""]).read_bytes().await?;
        if let Err(error) = self.push_ref(&reference, "", commit).await {
            self.build_git_command("update-ref").args(["-d", &reference, commit]).read_bytes().await?;
            return Err(error.into());
        }
        Ok(RunBranch::new(self.clone(), name, commit, is_snapshot))
    }
}

impl RunBranch {
    pub(super) fn new(repository: Repository, name: &str, base_commit: &str, is_snapshot: bool) -> Self {
        let snapshot_commit = is_snapshot.then(|| base_commit.to_owned());
        Self {
            repository,
            name: name.to_owned(),
            base_commit: base_commit.to_owned(),
            snapshot_commit,
            continued_branch: None,
        }
    }

    /// The branch's name, without `refs/heads/`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The commit that the branch pointed to when the run began.
    pub fn base_commit(&self) -> &str {
        &self.base_commit
    }

    /// The commit that was made to hold the working tree's uncommitted changes, if there were any.
    pub fn snapshot_commit(&self) -> Option<&str> {
        self.snapshot_commit.as_deref()
    }

    /// The repository that holds the branch.
    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    /// Gives the run in `config` a checkout of the branch's tip, with each turn's changes written back.
    pub async fn writable(&self, config: RunConfig) -> Result<RunConfig, Error> {
        let exclude_patterns = read_exclude_patterns(&self.repository).err_into();
        let (checkout, exclude_patterns) = tokio::try_join!(self.build_checkout_spec(), exclude_patterns)?;
        let checkout = CheckoutSpec { exclude_patterns, ..checkout };
        let workspace = WorkspaceSpec::LocalWritable(checkout, self.repository.author.clone());
        Ok(self.set_workspace(RunConfig { purpose: Purpose::ImplementationTurn, ..config }, workspace))
    }

    /// Gives the run in `config` a checkout of the branch's tip, from which nothing is written back.
    pub async fn read_only(&self, config: RunConfig) -> Result<RunConfig, Error> {
        Ok(self.set_workspace(config, WorkspaceSpec::LocalReadOnly(self.build_checkout_spec().await?)))
    }

    fn set_workspace(&self, config: RunConfig, workspace: WorkspaceSpec) -> RunConfig {
        // A token in `config` may have a narrower scope than the worker's, so it takes precedence.
        let get_worker_token = || self.repository.server.as_ref()?.get_token().cloned();
        let repository_access_token = config.repository_access_token.clone().or_else(get_worker_token);
        RunConfig { workspace, repository_access_token, ..config }
    }

    async fn build_checkout_spec(&self) -> Result<CheckoutSpec, Error> {
        let tip = self.repository.read_branch_tip(&self.name).await?;
        let source = match &self.repository.server {
            Some(server) => server.get_url().to_string(),
            None => self.repository.directory().display().to_string(),
        };
        Ok(CheckoutSpec {
            source,
            source_ref: format_branch_ref(&self.name),
            base_commit_sha: tip.commit,
            expected_tree_hash: tip.tree,
            scratch_root: None,
            exclude_patterns: Vec::new(),
        })
    }

    /// Commits a turn's changes to the branch, whether it succeeded, failed, timed out or was cancelled. Call it after
    /// each turn, and before releasing `run`. Returns the number of paths that the turn changed.
    ///
    /// The errors are those of [`Self::apply`] and of the request to the host. If the host is gone or refused the
    /// turn, the error is that of `turn`.
    pub async fn keep(&self, run: &Run, turn: &Result<Outcome, Error>) -> Result<u64, Error> {
        match turn {
            Ok(outcome) => self.apply(run.id(), outcome.write_back.as_ref()).await,
            Err(error) if matches!(error.kind, ErrorKind::HostGone | ErrorKind::Refused) => Err(error.clone()),
            Err(_) => self.request_write_back(run).await,
        }
    }

    /// Has the host write back what an unfinished turn changed, and applies it.
    async fn request_write_back(&self, run: &Run) -> Result<u64, Error> {
        let request = run.host().send_with_retry(
            Method::POST,
            route::WRITE_BACK,
            "{}".into(),
            WRITE_BACK_TIMEOUT,
            Duration::ZERO,
        );
        let write_back: Option<WriteBack> = request.await?;
        let write_back = require_write_back(write_back.as_ref())?;
        let unreported_count = apply_unreported_write_back(&self.repository, &self.name, run.id(), write_back).await;
        let reported_count = apply_write_back(&self.repository, &self.name, run.id(), write_back).await;
        Ok(unreported_count? + reported_count?)
    }

    /// Verifies a stored [`Outcome::write_back`] against the repository, and fast-forwards the branch to it. It is
    /// idempotent. Returns the number of paths that the turn changed.
    ///
    /// The error codes begin with `writeback_`. After `writeback_submodule_changed` the branch has still moved.
    pub async fn apply(&self, run_id: &RunId, write_back: Option<&WriteBack>) -> Result<u64, Error> {
        apply_write_back(&self.repository, &self.name, run_id, require_write_back(write_back)?).await
    }

    /// Reads the run's changes as a patch for users and models, truncated after `max_bytes`.
    pub async fn read_patch(&self, max_bytes: usize) -> Result<String, Error> {
        let patch = self.build_diff_command(&["-M", "--stat", "--patch"]).read_prefix(max_bytes).await?;
        let notice =
            if patch.len() < max_bytes { "" } else { "\n[The patch is cut off here. Read the files for the rest.]" };
        Ok(String::from_utf8_lossy(&patch).into_owned() + notice)
    }

    /// Reads the size of the run's changes, as in `2 files changed, 5 insertions(+)`. Empty if there are none.
    pub async fn read_diffstat(&self) -> Result<String, Error> {
        Ok(self.build_diff_command(&["-M", "--shortstat"]).read_text().await?.trim().to_owned())
    }

    /// Lists the paths that the run changed, in git's order.
    pub async fn list_changed_files(&self) -> Result<Vec<ChangedFile>, Error> {
        let output = self.build_diff_command(&Change::DIFF_OPTIONS).read_bytes().await?;
        let files = Change::parse(&output).map(|change| {
            let status = match (change.kind_before, change.kind_after) {
                (TreeEntryKind::Absent, _) => FileStatus::Added,
                (_, TreeEntryKind::Absent) => FileStatus::Deleted,
                _ => FileStatus::Modified,
            };
            ChangedFile { path: String::from_utf8_lossy(change.path).into_owned(), status }
        });
        Ok(files.collect())
    }

    fn build_diff_command(&self, options: &[&str]) -> GitCommand {
        let diff = self.repository.build_git_command("diff-tree").args(["-r", "--no-ext-diff", "--no-textconv"]);
        diff.args(options).args([&self.base_commit, &format_branch_ref(&self.name), "--"])
    }

    /// Deletes the branch if it is still at [`Self::base_commit`] and is not checked out. Returns whether it did.
    pub async fn delete_if_unchanged(&self) -> Result<bool, Error> {
        let tip = self.repository.read_branch_tip(&self.name).await?;
        let is_unchanged = tip.commit == self.base_commit && tip.worktree_path.is_empty();
        if is_unchanged {
            let reference = format_branch_ref(&self.name);
            self.repository
                .build_git_command("update-ref")
                .args(["-d", &reference, &self.base_commit])
                .read_bytes()
                .await?;
            self.repository.push_ref(&reference, &self.base_commit, "").await?;
        }
        Ok(is_unchanged)
    }
}

fn require_write_back(write_back: Option<&WriteBack>) -> Result<&WriteBack, Error> {
    write_back.ok_or_else(|| Error::permanent(ErrorCode::WritebackMissing, "the turn ended without its write-back"))
}
