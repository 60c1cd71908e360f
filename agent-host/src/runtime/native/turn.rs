//! The tool loop: requests a reply, runs its tool calls, and repeats until the model answers.

use codec::Failure;
use codec::event::ContextCompacted;

use super::compaction::compact_messages;
use super::overflow::OverflowDetector;
use crate::model::{
    FinishReason, FunctionResult, ModelClient, ModelMessage, ModelMessagePart, ModelReply, ProviderError,
    ProviderErrorKind, RequestOptions, RequestSender, StreamObserver, TextDeduplicator, UsageTracker,
};
use crate::runtime::interface::{TurnInput, TurnOutput};
use crate::runtime::prompt::{CONTINUE_PROMPT, EMPTY_REPLY_PROMPT, build_system_prompt};
use crate::runtime::rejected_call::report_rejected_call;
use crate::runtime::settings::RuntimeSettings;
use crate::runtime::transcript::{INTERRUPTED_CALL_RESULT, Transcript};
use crate::tools::{ToolInvocation, ToolOutput};

/// How many consecutive replies may be truncated or have only malformed calls.
const MAX_CONSECUTIVE_FAILURES: u32 = 3;

/// Runs the turn `input` and appends it to `transcript`. On failure, reverts a compaction that no reply followed.
pub(super) async fn run_turn(
    client: &ModelClient,
    settings: &RuntimeSettings,
    transcript: &mut Transcript,
    input: TurnInput,
) -> Result<TurnOutput, Failure> {
    let system_prompt = build_system_prompt(input.prompt_context.as_deref());
    let model = input.model.as_deref().unwrap_or(client.get_default_model());
    let tools: Vec<_> = input.tools.list_specs().collect();
    transcript.push_prompt(input.prompt.clone());
    let mut tool_loop = ToolLoop {
        client,
        transcript,
        input: &input,
        sender: RequestSender::new(client, RequestOptions { model, system_prompt: &system_prompt, tools: &tools }),
        usage_tracker: UsageTracker::new(settings.turn_limits),
        deduplicator: TextDeduplicator::new(input.events.clone()),
        overflow_detector: OverflowDetector::new(settings.context_window),
        uncompacted_transcript: None,
    };
    match tool_loop.run_until_answer().await {
        Ok(answer) => {
            tool_loop.usage_tracker.usage.model_id.get_or_insert_with(|| model.into());
            Ok(TurnOutput { answer, usage: tool_loop.usage_tracker.into_usage() })
        }
        Err(failure) => {
            if let Some(uncompacted_transcript) = tool_loop.uncompacted_transcript {
                *transcript = uncompacted_transcript;
            }
            transcript.remove_unanswered_prompt(&input.prompt);
            Err(failure)
        }
    }
}

struct ToolLoop<'a> {
    client: &'a ModelClient,
    transcript: &'a mut Transcript,
    input: &'a TurnInput,
    sender: RequestSender<'a>,
    usage_tracker: UsageTracker,
    deduplicator: TextDeduplicator,
    overflow_detector: OverflowDetector,
    /// The transcript before a compaction that has not yet been followed by a reply.
    uncompacted_transcript: Option<Transcript>,
}

/// A tool call, with the error message if it must not run.
type ValidatedCall = (ToolInvocation, Result<(), String>);

