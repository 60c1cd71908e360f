//! RunEvents: what a turn reports as it runs.

mod decode;
mod payload;
#[cfg(feature = "schema")]
mod schema;

pub use payload::*;

use crate::failure::Failure;
use crate::json::Json;
use serde::ser::{Serialize, SerializeStruct, Serializer};
use serde::{Deserialize, Deserializer};

/// An event, with its sequence number in the turn.
#[derive(Clone, Debug, PartialEq)]
pub struct RunEvent {
    /// From 1, with no gaps.
    pub sequence: u64,
    /// What happened.
    pub event: Event,
}

impl Serialize for RunEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut envelope = serializer.serialize_struct("RunEvent", 3)?;
        envelope.serialize_field("sequence", &self.sequence)?;
        envelope.serialize_field("type", self.event.kind())?;
        envelope.serialize_field("payload", &self.event)?;
        envelope.end()
    }
}

macro_rules! events {
    ($($kind:literal => $variant:ident($payload:ty),)+) => {
        /// What happened. It serializes as the bare payload.
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        pub enum Event {
            $(#[doc = concat!("`", $kind, "`")] $variant($payload),)+
            /// A type that this version does not know, passed through unchanged.
            Other(OtherEvent),
        }

        impl Event {
            /// The `type` on the wire.
            pub fn kind(&self) -> &str {
                match self {
                    $(Self::$variant(_) => $kind,)+
                    Self::Other(other) => &other.kind,
                }
            }

            /// Reads the payload of an event of this type.
            pub fn from_payload<'de, D: Deserializer<'de>>(kind: &str, payload: D) -> Result<Self, D::Error> {
                match kind {
                    $($kind => <$payload>::deserialize(payload).map(Self::$variant),)+
                    _ => Ok(Self::Other(OtherEvent { kind: kind.into(), payload: Json::deserialize(payload)? })),
                }
            }
        }

        /// Each known type, with the schema of its payload.
        #[cfg(feature = "schema")]
        fn generate_payload_schemas(generator: &mut schemars::SchemaGenerator) -> Vec<(&'static str, schemars::Schema)> {
            vec![$(($kind, generator.subschema_for::<$payload>())),+]
        }

        $(impl From<$payload> for Event {
            fn from(payload: $payload) -> Self {
                Self::$variant(payload)
            }
        })+
    };
}

events! {
    "agent.message.delta" => MessageDelta(MessageDelta),
    "model.retry" => ModelRetry(ModelRetry),
    "agent.context.compacted" => ContextCompacted(ContextCompacted),
    "agent.heartbeat" => Heartbeat(Heartbeat),
    "agent.intent" => Intent(Intent),
    "sandbox.selected" => SandboxSelected(SandboxSelected),
    "sandbox.warning" => SandboxWarning(SandboxWarning),
    "tool.call" => ToolCall(ToolCall),
    "tool.result" => ToolResult(ToolResult),
    "tool.error" => ToolError(ToolError),
    "tool.execution_pending" => ToolPending(ToolPending),
    "tool.approval_required" => ApprovalRequired(ApprovalRequired),
    "tool.approval_pending" => ApprovalPending(ApprovalPending),
    "tool.approval_resolved" => ApprovalResolved(ApprovalResolved),
    "tool.auto_approved" => AutoApproved(AutoApproved),
    "agent.question_asked" => QuestionAsked(QuestionAsked),
    "agent.question_answered" => QuestionAnswered(QuestionAnswered),
    "mcp.broker_token.refresh_required" => McpTokenRefreshRequired(McpTokenRefreshRequired),
    "run.outcome" => RunOutcome(RunOutcome),
    "run.degraded" => RunDegraded(RunDegraded),
    "agent.turn.usage" => Usage(Usage),
    "agent.turn.end" => TurnEnd(TurnEnd),
    "run.failed" => RunFailed(Failure),
}

impl Event {
    /// Whether the event only shows that the turn is alive.
    pub fn is_heartbeat(&self) -> bool {
        matches!(self, Self::Heartbeat(_) | Self::ToolPending(_) | Self::ApprovalPending(_))
    }
}

/// An event of an unknown type.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(transparent)]
pub struct OtherEvent {
    /// Its `type`.
    #[serde(skip)]
    pub kind: String,
    /// Its payload, unparsed.
    pub payload: Json,
}
