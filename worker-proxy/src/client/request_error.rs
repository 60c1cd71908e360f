//! Classifies the failure of one request to a host.

use crate::error::{Error, ErrorKind};
use codec::ErrorCode;
use http::StatusCode;
use serde_json::Value;
use std::error::Error as StdError;
use std::io;

const MAX_CODE_BYTES: usize = 64;
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Debug)]
pub(crate) enum HostRequestError {
    /// Nothing listens at the host's address.
    ConnectionRefused,
    /// The connection failed or timed out, and the request may or may not have arrived.
    Interrupted(String),
    /// A retry would not help.
    Fatal(Error),
}

impl From<Error> for HostRequestError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl HostRequestError {
    pub(crate) fn from_transport(error: &(dyn StdError + 'static)) -> Self {
        let mut cause = error;
        loop {
            let io_error = cause.downcast_ref::<io::Error>();
            if io_error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                return Self::ConnectionRefused;
            }
            if let Some(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)) = cause.downcast_ref() {
                let advice = "each side's ca.crt must sign the other's tls.crt, and the host's must name agent-host";
                let message = format!("TLS with the agent host failed ({cause}): {advice}");
                return Error::permanent(ErrorCode::TlsRejected, message).with_kind(ErrorKind::Refused).into();
            }
            // `io::Error::source` skips the error that it wraps.
            match io_error.and_then(io::Error::get_ref).map(|inner| inner as _).or_else(|| cause.source()) {
                Some(source) => cause = source,
                None => return Self::Interrupted(cause.to_string()),
            }
        }
    }

    /// Reclassifies the error of a reconnection to a running turn. A host that refuses it has lost the turn.
    pub(crate) fn reclassify_for_reconnect(self) -> Self {
        match self {
            // A certificate rotation may have reached only one side.
            Self::Fatal(error) if error.code == ErrorCode::TlsRejected => Self::Interrupted(error.message),
            Self::Fatal(error) if error.kind == ErrorKind::Refused => Error::host_gone(error).into(),
            error => error,
        }
    }

    /// Parses an error response: an A2A status, `{error, message}`, or a bare string.
    pub(crate) fn from_response(status: StatusCode, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let get_text = |pointer| json.pointer(pointer).and_then(Value::as_str);
        let code = get_text("/error/details/0/reason").or(get_text("/error")).or(get_text("/state"));
        let code = code
            .filter(|code| code.len() <= MAX_CODE_BYTES && !code.contains(' '))
            .map(str::to_ascii_lowercase)
            .map(ErrorCode::from);
        let body_text = String::from_utf8_lossy(body);
        let message = get_text("/error/message").or(get_text("/message")).or(json.as_str()).unwrap_or(body_text.trim());
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let code = match (code, status.as_u16()) {
            (Some(code @ (ErrorCode::HostSpent | ErrorCode::WrongPod | ErrorCode::NotConfigured)), _) => {
                return Error { code, ..Error::host_gone(message) }.into();
            }
            (Some(code @ ErrorCode::JournalGone), _) => {
                return Error::permanent(code, message).with_kind(ErrorKind::EventsLost).into();
            }
            // The request was truncated, or a proxy responded instead of the host.
            (_, 408) | (None, 502..=504) => return Self::Interrupted(format!("HTTP {status}: {message}")),
            (Some(code), _) => code,
            (None, 400) if json.is_string() => ErrorCode::InvalidConfiguration,
            (None, 409) if json.is_string() => ErrorCode::AlreadyConfigured,
            (None, _) => ErrorCode::AgentHostRefused,
        };
        let retryable = json["retryable"].as_bool().unwrap_or_else(|| {
            matches!(code, ErrorCode::AlreadyConfigured | ErrorCode::ContextBusy)
                || status.is_server_error()
                || status == 429
        });
        let message = if message.is_empty() { format!("the agent host answered {status}") } else { message.into() };
        Error { kind: ErrorKind::Refused, code, message, retryable }.into()
    }
}
