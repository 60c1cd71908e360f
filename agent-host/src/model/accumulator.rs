//! Assembles a reply from its stream events. All wire formats share this assembly of tool calls.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::deduplicator::MAX_RETAINED_TEXT_BYTES;
use super::error::{ProviderError, ProviderErrorKind};
use super::finish_reason::{FinishReason, parse_finish_reason};
use super::message::{FunctionCall, MESSAGE_OVERHEAD_BYTES, ModelMessagePart};
use super::usage::TokenCounts;

/// The maximum total size of one reply's reasoning and tool arguments.
const MAX_BUFFERED_BYTES: usize = 16 << 20;
const MAX_PARTS: usize = 1024;

/// A reply whose stream has ended without an error.
pub(crate) struct ModelReply {
    pub parts: Vec<ModelMessagePart>,
    pub tokens: TokenCounts,
    pub model: Option<String>,
    /// `None` if the stream had its terminal event but no finish reason.
    pub finish_reason: Option<FinishReason>,
}

/// A fragment of a tool call. Any of its fields may be missing.
#[derive(Default)]
pub(super) struct CallDelta<'a> {
    /// The provider's key for the call. It is not an array index: it may start anywhere, or be the same for all calls.
    pub index: Option<i64>,
    pub id: &'a str,
    pub name: &'a str,
    pub arguments: &'a str,
}

#[derive(Default)]
pub(super) struct ResponseAccumulator {
    pub parts: Vec<ModelMessagePart>,
    pub tokens: TokenCounts,
    /// Whether the stream's terminal event has arrived.
    pub has_terminal_event: bool,
    /// Text that has not been emitted yet.
    pub pending_text: String,
    /// Whether the model has produced output since the stream reader last cleared this flag.
    pub has_progress: bool,
    /// Whether a keep-alive event has arrived since the stream reader last cleared this flag.
    pub has_keep_alive: bool,
    model: Option<String>,
    /// An error is deferred until the stream ends, since the token usage may follow the finish reason.
    finish_reason: Option<Result<FinishReason, ProviderError>>,
    /// For each call, the provider's index and the position in `parts`.
    call_positions: Vec<(Option<i64>, usize)>,
    /// Positions of calls that began with a repeated name and no id. If they get no arguments, they are duplicates.
    possible_duplicate_positions: Vec<usize>,
    text_bytes: usize,
    buffered_bytes: usize,
}

impl ResponseAccumulator {
    pub fn append_text(&mut self, delta: &str) {
        if delta.is_empty() {
            return;
        }
        self.has_progress = true;
        self.pending_text.push_str(delta);
        self.text_bytes += delta.len();
        match self.parts.last_mut() {
            _ if self.text_bytes > MAX_RETAINED_TEXT_BYTES => {}
            Some(ModelMessagePart::Text { text, .. }) => text.push_str(delta),
            _ => self.parts.push(ModelMessagePart::from_text(delta)),
        }
    }

    /// Whether any text has arrived since the last message began.
    pub fn has_text_in_last_message(&self) -> bool {
        let last_text = self.parts.iter().rfind(|part| matches!(part, ModelMessagePart::Text { .. }));
        self.text_bytes > MAX_RETAINED_TEXT_BYTES
            || matches!(last_text, Some(ModelMessagePart::Text { text, .. }) if !text.is_empty())
    }

    pub fn set_model(&mut self, model: &str) {
        if self.model.is_none() && !model.is_empty() {
            self.model = Some(model.into());
        }
    }

    /// Records `reason`, unless it is empty. A later normal reason does not replace an abnormal one.
    pub fn set_finish_reason(&mut self, reason: &str) {
        // Alibaba sends the string "null" until the last chunk.
        if matches!(reason, "" | "null") {
            return;
        }
        match (&self.finish_reason, parse_finish_reason(reason)) {
            (Some(Err(_)), _) | (Some(_), Ok(FinishReason::Stop)) => {}
            (_, parsed_reason) => self.finish_reason = Some(parsed_reason),
        }
    }

    /// Adds a part of `byte_count` bytes, which later deltas may extend.
    pub fn push_part(&mut self, part: ModelMessagePart, byte_count: usize) {
        self.add_buffered_bytes(MESSAGE_OVERHEAD_BYTES + byte_count);
        self.parts.push(part);
    }

    /// The last reasoning block, to which the caller adds `byte_count` bytes.
    pub fn get_reasoning_block(&mut self, byte_count: usize) -> Option<&mut Map<String, Value>> {
        self.add_buffered_bytes(byte_count);
        self.parts.iter_mut().rev().find_map(|part| match part {
            ModelMessagePart::ReasoningBlock(block) => Some(block),
            _ => None,
        })
    }

