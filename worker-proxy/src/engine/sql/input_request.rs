//! The approval requests and questions that a run waits on, and the limits on what they store.

use codec::event::{ApprovalRequired, QuestionAsked};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The longest id from a caller or a host that is stored.
pub const MAX_ID_BYTES: usize = 256;
/// Well below the JSON parser's limit, so that a value can be read back from inside the record that stores it.
pub const MAX_JSON_DEPTH: usize = 64;

/// Input that a turn needs from a user.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputRequest {
    /// Unique within the run, and not empty.
    pub id: String,
    /// The approval request or the question.
    #[serde(flatten)]
    pub kind: InputRequestKind,
}

/// The kinds of [`InputRequest`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum InputRequestKind {
    /// Permission to call a tool.
    Approval {
        /// The tool's name.
        tool: String,
        /// What the call would do. Only approvers may see it.
        detail: Value,
    },
    /// An answer.
    Question {
        /// The question's text.
        question: String,
    },
}

impl InputRequest {
    pub(super) fn count_bytes(&self) -> usize {
        match &self.kind {
            InputRequestKind::Approval { tool, detail } => tool.len() + detail.to_string().len(),
            InputRequestKind::Question { question } => question.len(),
        }
    }
}

impl From<ApprovalRequired> for InputRequest {
    fn from(event: ApprovalRequired) -> Self {
        let arguments = event.arguments.map(|arguments| parse_json_or_text(arguments.get()));
        let mut detail =
            json!({"url": event.url, "command": event.command, "arguments": arguments, "intention": event.intention});
        detail.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        Self { id: event.request_id, kind: InputRequestKind::Approval { tool: event.tool_name, detail } }
    }
}

impl From<QuestionAsked> for InputRequest {
    fn from(event: QuestionAsked) -> Self {
        Self { id: event.request_id, kind: InputRequestKind::Question { question: event.question } }
    }
}

/// Returns whether the untrusted `id` is safe to store, index and log.
pub fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains(char::is_control)
}

/// Returns the nesting depth of `value`, which is 1 for a scalar.
pub fn measure_json_depth(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(measure_json_depth).max().unwrap_or(0),
        Value::Object(fields) => fields.values().map(measure_json_depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Parses `json` from a host. Text that is malformed or deeper than [`MAX_JSON_DEPTH`] becomes a JSON string.
pub fn parse_json_or_text(json: &str) -> Value {
    let value = serde_json::from_str(json).ok().filter(|value| measure_json_depth(value) <= MAX_JSON_DEPTH);
    value.unwrap_or_else(|| json.into())
}
