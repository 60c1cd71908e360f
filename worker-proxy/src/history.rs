//! Rebuilds a conversation from stored events, to continue it on a new pod.

use codec::{Event, HistoryEntry, HistoryToolCall};

/// The size limit of a history, which leaves half of a request for its other fields. Large results and arguments are
/// dropped first, then whole steps, in both cases oldest first.
const MAX_HISTORY_BYTES: usize = codec::route::MAX_REQUEST_BYTES / 2;
/// A result or an argument list above this size may be replaced with [`DROPPED_NOTICE`].
const LARGE_VALUE_BYTES: usize = 1024;
const INTERRUPTED_NOTICE: &str = "The turn was interrupted during this call. It may or may not have taken effect.";
const DROPPED_NOTICE: &str = "[Dropped to save room.]";

/// A conversation history. Push each turn's prompt and then that turn's events, in order.
///
/// It holds messages, not files: those continue from the last write-back or the shared volume.
#[derive(Clone, Debug, Default)]
pub struct History {
    entries: Vec<HistoryEntry>,
    /// The reply in progress: its text, its calls, and the results so far.
    text: String,
    calls: Vec<HistoryToolCall>,
    results: Vec<HistoryEntry>,
}

impl History {
    /// Begins a turn.
    pub fn push_prompt(&mut self, prompt: impl Into<String>) {
        self.end_reply();
        self.entries.push(HistoryEntry::User { text: prompt.into() });
    }

    /// Adds an event of the current turn.
    pub fn push_event(&mut self, event: &Event) {
        match event {
            Event::MessageDelta(chunk) => {
                if !self.calls.is_empty() {
                    self.end_reply();
                }
                self.text.push_str(&chunk.delta);
            }
            Event::ModelRetry(retry) if self.calls.is_empty() => {
                let new_length = self.text.len().saturating_sub(retry.discarded_bytes.try_into().unwrap_or(usize::MAX));
                self.text.truncate(self.text.floor_char_boundary(new_length));
            }
            Event::ToolCall(call) => {
                if !self.calls.is_empty() && self.results.len() >= self.calls.len() {
                    self.end_reply();
                }
                let (call_id, tool_name) = (call.call_id.clone(), call.tool_name.clone());
                self.calls.push(HistoryToolCall { call_id, tool_name, arguments: call.arguments.get().into() });
            }
            Event::ToolResult(result) => self.results.push(create_tool_entry(&result.call_id, &result.content, false)),
            Event::ToolError(error) => self.results.push(create_tool_entry(&error.call_id, &error.error_message, true)),
            _ => {}
        }
    }

    /// Ends the reply in progress. Providers require one result for each call, in the order of the calls.
    fn end_reply(&mut self) {
        let (text, tool_calls) = (std::mem::take(&mut self.text), std::mem::take(&mut self.calls));
        let mut results = std::mem::take(&mut self.results);
        let ordered_results: Vec<_> = tool_calls
            .iter()
            .map(|call| {
                let is_result_of_call =
                    |entry: &_| matches!(entry, HistoryEntry::Tool { call_id, .. } if *call_id == call.call_id);
                match results.iter().position(is_result_of_call) {
                    Some(index) => results.swap_remove(index),
                    None => create_tool_entry(&call.call_id, INTERRUPTED_NOTICE, true),
                }
            })
            .collect();
        if !text.is_empty() || !tool_calls.is_empty() {
            self.entries.push(HistoryEntry::Assistant { text, tool_calls });
            self.entries.extend(ordered_results);
        }
    }

    /// The entries for [`crate::TurnRequest::with_history`].
    pub fn into_entries(mut self) -> Vec<HistoryEntry> {
        self.end_reply();
        let mut total_bytes: usize = self.entries.iter().map(get_json_size).sum();
        for entry in &mut self.entries {
            if total_bytes > MAX_HISTORY_BYTES {
                total_bytes -= get_json_size(entry);
                drop_large_values(entry);
                total_bytes += get_json_size(entry);
            }
        }
        // The first prompt is kept, and no result is separated from its call.
        let mut first_kept_index = self.entries.len().min(1);
        while let Some(entry) = self.entries.get(first_kept_index)
            && (total_bytes > MAX_HISTORY_BYTES || matches!(entry, HistoryEntry::Tool { .. }))
        {
            total_bytes -= get_json_size(entry);
            first_kept_index += 1;
        }
        self.entries.drain(first_kept_index.min(1)..first_kept_index);
        self.entries
    }
}

