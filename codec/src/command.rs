//! A command turn, which runs one shell command in place of the model.

use crate::protojson::deserialize_integer;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

/// The shell command of a command turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct TurnCommand {
    /// The command line. It runs in the workspace root, in the same sandbox as `run_command`.
    pub script: String,
    /// The time after which it is killed, at least 1. The host's `--command-seconds` caps it.
    #[serde(deserialize_with = "deserialize_integer")]
    pub timeout_ms: u64,
}

impl TurnCommand {
    /// The skill that the card of a host lists if the host runs command turns.
    pub const SKILL_ID: &str = "command";
}

/// The result of a command turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CommandResult {
    /// How the command ended.
    pub status: CommandStatus,
    /// Its stdout and stderr, interleaved. Beyond the tool output limit, the middle is omitted.
    pub output: String,
}

impl CommandResult {
    /// Whether the command exited with code 0.
    pub fn is_success(&self) -> bool {
        self.status == CommandStatus::Exited { code: 0 }
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum CommandStatus {
    /// It exited.
    Exited {
        /// The exit code.
        #[serde(deserialize_with = "deserialize_integer")]
        code: i32,
    },
    /// A signal terminated it.
    Signaled {
        /// The signal number.
        #[serde(deserialize_with = "deserialize_integer")]
        signal: i32,
    },
    /// The host killed it at its timeout.
    TimedOut {
        /// The timeout that applied, after the host's cap.
        #[serde(deserialize_with = "deserialize_integer")]
        timeout_ms: u64,
    },
}

impl fmt::Display for CommandStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited { code } => write!(f, "exit code {code}"),
            Self::Signaled { signal } => write!(f, "killed by signal {signal}"),
            Self::TimedOut { timeout_ms } => write!(f, "timed out after {:?}", Duration::from_millis(timeout_ms)),
        }
    }
}
