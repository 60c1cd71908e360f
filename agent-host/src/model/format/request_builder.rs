//! Builds request bodies incrementally.

use bytes::Bytes;
use serde_json::Value;

use super::anthropic::AnthropicMessages;
use super::chat::ChatCompletions;
use super::interface::{RequestOptions, WireFormat};
use super::responses::Responses;
use crate::model::message::ModelMessage;
use crate::model::profile::{ApiKind, ModelProfile};

/// Builds the requests of a conversation that is only appended to, encoding each message once.
pub(in crate::model) struct RequestBuilder {
    pub format: &'static dyn WireFormat,
    profile: ModelProfile,
    /// The last request body, whose buffer the next one reuses.
    last_body: Bytes,
    /// How many messages of `last_body` the next body repeats unchanged.
    prefix_message_count: usize,
    /// The offset in `last_body` at which those messages end.
    prefix_bytes: usize,
}

impl RequestBuilder {
    pub fn new(profile: ModelProfile, options: &RequestOptions) -> Self {
        let format: &dyn WireFormat = match profile.api {
            ApiKind::ChatCompletions => &ChatCompletions,
            ApiKind::Responses => &Responses,
            ApiKind::Messages => &AnthropicMessages,
        };
        let (mut fields, initial_items) = format.encode_options(options, &profile);
        if !options.tools.is_empty() {
            fields["tools"] = options.tools.iter().map(|tool| format.encode_tool(tool)).collect();
        }
        let mut json = fields.to_string().into_bytes();
        json.pop();
        json.extend_from_slice(format!(",\"{}\":[", format.get_messages_field()).as_bytes());
        append_items(&mut json, &initial_items);
        Self { format, profile, prefix_message_count: 0, prefix_bytes: json.len(), last_body: json.into() }
    }

    pub fn build_body(&mut self, messages: &[ModelMessage]) -> Bytes {
        // This copies only if the HTTP client still holds the last body.
        let mut json = Vec::from(std::mem::take(&mut self.last_body));
        json.truncate(self.prefix_bytes);
        for (message_count, message) in (1..).zip(messages).skip(self.prefix_message_count) {
            let is_cache_breakpoint = message_count == messages.len() && self.format.has_cache_breakpoint();
            append_items(&mut json, &self.format.encode_message(message, &self.profile, is_cache_breakpoint));
            if !is_cache_breakpoint {
                (self.prefix_message_count, self.prefix_bytes) = (message_count, json.len());
            }
        }
        json.extend_from_slice(b"]}");
        self.last_body = json.into();
        self.last_body.clone()
    }
}

/// Appends `items` to the unclosed array at the end of `json`.
fn append_items(json: &mut Vec<u8>, items: &[Value]) {
    for item in items {
        if json.last() != Some(&b'[') {
            json.push(b',');
        }
        // Writing a `Value` to memory cannot fail.
        let _ = serde_json::to_writer(&mut *json, item);
    }
}

#[cfg(test)]
mod tests {
    use codec::ByokProvider;
    use codec::configure::ProviderType;

    use super::*;

    #[test]
    fn an_incremental_body_equals_one_built_from_scratch() {
        let options = RequestOptions { model: "m", system_prompt: "s", tools: &[] };
        let provider = ByokProvider::new(ProviderType::OpenAi, "https://h".parse().unwrap(), "m", Default::default());
        let messages = ["a", "b", "c", "d"].map(|text| ModelMessage::User(text.into()));
        for api in [ApiKind::Messages, ApiKind::ChatCompletions, ApiKind::Responses] {
            let mut profile = ModelProfile::for_model(&provider, "m", None);
            profile.api = api;
            let mut builder = RequestBuilder::new(profile, &options);
            let build_from_scratch =
                |message_count| RequestBuilder::new(profile, &options).build_body(&messages[..message_count]);
            let retained_body = builder.build_body(&messages[..1]);
            for message_count in [1, 3, 3, 4] {
                assert_eq!(builder.build_body(&messages[..message_count]), build_from_scratch(message_count));
            }
            assert_eq!(retained_body, build_from_scratch(1));
        }
    }
}
