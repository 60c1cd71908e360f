//! The bodies of the routes that control a running turn.

use crate::event::{ApprovalRequired, QuestionAsked};
use crate::secret::Secret;
use crate::string_enum::string_enum;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

string_enum! {
    /// Which calls an approval applies to.
    #[derive(Default)]
    pub enum ApprovalScope {
        /// This call.
        #[default]
        Once = "once",
        /// This tool with this target, for the rest of the run.
        Run = "run",
        /// This tool with any target, for the rest of the run.
        Tool = "tool",
        /// As `tool` on this pod. The worker must persist it for later runs.
        Always = "always",
    }
}

fn deserialize_scope<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ApprovalScope, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|scope| scope.trim().parse().ok()).unwrap_or_default())
}

/// The body of `POST /tool-approvals` and `POST /tool-denials`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct DecisionRequest {
    /// If given, it must name the host's run.
    pub run_id: Option<String>,
    /// From `tool.approval_required`.
    pub request_id: String,
    /// An unknown scope is read as `once`.
    #[serde(default, deserialize_with = "deserialize_scope")]
    pub scope: ApprovalScope,
    /// Makes a wider scope provisional, until it is finalized or rolled back under this name.
    pub scope_grant_id: Option<String>,
    /// When a provisional scope expires.
    #[cfg_attr(feature = "schema", schemars(with = "Option<crate::schema::TimestampSchema>"))]
    pub scope_expires_at: Option<Timestamp>,
}

/// The body of `POST /tool-approvals/{id}/finalize` and `/rollback`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ScopeRequest {
    /// If given, it must name the host's run.
    pub run_id: Option<String>,
    /// The provisional scope.
    pub scope_grant_id: String,
}

string_enum! {
    /// The state of an approval request or a question.
    pub enum DecisionState {
        /// No decision has arrived yet.
        Pending = "pending",
        /// The tool call is allowed.
        Approved = "approved",
        /// The tool call is denied.
        Denied = "denied",
        /// The question was answered.
        Answered = "answered",
        /// No decision arrived before the timeout, or the turn ended.
        Expired = "expired",
        /// The host made no such request.
        Unknown = "unknown",
        /// The decision names another run.
        RunMismatch = "run_mismatch",
        /// The provisional scope is now permanent.
        Finalized = "finalized",
        /// The provisional scope is revoked.
        RolledBack = "rolled_back",
        /// The host has no such provisional scope.
        ScopeNotFound = "scope_not_found",
    }
}

/// The reply of the approval routes and of `POST /question-answers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct DecisionReply {
    /// Whether the request is no longer pending.
    pub resolved: bool,
    /// Whether this call resolved it. A repeated decision changes nothing.
    pub applied: bool,
    /// The request's current state.
    pub state: DecisionState,
    /// The tool that was gated.
    pub tool_name: Option<String>,
    /// The URL that the tool would fetch.
    pub url: Option<String>,
    /// The provisional scope, if the approval made one.
    pub scope_grant_id: Option<String>,
}

/// The body of `POST /question-answers`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct AnswerRequest {
    /// From `agent.question_asked`.
    pub request_id: String,
    /// The answer. Null tells the agent that no user is available.
    pub answer: Option<String>,
}

/// The reply of `GET /pending-requests`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PendingRequests {
    /// Calls that wait for a decision.
    pub approvals: Vec<ApprovalRequired>,
    /// Questions that wait for an answer.
    pub questions: Vec<QuestionAsked>,
}

/// The body of `POST /configure/mcp-token`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct McpTokenRenewal {
    /// The new token.
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub mcp_broker_token: Secret,
}
