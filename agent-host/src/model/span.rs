//! The trace span and the metrics of one model request.

use codec::configure::ProviderType;
use telemetry::{TraceParent, TraceSpan, metrics};
use tokio::time::Instant;

use super::error::ProviderErrorKind;
use super::usage::TokenCounts;
use crate::redact::Redactor;

/// If dropped without a result, as on cancellation, it ends the span and records no metric.
pub(crate) struct RequestSpan {
    span: TraceSpan,
    started_at: Instant,
}

impl RequestSpan {
    pub fn for_provider(provider: ProviderType, model: &str) -> Self {
        let provider_name = match provider {
            ProviderType::Azure => "azure.ai.openai",
            ProviderType::OpenAi | ProviderType::Anthropic => provider.as_str(),
        };
        Self::new(provider_name, model)
    }

    pub fn new(provider_name: &str, model: &str) -> Self {
        Self { span: TraceSpan::for_chat(provider_name, model), started_at: Instant::now() }
    }

    pub fn get_trace_parent(&self) -> TraceParent {
        self.span.to_trace_parent()
    }

    pub fn record_success(self, tokens: TokenCounts, model: Option<&str>, redactor: &Redactor) {
        if tokens.is_reported() {
            self.span.set_tokens(tokens.input, tokens.cached, tokens.output);
        }
        model.inspect(|model| self.span.set_attribute("gen_ai.response.model", &redactor.redact(model)));
        metrics::MODEL_REQUESTS.increment("ok");
        metrics::MODEL_REQUEST_DURATION.record(self.started_at.elapsed());
    }

    pub fn record_error(self, kind: ProviderErrorKind) {
        self.span.set_error(format!("{kind:?}"));
        metrics::MODEL_REQUESTS.increment("error");
    }
}
