//! A2A errors, and their body in the HTTP+JSON binding.

use serde_json::{Value, json};
use std::borrow::Cow;

/// The errors that the specification names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    TaskNotFound,
    TaskNotCancelable,
    PushNotificationNotSupported,
    UnsupportedOperation,
    ContentTypeNotSupported,
    InvalidAgentResponse,
    ExtendedAgentCardNotConfigured,
    ExtensionSupportRequired,
    VersionNotSupported,
    InvalidParams,
    Internal,
}

impl ErrorKind {
    /// HTTP status, `google.rpc.Code`, `ErrorInfo` reason and JSON-RPC code.
    fn get_wire_codes(self) -> (u16, &'static str, &'static str, i32) {
        const FAILED_PRECONDITION: &str = "FAILED_PRECONDITION";
        match self {
            Self::TaskNotFound => (404, "NOT_FOUND", "TASK_NOT_FOUND", -32001),
            Self::TaskNotCancelable => (400, FAILED_PRECONDITION, "TASK_NOT_CANCELABLE", -32002),
            Self::PushNotificationNotSupported => (400, FAILED_PRECONDITION, "PUSH_NOTIFICATION_NOT_SUPPORTED", -32003),
            Self::UnsupportedOperation => (400, FAILED_PRECONDITION, "UNSUPPORTED_OPERATION", -32004),
            Self::ContentTypeNotSupported => (400, "INVALID_ARGUMENT", "CONTENT_TYPE_NOT_SUPPORTED", -32005),
            Self::InvalidAgentResponse => (500, "INTERNAL", "INVALID_AGENT_RESPONSE", -32006),
            Self::ExtendedAgentCardNotConfigured => {
                (400, FAILED_PRECONDITION, "EXTENDED_AGENT_CARD_NOT_CONFIGURED", -32007)
            }
            Self::ExtensionSupportRequired => (400, FAILED_PRECONDITION, "EXTENSION_SUPPORT_REQUIRED", -32008),
            Self::VersionNotSupported => (400, FAILED_PRECONDITION, "VERSION_NOT_SUPPORTED", -32009),
            Self::InvalidParams => (400, "INVALID_ARGUMENT", "INVALID_PARAMS", -32602),
            Self::Internal => (500, "INTERNAL", "INTERNAL", -32603),
        }
    }
}

/// An error as an A2A caller sees it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The HTTP status.
    pub status: u16,
    /// The `ErrorInfo` reason, in upper snake case.
    pub reason: Cow<'static, str>,
    pub message: String,
    /// `None` for an error that the A2A specification does not define.
    pub kind: Option<ErrorKind>,
}

impl Error {
    /// An error that the specification names.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (status, _, reason, _) = kind.get_wire_codes();
        Self { status, reason: reason.into(), message: message.into(), kind: Some(kind) }
    }

    /// A request that is malformed.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidParams, message)
    }

    /// An error that the specification leaves to the server.
    pub fn custom(status: u16, reason: impl Into<Cow<'static, str>>, message: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), message: message.into(), kind: None }
    }

    /// The code in the JSON-RPC binding.
    pub fn get_json_rpc_code(&self) -> i32 {
        self.kind.map_or(-32000, |kind| kind.get_wire_codes().3)
    }

    /// The `details` of the HTTP+JSON binding, which are the `data` of the JSON-RPC one.
    pub fn build_details(&self) -> Value {
        let domain = if self.kind.is_some() { "a2a-protocol.org" } else { "turnbridge" };
        json!([{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": self.reason, "domain": domain}])
    }

    /// The body in the HTTP+JSON binding: a `google.rpc.Status`.
    pub fn to_status_json(&self) -> Value {
        let status = match (self.kind, self.status) {
            (Some(kind), _) => kind.get_wire_codes().1,
            (None, 401) => "UNAUTHENTICATED",
            (None, 403) => "PERMISSION_DENIED",
            (None, 404 | 410) => "NOT_FOUND",
            (None, 408) => "DEADLINE_EXCEEDED",
            (None, 409) => "ABORTED",
            (None, 413 | 429) => "RESOURCE_EXHAUSTED",
            (None, 503) => "UNAVAILABLE",
            (None, 500..) => "INTERNAL",
            (None, _) => "FAILED_PRECONDITION",
        };
        json!({"error": {"code": self.status, "status": status, "message": self.message, "details": self.build_details()}})
    }
}
