//! The errors of preview operations.

use crate::sandbox::CommandError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PreviewError {
    #[error("A preview needs a workspace, preview.manage, network.access and networkEnabled.")]
    NotAllowed,
    #[error("{0}")]
    InvalidRequest(String),
    #[error("runId names another run.")]
    RunMismatch,
    #[error("There is no preview with this session id.")]
    NotFound,
    #[error("{0} previews are running. Stop one first.")]
    LimitReached(usize),
    #[error(transparent)]
    StartFailed(#[from] CommandError),
}
