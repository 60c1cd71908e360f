//! OpenAI's Responses API, with `store: false`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::interface::{RequestOptions, WireFormat};
use super::json::{LenientString, extract_text, get_string, parse_event, parse_openai_usage};
use crate::model::accumulator::{CallDelta, ResponseAccumulator};
use crate::model::classify::parse_error;
use crate::model::error::ProviderError;
use crate::model::message::{ModelMessage, ModelMessagePart};
use crate::model::profile::ModelProfile;
use crate::tools::ToolSpec;

pub(super) struct Responses;

impl WireFormat for Responses {
    fn get_messages_field(&self) -> &'static str {
        "input"
    }

    fn encode_options(&self, options: &RequestOptions, profile: &ModelProfile) -> (Value, Vec<Value>) {
        let mut fields =
            json!({"model": options.model, "instructions": options.system_prompt, "stream": true, "store": false});
        if profile.includes_encrypted_reasoning {
            fields["include"] = json!(["reasoning.encrypted_content"]);
        }
        if let Some(limit) = profile.get_output_limit() {
            fields["max_output_tokens"] = limit.into();
        }
        (fields, Vec::new())
    }

    fn encode_tool(&self, tool: &ToolSpec) -> Value {
        // Strict schemas, the default on this API, would make every optional argument required.
        json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters,
            "strict": false})
    }

    fn encode_message(&self, message: &ModelMessage, _: &ModelProfile, _: bool) -> Vec<Value> {
        match message {
            ModelMessage::User(text) => vec![json!({"type": "message", "role": "user", "content": text})],
            ModelMessage::Assistant(parts) => parts.iter().filter_map(encode_part).collect(),
            ModelMessage::ToolResults(results) => results
                .iter()
                .map(|result| json!({"type": "function_call_output", "call_id": result.id, "output": result.content}))
                .collect(),
        }
    }

    fn decode_event(&self, json: &str, accumulator: &mut ResponseAccumulator) -> Result<(), ProviderError> {
        let ResponsesEvent { kind, delta, output_index: index, item, response } = parse_event(json)?;
        match &*kind {
            "response.output_text.delta" | "response.refusal.delta" => accumulator.append_text(&delta),
            "response.function_call_arguments.delta" => {
                accumulator.append_call_delta(CallDelta { index, arguments: &delta, ..CallDelta::default() });
            }
            "response.output_item.added" => decode_item_start(index, &item, accumulator),
            "response.output_item.done" => decode_item_end(index, item, json.len(), accumulator),
            "response.completed" => decode_response_end(response, "completed", accumulator),
            "response.incomplete" => decode_response_end(response, "incomplete", accumulator),
            "response.failed" | "error" => return Err(parse_error(None, json)),
            "keepalive" => accumulator.has_keep_alive = true,
            // Reasoning and its summaries stream as deltas, but are retained only from their finished item.
            _ => accumulator.has_progress |= !delta.is_empty(),
        }
        Ok(())
    }
}

/// Messages and calls are sent without their item ids, which would refer to items that were not stored.
fn encode_part(part: &ModelMessagePart) -> Option<Value> {
    match part {
        ModelMessagePart::Text { text, phase } => {
            let mut item = json!({"type": "message", "role": "assistant", "content": text});
            if let Some(phase) = phase {
                item["phase"] = phase.as_str().into();
            }
            Some(item)
        }
        ModelMessagePart::ReasoningBlock(item) => Some(item.clone().into()),
        ModelMessagePart::ReasoningFields(_) => None,
        ModelMessagePart::Call(call) => {
            Some(json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}))
        }
    }
}

/// The id and name of a `function_call` item, without its arguments.
fn build_call_delta(index: Option<i64>, item: &Value) -> CallDelta<'_> {
    CallDelta { index, id: get_string(item, "call_id"), name: get_string(item, "name"), arguments: "" }
}

fn decode_item_start(index: Option<i64>, item: &Value, accumulator: &mut ResponseAccumulator) {
    match get_string(item, "type") {
        "function_call" => _ = accumulator.append_call_delta(build_call_delta(index, item)),
        "message" => accumulator.push_part(ModelMessagePart::from_text(""), 0),
        _ => accumulator.has_progress = true,
    }
}

/// The finished `item` is authoritative, since its deltas may be incomplete.
fn decode_item_end(index: Option<i64>, item: Value, byte_count: usize, accumulator: &mut ResponseAccumulator) {
    match get_string(&item, "type") {
        "function_call" => {
            let mut delta = build_call_delta(index, &item);
            if delta.id.is_empty() && matches!(accumulator.parts.last(), Some(ModelMessagePart::Call(_))) {
                // A name without an id would start another call.
                delta.name = "";
            }
            if let (Some(call), Some(arguments)) = (accumulator.append_call_delta(delta), item["arguments"].as_str())
                && !arguments.is_empty()
            {
                call.arguments = arguments.into();
            }
        }
        "message" => {
            if !accumulator.has_text_in_last_message() {
                accumulator.append_text(&extract_text(&item["content"]));
            }
            if let Some(ModelMessagePart::Text { phase, .. }) = accumulator.parts.last_mut() {
                *phase = item["phase"].as_str().map(str::to_owned);
            }
        }
        // The provider would look up an item without content by its id, and not find it.
        "reasoning" if item["encrypted_content"].is_string() || item["content"][0].is_object() => {
            if let Value::Object(item) = item {
                accumulator.push_part(ModelMessagePart::ReasoningBlock(item), byte_count);
            }
        }
        _ => {}
    }
}

/// `event_status` is the status that the event's type implies, for a `response` that has none.
fn decode_response_end(mut response: Value, event_status: &str, accumulator: &mut ResponseAccumulator) {
    accumulator.set_model(get_string(&response, "model"));
    accumulator.tokens = parse_openai_usage(&response["usage"], "input", "output");
    let reasons = [get_string(&response["incomplete_details"], "reason"), get_string(&response, "status")];
    accumulator.set_finish_reason(reasons.into_iter().find(|reason| !reason.is_empty()).unwrap_or(event_status));
    accumulator.has_terminal_event = true;
    // Some servers stream no items, and send them all here.
    if accumulator.parts.is_empty()
        && let Some(Value::Array(items)) = response.get_mut("output").map(Value::take)
    {
        for (index, item) in (0..).zip(items) {
            decode_item_start(Some(index), &item, accumulator);
            decode_item_end(Some(index), item, 0, accumulator);
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponsesEvent<'a> {
    #[serde(borrow, rename = "type")]
    kind: LenientString<'a>,
    delta: LenientString<'a>,
    output_index: Option<i64>,
    item: Value,
    response: Value,
}
