//! The message that starts a turn: an optional setup part, then text.

use crate::a2a::{self, Content, ErrorKind, Message, Part, Role, SendMessageRequest};
use crate::binding::Binding;
use crate::command::TurnCommand;
use crate::data_part::PartForm;
use crate::json::{self, Json, from_json};
use crate::lenient::{LenientDeserializer, normalize_keys};
use crate::protojson::{deserialize_nullable, is_default};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

/// The longest `messageId` or `contextId`, in bytes.
const MAX_ID_BYTES: usize = 512;

/// One turn's settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase")]
pub struct TurnSetup {
    /// The run that the turn is meant for, with or without a `-suffix`.
    #[serde(skip_serializing_if = "is_default")]
    pub run_id: Option<String>,
    /// Whether the turn continues its context's conversation. Otherwise the conversation is reset.
    #[serde(deserialize_with = "deserialize_nullable")]
    pub is_revision: bool,
    /// The model for this turn, instead of the configured one.
    #[serde(skip_serializing_if = "is_default")]
    pub model_id: Option<String>,
    /// Appended to the host's system prompt.
    #[serde(skip_serializing_if = "is_default")]
    pub system_prompt_context: Option<String>,
    /// Narrows the run's permissions for this turn.
    #[serde(skip_serializing_if = "is_default")]
    pub effective_permission_binding: Option<Binding>,
    /// The earlier messages of a conversation that the pod does not have yet.
    #[serde(deserialize_with = "deserialize_history", skip_serializing_if = "is_default")]
    pub history: Vec<HistoryEntry>,
    /// A shell command to run in place of the model. The message then has no text, so a host that does not know this
    /// field rejects it.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Option<TurnCommand>,
}

impl TurnSetup {
    /// The media type of its part.
    pub const MEDIA_TYPE: &str = "application/x-agentweaver-agent-setup+json";
}

/// One message of an earlier conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "role", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum HistoryEntry {
    /// A task or a follow-up.
    User {
        /// The user's text.
        text: String,
    },
    /// One reply of the model.
    Assistant {
        /// The reply's text.
        #[serde(default)]
        text: String,
        /// The reply's tool calls.
        #[serde(default, skip_serializing_if = "is_default")]
        tool_calls: Vec<HistoryToolCall>,
    },
    /// The result of a call in the reply before it.
    Tool {
        /// The tool call's id.
        call_id: String,
        /// What the tool returned.
        content: String,
        /// Whether the call failed.
        #[serde(default, skip_serializing_if = "is_default")]
        is_error: bool,
    },
}

/// A tool call in an earlier conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct HistoryToolCall {
    /// The call's id.
    pub call_id: String,
    /// The tool's name.
    pub tool_name: String,
    /// Its arguments, as JSON text.
    pub arguments: String,
}

/// Deserializes a history whose field names may be in any letter case, with or without separators.
fn deserialize_history<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<HistoryEntry>, D::Error> {
    const FIELD_NAMES: [&str; 8] =
        ["role", "text", "toolCalls", "callId", "toolName", "arguments", "content", "isError"];
    let entries = json::deserialize_with_path::<Option<_>>(normalize_keys(
        Value::deserialize(deserializer)?,
        "role",
        &FIELD_NAMES,
    ));
    entries.map(Option::unwrap_or_default).map_err(de::Error::custom)
}

/// The fields of a `message:stream` request that a turn uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct TurnMessage {
    /// The turn's idempotency key: the same id never runs twice.
    pub message_id: String,
    /// The conversation. When empty, the host opens a new one.
    pub context_id: String,
    /// The turn's settings. Without them it continues its context as configured.
    pub setup: Option<TurnSetup>,
    /// The encoding of the setup part. The response's parts use the same encoding.
    pub form: PartForm,
    /// The text parts, joined.
    pub prompt: String,
}

impl TurnMessage {
    /// Reads only the `messageId`, for a request that resumes.
    pub fn parse_message_id(body: &[u8]) -> Result<String, a2a::Error> {
        #[derive(Deserialize)]
        struct Request {
            message: MessageIdOnly,
        }
        #[derive(Deserialize)]
        struct MessageIdOnly {
            #[serde(rename = "messageId", alias = "message_id")]
            message_id: String,
        }
        Ok(from_json::<Request>(body).map_err(create_invalid_error)?.message.message_id)
    }

