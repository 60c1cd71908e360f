//! Drives one turn: stores its events, delivers replies and cancellations, and writes its changes back.

use std::time::Duration;

use codec::ErrorCode;
use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, StreamExt};
use tokio::time::timeout;

use super::executor::{TurnExecutor, TurnUpdate};
use super::store::{Ownership, RunCommand, RunStore, RunUpdate};
use crate::error::{Error, ErrorKind};
use crate::turn::Outcome;

/// Bounds each control request, so that an unresponsive host cannot block a cancellation.
pub(super) const CONTROL_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The result of [`drive_turn`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TurnReport {
    /// The turn's own error if it has one, otherwise that of the write-back or the store.
    pub outcome: Result<Outcome, Error>,
    /// The number of paths that the write-back changed, also after a failed turn. 0 if the turn has no branch.
    pub write_back: Result<u64, Error>,
}

/// Drives `turn` to its end and records it in `store`.
pub async fn drive_turn(turn: &dyn TurnExecutor, store: &dyn RunStore) -> TurnReport {
    let mut driver = TurnDriver { turn, store, pending_write: None, write_error: None, is_cancel_sent: false };
    let outcome = match driver.stream_turn().await {
        Ok(Ok(outcome)) => Ok(outcome),
        Ok(Err(error)) if !may_leave_turn_running(&error) => Err(error),
        Err(error) if error.kind == ErrorKind::Detached => {
            return TurnReport { outcome: Err(error.clone()), write_back: Err(error) };
        }
        Ok(Err(error)) | Err(error) => {
            // The turn has no reader now. It must stop spending tokens, and stop writing before its write-back.
            driver.send_cancel().await;
            Err(error)
        }
    };
    let write_back = match turn.get_write_back_target() {
        // A flush error is kept in `write_error`, and returned again below.
        Some((branch, run)) => tokio::join!(Box::pin(branch.keep(run, &outcome)), driver.flush_store()).0,
        None => Ok(0),
    };
    let outcome = outcome.and_then(|outcome| write_back.clone().map(|_| outcome));
    // A store that refuses this update has ended the run by itself, and has already returned the reason.
    let _ = store.record_update(RunUpdate::Ended(outcome.as_ref()));
    let outcome = match driver.flush_store().await {
        Err(error) if outcome.is_ok() || error.kind == ErrorKind::Detached => Err(error),
        _ => outcome,
    };
    TurnReport { outcome, write_back }
}

/// Returns whether `error` ended the turn's stream on the worker's side, and not the turn on the host.
fn may_leave_turn_running(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Misbehaved | ErrorKind::EventsLost | ErrorKind::Unreachable)
}

pub(super) fn create_cancelled_error() -> Error {
    Error::permanent(ErrorCode::TurnCancelled, "the run was cancelled").with_kind(ErrorKind::Cancelled)
}

struct TurnDriver<'a> {
    turn: &'a dyn TurnExecutor,
    store: &'a dyn RunStore,
    pending_write: Option<BoxFuture<'a, Result<(), Error>>>,
    /// The first write that failed. No later write is started, since it would leave a gap.
    write_error: Option<Error>,
    is_cancel_sent: bool,
}

impl TurnDriver<'_> {
    /// Returns the turn's result, or as the outer error the reason why the driver stopped reading before it.
    ///
    /// Events are read while the previous batch is being written, so batches grow with the load and a single event is
    /// written at once.
    async fn stream_turn(&mut self) -> Result<Result<Outcome, Error>, Error> {
        let store = self.store;
        store.record_update(RunUpdate::TurnStarting)?;
        self.apply_commands().await?;
        if self.is_cancel_sent {
            return Err(create_cancelled_error());
        }
        self.flush_store().await?;

        let mut updates = self.turn.stream_updates(match store.get_ownership() {
            Ownership::Original | Ownership::AdoptedBeforeTurn => None,
            Ownership::AdoptedDuringTurn { last_sequence } => Some(last_sequence),
        });
        loop {
            self.pending_write = self.pending_write.take().or_else(|| store.take_write());
            tokio::select! {
                biased;
                Some(result) = OptionFuture::from(self.pending_write.as_mut()) => self.complete_write(result)?,
                () = store.wait_for_commands(), if !self.is_cancel_sent => self.apply_commands().await?,
                update = updates.next(), if !store.is_buffer_full() => {
                    let mut ready_update = Some(update);
                    while let Some(update) = ready_update {
                        store.record_update(match update {
                            Some(TurnUpdate::Event(event)) => RunUpdate::Event(event),
                            Some(TurnUpdate::Artifact(artifact)) => RunUpdate::Artifact(artifact),
                            Some(TurnUpdate::End(result)) => return Ok(*result),
                            None => return Err(Error::permanent(ErrorCode::TurnIncomplete, "the turn's stream has no end")),
                        })?;
                        ready_update = if store.is_buffer_full() { None } else { updates.next().now_or_never() };
                    }
                }
            }
        }
    }

    async fn apply_commands(&mut self) -> Result<(), Error> {
        for command in self.store.list_commands().await? {
            let RunCommand::Reply { request_id, reply } = command else {
                let is_delivered = self.send_cancel().await;
                self.store.record_update(RunUpdate::Cancelled)?;
                // A host that got the cancellation ends the stream itself, after the turn's last events.
                return if is_delivered { Ok(()) } else { Err(create_cancelled_error()) };
            };
            match timeout(CONTROL_REQUEST_TIMEOUT, self.turn.send_reply(&request_id, &reply)).await {
                // The store lists the command again.
                Err(_) | Ok(Err(Error { retryable: true, .. })) => {}
                Ok(Err(error)) => {
                    tracing::info!(%error, "a reply came too late");
                    self.store.record_update(RunUpdate::ReplyTooLate(&request_id))?;
                }
                Ok(Ok(())) => self.store.record_update(RunUpdate::ReplyApplied(&request_id))?,
            }
        }
        Ok(())
    }

    /// Cancels the turn, once. Returns whether this call delivered the cancellation.
    async fn send_cancel(&mut self) -> bool {
        !std::mem::replace(&mut self.is_cancel_sent, true)
            && timeout(CONTROL_REQUEST_TIMEOUT, self.turn.cancel_turn()).await.is_ok_and(|result| {
                result.inspect_err(|error| tracing::info!(%error, "cannot cancel the turn")).is_ok()
            })
    }

    /// Waits until every recorded update is stored.
    async fn flush_store(&mut self) -> Result<(), Error> {
        self.write_error.clone().map_or(Ok(()), Err)?;
        while let Some(write) = self.pending_write.take().or_else(|| self.store.take_write()) {
            let result = write.await;
            self.complete_write(result)?;
        }
        Ok(())
    }

    fn complete_write(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        (self.pending_write, self.write_error) = (None, result.clone().err());
        result
    }
}
