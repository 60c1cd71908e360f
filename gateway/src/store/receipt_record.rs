//! The stored record of a call to a partner.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use worker_proxy::engine::sql::RunUuid;

use crate::name::Name;

/// The record of one call. It is written before the call and completed after it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Receipt {
    pub run: RunUuid,
    pub call_id: String,
    pub connection: Name,
    pub card_hash: String,
    /// The [`hash_tool_call`](super::hash_tool_call) of the tool call.
    pub request_hash: String,
    pub response_hash: Option<String>,
    pub remote_task: Option<String>,
    pub remote_context: Option<String>,
    pub started_at: Timestamp,
    pub finished_at: Option<Timestamp>,
    pub outcome: CallOutcome,
    /// The tool result for the model, which a repeated call returns again.
    pub result: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum CallOutcome {
    /// The partner may or may not have acted.
    Unknown,
    Completed,
    InputRequired,
    Failed,
    Cancelled,
}

impl Receipt {
    /// The id of the partner's task, if its outcome is not yet known.
    pub(crate) fn get_pending_task_id(&self) -> Option<&str> {
        self.remote_task.as_deref().filter(|_| self.outcome == CallOutcome::Unknown)
    }
}
