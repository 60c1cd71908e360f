//! The result of a turn, which closes its journal.

use codec::a2a::TaskState;
use codec::{CommandResult, ErrorCode, Failure, WriteBack};

/// The output of a successful turn.
#[derive(Debug, Default)]
pub(crate) struct TurnCompletion {
    pub answer: String,
    pub write_back: Option<WriteBack>,
    /// The result of a command turn, already redacted.
    pub command: Option<CommandResult>,
}

/// Maps a turn's `result` to its A2A task state.
pub(crate) fn get_terminal_state(result: &Result<TurnCompletion, Failure>) -> TaskState {
    match result {
        Ok(_) => TaskState::Completed,
        Err(failure) if failure.code == ErrorCode::TurnCancelled => TaskState::Canceled,
        Err(_) => TaskState::Failed,
    }
}
