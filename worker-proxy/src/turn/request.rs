//! A turn's input, and the handle that identifies the turn.

use codec::{HistoryEntry, RunId, TurnCommand};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One turn's input. It has a new `messageId`; a clone has the same, and so is the same turn.
#[derive(Clone, Debug, PartialEq)]
pub struct TurnRequest {
    pub(super) message_id: String,
    pub(super) prompt: String,
    pub(super) is_revision: bool,
    pub(super) model: Option<String>,
    pub(super) history: Vec<HistoryEntry>,
    pub(super) command: Option<TurnCommand>,
}

impl TurnRequest {
    /// A task that starts a new conversation.
    pub fn new(prompt: impl Into<String>) -> Self {
        let message_id = uuid::Uuid::new_v4().simple().to_string();
        Self { message_id, prompt: prompt.into(), is_revision: false, model: None, history: Vec::new(), command: None }
    }

    /// A follow-up that continues the conversation.
    pub fn revision(prompt: impl Into<String>) -> Self {
        Self { is_revision: true, ..Self::new(prompt) }
    }

    /// Runs the shell command `script` in the sandbox, in place of the model, and kills it after `timeout`. The result
    /// is [`Outcome::command`](crate::Outcome::command): a nonzero exit code or a timeout does not fail the turn.
    pub fn command(script: impl Into<String>, timeout: Duration) -> Self {
        let timeout_ms = timeout.as_millis().clamp(1, u32::MAX.into()) as u64;
        Self { command: Some(TurnCommand { script: script.into(), timeout_ms }), ..Self::new("") }
    }

    /// Sets the turn's id, for example to that of a workflow step. One pod never runs the same id twice.
    #[must_use]
    pub fn with_message_id(self, message_id: impl Into<String>) -> Self {
        Self { message_id: message_id.into(), ..self }
    }

    /// Uses another model for this turn.
    #[must_use]
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Sets the earlier conversation, for a pod that does not have it. See [`crate::History`].
    #[must_use]
    pub fn with_history(self, history: Vec<HistoryEntry>) -> Self {
        Self { history, ..self }
    }

    /// The turn's `messageId`.
    pub fn message_id(&self) -> &str {
        &self.message_id
    }

    /// The task.
    pub fn prompt(&self) -> &str {
        &self.prompt
    }
}

impl<T: Into<String>> From<T> for TurnRequest {
    fn from(prompt: T) -> Self {
        Self::new(prompt)
    }
}

/// Identifies a turn, so that any worker can resume it. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnHandle {
    /// The run, for [`crate::Pool::attach`].
    pub run_id: RunId,
    /// The pod that has the turn.
    pub pod_uid: String,
    /// The turn's identity on that pod.
    pub message_id: String,
}
