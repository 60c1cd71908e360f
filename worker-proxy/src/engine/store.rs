//! The storage interface of the run driver.

use async_trait::async_trait;
use codec::{RunEvent, a2a::Artifact};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::turn::Outcome;

/// Records one run's progress, and supplies the commands that users address to that run.
///
/// An error of the kind [`ErrorKind::Detached`](crate::ErrorKind::Detached) stops the driver and leaves the host
/// running, for the run's next owner. Any other error cancels the turn, writes its changes back and releases the host.
#[async_trait]
pub trait RunStore: Send + Sync {
    /// Returns whether this process started the run or adopted it, and at which stage.
    fn get_ownership(&self) -> Ownership;

    /// Buffers `update` for the next [`Self::take_write`]. An error means that the store accepts no further events.
    fn record_update(&self, update: RunUpdate<'_>) -> Result<(), Error>;

    /// Returns whether the buffer is full. The driver then reads no events until it has called [`Self::take_write`].
    fn is_buffer_full(&self) -> bool;

    /// Empties the buffer into a future that stores its contents, or returns `None` if it is empty. The driver runs
    /// one such future at a time, and records further updates meanwhile.
    fn take_write(&self) -> Option<BoxFuture<'_, Result<(), Error>>>;

    /// Returns the commands whose result has not been recorded, oldest first.
    async fn list_commands(&self) -> Result<Vec<RunCommand>, Error>;

    /// Waits until [`Self::list_commands`] may have a new result. The driver can drop the future at any time.
    async fn wait_for_commands(&self);
}

/// Whether the current process started a run or adopted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// It is the run's first owner.
    Original,
    /// An earlier owner may have acquired a host, but did not store [`RunUpdate::TurnStarting`].
    AdoptedBeforeTurn,
    /// An earlier owner may have started the turn, so the run must stay on its host.
    AdoptedDuringTurn {
        /// The sequence number of the last stored event, or 0 if there is none.
        last_sequence: u64,
    },
}

/// A change that the driver reports to a [`RunStore`].
#[derive(Debug)]
pub enum RunUpdate<'a> {
    /// The turn is about to start or resume. The driver waits until this update is stored.
    TurnStarting,
    /// The turn's next event.
    Event(RunEvent),
    /// A result of the turn besides its answer.
    Artifact(Box<Artifact>),
    /// The host accepted the [`RunCommand::Reply`] for this request id.
    ReplyApplied(&'a str),
    /// The request with this id had expired or had another reply, so its [`RunCommand::Reply`] had no effect.
    ReplyTooLate(&'a str),
    /// The driver carried out a [`RunCommand::Cancel`].
    Cancelled,
    /// The turn's result after its write-back, or the reason why the run got no host.
    Ended(Result<&'a Outcome, &'a Error>),
}

/// An instruction from a user to the driver of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunCommand {
    /// Stops the run.
    Cancel,
    /// Resolves an approval request or a question.
    Reply {
        /// The `requestId` of the event that asked.
        request_id: String,
        /// The user's decision or answer.
        reply: InputReply,
    },
}

/// A user's response to an approval request or a question.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum InputReply {
    /// Allows the tool call, once.
    Approve,
    /// Refuses the tool call.
    Deny,
    /// The answer to a question.
    Answer(String),
}
