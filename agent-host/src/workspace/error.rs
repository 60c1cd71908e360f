//! Why a workspace could not be prepared or written back.

use std::io;
use std::path::PathBuf;

use codec::{ErrorCode, Failure};
use git::GitError;

#[derive(Debug, thiserror::Error)]
pub(super) enum WorkspaceError {
    #[error("{field} {path:?} must be an absolute path under the host's --workspace-root, {root:?}")]
    OutsideRoot { field: &'static str, path: PathBuf, root: PathBuf },
    #[error("{field} {path:?} is not a directory on this host")]
    DirectoryMissing { field: &'static str, path: PathBuf },
    #[error("sourceRepositoryPath {0:?} is not a directory on this host")]
    SourceMissing(PathBuf),
    #[error("sourceRepositoryPath {0}")]
    InvalidSourceUrl(&'static str),
    #[error("scratchRoot {requested:?} is not the host's --scratch-root, {configured:?}")]
    ScratchRootMismatch { requested: PathBuf, configured: PathBuf },
    #[error("{0:?} holds files of an earlier run with this id")]
    NotEmpty(PathBuf),
    #[error(
        "the scratch volume has {free_mib} MiB free, and a checkout needs at least {required_mib} MiB (AGENT_HOST_MIN_FREE_MIB)"
    )]
    NoSpace { free_mib: u64, required_mib: u64 },
    #[error("sourceRef is at the commit {actual}, not at baseCommitSha {expected}")]
    CommitMismatch { expected: String, actual: String },
    #[error("baseCommitSha has the tree {actual}, not expectedTreeHash {expected}")]
    TreeMismatch { expected: String, actual: String },
    #[error(transparent)]
    Git(#[from] GitError),
    #[error("cannot use the workspace: {0}")]
    Io(#[from] io::Error),
}

impl From<WorkspaceError> for Failure {
    fn from(error: WorkspaceError) -> Self {
        use WorkspaceError::*;
        let message = error.to_string();
        let code = match error {
            NoSpace { .. } => ErrorCode::InsufficientEphemeralStorage,
            Git(_) | Io(_) if message.contains("No space left on device") => ErrorCode::InsufficientEphemeralStorage,
            OutsideRoot { .. } | Io(_) => ErrorCode::WorkspacePathInvalid,
            DirectoryMissing { .. } => ErrorCode::WorkspacePathMissing,
            SourceMissing(_) => ErrorCode::WorkspaceSourceRepositoryMissing,
            InvalidSourceUrl(_) => ErrorCode::WorkspaceConfigurationInvalid,
            ScratchRootMismatch { .. } => ErrorCode::WorkspaceScratchRootMismatch,
            NotEmpty(_) => ErrorCode::WorkspacePathNotEmpty,
            CommitMismatch { .. } => ErrorCode::WorkspaceBaseCommitMismatch,
            TreeMismatch { .. } => ErrorCode::WorkspaceTreeMismatch,
            Git(_) => ErrorCode::WorkspaceGitFailed,
        };
        Self::permanent(code, message)
    }
}