    /// The reply's reasoning fields, created on first use, to which the caller adds `byte_count` bytes.
    pub fn get_reasoning_fields(&mut self, byte_count: usize) -> Option<&mut Map<String, Value>> {
        self.add_buffered_bytes(byte_count);
        if !self.parts.iter().any(|part| matches!(part, ModelMessagePart::ReasoningFields(_))) {
            self.parts.push(ModelMessagePart::ReasoningFields(Map::new()));
        }
        self.parts.iter_mut().find_map(|part| match part {
            ModelMessagePart::ReasoningFields(fields) => Some(fields),
            _ => None,
        })
    }

    /// Appends `delta` to the call that it continues, or starts a call with it, and returns that call.
    pub fn append_call_delta(&mut self, delta: CallDelta) -> Option<&mut FunctionCall> {
        let position = match self.find_continued_call(&delta) {
            Some(position) => position,
            None if delta.id.is_empty() && delta.name.is_empty() && delta.arguments.is_empty() => return None,
            None => {
                let has_same_name = |&(index, position): &(Option<i64>, usize)| {
                    index == delta.index && self.parts[position].as_call().is_some_and(|call| call.name == delta.name)
                };
                if delta.id.trim().is_empty() && self.call_positions.iter().any(has_same_name) {
                    self.possible_duplicate_positions.push(self.parts.len());
                }
                self.call_positions.push((delta.index, self.parts.len()));
                self.push_part(ModelMessagePart::Call(FunctionCall::default()), delta.id.len() + delta.name.len());
                self.parts.len() - 1
            }
        };
        self.add_buffered_bytes(delta.arguments.len());
        let ModelMessagePart::Call(call) = &mut self.parts[position] else { return None };
        for (field, value) in [(&mut call.id, delta.id), (&mut call.name, delta.name)] {
            if field.is_empty() {
                field.push_str(value.trim());
            }
        }
        call.arguments.push_str(delta.arguments);
        Some(call)
    }

    /// The position in `parts` of the call that `delta` continues.
    fn find_continued_call(&self, delta: &CallDelta) -> Option<usize> {
        let positions = self.call_positions.iter().rev();
        let calls_newest_first =
            positions.filter_map(|&(index, position)| Some((index, position, self.parts[position].as_call()?)));
        let mut calls_with_same_index =
            calls_newest_first.clone().filter(|(index, ..)| delta.index.is_none() || *index == delta.index);
        let (id, name) = (delta.id.trim(), delta.name.trim());
        if !id.is_empty()
            && let Some((_, position, _)) = calls_with_same_index.clone().find(|(_, _, call)| call.id == id)
        {
            return Some(position);
        }
        let Some((_, position, call)) = calls_with_same_index.next() else {
            // Arguments under an index that no call has continue the last call.
            return calls_newest_first
                .map(|(_, position, _)| position)
                .next()
                .filter(|_| id.is_empty() && name.is_empty());
        };
        let starts_new_call = if name.is_empty() || call.name.is_empty() {
            false
        } else {
            name != call.name
                || !id.is_empty()
                || may_start_object(delta.arguments) && is_complete_object(&call.arguments)
        };
        (!starts_new_call).then_some(position)
    }

    fn add_buffered_bytes(&mut self, byte_count: usize) {
        self.has_progress |= byte_count > 0;
        self.buffered_bytes += byte_count;
    }

    pub fn check_size(&self) -> Result<(), ProviderError> {
        if self.buffered_bytes > MAX_BUFFERED_BYTES || self.parts.len() > MAX_PARTS {
            let limit =
                format!("more than {MAX_PARTS} parts, or {} MiB of reasoning and arguments", MAX_BUFFERED_BYTES >> 20);
            return Err(ProviderError::new(ProviderErrorKind::OutputLimit, limit));
        }
        Ok(())
    }

    /// Whether the provider has ended the reply, with a finish reason or with the terminal event after some content.
    pub fn is_complete(&self) -> bool {
        self.finish_reason.is_some() || self.has_terminal_event && !self.parts.is_empty()
    }

    /// The reply without its empty parts, which providers reject in a request. Fails on an abnormal finish reason.
    pub fn into_reply(self) -> Result<ModelReply, ProviderError> {
        let Self { mut parts, tokens, model, finish_reason, possible_duplicate_positions, .. } = self;
        for position in possible_duplicate_positions.into_iter().rev() {
            if parts[position].as_call().is_some_and(|call| call.arguments.is_empty()) {
                parts.remove(position);
            }
        }
        let is_empty_call = |call: &FunctionCall| call.name.is_empty() && call.arguments.is_empty();
        parts.retain(|part| !part.is_blank_text() && !part.as_call().is_some_and(is_empty_call));
        if !parts.iter().any(|part| matches!(part, ModelMessagePart::Text { .. } | ModelMessagePart::Call(_))) {
            parts.clear();
        }
        Ok(ModelReply { parts, tokens, model, finish_reason: finish_reason.transpose()? })
    }
}

fn may_start_object(arguments: &str) -> bool {
    arguments.is_empty() || arguments.trim_start().starts_with('{')
}

fn is_complete_object(arguments: &str) -> bool {
    arguments.trim_end().ends_with('}') && serde_json::from_str::<IgnoredAny>(arguments).is_ok()
}
