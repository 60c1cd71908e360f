//! The errors of the SQL store.

use std::sync::Arc;

use codec::ErrorCode;

use crate::error::{Error, ErrorKind};

/// Why the store could not carry out a request.
#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    /// A query or the connection failed.
    #[error("the database failed: {0}")]
    Database(#[from] Arc<sqlx::Error>),
    /// A stored value cannot be parsed.
    #[error("a stored value is unusable: {0}")]
    Corrupt(String),
    /// The write came from an earlier epoch of the run.
    #[error("the run has another owner, or has ended")]
    Fenced,
    /// The store is shutting down, or was opened for reading only.
    #[error("the store accepts no more writes")]
    Closed,
}

pub(super) type Result<T> = std::result::Result<T, StoreError>;

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(Arc::new(error))
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Corrupt(error.to_string())
    }
}

/// Converts to `ErrorKind::Detached`: the driver leaves the turn running, and the run is adopted as after a crash.
impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::retryable(ErrorCode::StoreUnavailable, error.to_string()).with_kind(ErrorKind::Detached)
    }
}
