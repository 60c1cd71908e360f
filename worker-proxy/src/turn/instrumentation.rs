//! The worker's log lines, metrics and trace span for a turn.

use super::request::TurnHandle;
use super::validator::Outcome;
use crate::error::{Error, ErrorKind};
use codec::event::Usage;
use codec::{Event, TaskId};
use std::time::Duration;
use telemetry::{TraceSpan, metrics};
use tokio::time::Instant;

/// Increments the turn counter on drop, with the outcome `detached` unless a result was recorded.
pub(super) struct TurnInstrumentation {
    span: TraceSpan,
    task_id: TaskId,
    started_at: Instant,
    outcome: &'static str,
}

impl TurnInstrumentation {
    pub(super) fn start(handle: &TurnHandle, context_id: &str) -> Self {
        let task_id = TaskId::from_message_id(&handle.message_id);
        let span = TraceSpan::for_remote_turn(handle.run_id.as_str(), task_id, context_id);
        metrics::OPEN_TURNS.add(1);
        Self { span, task_id, started_at: Instant::now(), outcome: "detached" }
    }

    /// Awaits the turn's first `request` in the span, so that the host's spans join this trace.
    pub(super) async fn trace_request<T>(
        mut self,
        handle: &TurnHandle,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<(Self, T), Error> {
        let response = self.span.run_in_span(request).await.inspect_err(|error| self.record_failure(handle, error))?;
        Ok((self, response))
    }

    pub(super) fn record_event(event: &Event) {
        match event {
            Event::ToolResult(_) => metrics::TOOL_CALLS.increment("ok"),
            Event::ToolError(_) => metrics::TOOL_CALLS.increment("error"),
            _ => {}
        }
    }

    pub(super) fn record_result(mut self, handle: &TurnHandle, result: &Result<Outcome, Error>) {
        match result {
            Ok(outcome) => self.record_success(&outcome.usage),
            Err(error) => self.record_failure(handle, error),
        }
    }

    fn record_success(&mut self, usage: &Usage) {
        self.outcome = "completed";
        let [input, cached, output] = [usage.input_tokens, usage.cached_input_tokens, usage.output_tokens];
        if !usage.tokens_unknown {
            self.span.set_tokens(input, cached, output);
        }
        for (kind, count) in [("input", input), ("cached", cached), ("output", output)] {
            metrics::TOKENS.add([kind.into()], count);
        }
        metrics::TURN_DURATION.record(self.started_at.elapsed());
        if let Some(millis) = usage.time_to_first_token_ms {
            metrics::FIRST_TOKEN_DURATION.record(Duration::from_millis(millis));
        }
    }

    fn record_failure(&mut self, TurnHandle { run_id, pod_uid, .. }: &TurnHandle, error: &Error) {
        self.outcome = match error.kind {
            ErrorKind::TurnFailed | ErrorKind::Detached | ErrorKind::Worker => "failed",
            ErrorKind::Cancelled => "cancelled",
            ErrorKind::HostGone => "host_gone",
            ErrorKind::Unreachable => "unreachable",
            ErrorKind::Refused => "refused",
            ErrorKind::Misbehaved => "misbehaved",
            ErrorKind::EventsLost => "events_lost",
        };
        self.span.set_error(&error.code);
        tracing::info!(%run_id, task_id = %self.task_id, pod_uid, outcome = self.outcome, code = %error.code, "turn failed");
    }
}

impl Drop for TurnInstrumentation {
    fn drop(&mut self) {
        metrics::OPEN_TURNS.add(-1);
        metrics::TURNS.increment(self.outcome);
    }
}
