//! Deserializes JSON whose field names may be in any letter case, with or without separators.
//!
//! Unknown fields are ignored, so `effective_permission_binding` would otherwise silently leave a run or a turn with
//! wider permissions than intended.

use serde::de::value::MapDeserializer;
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Map, Value};

/// A deserializer that matches struct fields by normalized name. Null, and a blank string for an `Option`, are absent.
pub(crate) struct LenientDeserializer(pub Value);

pub(crate) fn is_blank(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().is_empty())
}

fn normalize_name(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| !matches!(c, '_' | '-' | ' ')).map(|c| c.to_ascii_lowercase())
}

/// The members that are among `names` and not null, each under its canonical name.
fn select_known_fields(
    members: Map<String, Value>,
    names: &[&'static str],
) -> impl Iterator<Item = (&'static str, Value)> {
    members.into_iter().filter(|(_, value)| !value.is_null()).filter_map(|(key, value)| {
        Some((*names.iter().find(|name| normalize_name(name).eq(normalize_name(&key)))?, value))
    })
}

/// Rewrites the keys in `value` to their spelling in `names`, and the value of `tag` to lower case. Tagged enums need
/// this, because serde does not pass their field names to a deserializer.
pub(crate) fn normalize_keys(value: Value, tag: &str, names: &[&'static str]) -> Value {
    let normalize_field = |(name, value)| match value {
        Value::String(variant) if name == tag => (name, variant.to_ascii_lowercase().into()),
        value => (name, normalize_keys(value, tag, names)),
    };
    match value {
        Value::Array(items) => items.into_iter().map(|item| normalize_keys(item, tag, names)).collect(),
        Value::Object(members) => select_known_fields(members, names).map(normalize_field).collect(),
        value => value,
    }
}

impl<'de> Deserializer<'de> for LenientDeserializer {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if is_blank(&self.0) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Value::Object(members) = self.0 else { return self.0.deserialize_map(visitor) };
        visitor.visit_map(MapDeserializer::new(
            select_known_fields(members, fields).map(|(name, value)| (name, Self(value))),
        ))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for LenientDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
