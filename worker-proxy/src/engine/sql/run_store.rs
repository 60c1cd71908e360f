//! The driver's storage interface for one run in the database.

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::append::LogBatch;
use super::error::StoreError;
use super::recorder::RunRecorder;
use super::rows::RunHead;
use super::signals::{Subscription, Topic};
use super::state::{RunState, RunStatus};
use super::store::SqlStore;
use crate::engine::store::{Ownership, RunCommand, RunStore, RunUpdate};
use crate::error::Error;

/// Clean-up for a run that fails or is cancelled. It completes before that state is stored, so if the owner dies in
/// between, the next owner repeats it.
pub type EarlyEndHook<'a> = dyn Fn() -> BoxFuture<'a, Result<(), StoreError>> + Send + Sync + 'a;

/// The [`RunStore`] of a run that this process owns.
pub struct SqlRunStore<'a> {
    store: &'a SqlStore,
    head: &'a RunHead,
    before_early_end: &'a EarlyEndHook<'a>,
    recorder: Mutex<RunRecorder>,
    command_subscription: tokio::sync::Mutex<Subscription>,
}

impl<'a> SqlRunStore<'a> {
    /// Continues the log of the run whose row was `head` when this process inserted or adopted it.
    pub fn new(store: &'a SqlStore, head: &'a RunHead, before_early_end: &'a EarlyEndHook<'a>) -> Self {
        let command_subscription = store.subscribe(Topic::Commands(head.id)).into();
        Self { store, head, before_early_end, recorder: RunRecorder::new(head).into(), command_subscription }
    }

    /// Returns the latest recorded status.
    pub fn get_status(&self) -> RunStatus {
        self.recorder.lock().status.clone()
    }

    async fn commit_batch(&self, batch: LogBatch) -> Result<(), Error> {
        if batch.find_last_status().is_some_and(|status| status.state.has_ended_early()) {
            // A replaced owner sees its turn fail while the run goes on, so it must be fenced before it cleans up.
            self.store.list_open_commands(self.head.id, self.head.epoch).await?;
            (self.before_early_end)().await?;
        }
        Ok(self.store.append_batch(batch).await?)
    }
}

#[async_trait]
impl RunStore for SqlRunStore<'_> {
    fn get_ownership(&self) -> Ownership {
        match (self.head.epoch, self.head.status.state) {
            (1, _) => Ownership::Original,
            (_, RunState::Accepted) => Ownership::AdoptedBeforeTurn,
            _ => Ownership::AdoptedDuringTurn { last_sequence: self.head.progress.cursor },
        }
    }

    fn record_update(&self, update: RunUpdate<'_>) -> Result<(), Error> {
        self.recorder.lock().record_update(update)
    }

    fn is_buffer_full(&self) -> bool {
        self.recorder.lock().is_batch_full()
    }

    fn take_write(&self) -> Option<BoxFuture<'_, Result<(), Error>>> {
        self.recorder.lock().take_batch().map(|batch| self.commit_batch(batch).boxed())
    }

    async fn list_commands(&self) -> Result<Vec<RunCommand>, Error> {
        let commands = self.store.list_open_commands(self.head.id, self.head.epoch).await?;
        let mut recorder = self.recorder.lock();
        Ok(commands.into_iter().filter_map(|command| recorder.track_command(command.action)).collect())
    }

    async fn wait_for_commands(&self) {
        self.command_subscription.lock().await.wait_for_change().await;
    }
}
