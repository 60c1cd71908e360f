//! One Copilot turn: translates the runtime's events, and runs its tool calls with the host's tools.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::time::Duration;

use codec::Failure;
use codec::event::ContextCompacted;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use github_copilot_sdk::types::SessionEvent;
use serde_json::Value;

use super::error::{build_auth_required_error, build_runtime_failed_error};
use super::session::{OpenSession, RuntimeMessage};
use crate::model::{
    FinishReason, ProviderError, ProviderErrorKind, RequestSpan, TextDeduplicator, TokenCounts, TurnUsageLimits,
    UsageTracker, classify_error, parse_finish_reason,
};
use crate::runtime::interface::{TurnInput, TurnOutput};
use crate::runtime::prompt::TRUNCATED_CALL_RESULT;
use crate::runtime::rejected_call::report_rejected_call;
use crate::tools::ToolOutput;

const PROVIDER_NAME: &str = "GitHub Copilot";

pub(super) struct CopilotTurn<'a> {
    input: &'a TurnInput,
    usage_tracker: UsageTracker,
    /// The runtime makes the request, so this spans its retries too.
    request_span: Option<RequestSpan>,
    pub deduplicator: TextDeduplicator,
    /// Under load the runtime sends some events more than once. These are the hashes of their ids.
    seen_event_ids: HashSet<u64>,
    /// Whether the last model call ended at the output limit.
    is_truncated: bool,
    /// The text of truncated model calls, which the runtime continues but omits from its message.
    truncated_text: String,
    earlier_message_chunks: String,
    /// Whether the runtime has stored the prompt.
    pub is_prompt_stored: bool,
    answer: String,
    /// Set if the last model call ended with an abnormal finish reason, which the runtime may treat as a success.
    finish_error: Option<ProviderError>,
    failure: Option<Failure>,
}

impl<'a> CopilotTurn<'a> {
    pub fn new(input: &'a TurnInput, limits: TurnUsageLimits) -> Self {
        Self {
            input,
            usage_tracker: UsageTracker::new(limits),
            request_span: None,
            deduplicator: TextDeduplicator::new(input.events.clone()),
            seen_event_ids: HashSet::new(),
            is_truncated: false,
            truncated_text: String::new(),
            earlier_message_chunks: String::new(),
            is_prompt_stored: false,
            answer: String::new(),
            finish_error: None,
            failure: None,
        }
    }

    pub fn into_output(self) -> TurnOutput {
        TurnOutput { answer: self.answer, usage: self.usage_tracker.into_usage() }
    }

    /// Sends `prompt`, and handles the runtime's events and tool calls until it is idle.
    pub async fn run_prompt(&mut self, mut session: OpenSession<'_>, prompt: String) -> Result<(), Failure> {
        let tools = &self.input.tools;
        session.send_prompt(prompt).await?;
        let mut calls = FuturesUnordered::new();
        while session.is_busy {
            tokio::select! {
                biased;
                Some(()) = calls.next() => {}
                message = session.message_receiver.recv() => match message {
                    Some(RuntimeMessage::Event(event)) => self.handle_event(event, &mut session).await?,
                    Some(RuntimeMessage::Call(call, reply))
                        if self.is_truncated && matches!(&*call.arguments, "" | "{}") =>
                    {
                        report_rejected_call(&self.input.events, call, TRUNCATED_CALL_RESULT.into()).await;
                        let _ = reply.send(ToolOutput { content: TRUNCATED_CALL_RESULT.into(), is_error: true });
                    }
                    Some(RuntimeMessage::Call(call, reply)) => {
                        calls.push(async { _ = reply.send(tools.call(call).await) })
                    }
                    Some(RuntimeMessage::EventsDropped) => {
                        return Err(build_runtime_failed_error("events were dropped"));
                    }
                    None => return Err(build_runtime_failed_error("it closed the session")),
                },
            }
        }
        let redactor = self.input.events.get_redactor();
        let finish_failure = self.finish_error.take().map(|error| error.into_failure(PROVIDER_NAME, redactor));
        self.failure.take().or(finish_failure).map_or(Ok(()), Err)
    }

