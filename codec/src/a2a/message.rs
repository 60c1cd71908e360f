//! Messages, their parts, and the request that sends one.

use crate::proto_message;
use crate::protojson::{Integer, decode_base64, deserialize_nullable, proto_enum};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A `google.protobuf.Struct`.
pub type Metadata = serde_json::Map<String, serde_json::Value>;

proto_enum! {
    pub enum Role {
        #[default]
        Unspecified = 0 "ROLE_UNSPECIFIED",
        User = 1 "ROLE_USER",
        Agent = 2 "ROLE_AGENT",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum Content {
    Text(String),
    Raw(
        #[serde(serialize_with = "serialize_base64")]
        #[cfg_attr(feature = "schema", schemars(with = "String"))]
        Vec<u8>,
    ),
    Url(String),
    Data(Value),
}

fn serialize_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(!try_from))]
#[serde(rename_all = "camelCase", try_from = "PartFields")]
pub struct Part {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub media_type: String,
    #[serde(flatten)]
    pub content: Content,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub filename: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Metadata>,
}

impl Part {
    pub fn new(content: Content, media_type: impl Into<String>) -> Self {
        Self { content, media_type: media_type.into(), filename: String::new(), metadata: None }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Content::Text(text.into()), "")
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.content {
            Content::Text(text) => Some(text),
            Content::Raw(_) | Content::Url(_) | Content::Data(_) => None,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartFields {
    text: Option<String>,
    raw: Option<String>,
    url: Option<String>,
    #[serde(deserialize_with = "deserialize_nullable_value")]
    data: Option<Value>,
    #[serde(alias = "media_type", deserialize_with = "deserialize_nullable")]
    media_type: String,
    #[serde(deserialize_with = "deserialize_nullable")]
    filename: String,
    metadata: Option<Metadata>,
}

/// For a `google.protobuf.Value`, null is a value.
fn deserialize_nullable_value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

impl TryFrom<PartFields> for Part {
    type Error = String;

    fn try_from(fields: PartFields) -> Result<Self, String> {
        let content = match (fields.text, fields.raw, fields.url, fields.data) {
            (Some(text), None, None, None | Some(Value::Null)) => Content::Text(text),
            (None, Some(raw), None, None | Some(Value::Null)) => {
                Content::Raw(decode_base64(&raw).map_err(|error| format!("raw is not base64: {error}"))?)
            }
            (None, None, Some(url), None | Some(Value::Null)) => Content::Url(url),
            (None, None, None, Some(data)) => Content::Data(data),
            _ => return Err("a part has exactly one of text, raw, url and data".into()),
        };
        Ok(Self { content, media_type: fields.media_type, filename: fields.filename, metadata: fields.metadata })
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct Message {
        #[serde(alias = "message_id")]
        pub message_id: String,
        #[serde(alias = "context_id")]
        pub context_id: String,
        #[serde(alias = "task_id")]
        pub task_id: String,
        pub role: Role,
        pub parts: Vec<Part>,
        pub metadata: Option<Metadata>,
        pub extensions: Vec<String>,
        #[serde(alias = "reference_task_ids")]
        pub reference_task_ids: Vec<String>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct SendMessageRequest {
        pub tenant: String,
        pub message: Option<Message>,
        pub configuration: Option<SendMessageConfiguration>,
        pub metadata: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct SendMessageConfiguration {
        #[serde(alias = "accepted_output_modes")]
        pub accepted_output_modes: Vec<String>,
        #[serde(alias = "task_push_notification_config")]
        pub task_push_notification_config: Option<TaskPushNotificationConfig>,
        #[serde(alias = "history_length")]
        pub history_length: Option<Integer<i32>>,
        #[serde(alias = "return_immediately")]
        pub return_immediately: bool,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct TaskPushNotificationConfig {
        pub tenant: String,
        pub id: String,
        #[serde(alias = "task_id")]
        pub task_id: String,
        pub url: String,
        pub token: String,
        pub authentication: Option<AuthenticationInfo>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct AuthenticationInfo {
        pub scheme: String,
        pub credentials: String,
    }
}
