//! OpenAI's chat completions API, which most compatible servers implement.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::chat_reasoning::{
    append_reasoning_text, append_thinking_chunk, merge_reasoning_detail, take_thinking_chunk,
};
use super::interface::{RequestOptions, WireFormat};
use super::json::{LenientString, extract_text, parse_event, parse_openai_usage};
use crate::model::accumulator::{CallDelta, ResponseAccumulator};
use crate::model::classify::parse_error;
use crate::model::error::ProviderError;
use crate::model::message::{FunctionCall, ModelMessage, ModelMessagePart};
use crate::model::profile::ModelProfile;
use crate::tools::ToolSpec;

pub(super) struct ChatCompletions;

impl WireFormat for ChatCompletions {
    fn get_messages_field(&self) -> &'static str {
        "messages"
    }

    fn encode_options(&self, options: &RequestOptions, profile: &ModelProfile) -> (Value, Vec<Value>) {
        let mut fields = json!({"model": options.model, "stream": true});
        if profile.sends_stream_options {
            fields["stream_options"] = json!({"include_usage": true});
        }
        if let Some(limit) = profile.get_output_limit() {
            let name = if profile.uses_max_completion_tokens { "max_completion_tokens" } else { "max_tokens" };
            fields[name] = limit.into();
        }
        (fields, vec![json!({"role": "system", "content": options.system_prompt})])
    }

    fn encode_tool(&self, tool: &ToolSpec) -> Value {
        let function = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
        json!({"type": "function", "function": function})
    }

    fn encode_message(&self, message: &ModelMessage, profile: &ModelProfile, _: bool) -> Vec<Value> {
        match message {
            ModelMessage::User(text) => vec![json!({"role": "user", "content": text})],
            ModelMessage::Assistant(parts) => vec![encode_assistant_message(parts, profile)],
            ModelMessage::ToolResults(results) => results
                .iter()
                .map(|result| json!({"role": "tool", "tool_call_id": result.id, "content": result.content}))
                .collect(),
        }
    }

    fn decode_event(&self, json: &str, accumulator: &mut ResponseAccumulator) -> Result<(), ProviderError> {
        let chunk: Chunk = parse_event(json)?;
        let choice = chunk.choices.into_iter().flatten().next().unwrap_or_default();
        if chunk.error.is_some() || choice.error.is_some() {
            return Err(parse_error(None, json));
        }
        accumulator.set_model(&chunk.model);
        if let Some(usage) = chunk.usage.filter(|usage| usage.get("prompt_tokens").is_some()) {
            accumulator.tokens = parse_openai_usage(&usage, "prompt", "completion");
        }
        if let Some(delta) = choice.delta {
            decode_delta(delta, accumulator);
        }
        accumulator.set_finish_reason(&choice.finish_reason);
        Ok(())
    }
}

fn encode_assistant_message(parts: &[ModelMessagePart], profile: &ModelProfile) -> Value {
    let mut fields = Map::new();
    let mut content = String::new();
    for part in parts {
        match part {
            ModelMessagePart::Text { text, .. } => content.push_str(text),
            ModelMessagePart::ReasoningFields(reasoning_fields) => fields.extend(reasoning_fields.clone()),
            ModelMessagePart::ReasoningBlock(_) | ModelMessagePart::Call(_) => {}
        }
    }
    if let Some(placeholder) = profile.reasoning_placeholder
        && fields.get("reasoning_content").is_none_or(|reasoning| reasoning == "")
    {
        fields.insert("reasoning_content".into(), placeholder.into());
    }
    let thinking_chunk = take_thinking_chunk(&mut fields);
    let content = Some(content).filter(|content| !content.is_empty());
    let mut message = Value::Object(fields);
    message["role"] = "assistant".into();
    message["content"] = match thinking_chunk {
        Some(chunk) => [chunk].into_iter().chain(content.map(|text| json!({"type": "text", "text": text}))).collect(),
        None => content.into(),
    };
    let calls: Vec<_> = parts.iter().filter_map(ModelMessagePart::as_call).map(encode_call).collect();
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn encode_call(call: &FunctionCall) -> Value {
    let mut item =
        json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    if let Some(signature) = &call.signature {
        item["extra_content"] = signature.clone();
    }
    item
}

fn decode_delta(delta: ChoiceDelta, accumulator: &mut ResponseAccumulator) {
    // An empty `reasoning_content` is retained too: a server that sends the field may require it back.
    if let Some(text) = &delta.reasoning_content {
        append_reasoning_text(accumulator, "reasoning_content", text);
    }
    if !delta.reasoning.is_empty() {
        append_reasoning_text(accumulator, "reasoning", &delta.reasoning);
    }
    for fragment in delta.reasoning_details.unwrap_or_default() {
        merge_reasoning_detail(accumulator, fragment);
    }
    match &delta.content {
        LenientString::Text(text) => accumulator.append_text(text),
        LenientString::Chunks(chunks) => {
            for chunk in chunks {
                match chunk["type"].as_str() {
                    Some("thinking") => append_thinking_chunk(accumulator, chunk),
                    _ => accumulator.append_text(&extract_text(chunk)),
                }
            }
        }
    }
    accumulator.append_text(&delta.refusal);
    for ToolCallDelta { index, id, function, extra_content } in delta.tool_calls.unwrap_or_default() {
        let FunctionDelta { name, arguments } = function.unwrap_or_default();
        let call = accumulator.append_call_delta(CallDelta { index, id: &id, name: &name, arguments: &arguments });
        if let (Some(call), Some(signature)) = (call, extra_content) {
            call.signature = Some(signature);
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Chunk<'a> {
    #[serde(borrow)]
    model: LenientString<'a>,
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Value>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<ChoiceDelta<'a>>,
    finish_reason: LenientString<'a>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChoiceDelta<'a> {
    #[serde(borrow)]
    content: LenientString<'a>,
    refusal: LenientString<'a>,
    reasoning_content: Option<LenientString<'a>>,
    reasoning: LenientString<'a>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<ToolCallDelta<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolCallDelta<'a> {
    index: Option<i64>,
    #[serde(borrow)]
    id: LenientString<'a>,
    function: Option<FunctionDelta<'a>>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FunctionDelta<'a> {
    #[serde(borrow)]
    name: LenientString<'a>,
    arguments: LenientString<'a>,
}
