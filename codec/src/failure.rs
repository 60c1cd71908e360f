//! Why a turn, or a run's set-up, failed.

use serde::{Deserialize, Serialize};

use crate::error_code::ErrorCode;

/// The payload of `run.failed`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[error("{message}")]
pub struct Failure {
    /// A stable identifier in snake case, for programs.
    #[serde(rename = "errorCode")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub code: ErrorCode,
    /// The cause and the remedy, for users.
    pub message: String,
    /// Whether the same work may succeed if it is retried unchanged.
    pub retryable: bool,
}

impl Failure {
    /// A failure that recurs until its cause is fixed.
    pub fn permanent(code: impl Into<ErrorCode>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), retryable: false }
    }

    /// A transient failure, for which a retry may succeed.
    pub fn retryable(code: impl Into<ErrorCode>, message: impl Into<String>) -> Self {
        Self { retryable: true, ..Self::permanent(code, message) }
    }
}
