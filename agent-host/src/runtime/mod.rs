//! The runtimes that execute a turn: the native tool loop for a run with its own API key, and GitHub Copilot's.

#[cfg(feature = "copilot")]
mod copilot;
mod interface;
mod native;
mod prompt;
mod rejected_call;
mod settings;
mod start;
mod transcript;

pub use interface::{Conversation, Runtime, TurnInput, TurnOutput};
pub(crate) use settings::RuntimeSettings;
pub(crate) use start::start_runtime;
