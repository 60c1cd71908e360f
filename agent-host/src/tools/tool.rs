//! The interface of a tool, and the types of its calls and results.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use codec::{Operation, Permissions, Secret};
use jiff::Timestamp;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::redaction_mark_guard::RedactionMarkGuard;
use crate::approval::ApprovalTarget;
use crate::events::EventSink;
use crate::preview::PreviewError;
use crate::redact::Redactor;
use crate::sandbox::{CommandError, WorkspaceFileError};

/// A function that the model can call.
#[async_trait]
pub(crate) trait Tool: Send + Sync {
    /// Returns the description that the model receives.
    fn get_spec(&self) -> &ToolSpec;

    /// Returns the operation that a binding must allow, or `None` if bindings do not govern this tool.
    fn get_operation(&self) -> Option<Operation>;

    /// Whether a turn with `permissions` is offered the tool and may call it.
    fn is_allowed(&self, permissions: &Permissions) -> bool {
        self.get_operation().is_none_or(|operation| permissions.allows_operation(operation))
    }

    /// Whether a call has no side effects, so that it can run concurrently with other read-only calls.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Returns what must be approved before a call with `arguments` runs, or `None` if it needs no approval.
    fn get_approval_target(&self, _arguments: &Value, _context: &CallContext) -> Option<ApprovalTarget> {
        None
    }

    /// Executes one call. `arguments` is a JSON object. The future may be dropped at any `await`.
    async fn call(&self, arguments: Value, context: &CallContext) -> Result<String, ToolExecutionError>;
}

/// The description of a tool that the model receives.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolSpec {
    /// The name by which the model calls the tool.
    pub name: String,
    /// What the tool does.
    pub description: String,
    /// The JSON Schema of the tool's arguments.
    pub parameters: Arc<Value>,
}

/// The model's request to run a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ToolInvocation {
    /// The id that the provider gave this call.
    pub id: String,
    /// The name of the tool.
    pub name: String,
    /// A JSON object, as the model wrote it. A blank string is read as `{}`.
    pub arguments: String,
}

/// The result of a call, for the model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ToolOutput {
    /// The result, or the error message if `is_error` is set.
    pub content: String,
    /// Whether the call failed or was denied.
    pub is_error: bool,
}

/// The error message of a call. It tells the model the cause, and how to correct the call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ToolExecutionError(pub String);

macro_rules! impl_from_message {
    ($($source:ty),+) => {$(
        impl From<$source> for ToolExecutionError {
            fn from(source: $source) -> Self {
                Self(source.to_string())
            }
        }
    )+};
}

impl_from_message!(String, &str, CommandError, WorkspaceFileError, PreviewError);

/// The context of one call in its turn.
#[derive(Debug)]
pub(crate) struct CallContext {
    /// The id that the provider gave the call.
    pub id: String,
    /// The turn's event sink.
    pub events: EventSink,
    /// The turn's permissions.
    pub permissions: Permissions,
    /// The limit on the size of the call's result.
    pub(super) max_output_bytes: usize,
    pub(super) redaction_mark_guard: Arc<RedactionMarkGuard>,
    /// Tracks tasks that outlive a dropped call. The turn waits for them before it ends.
    pub(super) tracker: TaskTracker,
    /// Cancelled when the turn ends, so that the tracked tasks stop.
    pub(super) cancellation: CancellationToken,
    /// The time at which the call times out, which its heartbeats report.
    pub(super) deadline: OnceLock<Timestamp>,
}

impl CallContext {
    /// Redacts `credential` in a result from the server that the host sends it to. The model must not receive it.
    pub(crate) fn redact_credential(&self, result: String, credential: &Secret) -> String {
        let redactor = Redactor::default();
        redactor.add_secret(credential);
        let Cow::Owned(redacted_result) = redactor.redact(&result) else { return result };
        self.redaction_mark_guard.enable_validation();
        redacted_result
    }

    /// Returns the limit on the body of a result: `max_output_bytes`, less a reserve for a trailing note.
    pub(super) fn get_max_body_bytes(&self) -> usize {
        const NOTE_BYTES: usize = 512;
        self.max_output_bytes.saturating_sub(NOTE_BYTES).max(self.max_output_bytes / 2)
    }

    /// Runs `task`, such as file I/O, on the blocking thread pool.
    pub(super) async fn run_blocking(
        &self,
        task: impl FnOnce() -> Result<String, ToolExecutionError> + Send + 'static,
    ) -> Result<String, ToolExecutionError> {
        self.tracker.spawn_blocking(task).await.map_err(|error| format!("The tool failed: {error}"))?
    }
}
