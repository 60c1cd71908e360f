//! Every span, named by OpenTelemetry's GenAI conventions, and the `traceparent` that joins them across programs.
//!
//! Spans carry ids, names, counts and codes. None takes a prompt, an argument, a result or an error's message.

use std::collections::HashMap;
use std::fmt::{Debug, Display};

use http::{HeaderMap, HeaderValue};
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::instrument::Instrumented;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The `tracing` target of every [`TraceSpan`].
pub(crate) const TRACE_TARGET: &str = "turnbridge_trace";
const TRACEPARENT_HEADER: &str = "traceparent";
/// The maximum length of an attribute value. Model and tool names are untrusted input.
const MAX_VALUE_BYTES: usize = 256;

/// A parent span, as in the W3C `traceparent` header. `tracestate` and baggage are neither read nor propagated.
#[derive(Clone, Debug, Default)]
pub struct TraceParent(Context);

impl TraceParent {
    /// The context of the current [`TraceSpan`].
    pub fn current() -> Self {
        Self(Context::current())
    }

    /// Parses a header value. If `text` is missing or malformed, the result is empty, and a new trace begins.
    pub fn parse(text: Option<&str>) -> Self {
        let Some(text) = text else { return Self::default() };
        let carrier = HashMap::from([(TRACEPARENT_HEADER.to_owned(), text.to_owned())]);
        Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier))
    }

    /// The parent in a request's `headers`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        Self::parse(headers.get(TRACEPARENT_HEADER).and_then(|value| value.to_str().ok()))
    }

    /// The header's value, unless the context is empty.
    pub fn to_header_value(&self) -> Option<String> {
        let mut carrier = self.0.has_active_span().then(HashMap::new)?;
        TraceContextPropagator::new().inject_context(&self.0, &mut carrier);
        carrier.remove(TRACEPARENT_HEADER)
    }

    /// Sets `traceparent` in a request's `headers`.
    pub fn inject_into(&self, headers: &mut HeaderMap) {
        if let Some(value) = self.to_header_value().and_then(|text| HeaderValue::try_from(text).ok()) {
            headers.insert(TRACEPARENT_HEADER, value);
        }
    }

    /// The trace's id, for the log.
    pub fn get_trace_id(&self) -> Option<String> {
        let span = self.0.span();
        span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
    }

    /// Calls `create_spans`, whose spans become children of this parent.
    pub fn in_scope<T>(self, create_spans: impl FnOnce() -> T) -> T {
        let _context_guard = self.0.attach();
        create_spans()
    }
}

/// A span of a trace. It is a child of the span that was current at its creation, and ends when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct TraceSpan(Span);

/// The fields are not evaluated unless traces are on.
macro_rules! create_span {
    ($kind:literal, $name:literal $(, $($fields:tt)*)?) => {
        // No `tracing` parent, which would be kept open, and so unexported, for as long as its children.
        TraceSpan::with_current_parent(tracing::info_span!(target: TRACE_TARGET, parent: None, $name, otel.kind = $kind $(, $($fields)*)?))
    };
}

impl TraceSpan {
    /// Creates the span of the `worker-proxy` subcommand `name`.
    pub fn for_command(name: &str) -> Self {
        create_span!("internal", "command", otel.name = format!("worker-proxy {name}"))
    }

    /// Creates the span of an A2A request to the gateway, which ends when the response starts.
    pub fn for_gateway_call(agent: &dyn Display, method: &dyn Debug) -> Self {
        create_span!("server", "call", otel.name = ?method, gen_ai.agent.name = %agent)
    }

    /// Creates the span of one gateway's execution of a run.
    pub fn for_gateway_run(agent: &dyn Display, run_id: &dyn Display) -> Self {
        create_span!("internal", "run", gen_ai.agent.name = %agent, turnbridge.run.id = %run_id)
    }

    /// Creates the span of a worker's acquisition of a configured host.
    pub fn for_claim(run_id: &str) -> Self {
        create_span!("client", "claim", turnbridge.run.id = run_id)
    }

    /// Creates the span of a host's `POST /configure` handler.
    pub fn for_configure(run_id: &str) -> Self {
        create_span!("server", "configure", turnbridge.run.id = run_id)
    }

