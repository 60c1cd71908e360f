//! The providers' wire formats: encoders of requests and decoders of stream events.

mod anthropic;
mod chat;
mod chat_reasoning;
mod interface;
mod json;
mod request_builder;
mod responses;

pub(crate) use interface::RequestOptions;
pub(super) use interface::WireFormat;
pub(super) use request_builder::RequestBuilder;
