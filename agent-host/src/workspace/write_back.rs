//! Commits what a turn changed, and pushes the commit to a ref that the worker verifies.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use codec::configure::{CheckoutSpec, CommitAuthor};
use codec::{RunId, WriteBack};
use git::{Change, GitError, ModifiedFiles, Remote, Staging, format_write_back_prefix};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::checkout::Checkout;
use super::error::WorkspaceError;
use super::submodules::Submodule;

/// How far file timestamps may lag behind the system clock.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);
/// The agent's own ignore rules, relative to the checkout's root.
const AGENT_EXCLUDE_FILE: &str = ".git/info/exclude";

/// The parent of the next write-back.
struct BaseCommit {
    commit: String,
    tree: String,
}

pub(super) struct WriteBackPublisher {
    checkout: Checkout,
    remote: Remote,
    run_id: RunId,
    source_ref: String,
    author: CommitAuthor,
    submodules: Vec<Submodule>,
    /// The commit that was checked out.
    initial_commit: String,
    had_attributes_file: bool,
    /// This lock also serializes access to the host's index.
    base: Arc<Mutex<BaseCommit>>,
    _refresh_task: AbortOnDropHandle<Result<(), GitError>>,
}

/// Rewrites the index in the second after the checkout. Until then git treats every file as racily clean and rereads
/// it, which would delay the first write-back.
async fn refresh_index(checkout: Checkout, index_lock: Arc<Mutex<BaseCommit>>) -> Result<(), GitError> {
    let subsec_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    tokio::time::sleep(Duration::from_secs(1) - Duration::from_nanos(subsec_nanos.into()) + FILE_CLOCK_LAG).await;
    let _guard = index_lock.lock().await;
    let refresh_command = checkout.build_confined_command(&checkout.root, "update-index")?;
    refresh_command.args(["-q", "--ignore-submodules", "--force-write-index", "--refresh"]).read_bytes().await.map(drop)
}

impl WriteBackPublisher {
    /// `checkout` must hold the unmodified files of the commit in `spec`.
    pub async fn new(
        checkout: Checkout,
        remote: Remote,
        run_id: &RunId,
        spec: &CheckoutSpec,
        author: &CommitAuthor,
    ) -> Result<Self, GitError> {
        let [commit, tree] = [&spec.base_commit_sha, &spec.expected_tree_hash].map(|id| id.to_ascii_lowercase());
        let submodules = Submodule::list_in_commit(checkout.build_bare_command("ls-tree"), &commit, &checkout.root);
        let (submodules, had_attributes_file) = tokio::try_join!(submodules, checkout.has_attributes_file())?;
        let base = Arc::new(Mutex::new(BaseCommit { commit: commit.clone(), tree }));
        Ok(Self {
            _refresh_task: AbortOnDropHandle::new(tokio::spawn(refresh_index(checkout.clone(), base.clone()))),
            checkout,
            remote,
            run_id: run_id.clone(),
            source_ref: spec.source_ref.clone(),
            author: author.clone(),
            submodules,
            initial_commit: commit,
            had_attributes_file,
            base,
        })
    }

    /// Commits and pushes the changes since the last call. `base` advances only on success, so the next call includes
    /// the changes of one that failed or was dropped.
    pub async fn publish_changes(&self) -> Result<WriteBack, WorkspaceError> {
        let mut base = self.base.lock().await;
        self.stage_changes().await?;
        let tree = self.write_tree().await?;

        let mut result = WriteBack {
            run_id: self.run_id.to_string(),
            source_ref: self.source_ref.clone(),
            writeback_ref: None,
            base_commit_sha: base.commit.clone(),
            result_commit_sha: base.commit.clone(),
            result_tree_sha: tree.clone(),
            changed_path_count: 0,
            has_changes: tree != base.tree,
        };
        if result.has_changes {
            let reference = format_write_back_prefix(&self.run_id) + &uuid::Uuid::new_v4().simple().to_string();
            let (commit, changed_path_count) =
                tokio::try_join!(self.push_commit(&base, &tree, &reference), self.count_changes(&base, &tree))?;
            result.writeback_ref = Some(reference);
            result.result_commit_sha.clone_from(&commit);
            result.changed_path_count = changed_path_count;
            *base = BaseCommit { commit, tree };
        }
        Ok(result)
    }

