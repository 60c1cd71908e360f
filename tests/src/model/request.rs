//! A request that the scripted model received, with accessors that are independent of the wire format.

use std::sync::{Arc, OnceLock};

use axum::http::{HeaderMap, Uri};
use bytes::Bytes;
use serde_json::Value;

use super::encoder::WireFormatKind;

/// One recorded request. Cheap to clone; the body is parsed on first use.
#[derive(Clone, Debug)]
pub struct ModelRequest {
    /// The zero-based index in order of arrival.
    pub index: usize,
    /// Path and query.
    pub uri: Uri,
    /// The request headers.
    pub headers: HeaderMap,
    /// The body as sent.
    pub bytes: Bytes,
    body: Arc<OnceLock<Value>>,
}

/// One item of the conversation in a request, whatever its format. The system prompt is not among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelMessage {
    /// Text from the user.
    User(String),
    /// Text from the model.
    Assistant(String),
    /// A call that the model made.
    ToolCall { id: String, name: String, arguments: Value },
    /// The result of a tool call.
    ToolResult { id: String, content: String },
}

impl ModelRequest {
    pub(super) fn new(index: usize, uri: Uri, headers: HeaderMap, bytes: Bytes) -> Self {
        Self { index, uri, headers, bytes, body: Arc::default() }
    }

    /// The format that the request path selects.
    pub fn get_wire_format(&self) -> WireFormatKind {
        WireFormatKind::from_path(self.uri.path()).expect("only model routes are recorded")
    }

    /// The JSON body.
    pub fn body(&self) -> &Value {
        self.body.get_or_init(|| serde_json::from_slice(&self.bytes).expect("the request is JSON"))
    }

    /// A header's value.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The requested model.
    pub fn get_model(&self) -> &str {
        self.body()["model"].as_str().unwrap_or_default()
    }

    /// The system prompt.
    pub fn get_system_prompt(&self) -> String {
        let body = self.body();
        match self.get_wire_format() {
            WireFormatKind::Chat => iter_array(&body["messages"])
                .filter(|message| message["role"] == "system")
                .map(|message| extract_text(&message["content"]))
                .collect(),
            WireFormatKind::Responses => extract_text(&body["instructions"]),
            WireFormatKind::Anthropic => extract_text(&body["system"]),
        }
    }

    /// The names of the declared tools.
    pub fn get_tool_names(&self) -> Vec<String> {
        iter_array(&self.body()["tools"])
            .map(|tool| extract_text(&tool.get("function").unwrap_or(tool)["name"]))
            .collect()
    }

    /// The conversation.
    pub fn get_messages(&self) -> Vec<ModelMessage> {
        let body = self.body();
        let mut messages = Vec::new();
        iter_array(body.get("messages").unwrap_or(&body["input"])).for_each(|item| read_item(item, "", &mut messages));
        messages
    }

    /// The user's texts, oldest first.
    pub fn get_user_texts(&self) -> Vec<String> {
        let texts = self.get_messages().into_iter();
        texts.filter_map(|message| if let ModelMessage::User(text) = message { Some(text) } else { None }).collect()
    }

    /// The user's newest text: the turn's task.
    pub fn get_last_user_text(&self) -> String {
        self.get_user_texts().pop().unwrap_or_default()
    }

    /// The tool results since the user's newest text, oldest first. Empty on a turn's first request.
    pub fn get_tool_results(&self) -> Vec<String> {
        let mut results = Vec::new();
        for message in self.get_messages() {
            match message {
                ModelMessage::User(_) => results.clear(),
                ModelMessage::ToolResult { content, .. } => results.push(content),
                ModelMessage::Assistant(_) | ModelMessage::ToolCall { .. } => {}
            }
        }
        results
    }
}

/// Reads a message, an input item or a content block: the formats' type names do not collide.
fn read_item(item: &Value, outer_role: &str, messages: &mut Vec<ModelMessage>) {
    let role = item["role"].as_str().unwrap_or(outer_role);
    let build_tool_call = |id: &Value, function: &Value| ModelMessage::ToolCall {
        id: extract_text(id),
        name: extract_text(&function["name"]),
        arguments: match function["arguments"].as_str() {
            Some(arguments) => serde_json::from_str(arguments).unwrap_or_else(|_| arguments.into()),
            None => function["input"].clone(),
        },
    };
    let build_tool_result = |id: &str, content: &str| ModelMessage::ToolResult {
        id: extract_text(&item[id]),
        content: extract_text(&item[content]),
    };
    match (item["type"].as_str(), role) {
        (Some("function_call"), _) => messages.push(build_tool_call(&item["call_id"], item)),
        (Some("function"), _) => messages.push(build_tool_call(&item["id"], &item["function"])),
        (Some("tool_use"), _) => messages.push(build_tool_call(&item["id"], item)),
        (Some("function_call_output"), _) => messages.push(build_tool_result("call_id", "output")),
        (Some("tool_result"), _) => messages.push(build_tool_result("tool_use_id", "content")),
        (_, "tool") => messages.push(build_tool_result("tool_call_id", "content")),
        _ => {
            match (item["content"].as_str().or(item["text"].as_str()), role) {
                (Some(text), "user") => messages.push(ModelMessage::User(text.into())),
                (Some(text), "assistant") if !text.is_empty() => messages.push(ModelMessage::Assistant(text.into())),
                _ => {}
            }
            iter_array(&item["content"])
                .chain(iter_array(&item["tool_calls"]))
                .for_each(|part| read_item(part, role, messages));
        }
    }
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A string, or the text blocks of an array.
fn extract_text(value: &Value) -> String {
    value.as_str().map_or_else(|| iter_array(value).filter_map(|block| block["text"].as_str()).collect(), str::to_owned)
}
