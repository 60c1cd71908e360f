//! Turnbridge's wire types and their encoding. No I/O happens here.
//!
//! - [`a2a`]: the A2A 1.0 data model.
//! - [`configure`]: the request that assigns a run to a standby host.
//! - [`TurnSetup`], [`RunEvent`] and [`frame`]: a turn, and the stream that answers it.
//! - [`control`]: decisions and renewals sent while a turn runs.

// `proto_message!` names this crate in attributes, where `$crate` is not allowed.
extern crate self as codec;

pub mod a2a;
pub mod binding;
pub mod configure;
pub mod control;
pub mod event;
pub mod frame;
pub mod preview;
pub mod protojson;
pub mod route;
pub mod sse;

mod command;
mod data_part;
mod error_code;
mod failure;
mod ids;
mod item;
mod json;
mod lenient;
mod permissions;
#[cfg(feature = "schema")]
mod schema;
mod secret;
mod setup;
mod string_enum;
mod write_back;

pub use binding::{Binding, Operation, Policy};
pub use command::{CommandResult, CommandStatus, TurnCommand};
pub use configure::{ByokProvider, CopilotCredential, Provider, Purpose, RunConfig, WorkspaceSpec};
pub use data_part::{PartForm, RunEventDataPartCodec};
pub use error_code::ErrorCode;
pub use event::{Event, RunEvent};
pub use failure::Failure;
pub use ids::{InvalidRunId, RunId, TaskId};
pub use json::{Json, JsonError, from_json};
pub use permissions::Permissions;
pub use secret::Secret;
pub use setup::{HistoryEntry, HistoryToolCall, TurnMessage, TurnSetup};
pub use write_back::WriteBack;