    /// Reads and checks a request.
    pub fn from_json(body: &[u8]) -> Result<Self, a2a::Error> {
        let request: SendMessageRequest = from_json(body).map_err(create_invalid_error)?;
        let message = request.message.ok_or_else(|| create_invalid_error("message is required"))?;
        if message.message_id.is_empty() {
            return Err(create_invalid_error("message.messageId is required"));
        }
        if message.message_id.len().max(message.context_id.len()) > MAX_ID_BYTES {
            return Err(create_invalid_error(format_args!(
                "message.messageId and contextId have at most {MAX_ID_BYTES} bytes"
            )));
        }
        if message.role != Role::User {
            return Err(create_invalid_error("message.role must be ROLE_USER"));
        }
        if !message.task_id.is_empty() && message.context_id.is_empty() {
            let error_message =
                "each turn is a task of its own: continue a conversation by its contextId, not by taskId";
            return Err(a2a::Error::new(ErrorKind::UnsupportedOperation, error_message));
        }
        let mut turn = Self { message_id: message.message_id, context_id: message.context_id, ..Self::default() };
        for part in message.parts {
            turn.add_part(part)?;
        }
        let has_text = !turn.prompt.trim().is_empty();
        let cause = match turn.setup.as_ref().and_then(|setup| setup.command.as_ref()) {
            None if !has_text => "message.parts has no text",
            Some(_) if has_text => "a message whose setup has a command must have no text",
            Some(command) if command.script.trim().is_empty() => "the setup's command.script is blank",
            Some(command) if command.timeout_ms == 0 => "the setup's command.timeoutMs is 0",
            None | Some(_) => return Ok(turn),
        };
        Err(create_invalid_error(cause))
    }

    fn add_part(&mut self, part: Part) -> Result<(), a2a::Error> {
        let (form, setup) = match (part.content, part.media_type == TurnSetup::MEDIA_TYPE) {
            (Content::Text(text), false) => {
                self.prompt.push_str(&text);
                return Ok(());
            }
            (Content::Data(data), true) => (PartForm::Data, Ok(data)),
            (Content::Raw(bytes), true) => (PartForm::Raw, from_json(&bytes)),
            _ => {
                let message = format!("a turn takes text parts, and one data or raw part of {}", TurnSetup::MEDIA_TYPE);
                return Err(a2a::Error::new(ErrorKind::ContentTypeNotSupported, message));
            }
        };
        let setup = setup
            .and_then(|setup| json::deserialize_with_path(LenientDeserializer(setup)))
            .map_err(|error| create_invalid_error(format_args!("the setup part: {error}")))?;
        self.form = form;
        match self.setup.replace(setup) {
            Some(_) => Err(create_invalid_error("message.parts has two setup parts")),
            None => Ok(()),
        }
    }

    /// Unpacks the JSON that an Agentweaver worker sends as an Operator Assistant's text. Such a worker's setup is a
    /// `raw` part; any other text is the user's, and stays unchanged even if it is JSON.
    pub fn unpack_operator_envelope(&mut self) {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct OperatorEnvelope {
            message: String,
            agent_definition: Option<String>,
            #[serde(default, deserialize_with = "deserialize_history")]
            history: Vec<HistoryEntry>,
        }
        if let (PartForm::Raw, Some(setup)) = (self.form, &mut self.setup)
            && let Ok(envelope) = from_json::<OperatorEnvelope>(self.prompt.as_bytes())
        {
            self.prompt = envelope.message;
            setup.system_prompt_context = envelope.agent_definition.or(setup.system_prompt_context.take());
            setup.history = envelope.history;
        }
    }

    /// The request's body.
    pub fn to_json(&self) -> Vec<u8> {
        let setup = self.setup.as_ref().map(|setup| {
            let setup = serde_json::json!(setup);
            let content = match self.form {
                PartForm::Data => Content::Data(setup),
                PartForm::Raw => Content::Raw(Json::from(setup).get().into()),
            };
            Part::new(content, TurnSetup::MEDIA_TYPE)
        });
        let message = Message {
            message_id: self.message_id.clone(),
            context_id: self.context_id.clone(),
            role: Role::User,
            parts: setup.into_iter().chain((!self.prompt.is_empty()).then(|| Part::text(&self.prompt))).collect(),
            ..Message::default()
        };
        let mut body = Vec::new();
        json::append_json(&mut body, &SendMessageRequest { message: Some(message), ..SendMessageRequest::default() });
        body
    }
}

fn create_invalid_error(message: impl ToString) -> a2a::Error {
    a2a::Error::invalid(message.to_string())
}
