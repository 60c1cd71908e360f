//! The directory in which a run's tools work: a shared one, an empty one, or a verified checkout.

mod checkout;
mod error;
mod settings;
mod submodules;
mod write_back;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use codec::configure::{CheckoutSpec, CommitAuthor};
use codec::{Failure, Purpose, RunConfig, WorkspaceSpec, WriteBack};

use self::checkout::Checkout;
use self::error::WorkspaceError;
pub use self::settings::WorkspaceSettings;
use self::write_back::WriteBackPublisher;

/// A run's prepared workspace.
pub struct Workspace {
    root: PathBuf,
    /// Whether the directory belongs to the caller, and outlives the run.
    is_shared: bool,
    publisher: Option<WriteBackPublisher>,
}

impl Workspace {
    /// Prepares the workspace in `config`, if it has one. The host's git directory is created in `private_directory`.
    pub async fn from_config(
        settings: &WorkspaceSettings,
        config: &RunConfig,
        private_directory: &Path,
    ) -> Result<Option<Self>, Failure> {
        let build_plain_workspace = |root, is_shared| Self { root, is_shared, publisher: None };
        let check_out = |spec, author| Self::check_out(settings, config, private_directory, spec, author);
        Ok(Some(match &config.workspace {
            _ if config.purpose == Purpose::OperatorAssistant => return Ok(None),
            WorkspaceSpec::Unspecified => {
                build_plain_workspace(create_empty_directory(settings, config, "work")?, false)
            }
            WorkspaceSpec::Shared(directory) => {
                build_plain_workspace(settings.resolve_shared_directory(directory)?, true)
            }
            WorkspaceSpec::LocalReadOnly(spec) => check_out(spec, None).await?,
            WorkspaceSpec::LocalWritable(spec, author) => check_out(spec, Some(author)).await?,
        }))
    }

    async fn check_out(
        settings: &WorkspaceSettings,
        config: &RunConfig,
        private_directory: &Path,
        spec: &CheckoutSpec,
        author: Option<&CommitAuthor>,
    ) -> Result<Self, WorkspaceError> {
        let remote = settings.resolve_remote(spec, config)?;
        let root = create_empty_directory(settings, config, &spec.expected_tree_hash.to_ascii_lowercase())?;
        settings.require_free_space()?;
        let checkout = Checkout { root: root.clone(), git_dir: std::path::absolute(private_directory.join("git"))? };
        checkout.fetch_commit(&remote, spec).await?;
        checkout.write_files(&spec.base_commit_sha, author).await?;
        let publisher = match author {
            Some(author) => Some(WriteBackPublisher::new(checkout, remote, &config.run_id, spec, author).await?),
            None => None,
        };
        Ok(Self { root, is_shared: false, publisher })
    }

    /// The directory's canonical path.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Deletes the directory, unless it is shared. The host's git directory must be deleted first, or a
    /// concurrent write-back would publish the deletion.
    pub fn remove_directory(&self) {
        if !self.is_shared && std::fs::remove_dir_all(&self.root).is_ok() {
            let _ = self.root.parent().map(std::fs::remove_dir);
        }
    }

    /// Publishes what changed since the last call as one commit. Only a `LocalWritable` workspace has a result.
    pub async fn write_back(&self) -> Result<Option<WriteBack>, Failure> {
        match &self.publisher {
            Some(publisher) => Ok(Some(publisher.publish_changes().await?)),
            None => Ok(None),
        }
    }
}

/// Creates `{scratch root}/{run hash}/{name}` with mode 0700.
fn create_empty_directory(
    settings: &WorkspaceSettings,
    config: &RunConfig,
    name: &str,
) -> Result<PathBuf, WorkspaceError> {
    let directory = settings.scratch_root.join(git::hash_run_id(&config.run_id)).join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    if directory.read_dir()?.next().is_some() {
        return Err(WorkspaceError::NotEmpty(directory));
    }
    Ok(directory.canonicalize()?)
}
