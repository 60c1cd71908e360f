//! The reasoning extensions of chat completions, assembled from their deltas so that they can be sent back.

use serde_json::{Map, Value, json};

use super::json::{append_to_field, extract_text};
use crate::model::accumulator::ResponseAccumulator;

/// The reasoning field that holds the text of Mistral's thinking chunks until the message is encoded.
const THINKING_FIELD: &str = "thinking";

/// Appends `delta` to the reasoning field `name`.
pub(super) fn append_reasoning_text(accumulator: &mut ResponseAccumulator, name: &str, delta: &str) {
    if let Some(fields) = accumulator.get_reasoning_fields(delta.len()) {
        append_to_field(fields, name, delta);
    }
}

/// Appends one of Mistral's `{"type": "thinking"}` content chunks.
pub(super) fn append_thinking_chunk(accumulator: &mut ResponseAccumulator, chunk: &Value) {
    append_reasoning_text(accumulator, THINKING_FIELD, &extract_text(&chunk["thinking"]));
}

/// Moves the thinking text out of `fields`, into the content chunk in which Mistral expects it back.
pub(super) fn take_thinking_chunk(fields: &mut Map<String, Value>) -> Option<Value> {
    let text = fields.remove(THINKING_FIELD)?;
    Some(json!({"type": "thinking", "thinking": [{"type": "text", "text": text}]}))
}

/// Merges a fragment of OpenRouter's `reasoning_details` into the block that it continues, or starts a block with it.
/// A signature is valid only for a block's complete text.
pub(super) fn merge_reasoning_detail(accumulator: &mut ResponseAccumulator, fragment: Value) {
    let fields = accumulator.get_reasoning_fields(fragment.to_string().len());
    let Some(Value::Array(blocks)) = fields.map(|fields| fields.entry("reasoning_details").or_insert(json!([]))) else {
        return;
    };
    let block = blocks.iter_mut().rfind(|block| block["index"] == fragment["index"]);
    match (block.filter(|block| is_continuation(block, &fragment)), fragment) {
        (Some(Value::Object(block)), Value::Object(fragment)) => {
            for (name, value) in fragment {
                match (name.as_str(), value.as_str()) {
                    ("text" | "summary", Some(delta)) => append_to_field(block, &name, delta),
                    _ if is_present(&value) => _ = block.insert(name, value),
                    _ => {}
                }
            }
        }
        (_, fragment) => blocks.push(fragment),
    }
}

/// Whether `fragment` continues `block`, which has the same index. Some upstreams give all blocks index 0.
fn is_continuation(block: &Value, fragment: &Value) -> bool {
    let is_field_different =
        |name: &str| is_present(&block[name]) && is_present(&fragment[name]) && block[name] != fragment[name];
    let follows_signed_text =
        is_present(&block["signature"]) && is_present(&block["text"]) && is_present(&fragment["text"]);
    // Encrypted blocks arrive whole.
    block["type"] != "reasoning.encrypted"
        && !is_field_different("type")
        && !is_field_different("id")
        && !follows_signed_text
}

fn is_present(value: &Value) -> bool {
    !value.is_null() && value != ""
}
