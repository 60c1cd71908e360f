//! The entries of a run's log, and the counters that are stored with them.

use codec::a2a::{Artifact, Message};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::state::RunStatus;

/// An entry with its position in the log.
#[derive(Debug, Clone)]
pub struct SequencedEntry {
    /// The sequence number, which starts at 1 and has no gaps.
    pub seq: i64,
    /// The content.
    pub entry: RunEntry,
}

/// The content of a row of `entries`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RunEntry {
    /// A message from a caller.
    Message(Box<Message>),
    /// A state transition.
    Status(RunStatus),
    /// Chunks of the answer that arrived together.
    Text {
        /// The chunks, in order.
        deltas: Vec<String>,
        /// Whether they begin the answer.
        first: bool,
        /// Whether they end the answer.
        last: bool,
    },
    /// The number of bytes to remove from the end of the answer.
    Retract(usize),
    /// An A2A artifact other than the answer text.
    Artifact(Box<Artifact>),
    /// Events that only the operator may see.
    Internal(Vec<Box<RawValue>>),
}

/// The column `entries.kind`, by which readers select entries.
#[derive(Debug, Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RunEntryKind {
    /// [`RunEntry::Message`].
    Message,
    /// [`RunEntry::Text`], [`RunEntry::Retract`] and [`RunEntry::Artifact`].
    Output,
    /// [`RunEntry::Status`].
    Status,
    /// [`RunEntry::Internal`].
    Internal,
}

impl RunEntry {
    pub(super) fn get_kind(&self) -> RunEntryKind {
        match self {
            Self::Message(_) => RunEntryKind::Message,
            Self::Text { .. } | Self::Retract(_) | Self::Artifact(_) => RunEntryKind::Output,
            Self::Status(_) => RunEntryKind::Status,
            Self::Internal(_) => RunEntryKind::Internal,
        }
    }

    pub(super) fn into_status(self) -> Option<RunStatus> {
        if let Self::Status(status) = self { Some(status) } else { None }
    }
}

/// The counters from which a new owner continues a run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunProgress {
    /// The sequence number of the last stored event.
    pub cursor: u64,
    /// Whether any text of the answer is stored.
    pub has_text: bool,
    /// The answer's length in bytes.
    pub answer_end: usize,
    /// The length in bytes of the answer's prefix that comes from completed messages.
    pub earlier_messages_end: usize,
    /// The total size in bytes of the stored entries.
    pub bytes: usize,
    /// The bytes that reading the task loads: text (including retracted and resent text), artifacts and replies.
    pub task_bytes: usize,
    /// The number of approval requests so far.
    pub approvals_asked: usize,
    /// The number of questions so far.
    pub questions_asked: usize,
}
