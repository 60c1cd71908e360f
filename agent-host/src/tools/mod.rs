//! The tools that the model calls. Every call passes the permission check, then the approval gate.

mod arguments;
mod builtin;
mod command;
mod conversation;
mod fetch;
mod files;
mod html;
mod preview;
mod redaction_mark_guard;
mod registry;
mod settings;
mod tool;
mod turn;
mod user_command;

#[cfg(feature = "fuzzing")]
pub use self::files::apply_patch_to_bytes;
pub(crate) use self::registry::ToolRegistry;
pub(crate) use self::settings::ToolSettings;
pub(crate) use self::tool::{CallContext, Tool, ToolExecutionError};
pub(crate) use self::tool::{ToolInvocation, ToolOutput, ToolSpec};
pub(crate) use self::turn::TurnTools;
