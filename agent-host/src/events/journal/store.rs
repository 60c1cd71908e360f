//! The journal's storage, and the operations of its writer.

use super::budget::JournalBudget;
use super::closing::ClosingFrames;
use super::completion::TurnCompletion;
use super::segments::SegmentQueue;
use codec::event::TurnEnd;
use codec::frame::{FrameWriter, get_cursor_after_event};
use codec::{Event, Failure, PartForm, RunEventDataPartCodec, TaskId};
use parking_lot::Mutex;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The approximate memory of a journal without its items: its fields, its registry entry and a waiting task.
const JOURNAL_OVERHEAD_BYTES: usize = 2048;

/// Events that are less than this apart are a burst.
const MAX_BURST_INTERVAL: Duration = Duration::from_micros(250);

#[derive(Debug)]
pub(crate) struct Journal {
    pub(super) frame_writer: FrameWriter,
    codec: RunEventDataPartCodec,
    pub(super) budget: Arc<JournalBudget>,
    pub(super) state: Mutex<JournalState>,
    /// Signalled when a reader advances or is dropped, and when the turn ends.
    pub(super) change_notifier: Notify,
}

#[derive(Debug, Default)]
pub(super) struct JournalState {
    pub events: SegmentQueue,
    /// Empty until the turn ends.
    pub closing_frames: ClosingFrames,
    pub readers: Vec<ReaderSlot>,
    /// The number of readers ever opened, and the newest reader's id.
    pub opened_reader_count: u64,
    /// The highest byte offset in `events` that any reader has consumed.
    pub sent_offset: usize,
    /// Whether any reader has consumed the last frame.
    pub is_delivered: bool,
    /// This journal's share of `JournalBudget::used_bytes`. `None` after `release_budget`.
    charged_bytes: Option<usize>,
}

#[derive(Debug)]
pub(super) struct ReaderSlot {
    pub id: u64,
    pub cursor: u64,
    pub waker: Option<ReaderWaker>,
}

/// Wakes a reader that has consumed every item so far.
#[derive(Debug)]
pub(super) struct ReaderWaker {
    pub waker: Waker,
    pub idle_since: Instant,
}

impl ReaderWaker {
    /// Wakes the reader at once for an isolated event. In a burst, defers it until the other ready tasks have run, so
    /// that a model's HTTP chunks share socket writes. That halves the host's CPU time per delta.
    fn wake(self) {
        if self.idle_since.elapsed() < MAX_BURST_INTERVAL {
            // The first poll of `yield_now` registers the waker for the scheduler's next I/O poll.
            let _ = pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(&self.waker));
        } else {
            self.waker.wake();
        }
    }
}

impl JournalState {
    /// The number of items so far: the task, the events and the closing frames.
    pub(super) fn count_items(&self) -> u64 {
        get_cursor_after_event(self.events.get_last_sequence()) + self.closing_frames.get_item_count()
    }

    fn get_size_bytes(&self) -> usize {
        JOURNAL_OVERHEAD_BYTES + self.events.get_retained_bytes() + self.closing_frames.get_frames_after(0).len()
    }

    /// Evicts sent events beyond the current limits, and updates this journal's share of `budget`.
    pub(super) fn trim_to_budget(&mut self, budget: &JournalBudget) {
        self.evict_sent_events(budget.get_limits().max_sent_bytes);
        let size = self.get_size_bytes();
        if let Some(charged_bytes) = &mut self.charged_bytes {
            budget.used_bytes.fetch_add(size.wrapping_sub(std::mem::replace(charged_bytes, size)), Relaxed);
        }
    }

    /// Evicts events that are more than `retained_bytes` behind `sent_offset`, unless an open reader needs them.
    fn evict_sent_events(&mut self, retained_bytes: usize) {
        let slowest_cursor = self.readers.iter().map(|reader| reader.cursor).min().unwrap_or(u64::MAX);
        self.events.evict_before(self.sent_offset.saturating_sub(retained_bytes), slowest_cursor);
    }

    fn wake_readers(&mut self) {
        self.readers.iter_mut().filter_map(|reader| reader.waker.take()).for_each(ReaderWaker::wake);
    }
}