    /// Updates the index. A changed submodule becomes plain files, which is the only way to commit its edits.
    async fn stage_changes(&self) -> Result<(), WorkspaceError> {
        let Self { checkout, submodules, .. } = self;
        // Write-backs are serialized, so an existing `index.lock` is left from a cancelled one.
        match std::fs::remove_file(checkout.git_dir.join("index.lock")) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        // Git fails on an exclude file that the confinement keeps it from opening, so links are not followed.
        let exclude_file = checkout.root.join(AGENT_EXCLUDE_FILE);
        let has_exclude_file = exclude_file.canonicalize().is_ok_and(|path| path == exclude_file && path.is_file());
        let exclude_file = if has_exclude_file { AGENT_EXCLUDE_FILE } else { "/dev/null" };
        let build_command = |subcommand| {
            checkout
                .build_confined_command(&checkout.root, subcommand)
                .map(|git| git.with_config("core.excludesFile", exclude_file))
        };

        let mut forced_paths = checkout.list_force_added_paths().await?;
        for submodule in submodules {
            if let Some(paths) = submodule.find_changes(checkout).await {
                build_command("update-index")?
                    .args(["--force-remove", "--"])
                    .args([&submodule.directory])
                    .read_bytes()
                    .await?;
                // The submodule's ignore rules apply to these paths, not the superproject's.
                forced_paths.extend(paths);
            }
        }
        let staging = Staging {
            root: &checkout.root,
            include_untracked: true,
            max_bytes: None,
            create_git_command: &build_command,
        };
        staging.stage_changes().await?;
        Ok(staging.force_add(&forced_paths).await?)
    }

    /// Writes the index as a tree, in which a file that has the bytes that were checked out keeps its initial blob.
    async fn write_tree(&self) -> Result<String, GitError> {
        let checkout = &self.checkout;
        let write_tree = || checkout.build_bare_command("write-tree").read_text();
        if !self.had_attributes_file {
            let (tree, has_attributes_file) = tokio::try_join!(write_tree(), checkout.has_attributes_file())?;
            if !has_attributes_file {
                return Ok(tree);
            }
        }
        let diff_index = checkout.build_bare_command("diff-index");
        let modified_files = ModifiedFiles::list(diff_index, &self.initial_commit, &checkout.root).await?;
        if !modified_files.is_empty() {
            let originals_directory = tempfile::tempdir_in(&checkout.git_dir)?;
            checkout.write_initial_files(modified_files.format_paths(), originals_directory.path()).await?;
            let (original_hashes, current_hashes) = tokio::try_join!(
                modified_files.hash_files(checkout.build_bare_command("hash-object"), originals_directory.path()),
                modified_files
                    .hash_files(checkout.build_confined_command(&checkout.root, "hash-object")?, &checkout.root),
            )?;
            modified_files
                .restore_unmodified(checkout.build_bare_command("update-index"), &original_hashes, &current_hashes)
                .await?;
        }
        write_tree().await
    }

    async fn push_commit(&self, base: &BaseCommit, tree: &str, reference: &str) -> Result<String, GitError> {
        let commit = self.checkout.build_bare_command("commit-tree").with_author(&self.author.name, &self.author.email);
        let commit = commit.args(["-p", &base.commit, tree]).with_input(format!("Turnbridge run {}\n", self.run_id));
        let commit = commit.read_text().await?;
        let push_command = self.checkout.build_bare_command("push").args(["--quiet"]).with_remote(&self.remote);
        push_command.args([format!("{commit}:{reference}")]).read_bytes().await?;
        Ok(commit)
    }

    async fn count_changes(&self, base: &BaseCommit, tree: &str) -> Result<u64, GitError> {
        let diff_command =
            self.checkout.build_bare_command("diff-tree").args(Change::DIFF_OPTIONS).args(["-r", &base.tree, tree]);
        Ok(Change::parse(&diff_command.read_bytes().await?).count() as u64)
    }
}
