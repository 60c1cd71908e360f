//! The payload of each known event.

use crate::command::CommandResult;
use crate::json::Json;
use crate::protojson::{deserialize_integer, deserialize_optional_integer};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A chunk of the model's text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct MessageDelta {
    /// The text.
    pub delta: String,
}

/// A model request failed and will be sent again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ModelRetry {
    /// The number of the attempt that failed, from 1.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub attempt: u64,
    /// The delay before the next attempt.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub delay_ms: u64,
    /// What went wrong.
    pub reason: String,
    /// How many UTF-8 bytes at the end of the deltas so far belong to the failed attempt, and must be discarded.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub discarded_bytes: u64,
}

/// The conversation was shortened to fit the model's context window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ContextCompacted {
    /// Its estimated size before.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub tokens_before: u64,
    /// Its estimated size after.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub tokens_after: u64,
}

/// The turn is alive, and has had nothing else to report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    /// The seconds since it began.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub elapsed_seconds: u64,
}

/// What the agent is about to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Intent {
    /// The agent's description.
    pub intent: String,
}

/// How commands are confined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxSelected {
    /// The sandbox mechanism.
    pub backend: String,
    /// Whether the mechanism confines commands.
    pub is_real_isolation: bool,
    /// Why the mechanism was selected.
    pub reason: String,
}

/// A restriction that the sandbox cannot enforce.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct SandboxWarning {
    /// The kind of restriction.
    pub category: String,
    /// What a command can reach.
    pub message: String,
    /// The sandbox mechanism.
    pub backend: String,
}

/// The model called a tool. One `tool.result` or `tool.error` follows, unless the turn fails first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ToolCall {
    /// The tool call's id.
    pub call_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// Its arguments.
    pub arguments: Json,
}

/// A tool call succeeded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ToolResult {
    /// The tool call's id.
    pub call_id: String,
    /// The text that is returned to the model.
    pub content: String,
}

/// A tool call failed or was refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ToolError {
    /// The tool call's id.
    pub call_id: String,
    /// The text that is returned to the model.
    pub error_message: String,
}

/// A heartbeat: a tool is still running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ToolPending {
    /// The run's id.
    pub run_id: String,
    /// The tool call's id.
    pub tool_call_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// When it began.
    #[cfg_attr(feature = "schema", schemars(with = "crate::schema::TimestampSchema"))]
    pub started_at_utc: Timestamp,
    /// When it will be stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<crate::schema::TimestampSchema>"))]
    pub deadline_utc: Option<Timestamp>,
    /// The seconds since it began.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub elapsed_seconds: u64,
}

/// A tool call waits for a decision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ApprovalRequired {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// A prefix of the request's id, for display.
    pub display_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// The URL that the tool would fetch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The command that it would run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// All of its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<Json>,
    /// The agent's stated reason for the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intention: Option<String>,
    /// The prompt to show to the user.
    pub message: String,
}

/// A heartbeat: the decision is still awaited.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ApprovalPending {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// A prefix of the request's id, for display.
    pub display_id: String,
    /// The tool's name.
    pub tool_name: String,
}

/// An approval request was decided, or expired.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ApprovalResolved {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// The run's id.
    pub run_id: String,
    /// Whether the call is allowed.
    pub approved: bool,
    /// Whether the request expired before a decision arrived. Omitted when false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expired: bool,
}

/// A gated call was allowed by an earlier approval or by policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct AutoApproved {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// The URL that the tool fetches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

/// The agent waits for the user's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct QuestionAsked {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// The question.
    pub question: String,
}

/// A question was answered, or expired.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct QuestionAnswered {
    /// The request's id, which a decision or an answer refers to.
    pub request_id: String,
    /// The answer.
    pub answer: String,
    /// Whether no answer arrived before the timeout.
    pub timed_out: bool,
}

/// The host asks for a new MCP broker token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct McpTokenRefreshRequired {}

/// The agent's own assessment of its result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct RunOutcome {
    /// Whether it considers the task done.
    pub achieved: bool,
    /// Its justification.
    pub reason: String,
}

/// A call was denied, so the result may be incomplete. Sent once a turn.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct RunDegraded {
    /// The tool call's id.
    pub call_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// Why it was denied.
    pub reason: String,
    /// The id of the effective permission binding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permission_binding_id: Option<String>,
    /// Its version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permission_binding_version: Option<String>,
    /// Its issuer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permission_source: Option<String>,
    /// Its attempt.
    #[serde(default, deserialize_with = "deserialize_optional_integer", skip_serializing_if = "Option::is_none")]
    pub permission_attempt: Option<u64>,
}

/// What the turn cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// Tokens sent, cached ones included.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub input_tokens: u64,
    /// Tokens that the provider read from its cache.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub cached_input_tokens: u64,
    /// Tokens received.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub output_tokens: u64,
    /// Input and output together.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub total_tokens: u64,
    /// Present, and true, if the provider reported no usage for some request. The token counts then cover only the
    /// other requests, and a count of 0 means unknown.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tokens_unknown: bool,
    /// Copilot's billing units, in billionths.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub total_nano_aiu: u64,
    /// The model that answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_id: Option<String>,
    /// How long the turn took.
    #[serde(default, deserialize_with = "deserialize_integer")]
    pub duration_ms: u64,
    /// The time until the model's first output.
    #[serde(default, deserialize_with = "deserialize_optional_integer", skip_serializing_if = "Option::is_none")]
    pub time_to_first_token_ms: Option<u64>,
}

/// The last event of a turn that succeeded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct TurnEnd {
    /// Always `"0"`.
    pub turn_id: String,
    /// The result of a command turn. Other turns have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<CommandResult>,
}