fn get_json_size(entry: &HistoryEntry) -> usize {
    serde_json::to_vec(entry).map_or(0, |json| json.len())
}

fn drop_large_values(entry: &mut HistoryEntry) {
    match entry {
        HistoryEntry::Tool { content, .. } if content.len() > LARGE_VALUE_BYTES => *content = DROPPED_NOTICE.into(),
        HistoryEntry::Assistant { tool_calls, .. } => {
            let large_calls = tool_calls.iter_mut().filter(|call| call.arguments.len() > LARGE_VALUE_BYTES);
            large_calls.for_each(|call| call.arguments = serde_json::json!({"note": DROPPED_NOTICE}).to_string());
        }
        HistoryEntry::Tool { .. } | HistoryEntry::User { .. } => {}
    }
}

fn create_tool_entry(call_id: &str, content: &str, is_error: bool) -> HistoryEntry {
    HistoryEntry::Tool { call_id: call_id.into(), content: content.into(), is_error }
}

#[cfg(test)]
mod tests {
    use super::*;
    use codec::event::{MessageDelta, ModelRetry, ToolCall, ToolResult};
    use serde_json::json;

    fn rebuild_history(events: impl IntoIterator<Item = Event>) -> serde_json::Value {
        let mut history = History::default();
        history.push_prompt("task");
        events.into_iter().for_each(|event| history.push_event(&event));
        json!(history.into_entries())
    }

    fn create_call(id: &str) -> Event {
        ToolCall { call_id: id.into(), tool_name: "read_file".into(), arguments: json!({}).into() }.into()
    }

    fn create_result(id: &str, content: &str) -> Event {
        ToolResult { call_id: id.into(), content: content.into() }.into()
    }

    fn create_delta(text: &str) -> Event {
        MessageDelta { delta: text.into() }.into()
    }

    #[test]
    fn orders_results_closes_open_calls_and_drops_retried_text() {
        let retry = ModelRetry { discarded_bytes: 4, ..Default::default() }.into();
        let events = [
            create_delta("void"),
            retry,
            create_delta("Lo"),
            create_delta("ok"),
            create_call("a"),
            create_call("b"),
            create_result("b", "B"),
            create_result("a", "A"),
            create_call("c"),
        ];
        let build_call_json = |id| json!({"callId": id, "toolName": "read_file", "arguments": "{}"});
        let expected = json!([
            {"role": "user", "text": "task"},
            {"role": "assistant", "text": "Look", "toolCalls": [build_call_json("a"), build_call_json("b")]},
            {"role": "tool", "callId": "a", "content": "A"},
            {"role": "tool", "callId": "b", "content": "B"},
            {"role": "assistant", "text": "", "toolCalls": [build_call_json("c")]},
            {"role": "tool", "callId": "c", "content": INTERRUPTED_NOTICE, "isError": true},
        ]);
        assert_eq!(rebuild_history(events), expected);
    }

    #[test]
    fn drops_the_oldest_results_to_fit_a_request() {
        let large_text = "x".repeat(MAX_HISTORY_BYTES * 2 / 3);
        let entries = rebuild_history([
            create_call("a"),
            create_result("a", &large_text),
            create_call("b"),
            create_result("b", &large_text),
        ]);
        assert!(entries[2]["content"] == DROPPED_NOTICE && entries[4]["content"] == large_text);

        let entries = rebuild_history([
            create_delta(&large_text),
            create_call("a"),
            create_result("a", "A"),
            create_delta(&large_text),
        ]);
        assert!(entries == json!([{"role": "user", "text": "task"}, {"role": "assistant", "text": large_text}]));
    }
}
