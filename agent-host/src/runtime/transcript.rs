//! A conversation's messages, kept in a form that every provider accepts.

use std::collections::HashSet;
use std::fmt::Write;

use codec::HistoryEntry;
use serde_json::{Map, Value};

use super::prompt::TRUNCATED_CALL_RESULT;
use crate::model::{
    FunctionCall, FunctionResult, ModelMessage, ModelMessagePart, TokenCounts, is_identifier_character,
    sanitize_tool_name,
};
use crate::truncate::truncate_middle;

const BYTES_PER_TOKEN: u64 = 4;
/// The size below which a tool's arguments or result are never truncated.
pub(super) const MIN_EXCERPT_BYTES: usize = 400;

pub(super) const INTERRUPTED_CALL_RESULT: &str =
    "The turn was interrupted before this call returned. It may or may not have taken effect.";
const INTERRUPTED_TURN_REPLY: &str = "[This turn ended without a reply.]";

#[derive(Default)]
pub(super) struct Transcript {
    messages: Vec<ModelMessage>,
    call_ids: HashSet<String>,
    byte_count: usize,
    /// The provider's last token count of a request and its reply.
    reported_tokens: u64,
    /// The value of `byte_count` that `reported_tokens` corresponds to.
    reported_bytes: usize,
}

impl Transcript {
    /// Drops the results in `history` that belong to no call, and adds an error result to each call without one.
    pub fn from_history(history: Vec<HistoryEntry>) -> Self {
        let mut transcript = Self::default();
        let mut entries = history.into_iter().peekable();
        while let Some(entry) = entries.next() {
            let (text, tool_calls) = match entry {
                HistoryEntry::User { text } => {
                    transcript.push_prompt(text);
                    continue;
                }
                HistoryEntry::Assistant { text, tool_calls } => (text, tool_calls),
                HistoryEntry::Tool { .. } => continue,
            };
            let mut unmatched_results = Vec::new();
            while let Some(HistoryEntry::Tool { call_id, content, is_error }) =
                entries.next_if(|entry| matches!(entry, HistoryEntry::Tool { .. }))
            {
                unmatched_results.push(FunctionResult::new(call_id, content, is_error));
            }
            let mut parts =
                Vec::from_iter(Some(ModelMessagePart::from_text(text)).filter(|part| !part.is_blank_text()));
            let mut results = Vec::new();
            for codec::HistoryToolCall { call_id, tool_name, arguments } in tool_calls {
                let result = match unmatched_results.iter().position(|result| result.id == call_id) {
                    Some(index) => unmatched_results.remove(index),
                    None => FunctionResult::new(String::new(), INTERRUPTED_CALL_RESULT.into(), true),
                };
                let mut call = FunctionCall { id: call_id, name: tool_name, arguments, signature: None };
                call.id.retain(is_identifier_character);
                let _ = transcript.normalize_call(&mut call, false);
                results.push(FunctionResult { id: call.id.clone(), ..result });
                parts.push(ModelMessagePart::Call(call));
            }
            if transcript.messages.is_empty() && !parts.is_empty() {
                transcript.push_prompt("[The conversation so far follows.]".into());
            }
            transcript.push_message(ModelMessage::Assistant(parts));
            transcript.push_message(ModelMessage::ToolResults(results));
        }
        transcript
    }

    pub fn from_messages(messages: Vec<ModelMessage>) -> Self {
        let mut transcript = Self::default();
        for message in messages {
            if let ModelMessage::Assistant(parts) = &message {
                transcript
                    .call_ids
                    .extend(parts.iter().filter_map(ModelMessagePart::as_call).map(|call| call.id.clone()));
            }
            transcript.push_message(message);
        }
        transcript
    }

    pub fn get_messages(&self) -> &[ModelMessage] {
        &self.messages
    }

    pub fn get_byte_count(&self) -> usize {
        self.byte_count
    }

    /// The size of the next request, from the provider's last count and the bytes that were added since.
    pub fn estimate_tokens(&self) -> u64 {
        let new_bytes = self.byte_count.saturating_sub(self.reported_bytes) as u64;
        self.reported_tokens.saturating_add(new_bytes / BYTES_PER_TOKEN)
    }

    /// Records the provider's `tokens` for the reply that was just pushed and its request.
    pub fn record_tokens(&mut self, tokens: TokenCounts) {
        if tokens.input > 0 {
            (self.reported_tokens, self.reported_bytes) = (tokens.get_total_tokens(), self.byte_count);
        }
    }

    /// Adds a user message, after a placeholder reply if the previous turn has none.
    pub fn push_prompt(&mut self, prompt: String) {
        // Some chat templates require user and assistant messages to alternate.
        if let Some(ModelMessage::User(_) | ModelMessage::ToolResults(_)) = self.messages.last() {
            self.push_message(ModelMessage::Assistant(vec![ModelMessagePart::from_text(INTERRUPTED_TURN_REPLY)]));
        }
        self.push_message(ModelMessage::User(if prompt.trim().is_empty() { "[No text.]".into() } else { prompt }));
    }

