//! The fuzz target's entry point to the stream decoders.

use codec::ByokProvider;

use super::accumulator::ResponseAccumulator;
use super::format::{RequestBuilder, RequestOptions};
use super::message::ModelMessage;
use super::profile::ModelProfile;

/// Decodes each line of `events` as a stream event, and returns the request that would send the reply back.
pub fn replay_model_stream(provider: &ByokProvider, events: &str) -> bytes::Bytes {
    let options = RequestOptions { model: "m", system_prompt: "", tools: &[] };
    let mut request_builder = RequestBuilder::new(ModelProfile::for_model(provider, options.model, None), &options);
    let mut accumulator = ResponseAccumulator::default();
    for event in events.lines() {
        let _ = request_builder.format.decode_event(event, &mut accumulator);
    }
    let parts = accumulator.into_reply().map(|reply| reply.parts).unwrap_or_default();
    request_builder.build_body(&[ModelMessage::Assistant(parts)])
}
