//! The decoded items of a turn's SSE stream. The stream cursor is the number of items received.

use crate::a2a::TaskState;
use crate::event::RunEvent;
use crate::write_back::WriteBack;

/// One item of a turn's stream.
#[derive(Clone, Debug, PartialEq)]
pub enum TurnStreamItem {
    /// The A2A `task` frame that starts the stream.
    Task,
    /// One part of the `events` artifact.
    Event(RunEvent),
    /// The text of the `answer` artifact: the turn's final response.
    Text(String),
    /// The `write-back` artifact: the commit with the turn's file changes.
    WriteBack(Box<WriteBack>),
    /// The task state of a `statusUpdate` frame.
    Status(TaskState),
    /// A part with an unrecognized media type. It still increments the cursor.
    Unknown,
}
