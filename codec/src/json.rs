//! Parses external JSON with errors that name the field, and holds JSON values unparsed.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// A JSON syntax or data error, with its position or field path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct JsonError(pub String);

/// Reads a whole JSON document, with or without a byte order mark.
pub fn from_json<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T, JsonError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // Tracking the path allocates at every key, so it is done only after a failure.
    serde_json::from_slice(bytes).map_err(|error| match error.is_data() {
        true => deserialize_with_path::<T>(&mut serde_json::Deserializer::from_slice(bytes))
            .err()
            .unwrap_or(JsonError(error.to_string())),
        // ASCII saved as UTF-16 is valid UTF-8, with a NUL byte beside each character.
        false if str::from_utf8(bytes).is_err() || bytes.contains(&0) => {
            JsonError(format!("malformed JSON: it must be saved as UTF-8, not UTF-16 or a code page ({error})"))
        }
        false => JsonError(format!("malformed JSON: {error}")),
    })
}

/// Deserializes, and prefixes an error with the path of the invalid field.
pub(crate) fn deserialize_with_path<'de, T: Deserialize<'de>>(
    deserializer: impl Deserializer<'de>,
) -> Result<T, JsonError> {
    serde_path_to_error::deserialize(deserializer).map_err(|error| JsonError(error.to_string()))
}

/// Appends `value` as JSON.
pub(crate) fn append_json(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    // Writing to a `Vec` cannot fail, and no type of this crate has a map key that is not a string.
    let write_result = serde_json::to_writer(out, value);
    debug_assert!(write_result.is_ok());
}

/// A JSON value kept as its text. It never holds a line break, so it fits in an SSE line.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Json(Box<RawValue>);

impl Json {
    /// The value's text.
    pub fn get(&self) -> &str {
        self.0.get()
    }

    /// Deserializes the value as a `T`.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, JsonError> {
        from_json(self.get().as_bytes())
    }
}

impl From<&serde_json::Value> for Json {
    fn from(value: &serde_json::Value) -> Self {
        Self(serde_json::value::to_raw_value(value).unwrap_or_default())
    }
}

impl From<serde_json::Value> for Json {
    fn from(value: serde_json::Value) -> Self {
        Self::from(&value)
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        if memchr::memchr2(b'\n', b'\r', raw.get().as_bytes()).is_none() {
            return Ok(Self(raw));
        }
        // In valid JSON a line break can only be white space.
        RawValue::from_string(raw.get().replace(['\n', '\r'], " ")).map(Self).map_err(serde::de::Error::custom)
    }
}

/// A string that borrows from the document unless it has escapes.
#[derive(Deserialize)]
pub(crate) struct BorrowedString<'a>(#[serde(borrow)] pub std::borrow::Cow<'a, str>);
