//! Anthropic's Messages API.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::interface::{RequestOptions, WireFormat};
use super::json::{LenientString, append_to_field, get_string, get_token_count, parse_event};
use crate::model::accumulator::{CallDelta, ResponseAccumulator};
use crate::model::classify::parse_error;
use crate::model::error::ProviderError;
use crate::model::message::{FunctionResult, ModelMessage, ModelMessagePart};
use crate::model::profile::ModelProfile;
use crate::model::usage::TokenCounts;
use crate::tools::ToolSpec;

pub(super) struct AnthropicMessages;

impl WireFormat for AnthropicMessages {
    fn get_messages_field(&self) -> &'static str {
        "messages"
    }

    fn encode_options(&self, options: &RequestOptions, profile: &ModelProfile) -> (Value, Vec<Value>) {
        let mut system = encode_text(options.system_prompt);
        add_cache_breakpoint(&mut system);
        let max_tokens = profile.get_output_limit();
        (json!({"model": options.model, "stream": true, "max_tokens": max_tokens, "system": [system]}), Vec::new())
    }

    fn encode_tool(&self, tool: &ToolSpec) -> Value {
        json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters})
    }

    fn has_cache_breakpoint(&self) -> bool {
        true
    }

    fn encode_message(&self, message: &ModelMessage, _: &ModelProfile, is_cache_breakpoint: bool) -> Vec<Value> {
        let (role, mut content): (_, Vec<_>) = match message {
            ModelMessage::User(text) => ("user", vec![encode_text(text)]),
            ModelMessage::Assistant(parts) => ("assistant", parts.iter().filter_map(encode_part).collect()),
            ModelMessage::ToolResults(results) => ("user", results.iter().map(encode_result).collect()),
        };
        if is_cache_breakpoint && let Some(block) = content.last_mut() {
            add_cache_breakpoint(block);
        }
        let mut item = json!({"role": role});
        item["content"] = content.into();
        vec![item]
    }

    fn decode_event(&self, json: &str, accumulator: &mut ResponseAccumulator) -> Result<(), ProviderError> {
        let event: MessagesEvent = parse_event(json)?;
        let delta = event.delta.unwrap_or_default();
        match &*event.kind {
            "content_block_delta" => match &*delta.kind {
                "thinking_delta" => append_to_thinking_block(accumulator, "thinking", &delta.thinking),
                "signature_delta" => append_to_thinking_block(accumulator, "signature", &delta.signature),
                "input_json_delta" if !delta.partial_json.is_empty() => {
                    let arguments = &delta.partial_json;
                    accumulator.append_call_delta(CallDelta { index: event.index, arguments, ..CallDelta::default() });
                }
                _ => accumulator.append_text(&delta.text),
            },
            "content_block_start" => {
                decode_block_start(event.index, event.content_block.unwrap_or_default(), json.len(), accumulator)
            }
            "message_start" => {
                accumulator.set_model(get_string(&event.message, "model"));
                update_token_counts(&mut accumulator.tokens, &event.message["usage"]);
            }
            "message_delta" => {
                update_token_counts(&mut accumulator.tokens, &event.usage);
                accumulator.set_finish_reason(&delta.stop_reason);
            }
            "message_stop" => accumulator.has_terminal_event = true,
            "ping" => accumulator.has_keep_alive = true,
            "error" => return Err(parse_error(None, json)),
            _ => {}
        }
        Ok(())
    }
}

fn encode_text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The provider caches the request up to `block`. The system prompt's breakpoint also covers the tools.
fn add_cache_breakpoint(block: &mut Value) {
    block["cache_control"] = json!({"type": "ephemeral"});
}

fn encode_part(part: &ModelMessagePart) -> Option<Value> {
    match part {
        ModelMessagePart::Text { text, .. } => Some(encode_text(text)),
        ModelMessagePart::ReasoningBlock(block) => Some(block.clone().into()),
        ModelMessagePart::ReasoningFields(_) => None,
        ModelMessagePart::Call(call) => {
            let mut block = json!({"type": "tool_use", "id": call.id, "name": call.name});
            block["input"] = serde_json::from_str::<Map<_, _>>(&call.arguments).unwrap_or_default().into();
            Some(block)
        }
    }
}

fn encode_result(result: &FunctionResult) -> Value {
    json!({"type": "tool_result", "tool_use_id": result.id, "content": result.content, "is_error": result.is_error})
}

fn append_to_thinking_block(accumulator: &mut ResponseAccumulator, field: &str, delta: &str) {
    if let Some(block) = accumulator.get_reasoning_block(delta.len()) {
        append_to_field(block, field, delta);
    }
}

fn decode_block_start(
    index: Option<i64>,
    block: Map<String, Value>,
    byte_count: usize,
    accumulator: &mut ResponseAccumulator,
) {
    let get_field = |name| block.get(name).and_then(Value::as_str).unwrap_or_default();
    match get_field("type") {
        "text" => accumulator.append_text(get_field("text")),
        "thinking" | "redacted_thinking" => accumulator.push_part(ModelMessagePart::ReasoningBlock(block), byte_count),
        "tool_use" => {
            // Anthropic sends `{}` here and the input in deltas. Some compatible servers send the whole input here.
            let input = block.get("input").filter(|input| input.as_object().is_some_and(|input| !input.is_empty()));
            let arguments = &input.map(Value::to_string).unwrap_or_default();
            accumulator.append_call_delta(CallDelta { index, id: get_field("id"), name: get_field("name"), arguments });
        }
        _ => {}
    }
}

/// The counts in `usage` are cumulative, and its `input_tokens` excludes cache reads and cache writes.
fn update_token_counts(tokens: &mut TokenCounts, usage: &Value) {
    let get_count = |pointer| get_token_count(usage, pointer).unwrap_or(0);
    tokens.cached = tokens.cached.max(get_count("/cache_read_input_tokens"));
    let uncached_counts = ["/input_tokens", "/cache_creation_input_tokens"].map(get_count);
    tokens.input = tokens.input.max(uncached_counts.into_iter().fold(tokens.cached, u64::saturating_add));
    tokens.output = get_token_count(usage, "/output_tokens").unwrap_or(tokens.output);
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MessagesEvent<'a> {
    #[serde(borrow, rename = "type")]
    kind: LenientString<'a>,
    index: Option<i64>,
    delta: Option<MessagesDelta<'a>>,
    content_block: Option<Map<String, Value>>,
    message: Value,
    usage: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MessagesDelta<'a> {
    #[serde(borrow, rename = "type")]
    kind: LenientString<'a>,
    text: LenientString<'a>,
    partial_json: LenientString<'a>,
    thinking: LenientString<'a>,
    signature: LenientString<'a>,
    stop_reason: LenientString<'a>,
}