impl Journal {
    pub(crate) fn new(task_id: TaskId, context_id: &str, form: PartForm, budget: Arc<JournalBudget>) -> Arc<Self> {
        Arc::new(Self {
            frame_writer: FrameWriter::new(task_id, context_id),
            codec: RunEventDataPartCodec(form),
            budget,
            state: Mutex::new(JournalState { charged_bytes: Some(0), ..JournalState::default() }),
            change_notifier: Notify::new(),
        })
    }

    /// Whether the journal is below its limit, so that the producer may append.
    pub(crate) fn has_capacity(&self) -> bool {
        let (mut state, max_bytes) = (self.state.lock(), self.budget.get_limits().max_total_bytes);
        if state.events.get_bytes_after_oldest_segment() >= max_bytes {
            // The limits may have been reduced since the last read.
            state.trim_to_budget(&self.budget);
        }
        // The oldest segment is not counted: one oversized event that cannot be evicted would block the producer.
        state.events.get_bytes_after_oldest_segment() < max_bytes
    }

    pub(crate) async fn wait_for_capacity(&self) {
        self.wait_until(|| self.has_capacity()).await;
    }

    /// Waits until the turn has ended.
    pub(crate) async fn wait_until_closed(&self) {
        self.wait_until(|| !self.state.lock().closing_frames.is_empty()).await;
    }

    /// Waits until a reader has consumed the last frame.
    pub(crate) async fn wait_until_delivered(&self) {
        self.wait_until(|| self.state.lock().is_delivered).await;
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let notification = self.change_notifier.notified();
            if condition() {
                return;
            }
            notification.await;
        }
    }

    /// Adds an event, even if the journal is full.
    pub(crate) fn append(&self, event: &Event) {
        self.append_with(|sequence, buffer| self.codec.encode(sequence, event, buffer));
    }

    /// Adds an `agent.message.delta`, even if the journal is full.
    pub(crate) fn append_delta(&self, delta: &str) {
        self.append_with(|sequence, buffer| self.codec.encode_delta(sequence, delta, buffer));
    }

    fn append_with(&self, encode: impl FnOnce(u64, &mut Vec<u8>)) {
        let mut state = self.state.lock();
        // Events from a task that outlived its turn are discarded.
        if state.closing_frames.is_empty() {
            if state.events.push(encode) {
                state.trim_to_budget(&self.budget);
            }
            state.wake_readers();
        }
    }

    /// Ends the turn with its last event and its closing frames. It never waits for capacity.
    pub(crate) fn close(&self, result: &Result<TurnCompletion, Failure>) {
        let last_event: Event = match result {
            Ok(completion) => TurnEnd { turn_id: "0".into(), command: completion.command.clone() }.into(),
            Err(failure) => failure.clone().into(),
        };
        let mut state = self.state.lock();
        state.events.push(|sequence, buffer| self.codec.encode(sequence, &last_event, buffer));
        state.events.shrink_newest_segment();
        state.closing_frames =
            ClosingFrames::new(&self.frame_writer, self.codec.0, state.events.get_last_sequence(), result);
        state.trim_to_budget(&self.budget);
        state.wake_readers();
        self.change_notifier.notify_waiters();
    }

    /// The sequence of the newest event, or 0.
    pub(crate) fn get_last_sequence(&self) -> u64 {
        self.state.lock().events.get_last_sequence()
    }

    /// `None` while the journal has a reader. Otherwise a number that changes whenever a reader is opened.
    pub(crate) fn get_readerless_epoch(&self) -> Option<u64> {
        let state = self.state.lock();
        state.readers.is_empty().then_some(state.opened_reader_count)
    }

    /// Evicts all sent events except those that may still be in flight, and returns the journal's size in bytes.
    pub(crate) fn trim_to_in_flight_bytes(&self) -> usize {
        let mut state = self.state.lock();
        state.evict_sent_events(self.budget.reduced_limits.max_sent_bytes);
        state.get_size_bytes()
    }

    /// Removes the journal from the budget of undelivered turns, and returns its size in bytes.
    pub(crate) fn release_budget(&self) -> usize {
        let mut state = self.state.lock();
        state.readers.shrink_to_fit();
        self.budget.used_bytes.fetch_sub(state.charged_bytes.take().unwrap_or(0), Relaxed);
        state.get_size_bytes()
    }
}
