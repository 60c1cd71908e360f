//! JSON helpers that tolerate the differences between what providers send and what they document.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::model::error::{ProviderError, ProviderErrorKind};
use crate::model::usage::TokenCounts;

pub(super) fn parse_event<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, ProviderError> {
    serde_json::from_str(json).map_err(|error| {
        let kind = if error.is_eof() { ProviderErrorKind::StreamDropped } else { ProviderErrorKind::InvalidResponse };
        ProviderError::new(kind, format!("a stream event is not the expected JSON: {error}"))
    })
}

/// A field that is documented as a string. Null is the empty string, and a number or an object is its JSON text.
pub(super) enum LenientString<'a> {
    Text(Cow<'a, str>),
    /// An array of typed content chunks. It dereferences to the empty string.
    Chunks(Vec<Value>),
}

impl Default for LenientString<'_> {
    fn default() -> Self {
        Self::Text("".into())
    }
}

impl Deref for LenientString<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Chunks(_) => "",
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for LenientString<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LenientStringVisitor)
    }
}

struct LenientStringVisitor;

impl<'de> Visitor<'de> for LenientStringVisitor {
    type Value = LenientString<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("text")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(LenientString::Text(text.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(LenientString::Text(text.to_owned().into()))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(LenientString::default())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(LenientString::Text(number.to_string().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, chunks: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(chunks)).map(LenientString::Chunks)
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<Self::Value, A::Error> {
        Ok(LenientString::Text(Value::deserialize(MapAccessDeserializer::new(object))?.to_string().into()))
    }
}

/// The string field `name` of `object`, or the empty string.
pub(super) fn get_string<'a>(object: &'a Value, name: &str) -> &'a str {
    object[name].as_str().unwrap_or_default()
}

/// The text of `content`, which is a string, a content chunk or an array of chunks.
pub(super) fn extract_text(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(chunks) => chunks.iter().map(extract_text).collect(),
        chunk => chunk["text"].as_str().or(chunk["refusal"].as_str()).unwrap_or_default().into(),
    }
}

/// Appends `delta` to the string field `name` of `object`, creating the field if necessary.
pub(super) fn append_to_field(object: &mut Map<String, Value>, name: &str, delta: &str) {
    match object.get_mut(name) {
        Some(Value::String(text)) => text.push_str(delta),
        _ => _ = object.insert(name.into(), delta.into()),
    }
}

/// The token count at the JSON `pointer` in `usage`.
pub(super) fn get_token_count(usage: &Value, pointer: &str) -> Option<u64> {
    usage.pointer(pointer)?.as_f64().map(|count| count as u64)
}

/// Parses OpenAI's `usage` object, whose field names start with `input_prefix` and `output_prefix`.
pub(super) fn parse_openai_usage(usage: &Value, input_prefix: &str, output_prefix: &str) -> TokenCounts {
    let get_count = |pointer: &str| get_token_count(usage, pointer).unwrap_or(0);
    let input = get_count(&format!("/{input_prefix}_tokens"));
    let cached = get_token_count(usage, &format!("/{input_prefix}_tokens_details/cached_tokens"));
    // Gemini and xAI count reasoning tokens in the total only.
    let output = get_count(&format!("/{output_prefix}_tokens")).max(get_count("/total_tokens").saturating_sub(input));
    TokenCounts { input, cached: cached.unwrap_or_else(|| get_count("/prompt_cache_hit_tokens")), output }
}
