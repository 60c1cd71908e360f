//! Writes a reply in each provider's streaming format.

use std::io::Write;

use serde_json::{Value, json};

use super::reply::TokenCounts;

/// A provider's request and streaming format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireFormatKind {
    /// OpenAI chat completions.
    Chat,
    /// OpenAI Responses.
    Responses,
    /// Anthropic Messages.
    Anthropic,
}

impl WireFormatKind {
    /// Every format.
    pub const ALL: [WireFormatKind; 3] = [WireFormatKind::Chat, WireFormatKind::Responses, WireFormatKind::Anthropic];

    pub(super) fn from_path(path: &str) -> Option<Self> {
        match path.rsplit('/').next()? {
            "completions" => Some(Self::Chat),
            "responses" => Some(Self::Responses),
            "messages" => Some(Self::Anthropic),
            _ => None,
        }
    }
}

/// The model name in provider configurations and replies.
pub const MODEL_NAME: &str = "scripted";

/// The fields that real chat chunks repeat, so that parsing a scripted chunk costs the same.
const CHAT_CHUNK_FIELDS: &str =
    r#""id":"chatcmpl-scripted","object":"chat.completion.chunk","created":1798898209,"model":"scripted""#;

pub(super) struct Encoder {
    pub buffer: Vec<u8>,
    format: WireFormatKind,
    request_index: usize,
    call_count: usize,
    /// Finished content blocks or output items.
    items: Vec<Value>,
    /// The open text block. Text is accumulated only for the Responses format, which repeats it at the end.
    text: Option<String>,
}

impl Encoder {
    pub fn new(format: WireFormatKind, request_index: usize) -> Self {
        Self { buffer: Vec::new(), format, request_index, call_count: 0, items: Vec::new(), text: None }
    }

    pub fn write_start(&mut self, usage: TokenCounts) {
        match self.format {
            WireFormatKind::Chat => self.write_choice(json!({"delta": {"role": "assistant", "content": ""}})),
            WireFormatKind::Responses => {
                let response =
                    json!({"id": "resp_scripted", "model": MODEL_NAME, "status": "in_progress", "output": []});
                self.write_event("response.created", json!({"response": response}));
            }
            WireFormatKind::Anthropic => {
                let usage = json!({"input_tokens": usage.input - usage.cached, "cache_read_input_tokens": usage.cached,
                    "output_tokens": 1});
                let message = json!({"id": "msg_scripted", "type": "message", "role": "assistant", "model": MODEL_NAME,
                    "content": [], "usage": usage});
                self.write_event("message_start", json!({"message": message}));
            }
        }
    }

