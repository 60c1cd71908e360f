//! The stored form of a user's command to a run.

use codec::a2a::Message;
use serde::{Deserialize, Serialize};

use super::input_request::InputRequest;
use crate::engine::store::InputReply;

/// A command with its audit data.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CommandRecord {
    /// The sender's identity, in the application's own format.
    pub by: serde_json::Value,
    /// When the command was received.
    pub at: jiff::Timestamp,
    /// The action that the run's owner must perform.
    pub action: CommandAction,
}

/// The kinds of [`CommandRecord`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CommandAction {
    /// Cancels the run.
    Cancel,
    /// Resolves an open request.
    Reply {
        /// The request, as the sender was shown it.
        request: InputRequest,
        /// The decision or answer.
        reply: InputReply,
        /// The message that carried it, for the run's history.
        message: Box<Message>,
    },
}

/// The result of a reply. A cancellation stays `Open`, since the run's state is its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ReplyOutcome {
    /// The owner has not delivered it yet.
    Open,
    /// The host accepted it.
    #[serde(rename = "obeyed")]
    Applied,
    /// The host had stopped waiting for it.
    TooLate,
}

impl CommandRecord {
    /// Returns the id of the request that the command resolves, which is empty for a cancellation.
    pub fn get_request_id(&self) -> &str {
        match &self.action {
            CommandAction::Cancel => "",
            CommandAction::Reply { request, .. } => &request.id,
        }
    }
}
