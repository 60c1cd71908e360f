//! Follows a run's log, whichever process writes it.

use std::sync::Arc;

use super::entry::SequencedEntry;
use super::error::Result;
use super::id::RunUuid;
use super::signals::{Subscription, Topic};
use super::store::SqlStore;

const ENTRIES_PER_PAGE: u32 = 32;

/// A reader of one run's log. It returns only committed entries.
pub struct LogFollower {
    run: RunUuid,
    last_seq: i64,
    subscription: Subscription,
    is_caught_up: bool,
}

impl LogFollower {
    /// Creates a reader of the entries of `run` after `last_seq`.
    pub fn new(store: &SqlStore, run: RunUuid, last_seq: i64) -> Self {
        Self { subscription: store.subscribe(Topic::Log(run)), run, last_seq, is_caught_up: false }
    }

    /// Returns whether the previous read reached the end of the log.
    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up
    }

    /// Returns the next entries. The result is empty after a few idle seconds, so the caller can send a keep-alive.
    pub async fn read_entries(&mut self, store: &SqlStore) -> Result<Arc<[SequencedEntry]>> {
        let mut entries = if self.is_caught_up { self.subscription.wait_for_change().await } else { Arc::default() };
        if entries.first().is_none_or(|first| first.seq != self.last_seq + 1) {
            entries = store.list_entries_after(self.run, self.last_seq, ENTRIES_PER_PAGE).await?.into();
            self.is_caught_up = entries.len() < ENTRIES_PER_PAGE as usize;
        }
        self.last_seq = entries.last().map_or(self.last_seq, |last| last.seq);
        Ok(entries)
    }
}
