//! The errors that the gateway returns to callers.

use std::time::Duration;

use codec::a2a::{self, ErrorKind};
use worker_proxy::engine::sql::StoreError;

use crate::identity::TokenError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error(transparent)]
    Protocol(#[from] a2a::Error),
    /// An invalid JSON-RPC envelope, with its JSON-RPC error code.
    #[error("{message}")]
    JsonRpc { code: i32, message: String },
    #[error("send a token as `Authorization: Bearer ...`")]
    MissingToken,
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("the token lacks the scope {0}")]
    MissingScope(&'static str),
    /// Also returned for an unpublished agent and for another tenant's, so that neither can be discovered.
    #[error("there is no such agent or route")]
    NotFound,
    /// Also returned for another caller's task.
    #[error("there is no such task")]
    TaskNotFound,
    #[error("the tenant has reached its limit of {limit}")]
    LimitExceeded { limit: String, retry_after: Duration },
    #[error("the gateway cannot use its database; try again")]
    Store(#[from] StoreError),
}

impl ApiError {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        a2a::Error::new(kind, message).into()
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        a2a::Error::invalid(message.to_string()).into()
    }

    /// The HTTP status, reason and message of the response.
    pub(crate) fn to_wire(&self) -> a2a::Error {
        let build_custom_error = |status, reason| a2a::Error::custom(status, reason, self.to_string());
        match self {
            Self::Protocol(error) => error.clone(),
            Self::JsonRpc { message, .. } => a2a::Error::invalid(message),
            Self::MissingToken | Self::Token(TokenError::Invalid(_)) => build_custom_error(401, "UNAUTHENTICATED"),
            Self::MissingScope(_) => build_custom_error(403, "INSUFFICIENT_SCOPE"),
            Self::NotFound => build_custom_error(404, "NOT_FOUND"),
            Self::TaskNotFound => a2a::Error::new(ErrorKind::TaskNotFound, self.to_string()),
            Self::LimitExceeded { .. } => build_custom_error(429, "TENANT_LIMIT"),
            Self::Token(TokenError::KeysUnavailable) | Self::Store(_) => build_custom_error(503, "UNAVAILABLE"),
        }
    }
}