    /// Creates the worker's client span of a turn.
    pub fn for_remote_turn(run_id: &str, task_id: impl Display, context_id: &str) -> Self {
        create_span!("client", "invoke_agent", turnbridge.task.id = %task_id).with_turn_attributes(run_id, context_id)
    }

    /// Creates the host's span of a turn.
    pub fn for_turn(run_id: &str, task_id: impl Display, context_id: &str) -> Self {
        create_span!("internal", "invoke_agent", turnbridge.task.id = %task_id).with_turn_attributes(run_id, context_id)
    }

    fn with_turn_attributes(self, run_id: &str, context_id: &str) -> Self {
        self.set_attribute("gen_ai.operation.name", "invoke_agent");
        self.set_attribute("gen_ai.provider.name", "turnbridge");
        self.set_attribute("gen_ai.conversation.id", context_id);
        self.set_attribute("turnbridge.run.id", run_id);
        self
    }

    /// Creates the span of one model request.
    pub fn for_chat(provider: &str, model: &str) -> Self {
        create_span!(
            "client",
            "chat",
            otel.name = format!("chat {}", truncate_value(model)).trim_end(),
            gen_ai.operation.name = "chat",
            gen_ai.provider.name = provider,
            gen_ai.request.model = Some(truncate_value(model)).filter(|model| !model.is_empty()),
        )
    }

    /// Creates the span of one tool call, including the wait for approval.
    pub fn for_tool(name: &str) -> Self {
        create_span!(
            "internal",
            "execute_tool",
            otel.name = format!("execute_tool {}", truncate_value(name)),
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = truncate_value(name),
        )
    }

    fn with_current_parent(span: Span) -> Self {
        if !span.is_disabled() {
            // It fails only in a program that exports no traces.
            let _ = span.set_parent(Context::current());
        }
        Self(span)
    }

    /// Makes this the current span while `future` is polled.
    pub fn run_in_span<F: Future>(&self, future: F) -> Instrumented<F> {
        future.instrument(self.0.clone())
    }

    /// This span, as the parent of others.
    pub fn to_trace_parent(&self) -> TraceParent {
        TraceParent(self.0.context())
    }

    /// Adds an attribute.
    pub fn set_attribute(&self, key: &'static str, value: &str) {
        if !self.0.is_disabled() {
            self.0.set_attribute(key, truncate_value(value).to_owned());
        }
    }

    /// Adds the model's token counts. `input_tokens` includes `cached_tokens`.
    pub fn set_tokens(&self, input_tokens: u64, cached_tokens: u64, output_tokens: u64) {
        for (key, count) in [
            ("gen_ai.usage.input_tokens", input_tokens),
            ("gen_ai.usage.cache_read.input_tokens", cached_tokens),
            ("gen_ai.usage.output_tokens", output_tokens),
        ] {
            self.0.set_attribute(key, i64::try_from(count).unwrap_or(i64::MAX));
        }
    }

    /// Sets the span's status to error, and `error.type` to `code`.
    pub fn set_error(&self, code: impl AsRef<str>) {
        self.set_attribute("error.type", code.as_ref());
        self.0.set_status(Status::error(""));
    }
}

impl Drop for TraceSpan {
    fn drop(&mut self) {
        // The exporter uses a span's last exit as its end time.
        self.0.in_scope(|| ());
    }
}

fn truncate_value(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_VALUE_BYTES)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_propagated() {
        let valid_header = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(
            TraceParent::parse(Some(valid_header)).in_scope(TraceParent::current).to_header_value().as_deref(),
            Some(valid_header)
        );
        let zero_trace_id_header = "00-00000000000000000000000000000000-b7ad6b7169203331-01";
        for invalid_header in [
            "",
            "00",
            "é-é-é-é",
            zero_trace_id_header,
            &valid_header.replace("00-", "ff-"),
            &valid_header.replace('c', "x"),
        ] {
            assert_eq!(TraceParent::parse(Some(invalid_header)).to_header_value(), None, "{invalid_header}");
        }
    }

    #[test]
    fn without_an_exporter_a_span_is_disabled() {
        let (span, mut headers) = (TraceSpan::for_chat("openai", "m"), HeaderMap::new());
        span.to_trace_parent().inject_into(&mut headers);
        assert!(span.0.is_disabled() && headers.is_empty());
    }
}