    /// Written without a `Value`, since tests generate millions of deltas.
    pub fn write_text(&mut self, text: &str) {
        if self.text.is_none() {
            self.open_text();
        }
        let index = self.items.len();
        let buffer = &mut self.buffer;
        let (write_result, suffix) = match self.format {
            WireFormatKind::Chat => (
                write!(buffer, r#"data: {{{CHAT_CHUNK_FIELDS},"choices":[{{"index":0,"delta":{{"content":"#),
                r#"},"finish_reason":null}]}"#,
            ),
            WireFormatKind::Responses => {
                self.text.get_or_insert_default().push_str(text);
                let kind = "response.output_text.delta";
                let fields = format_args!(r#""item_id":"msg_{index}","output_index":{index},"content_index":0"#);
                (write!(buffer, "event: {kind}\ndata: {{\"type\":\"{kind}\",{fields},\"delta\":"), "}")
            }
            WireFormatKind::Anthropic => {
                let kind = "content_block_delta";
                let fields = format_args!(r#""index":{index},"delta":{{"type":"text_delta""#);
                (write!(buffer, "event: {kind}\ndata: {{\"type\":\"{kind}\",{fields},\"text\":"), "}}")
            }
        };
        write_result.expect("write to memory");
        serde_json::to_writer(&mut *buffer, text).expect("write to memory");
        buffer.extend_from_slice(suffix.as_bytes());
        buffer.extend_from_slice(b"\n\n");
    }

    pub fn write_tool_call(&mut self, name: &str, arguments: &str) {
        self.close_text();
        let id = format!("call_{}_{}", self.request_index, self.call_count);
        let (head, tail) = arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2));
        let index = self.items.len();
        let mut item = Value::Null;
        match self.format {
            WireFormatKind::Chat => {
                let function = json!({"name": name, "arguments": head});
                let first_chunk = json!({"index": self.call_count, "id": id, "type": "function", "function": function});
                for call in [first_chunk, json!({"index": self.call_count, "function": {"arguments": tail}})] {
                    self.write_choice(json!({"delta": {"tool_calls": [call]}}));
                }
            }
            WireFormatKind::Responses => {
                let item_id = format!("fc_{id}");
                item = json!({"type": "function_call", "id": item_id, "call_id": id, "name": name, "arguments": ""});
                self.write_event("response.output_item.added", json!({"output_index": index, "item": item}));
                for delta in [head, tail] {
                    let event = json!({"output_index": index, "item_id": item_id, "delta": delta});
                    self.write_event("response.function_call_arguments.delta", event);
                }
                item["arguments"] = arguments.into();
                item["status"] = "completed".into();
                self.write_event("response.output_item.done", json!({"output_index": index, "item": item}));
            }
            WireFormatKind::Anthropic => {
                let block = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
                self.write_event("content_block_start", json!({"index": index, "content_block": block}));
                for part in [head, tail] {
                    let delta = json!({"type": "input_json_delta", "partial_json": part});
                    self.write_event("content_block_delta", json!({"index": index, "delta": delta}));
                }
                self.write_event("content_block_stop", json!({"index": index}));
            }
        }
        self.items.push(item);
        self.call_count += 1;
    }

    pub fn write_end(&mut self, TokenCounts { input, output, cached }: TokenCounts, is_truncated: bool) {
        self.close_text();
        let reason_index = if is_truncated { 2 } else { usize::from(self.call_count > 0) };
        match self.format {
            WireFormatKind::Chat => {
                let reason = ["stop", "tool_calls", "length"][reason_index];
                self.write_choice(json!({"delta": {}, "finish_reason": reason}));
                let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
                    "prompt_tokens_details": {"cached_tokens": cached}});
                self.write_raw(&format!(
                    "data: {{{CHAT_CHUNK_FIELDS},\"choices\":[],\"usage\":{usage}}}\n\ndata: [DONE]\n\n"
                ));
            }
            WireFormatKind::Responses => {
                let status = if is_truncated { "incomplete" } else { "completed" };
                let usage = json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                    "input_tokens_details": {"cached_tokens": cached},
                    "output_tokens_details": {"reasoning_tokens": 0}});
                let response = json!({"id": "resp_scripted", "model": MODEL_NAME, "status": status,
                    "output": self.items, "usage": usage,
                    "incomplete_details": is_truncated.then(|| json!({"reason": "max_output_tokens"}))});
                self.write_event(&format!("response.{status}"), json!({"response": response}));
            }
            WireFormatKind::Anthropic => {
                let reason = ["end_turn", "tool_use", "max_tokens"][reason_index];
                self.write_event(
                    "message_delta",
                    json!({"delta": {"stop_reason": reason}, "usage": {"output_tokens": output}}),
                );
                self.write_event("message_stop", json!({}));
            }
        }
    }

    fn open_text(&mut self) {
        self.text = Some(String::new());
        let index = self.items.len();
        match self.format {
            WireFormatKind::Chat => {}
            WireFormatKind::Responses => {
                let item = json!({"type": "message", "id": format!("msg_{index}"), "role": "assistant", "content": []});
                self.write_event("response.output_item.added", json!({"output_index": index, "item": item}));
            }
            WireFormatKind::Anthropic => {
                self.write_event(
                    "content_block_start",
                    json!({"index": index, "content_block": {"type": "text", "text": ""}}),
                );
            }
        }
    }

    fn close_text(&mut self) {
        let Some(text) = self.text.take() else { return };
        let index = self.items.len();
        let item = json!({"type": "message", "id": format!("msg_{index}"), "role": "assistant", "status": "completed",
            "content": [{"type": "output_text", "text": text, "annotations": []}]});
        match self.format {
            WireFormatKind::Chat => {}
            WireFormatKind::Responses => {
                self.write_event("response.output_item.done", json!({"output_index": index, "item": item}))
            }
            WireFormatKind::Anthropic => self.write_event("content_block_stop", json!({"index": index})),
        }
        self.items.push(item);
    }

    fn write_choice(&mut self, mut choice: Value) {
        choice["index"] = 0.into();
        self.write_raw(&format!("data: {{{CHAT_CHUNK_FIELDS},\"choices\":[{choice}]}}\n\n"));
    }

    fn write_event(&mut self, kind: &str, mut data: Value) {
        data["type"] = kind.into();
        self.write_raw(&format!("event: {kind}\ndata: {data}\n\n"));
    }

    fn write_raw(&mut self, text: &str) {
        self.buffer.extend_from_slice(text.as_bytes());
    }
}