impl ToolLoop<'_> {
    async fn run_until_answer(&mut self) -> Result<String, Failure> {
        let mut answer = String::new();
        let (mut has_called_tools, mut was_last_reply_empty) = (false, false);
        let mut failure_count = 0;
        loop {
            self.usage_tracker.begin_step()?;
            let reply = self.request_reply().await.map_err(|error| self.to_failure(error))?;
            self.uncompacted_transcript = None;
            answer += &self.deduplicator.finish_reply().await;
            let (is_truncated, is_empty) = (reply.finish_reason == Some(FinishReason::Length), reply.parts.is_empty());
            let calls = self.record_reply(reply);
            if !calls.is_empty() {
                (has_called_tools, was_last_reply_empty) = (true, false);
                answer.clear();
            } else if is_truncated {
                if !is_empty {
                    self.transcript.push_message(ModelMessage::User(CONTINUE_PROMPT.into()));
                }
            } else if !answer.trim().is_empty() || was_last_reply_empty && has_called_tools {
                return Ok(answer);
            } else if was_last_reply_empty {
                return Err(
                    self.to_failure(ProviderError::new(ProviderErrorKind::InvalidResponse, "it was empty twice"))
                );
            } else {
                was_last_reply_empty = true;
                self.transcript.push_prompt(EMPTY_REPLY_PROMPT.into());
                continue;
            }
            failure_count = if calls.iter().any(|(_, validation)| validation.is_ok()) { 0 } else { failure_count + 1 };
            self.run_calls(calls).await;
            if failure_count > MAX_CONSECUTIVE_FAILURES {
                let (kind, problem) = match is_truncated {
                    true => (ProviderErrorKind::OutputLimit, "were cut off"),
                    false => (ProviderErrorKind::InvalidToolCalls, "had no valid call"),
                };
                return Err(
                    self.to_failure(ProviderError::new(kind, format!("{failure_count} replies in a row {problem}")))
                );
            }
        }
    }

    /// Requests the next reply. While the context window is full, compacts the transcript and requests it again.
    async fn request_reply(&mut self) -> Result<ModelReply, ProviderError> {
        if let Some(target_bytes) = self.overflow_detector.get_compaction_target(self.transcript) {
            self.compact_transcript(target_bytes).await?;
        }
        loop {
            let mut observer = StreamObserver {
                events: &self.input.events,
                usage_tracker: &mut self.usage_tracker,
                deduplicator: &mut self.deduplicator,
                should_emit_text: true,
            };
            let result = self.sender.send_with_retries(self.transcript.get_messages(), &mut observer).await;
            let half_size_bytes = self.transcript.get_byte_count() / 2;
            let should_resend = match &result {
                Ok(reply) => {
                    self.overflow_detector.record_reply(reply, self.transcript, self.sender.get_output_limit())
                        && self.compact_transcript(half_size_bytes).await?
                }
                Err(error) if error.kind == ProviderErrorKind::ContextExceeded => {
                    self.compact_transcript(half_size_bytes).await?
                }
                // A signature is valid only for the model, prompt and history for which it was created.
                Err(error) if is_signature_error(error) => {
                    self.sender = RequestSender::new(self.client, self.sender.options);
                    self.transcript.remove_signed_reasoning()
                }
                // If this compaction fails, the original error is the one to report.
                Err(error) => {
                    self.overflow_detector.record_error(error, self.transcript)
                        && self.compact_transcript(half_size_bytes).await.unwrap_or(false)
                }
            };
            if !should_resend {
                return result;
            }
            self.deduplicator.restart_reply().await;
        }
    }

    /// Returns whether the transcript shrank by at least a tenth. Otherwise it is left unchanged.
    async fn compact_transcript(&mut self, target_bytes: usize) -> Result<bool, ProviderError> {
        let (input, options) = (self.input, self.sender.options);
        let mut observer = StreamObserver {
            events: &input.events,
            usage_tracker: &mut self.usage_tracker,
            deduplicator: &mut TextDeduplicator::new(input.events.clone()),
            should_emit_text: false,
        };
        let messages = self.transcript.get_messages();
        let compacted_transcript = Transcript::from_messages(
            compact_messages(self.client, options.model, messages, &input.prompt, target_bytes, &mut observer).await?,
        );
        if compacted_transcript.get_byte_count() > self.transcript.get_byte_count() / 10 * 9 {
            return Ok(false);
        }
        let (tokens_before, tokens_after) = (self.transcript.estimate_tokens(), compacted_transcript.estimate_tokens());
        self.uncompacted_transcript.get_or_insert(std::mem::replace(self.transcript, compacted_transcript));
        self.sender = RequestSender::new(self.client, options);
        self.overflow_detector.record_compaction();
        input.events.emit(ContextCompacted { tokens_before, tokens_after }).await;
        Ok(true)
    }

    /// Adds `reply` to the transcript before any call runs, so that the calls of a cancelled turn are recorded too.
    fn record_reply(&mut self, mut reply: ModelReply) -> Vec<ValidatedCall> {
        let may_be_truncated = reply.finish_reason != Some(FinishReason::Stop);
        let mut calls = Vec::new();
        for part in &mut reply.parts {
            if let ModelMessagePart::Call(call) = part {
                let validation = self.transcript.normalize_call(call, may_be_truncated);
                let call =
                    ToolInvocation { id: call.id.clone(), name: call.name.clone(), arguments: call.arguments.clone() };
                calls.push((call, validation));
            }
        }
        self.transcript.push_message(ModelMessage::Assistant(reply.parts));
        self.transcript.record_tokens(reply.tokens);
        self.usage_tracker.usage.model_id = reply.model;
        calls
    }

    async fn run_calls(&mut self, calls: Vec<ValidatedCall>) {
        let validations = calls.iter().map(|(call, validation)| (call.id.clone(), validation.clone())).collect();
        let mut guard = ToolResultsGuard { transcript: self.transcript, validations, outputs: Vec::new() };
        let mut valid_calls = Vec::new();
        for (call, validation) in calls {
            match validation {
                Ok(()) => valid_calls.push(call),
                Err(message) => report_rejected_call(&self.input.events, call, message).await,
            }
        }
        self.input.tools.execute_calls(valid_calls, &mut guard.outputs).await;
    }

    fn to_failure(&self, error: ProviderError) -> Failure {
        error.into_failure(&self.sender.describe_target(), self.input.events.get_redactor())
    }
}

fn is_signature_error(error: &ProviderError) -> bool {
    ["signature", "encrypted content", "encrypted_content"].iter().any(|term| error.is_rejection_of(term))
}

/// On drop, also by cancellation, adds a result for each call of one reply to the transcript.
struct ToolResultsGuard<'a> {
    transcript: &'a mut Transcript,
    /// The id and the validation result of each call.
    validations: Vec<(String, Result<(), String>)>,
    /// The outputs of the valid calls that have finished, in order.
    outputs: Vec<ToolOutput>,
}

impl Drop for ToolResultsGuard<'_> {
    fn drop(&mut self) {
        let mut outputs = self.outputs.drain(..);
        let results = self.validations.drain(..).map(|(id, validation)| {
            let output = validation.and_then(|()| outputs.next().ok_or_else(|| INTERRUPTED_CALL_RESULT.to_owned()));
            let ToolOutput { content, is_error } =
                output.unwrap_or_else(|content| ToolOutput { content, is_error: true });
            FunctionResult::new(id, content, is_error)
        });
        self.transcript.push_message(ModelMessage::ToolResults(results.collect()));
    }
}
