//! The operator's settings for workspaces, and the checks of a run's paths against them.

use std::path::{Path, PathBuf};

use codec::configure::CheckoutSpec;
use codec::{Failure, RunConfig, WorkspaceSpec};
use git::{GitServer, Remote};

use super::error::WorkspaceError;

/// The host's flags for workspaces.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Workspaces")]
pub struct WorkspaceSettings {
    /// The directory under which shared workspaces and source repositories must lie
    #[arg(long, env = "AGENT_HOST_WORKSPACE_ROOT", value_name = "DIR", default_value = "/workspace")]
    pub workspace_root: PathBuf,

    /// The directory for checkouts and the run's other files
    #[arg(long, env = "AGENT_HOST_SCRATCH_ROOT", value_name = "DIR", default_value_os_t = std::env::temp_dir())]
    pub scratch_root: PathBuf,

    /// The free space under the scratch root below which a checkout is refused
    #[arg(long, env = "AGENT_HOST_MIN_FREE_MIB", value_name = "MIB", default_value_t = 64)]
    pub min_free_mib: u64,

    /// A PEM file with the certificate authority of a private git server
    #[arg(long, env = "AGENT_HOST_GIT_CA_FILE", value_name = "FILE")]
    pub git_ca_file: Option<PathBuf>,
}

impl WorkspaceSettings {
    /// Refuses a workspace that this host may not use. It changes nothing, so the host stays in standby.
    pub fn validate_config(&self, config: &RunConfig) -> Result<(), Failure> {
        match &config.workspace {
            WorkspaceSpec::Unspecified => {}
            WorkspaceSpec::Shared(directory) => drop(self.resolve_shared_directory(directory)?),
            WorkspaceSpec::LocalReadOnly(spec) | WorkspaceSpec::LocalWritable(spec, _) => {
                if let Some(requested) = spec.scratch_root.clone().filter(|root| *root != self.scratch_root) {
                    let configured = self.scratch_root.clone();
                    return Err(WorkspaceError::ScratchRootMismatch { requested, configured }.into());
                }
                self.resolve_remote(spec, config)?;
            }
        }
        Ok(())
    }

    pub(super) fn resolve_shared_directory(&self, directory: &Path) -> Result<PathBuf, WorkspaceError> {
        self.resolve_under_root("sharedWorkingDirectory", directory)
    }

    pub(super) fn resolve_remote(&self, spec: &CheckoutSpec, config: &RunConfig) -> Result<Remote, WorkspaceError> {
        if spec.source.contains("://") {
            let server = GitServer::new(&spec.source).map_err(WorkspaceError::InvalidSourceUrl)?;
            let server = server.with_token(config.repository_access_token.clone());
            let ca_file = self.git_ca_file.as_ref().map(std::path::absolute).transpose()?;
            return Ok(Remote::Https(server.with_ca_file(ca_file)));
        }
        match self.resolve_under_root("sourceRepositoryPath", Path::new(&spec.source)) {
            Err(WorkspaceError::DirectoryMissing { path, .. }) => Err(WorkspaceError::SourceMissing(path)),
            directory => directory.map(Remote::Directory),
        }
    }

    /// Canonicalizes `path`, and checks that it is a directory under `workspace_root`. `field` names it in errors.
    fn resolve_under_root(&self, field: &'static str, path: &Path) -> Result<PathBuf, WorkspaceError> {
        let root = self.workspace_root.canonicalize().unwrap_or_else(|_| self.workspace_root.clone());
        // The longest existing prefix decides, so that the error does not reveal which paths exist outside the root.
        let existing_ancestor = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
        if path.is_relative()
            || !existing_ancestor.is_some_and(|existing_ancestor| existing_ancestor.starts_with(&root))
        {
            return Err(WorkspaceError::OutsideRoot { field, path: path.to_owned(), root });
        }
        let canonical_path = path.canonicalize().ok().filter(|path| path.is_dir() && path.starts_with(&root));
        canonical_path.ok_or_else(|| WorkspaceError::DirectoryMissing { field, path: path.to_owned() })
    }

    pub(super) fn require_free_space(&self) -> Result<(), WorkspaceError> {
        let volume = rustix::fs::statvfs(&self.scratch_root).map_err(std::io::Error::from)?;
        let (free_mib, required_mib) = (volume.f_bavail.saturating_mul(volume.f_frsize) >> 20, self.min_free_mib);
        if free_mib < required_mib { Err(WorkspaceError::NoSpace { free_mib, required_mib }) } else { Ok(()) }
    }
}
