//! A non-persistent run store: it forwards events to a `TurnLog`, and is cancelled by a `CancellationToken`.

use async_trait::async_trait;
use codec::RunEvent;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::store::{Ownership, RunCommand, RunStore, RunUpdate};
use crate::error::Error;

/// Limits how far the driver reads ahead of a slow log.
const MAX_BUFFERED_EVENTS: usize = 32;

/// Receives a turn's events. `()` discards them.
#[async_trait]
pub trait TurnLog: Send + Sync {
    /// Takes the next `events`, in order. An error cancels the turn.
    async fn append_events(&self, events: &[RunEvent]) -> Result<(), Error>;
}

#[async_trait]
impl TurnLog for () {
    async fn append_events(&self, _: &[RunEvent]) -> Result<(), Error> {
        Ok(())
    }
}

/// The [`RunStore`] of a run that no other process adopts. Approvals go to the agent's [`crate::Approver`].
pub struct LogStore<'a> {
    log: &'a dyn TurnLog,
    cancellation: &'a CancellationToken,
    buffer: Mutex<Vec<RunEvent>>,
}

impl<'a> LogStore<'a> {
    /// Creates a store that passes events to `log`, and cancels the run when `cancellation` is cancelled.
    pub fn new(log: &'a dyn TurnLog, cancellation: &'a CancellationToken) -> Self {
        Self { log, cancellation, buffer: Mutex::default() }
    }
}

#[async_trait]
impl RunStore for LogStore<'_> {
    fn get_ownership(&self) -> Ownership {
        Ownership::Original
    }

    fn record_update(&self, update: RunUpdate<'_>) -> Result<(), Error> {
        if let RunUpdate::Event(event) = update {
            self.buffer.lock().push(event);
        }
        Ok(())
    }

    fn is_buffer_full(&self) -> bool {
        self.buffer.lock().len() >= MAX_BUFFERED_EVENTS
    }

    fn take_write(&self) -> Option<BoxFuture<'_, Result<(), Error>>> {
        let events = std::mem::take(&mut *self.buffer.lock());
        (!events.is_empty()).then(|| async move { self.log.append_events(&events).await }.boxed())
    }

    async fn list_commands(&self) -> Result<Vec<RunCommand>, Error> {
        Ok(self.cancellation.is_cancelled().then_some(RunCommand::Cancel).into_iter().collect())
    }

    async fn wait_for_commands(&self) {
        self.cancellation.cancelled().await;
    }
}
