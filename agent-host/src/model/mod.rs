//! The client of a model provider's API: endpoints, wire formats, streaming and retries.
//!
//! [`RequestSender::send_with_retries`] is the entry point. `profile` holds what each provider needs in a request, and
//! `classify` and `finish_reason` what its errors and finish reasons mean.

mod accumulator;
mod classify;
mod client;
mod deduplicator;
mod endpoint;
mod error;
mod finish_reason;
mod format;
#[cfg(feature = "fuzzing")]
mod fuzz;
mod message;
mod profile;
mod retry;
mod settings;
mod span;
mod stream;
mod usage;

pub(crate) use accumulator::ModelReply;
pub(crate) use classify::MIN_CONTEXT_TOKENS;
#[cfg(feature = "copilot")]
pub(crate) use classify::classify_error;
pub(crate) use client::{ModelClient, RequestSender};
pub(crate) use deduplicator::TextDeduplicator;
pub(crate) use error::{ProviderError, ProviderErrorKind};
pub(crate) use finish_reason::FinishReason;
#[cfg(feature = "copilot")]
pub(crate) use finish_reason::parse_finish_reason;
pub(crate) use format::RequestOptions;
#[cfg(feature = "fuzzing")]
pub use fuzz::replay_model_stream;
pub(crate) use message::{
    FunctionCall, FunctionResult, ModelMessage, ModelMessagePart, is_identifier_character, sanitize_tool_name,
};
pub(crate) use settings::ModelSettings;
#[cfg(feature = "copilot")]
pub(crate) use span::RequestSpan;
pub(crate) use stream::StreamObserver;
pub(crate) use usage::{TokenCounts, TurnUsageLimits, UsageTracker};
