//! The messages of a conversation, independent of the wire format.

use serde_json::{Map, Value};

/// The size that a message or part counts for in addition to its text.
pub(super) const MESSAGE_OVERHEAD_BYTES: usize = 64;
const MAX_TOOL_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ModelMessage {
    User(String),
    /// In the order in which the model produced them. At least one is text or a call.
    Assistant(Vec<ModelMessagePart>),
    /// One for each call of the preceding message, in order.
    ToolResults(Vec<FunctionResult>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ModelMessagePart {
    Text {
        text: String,
        phase: Option<String>,
    },
    /// A Messages thinking block or a Responses reasoning item, to be sent back unchanged.
    ReasoningBlock(Map<String, Value>),
    /// The reasoning fields of a chat completions message, under the names that the server used.
    ReasoningFields(Map<String, Value>),
    Call(FunctionCall),
}

/// A tool call as the provider sends it and expects it back.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct FunctionCall {
    pub id: String,
    pub name: String,
    /// A JSON object, once the call is in a transcript.
    pub arguments: String,
    /// Gemini's `extra_content`, whose signature must be sent back.
    pub signature: Option<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FunctionResult {
    pub id: String,
    pub content: String,
    pub is_error: bool,
}

impl FunctionResult {
    pub fn new(id: String, content: String, is_error: bool) -> Self {
        // Some providers reject an empty result.
        Self { id, content: if content.is_empty() { "[No output.]".into() } else { content }, is_error }
    }
}

impl ModelMessagePart {
    pub fn from_text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into(), phase: None }
    }

    pub fn as_call(&self) -> Option<&FunctionCall> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }

    pub fn is_blank_text(&self) -> bool {
        matches!(self, Self::Text { text, .. } if text.trim().is_empty())
    }

    /// Whether this is reasoning that a provider has signed or encrypted.
    pub fn is_signed_reasoning(&self) -> bool {
        match self {
            Self::ReasoningBlock(_) => true,
            Self::ReasoningFields(fields) => fields.contains_key("reasoning_details"),
            Self::Text { .. } | Self::Call(_) => false,
        }
    }

    fn count_bytes(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::ReasoningBlock(json) | Self::ReasoningFields(json) => {
                serde_json::to_vec(json).map_or(0, |json| json.len())
            }
            Self::Call(call) => call.arguments.len(),
        }
    }
}

impl ModelMessage {
    /// The approximate size in a request. It is 0 for a message without parts or results.
    pub fn count_bytes(&self) -> usize {
        match self {
            Self::User(text) => MESSAGE_OVERHEAD_BYTES + text.len(),
            Self::Assistant(parts) => parts.iter().map(|part| MESSAGE_OVERHEAD_BYTES + part.count_bytes()).sum(),
            Self::ToolResults(results) => {
                results.iter().map(|result| MESSAGE_OVERHEAD_BYTES + result.content.len()).sum()
            }
        }
    }
}

/// `name` restricted to the characters and length that every provider accepts.
pub(crate) fn sanitize_tool_name(name: &str) -> String {
    name.chars().map(|c| if is_identifier_character(c) { c } else { '_' }).take(MAX_TOOL_NAME_BYTES).collect()
}

/// Whether every provider accepts `c` in a tool name or a call id.
pub(crate) fn is_identifier_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-')
}
