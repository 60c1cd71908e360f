//! The errors of a model request, with their failure codes and advice for the user.

use std::time::Duration;

use codec::{ErrorCode, Failure};

use crate::redact::Redactor;
use crate::truncate::truncate_middle;

const MAX_DETAIL_BYTES: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProviderErrorKind {
    Unreachable,
    UntrustedCertificate,
    EndpointNotFound,
    Redirected,
    Unauthorized,
    ModelNotFound,
    QuotaExhausted,
    RateLimited,
    Unavailable,
    StreamDropped,
    StreamStalled,
    InvalidResponse,
    ContextExceeded,
    TooManyTools,
    ToolsUnsupported,
    InvalidToolCalls,
    OutputLimit,
    ContentFiltered,
    UnknownFinishReason,
    RequestRejected,
}

/// The user-facing texts of a [`ProviderErrorKind`].
struct ErrorDescription {
    code: ErrorCode,
    summary: &'static str,
    advice: &'static str,
}

impl ProviderErrorKind {
    /// Whether the same request may succeed when it is retried.
    pub fn is_transient(self) -> bool {
        use ProviderErrorKind::*;
        matches!(self, Unreachable | RateLimited | Unavailable | StreamDropped | StreamStalled | InvalidResponse)
    }

    fn get_description(self) -> ErrorDescription {
        const TRY_LATER: &str = "Try again later.";
        let (code, summary, advice) = match self {
            Self::Unreachable => (
                ErrorCode::ModelProviderUnreachable,
                "The model provider cannot be reached",
                "Check the base URL, that the server is running, and the proxy and egress rules.",
            ),
            Self::UntrustedCertificate => (
                ErrorCode::ModelProviderUntrusted,
                "The model provider's TLS certificate is not trusted",
                "For a private CA, give the host its certificate in AGENT_HOST_PROVIDER_CA_FILE.",
            ),
            Self::EndpointNotFound => (
                ErrorCode::ModelEndpointNotFound,
                "There is no streaming model API at this address",
                "Check that the base URL ends with the API's version, usually /v1, and the provider type and wire API.",
            ),
            Self::Redirected => (
                ErrorCode::ModelEndpointRedirected,
                "The model provider redirected the request",
                "A key never follows a redirect: if you trust the new address, make it the base URL.",
            ),
            Self::Unauthorized => (
                ErrorCode::ModelAuthRejected,
                "The model provider rejected the API key",
                "Check that the key is set, is for this provider and may use this model.",
            ),
            Self::ModelNotFound => (
                ErrorCode::ModelNotFound,
                "The model provider does not serve the model",
                "Check the model's name, which on Azure is the deployment's name.",
            ),
            Self::QuotaExhausted => (
                ErrorCode::ModelQuotaExhausted,
                "The account's quota or credit is exhausted",
                "Check its plan and billing.",
            ),
            Self::RateLimited => (
                ErrorCode::ModelRateLimited,
                "The model provider is limiting the rate of requests",
                "Try again later, or run fewer turns at once.",
            ),
            Self::Unavailable => {
                (ErrorCode::ModelProviderUnavailable, "The model provider is overloaded or failing", TRY_LATER)
            }
            Self::StreamDropped => (ErrorCode::ModelStreamDropped, "The model's reply was cut off", TRY_LATER),
            Self::StreamStalled => (
                ErrorCode::ModelStreamStalled,
                "The model made no progress",
                "Try again, or raise AGENT_HOST_PROVIDER_STALL_SECONDS for a model that thinks for longer.",
            ),
            Self::InvalidResponse => (
                ErrorCode::ModelResponseInvalid,
                "The model's reply is invalid",
                "Check that the provider type and the wire API match the server.",
            ),
            Self::ContextExceeded => (
                ErrorCode::ModelContextExceeded,
                "The request does not fit the model's context window",
                "Shorten the task or its prompt context, or use a model with a larger window.",
            ),
            Self::TooManyTools => (
                ErrorCode::ModelTooManyTools,
                "The turn has more tools than the model provider accepts",
                "Have the MCP broker list fewer, allow the turn fewer operations, or use another provider.",
            ),
            Self::ToolsUnsupported => (
                ErrorCode::ModelToolsUnsupported,
                "The model does not support tool calling on this API",
                "Use a model or wire API that supports tool calling, or enable it on the server.",
            ),
            Self::InvalidToolCalls => (
                ErrorCode::ModelToolCallsInvalid,
                "The model's tool calls are malformed",
                "Run the turn again, or use a more capable model.",
            ),
            Self::OutputLimit => (
                ErrorCode::ModelOutputLimit,
                "The model's reply is too long",
                "Ask for less at a time, or raise AGENT_HOST_MAX_OUTPUT_TOKENS.",
            ),
            Self::ContentFiltered => {
                (ErrorCode::ModelContentFiltered, "The model or its content filter refused", "Reword the task.")
            }
            Self::UnknownFinishReason => (
                ErrorCode::ModelFinishReasonUnknown,
                "The model's reply may be incomplete",
                "Look up this finish reason in the provider's documentation.",
            ),
            Self::RequestRejected => (
                ErrorCode::ModelRequestRejected,
                "The model provider rejected the request",
                "Check that the model supports streaming and tools on this API.",
            ),
        };
        ErrorDescription { code, summary, advice }
    }
}

#[derive(Debug)]
pub(crate) struct ProviderError {
    pub kind: ProviderErrorKind,
    /// Not redacted: it often holds the provider's message, which may quote the key.
    pub detail: String,
    /// The request parameter that the provider rejected, if it named one.
    pub parameter: Option<String>,
    /// The retry delay that the provider requested.
    pub retry_after: Option<Duration>,
}

impl ProviderError {
    pub fn new(kind: ProviderErrorKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into(), parameter: None, retry_after: None }
    }

    /// Whether this is a permanent error whose detail contains `lowercase_term`.
    pub fn is_rejection_of(&self, lowercase_term: &str) -> bool {
        !self.kind.is_transient() && self.detail.to_ascii_lowercase().contains(lowercase_term)
    }

    /// One redacted line. `target` names the model and the URL of the request.
    pub fn format_summary(&self, target: &str, redactor: &Redactor) -> String {
        let detail = redactor.redact(&self.detail);
        let detail = truncate_middle(&detail, MAX_DETAIL_BYTES);
        let words: Vec<_> =
            detail.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
        let delay = self.retry_after.map(|delay| delay.as_secs()).filter(|seconds| *seconds > 0);
        let delay = delay.map(|seconds| format!(" (retry after {seconds} s)")).unwrap_or_default();
        let summary = self.kind.get_description().summary;
        format!("{summary} ({target}): {}{delay}.", words.join(" ").trim_end_matches('.'))
    }

    pub fn into_failure(self, target: &str, redactor: &Redactor) -> Failure {
        let ErrorDescription { code, advice, .. } = self.kind.get_description();
        let message = format!("{} {advice}", self.format_summary(target, redactor));
        Failure { code, message, retryable: self.kind.is_transient() }
    }
}
