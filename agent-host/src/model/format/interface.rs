//! The trait that each wire format implements.

use serde_json::Value;

use crate::model::accumulator::ResponseAccumulator;
use crate::model::error::ProviderError;
use crate::model::message::ModelMessage;
use crate::model::profile::ModelProfile;
use crate::tools::ToolSpec;

/// The fields that are the same in all requests of a turn.
#[derive(Clone, Copy)]
pub(crate) struct RequestOptions<'a> {
    pub model: &'a str,
    pub system_prompt: &'a str,
    pub tools: &'a [&'a ToolSpec],
}

pub(in crate::model) trait WireFormat: Send + Sync {
    /// The name of the request field that lists the conversation.
    fn get_messages_field(&self) -> &'static str;

    /// The request's other fields except `tools`, and the items that precede the conversation in its list.
    fn encode_options(&self, options: &RequestOptions, profile: &ModelProfile) -> (Value, Vec<Value>);

    fn encode_tool(&self, tool: &ToolSpec) -> Value;

    /// Whether the last message carries a prompt cache breakpoint, and is therefore encoded again in the next request.
    fn has_cache_breakpoint(&self) -> bool {
        false
    }

    /// The list items for `message`.
    fn encode_message(&self, message: &ModelMessage, profile: &ModelProfile, is_cache_breakpoint: bool) -> Vec<Value>;

    /// Decodes the `json` of one stream event into `accumulator`.
    fn decode_event(&self, json: &str, accumulator: &mut ResponseAccumulator) -> Result<(), ProviderError>;
}