    /// Removes `prompt` if it is the last message, so that it cannot fail the next turn too.
    pub fn remove_unanswered_prompt(&mut self, prompt: &str) {
        if let Some(message) =
            self.messages.pop_if(|last_message| matches!(last_message, ModelMessage::User(text) if text == prompt))
        {
            self.byte_count -= message.count_bytes();
        }
    }

    /// Adds `message`, unless it has no parts or results.
    pub fn push_message(&mut self, message: ModelMessage) {
        let byte_count = message.count_bytes();
        if byte_count > 0 {
            self.byte_count += byte_count;
            self.messages.push(message);
        }
    }

    /// Removes the reasoning that a provider has signed or encrypted. Returns whether there was any.
    pub fn remove_signed_reasoning(&mut self) -> bool {
        let (old_byte_count, mut messages) = (self.byte_count, std::mem::take(&mut self.messages));
        for message in &mut messages {
            if let ModelMessage::Assistant(parts) = message {
                parts.retain(|part| !part.is_signed_reasoning());
            }
        }
        *self = Self::from_messages(messages);
        self.byte_count < old_byte_count
    }

    /// Gives `call` a unique id, a valid name and an object as its arguments, so that it can be sent back.
    ///
    /// `is_truncated` tells whether the reply ended early. On an error, which is its result, the call must not run.
    pub fn normalize_call(&mut self, call: &mut FunctionCall, is_truncated: bool) -> Result<(), String> {
        while call.id.trim().is_empty() || !self.call_ids.insert(call.id.clone()) {
            // Nine letters and digits: the only form that Mistral accepts.
            call.id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        }
        let arguments = match std::mem::replace(&mut call.arguments, "{}".into()) {
            blank_text if blank_text.trim().is_empty() && !is_truncated => Ok("{}".into()),
            text => validate_json_object(text),
        };
        if call.name.is_empty() {
            call.name = "unnamed".into();
            return Err("This call names no tool, so nothing was run.".into());
        }
        call.name = sanitize_tool_name(&call.name);
        call.arguments = arguments.map_err(|error| match is_truncated {
            true => TRUNCATED_CALL_RESULT.into(),
            false => format!("The arguments are not a JSON object ({error}), so nothing was run. Correct the call."),
        })?;
        Ok(())
    }
}

/// Returns `text` if it is a JSON object, or the object in it if the model encoded that twice, as a string.
fn validate_json_object(text: String) -> Result<String, serde_json::Error> {
    let text = serde_json::from_str(&text).unwrap_or(text);
    serde_json::from_str::<Map<String, Value>>(&text).map(|_| text)
}

/// Formats `messages` as plain text of about `max_bytes`, which a model can read without the tools' declarations.
pub(super) fn format_messages(messages: &[ModelMessage], max_bytes: usize) -> String {
    let (max_text_bytes, max_tool_bytes) = (max_bytes / 4, (max_bytes / messages.len().max(1)).max(MIN_EXCERPT_BYTES));
    let mut output = String::new();
    let mut write_entry =
        |label: &str, text: &str, limit| _ = writeln!(output, "{label}: {}\n", truncate_middle(text, limit));
    for message in messages {
        match message {
            ModelMessage::User(text) => write_entry("User", text, max_text_bytes),
            ModelMessage::Assistant(parts) => {
                for part in parts {
                    match part {
                        ModelMessagePart::Text { text, .. } => write_entry("Agent", text, max_text_bytes),
                        ModelMessagePart::Call(call) => {
                            write_entry(&format!("Agent calls {}", call.name), &call.arguments, max_tool_bytes)
                        }
                        ModelMessagePart::ReasoningBlock(_) | ModelMessagePart::ReasoningFields(_) => {}
                    }
                }
            }
            ModelMessage::ToolResults(results) => {
                results.iter().for_each(|result| write_entry("Result", &result.content, max_tool_bytes))
            }
        }
    }
    truncate_middle(&output, max_bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_result_in_a_history_gets_a_placeholder() {
        let call = codec::HistoryToolCall { call_id: "c".into(), tool_name: "t".into(), arguments: "{}".into() };
        let transcript = Transcript::from_history(vec![
            HistoryEntry::Assistant { text: String::new(), tool_calls: vec![call] },
            HistoryEntry::Tool { call_id: "c".into(), content: String::new(), is_error: false },
        ]);
        let result = FunctionResult { id: "c".into(), content: "[No output.]".into(), is_error: false };
        assert_eq!(transcript.get_messages().last(), Some(&ModelMessage::ToolResults(vec![result])));
    }
}
