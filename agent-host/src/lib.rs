//! The Turnbridge pod: runs one run's agent turns in a sandbox and streams them over A2A.
//!
//! [`main`] is the whole program. [`main_with_runtime`] is the same with a custom agent loop, a [`Runtime`].
//! A program that starts hosts on its own machine also needs [`LISTEN_LINE_PREFIX`] and [`build_toolchain_flags`].
//!
//! A request passes from `server` through `lifecycle` to the configured `run`. The bridge in `turn` passes each turn to
//! a `runtime`, which calls a `model` and `tools`. Tools work in a `workspace`, and commands run in a `sandbox`. All of
//! them write to the journal in `events`.

mod approval;
mod callbacks;
mod cli;
mod credential_url;
mod events;
mod json_body;
mod lifecycle;
mod mcp;
mod model;
mod preview;
mod redact;
mod run;
mod runtime;
mod sandbox;
mod server;
mod tools;
mod truncate;
mod turn;
mod value_parsers;
mod workspace;

pub use cli::{LISTEN_LINE_PREFIX, main, main_with_runtime};
pub use events::EventSink;
pub use runtime::{Conversation, Runtime, TurnInput, TurnOutput};
pub use sandbox::build_toolchain_flags;

/// The private parsers, for the fuzz targets.
#[cfg(feature = "fuzzing")]
pub mod fuzz {
    pub use crate::model::replay_model_stream;
    pub use crate::tools::apply_patch_to_bytes;
}
