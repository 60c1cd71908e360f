//! The interface through which a runtime and its tools emit a turn's events.

use super::journal::Journal;
use crate::redact::{Redactor, StreamRedactor};
use codec::Event;
use codec::event::Usage;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The writing end of a turn's journal. It redacts secrets, and waits while the journal is full.
///
/// Every method can be dropped at its `await`: the event is then not written at all.
#[derive(Clone, Debug)]
pub struct EventSink(Arc<SinkState>);

#[derive(Debug)]
struct SinkState {
    task_id: String,
    journal: Arc<Journal>,
    redactor: Redactor,
    text_redactor: Mutex<StreamRedactor>,
    usage: Mutex<Option<Usage>>,
    has_progressed: AtomicBool,
    idle_guard_count: AtomicUsize,
}

/// Suspends the turn's idle timeout until it is dropped.
#[derive(Debug)]
#[must_use]
pub(crate) struct IdleTimeoutGuard(EventSink);

impl Drop for IdleTimeoutGuard {
    fn drop(&mut self) {
        self.0.record_progress();
        self.0.0.idle_guard_count.fetch_sub(1, Relaxed);
    }
}

impl EventSink {
    pub(crate) fn new(task_id: String, journal: Arc<Journal>, redactor: Redactor) -> Self {
        let (text_redactor, usage, has_progressed, idle_guard_count) = Default::default();
        Self(Arc::new(SinkState { task_id, journal, redactor, text_redactor, usage, has_progressed, idle_guard_count }))
    }

    /// The turn's A2A task id.
    pub(crate) fn get_task_id(&self) -> &str {
        &self.0.task_id
    }

    /// This sink's redactor, for text that leaves the host outside an event.
    pub(crate) fn get_redactor(&self) -> &Redactor {
        &self.0.redactor
    }

    /// Adds a chunk of the model's text.
    pub async fn emit_delta(&self, text: &str) {
        self.wait_for_capacity().await;
        self.record_progress();
        self.append_text(self.0.text_redactor.lock().push(&self.0.redactor, text));
    }

    /// Adds an event. A heartbeat does not count as progress.
    pub async fn emit(&self, event: impl Into<Event>) {
        match event.into() {
            Event::MessageDelta(chunk) => self.emit_delta(&chunk.delta).await,
            event => {
                self.wait_for_capacity().await;
                self.append(event);
            }
        }
    }

    /// Adds an event without waiting for capacity. For heartbeats, which check it first, and the final usage.
    pub(crate) fn append(&self, event: Event) {
        if !event.is_heartbeat() {
            self.record_progress();
            // A retry continues the same text, which may be in the middle of a secret.
            if !matches!(&event, Event::ModelRetry(retry) if retry.discarded_bytes == 0) {
                self.flush_text();
            }
        }
        self.0.journal.append(&self.0.redactor.redact_event(event));
    }

    /// Appends the text that was buffered because it matched the prefix of a secret.
    pub(crate) fn flush_text(&self) {
        self.append_text(self.0.text_redactor.lock().flush());
    }

    fn append_text(&self, text: &str) {
        if !text.is_empty() {
            self.0.journal.append_delta(text);
        }
    }

    async fn wait_for_capacity(&self) {
        // Lets readers and other turns run during a burst.
        tokio::task::consume_budget().await;
        if !self.0.journal.has_capacity() {
            let _idle_guard = self.suspend_idle_timeout();
            self.0.journal.wait_for_capacity().await;
        }
    }

    /// Records the usage so far for `agent.turn.usage`, which is also emitted if the turn fails.
    pub(crate) fn record_usage(&self, usage: &Usage) {
        *self.0.usage.lock() = Some(usage.clone());
    }

    pub(crate) fn take_usage(&self) -> Option<Usage> {
        self.0.usage.lock().take()
    }

    /// Resets the idle timeout, for progress that emits no event, such as reasoning.
    pub(crate) fn record_progress(&self) {
        self.0.has_progressed.store(true, Relaxed);
    }

    /// Suspends the idle timeout, for a wait that has its own timeout.
    pub(crate) fn suspend_idle_timeout(&self) -> IdleTimeoutGuard {
        self.0.idle_guard_count.fetch_add(1, Relaxed);
        IdleTimeoutGuard(self.clone())
    }

    /// Whether the turn has been idle since the previous call.
    pub(crate) fn take_idle_flag(&self) -> bool {
        !self.0.has_progressed.swap(false, Relaxed) && self.0.idle_guard_count.load(Relaxed) == 0
    }
}
