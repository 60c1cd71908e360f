//! The worker's error type.

use codec::{ErrorCode, Failure};

/// An error's category, which determines how a caller can recover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The turn ran and ended with `run.failed`. The run can take another turn, unless its host is shutting down.
    TurnFailed,
    /// The turn was cancelled.
    Cancelled,
    /// The host has exited, restarted or been replaced. What it did after the last event is unknown. Acquire another.
    HostGone,
    /// The host could not be reached in time. The turn may still be running: resume it, or release the run.
    Unreachable,
    /// The turn ran, or is running, but the host no longer keeps the events that come next. Do not simply repeat it.
    EventsLost,
    /// The host declined the request, and started nothing.
    Refused,
    /// The host violated the protocol or one of the worker's limits.
    Misbehaved,
    /// The run store failed, or the run has another owner. The host and its turn are left running for that owner.
    Detached,
    /// Anything else on the worker's side, such as a pool or git.
    Worker,
}

/// Why a run or a turn did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The error's category.
    pub kind: ErrorKind,
    /// A stable name in snake case, for programs.
    pub code: ErrorCode,
    /// The cause and what to change, for users. It may quote the pod, so escape it for a terminal.
    pub message: String,
    /// Whether the same work may succeed if retried, on this pod or another. The library never retries a turn.
    pub retryable: bool,
}

impl Error {
    /// A worker-side error that a retry would repeat.
    pub fn permanent(code: impl Into<ErrorCode>, message: impl Into<String>) -> Self {
        Failure::permanent(code, message).into()
    }

    /// A worker-side error that may be transient.
    pub fn retryable(code: impl Into<ErrorCode>, message: impl Into<String>) -> Self {
        Failure::retryable(code, message).into()
    }

    /// The run's host no longer exists, for the given reason.
    pub fn host_gone(reason: impl std::fmt::Display) -> Self {
        Self::retryable(ErrorCode::AgentHostGone, format!("the agent host is gone: {reason}"))
            .with_kind(ErrorKind::HostGone)
    }

    /// No pod belongs to the run that a pool was asked to attach to.
    pub fn run_not_found(run_id: &codec::RunId) -> Self {
        Self { code: ErrorCode::RunNotFound, ..Self::host_gone(format_args!("none belongs to the run {run_id}")) }
    }

    pub(crate) fn from_protocol_violation(violation: impl std::fmt::Display) -> Self {
        Self::permanent(ErrorCode::A2aProtocolError, format!("the agent host broke the protocol: {violation}"))
            .with_kind(ErrorKind::Misbehaved)
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl From<Failure> for Error {
    fn from(Failure { code, message, retryable }: Failure) -> Self {
        Self { kind: ErrorKind::Worker, code, message, retryable }
    }
}

impl From<Error> for Failure {
    fn from(Error { code, message, retryable, .. }: Error) -> Self {
        Self { code, message, retryable }
    }
}