    async fn handle_event(&mut self, event: SessionEvent, session: &mut OpenSession<'_>) -> Result<(), Failure> {
        if !self.seen_event_ids.insert(self.seen_event_ids.hasher().hash_one(&event.id)) {
            return Ok(());
        }
        let (data, events) = (&event.data, &self.input.events);
        let get_text = |field: &str| data[field].as_str().unwrap_or_default();
        match event.event_type.as_str() {
            "user.message" => {
                self.is_prompt_stored = true;
                session.mark_stored();
            }
            "assistant.turn_start" => {
                self.usage_tracker.begin_step()?;
                self.request_span =
                    Some(RequestSpan::new("github.copilot", self.input.model.as_deref().unwrap_or_default()));
            }
            "model.call_start" if std::mem::take(&mut self.is_truncated) => {
                self.truncated_text += &self.deduplicator.finish_reply().await
            }
            "assistant.message_delta" => {
                self.usage_tracker.record_first_token();
                self.deduplicator.emit_text(get_text("deltaContent")).await;
            }
            "assistant.reasoning_delta" | "assistant.tool_call_delta" => {
                self.usage_tracker.record_first_token();
                events.record_progress();
            }
            // One reply may come as several messages.
            "assistant.message" if parse_count(&data["chunkIndex"]) + 1 < parse_count(&data["chunkCount"]) => {
                self.earlier_message_chunks += get_text("content");
            }
            "assistant.message" => {
                // The complete message is authoritative. Emitting it again adds only what its deltas omitted.
                self.deduplicator.restart_reply().await;
                self.deduplicator
                    .emit_text(&(std::mem::take(&mut self.earlier_message_chunks) + get_text("content")))
                    .await;
                self.answer = std::mem::take(&mut self.truncated_text) + &self.deduplicator.finish_reply().await;
                if data["toolRequests"][0].is_object() {
                    self.answer.clear();
                }
            }
            "assistant.turn_retry" => {
                self.deduplicator
                    .report_retry(format!("{PROVIDER_NAME} is retrying: {}", get_text("reason")), Duration::ZERO)
                    .await;
            }
            "assistant.usage" => {
                let finish_reason = Some(get_text("finishReason")).filter(|reason| !reason.is_empty());
                let finish_reason = finish_reason.map(parse_finish_reason).transpose();
                self.is_truncated = matches!(finish_reason, Ok(Some(FinishReason::Length)));
                self.finish_error = finish_reason.err();
                self.record_usage(data);
            }
            "session.compaction_complete" if data["success"] == true => {
                let [tokens_before, tokens_after] =
                    ["preCompactionTokens", "postCompactionTokens"].map(|field| parse_count(&data[field]));
                events.emit(ContextCompacted { tokens_before, tokens_after }).await;
            }
            "session.error" => self.failure = Some(self.handle_error(data)),
            "session.idle" => session.is_busy = false,
            _ => {}
        }
        Ok(())
    }

    fn record_usage(&mut self, usage: &Value) {
        let [input, cached, output] =
            ["inputTokens", "cacheReadTokens", "outputTokens"].map(|field| parse_count(&usage[field]));
        let tokens = TokenCounts { input, cached, output };
        self.usage_tracker.add_tokens(tokens);
        if let Some(span) = self.request_span.take() {
            span.record_success(tokens, usage["model"].as_str(), self.input.events.get_redactor());
        }
        self.usage_tracker.usage.total_nano_aiu += parse_count(&usage["copilotUsage"]["totalNanoAiu"]);
        // Copilot may route a request to another model than the one asked for.
        self.usage_tracker.usage.model_id = usage["model"].as_str().map(str::to_owned);
        self.input.events.record_usage(&self.usage_tracker.usage);
    }

    fn handle_error(&mut self, error: &Value) -> Failure {
        let message = error["message"].as_str().unwrap_or_default();
        let kind = match error["errorType"].as_str() {
            Some("authentication" | "authorization") => ProviderErrorKind::Unauthorized,
            Some("quota") => ProviderErrorKind::QuotaExhausted,
            Some("rate_limit") => ProviderErrorKind::RateLimited,
            Some("context_limit") => ProviderErrorKind::ContextExceeded,
            _ => classify_error(error["statusCode"].as_u64().and_then(|status| status.try_into().ok()), &[], message),
        };
        if let Some(span) = self.request_span.take() {
            span.record_error(kind);
        }
        let redactor = self.input.events.get_redactor();
        match kind {
            ProviderErrorKind::Unauthorized => build_auth_required_error(&redactor.redact(message)),
            kind => ProviderError::new(kind, message).into_failure(PROVIDER_NAME, redactor),
        }
    }
}

fn parse_count(value: &Value) -> u64 {
    value.as_f64().unwrap_or(0.0) as u64
}
