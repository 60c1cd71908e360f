//! Streams a journal's items after a cursor, as SSE frames.

use super::store::{Journal, ReaderSlot, ReaderWaker};
use bytes::Bytes;
use codec::frame::get_cursor_after_event;
use futures::Stream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::time::Instant;

/// Buffer capacity for the task frame and the envelope of one batch, with ids of typical length.
const FRAMING_BYTES: usize = 384;

/// Why a journal cannot be read from a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CursorError {
    /// The items after it have been evicted.
    Evicted,
    /// The cursor is beyond the turn's last item.
    OutOfRange,
}

/// Until it is dropped, the journal evicts no item after its `cursor`.
#[derive(Debug)]
pub(crate) struct JournalReader {
    journal: Arc<Journal>,
    id: u64,
    cursor: u64,
}

impl Journal {
    /// Opens a reader that skips the first `cursor` items.
    pub(crate) fn open_reader(self: &Arc<Self>, cursor: u64) -> Result<JournalReader, CursorError> {
        let mut state = self.state.lock();
        // The first item is the task, so the event that a cursor needs next has the cursor as its sequence.
        if cursor.max(1) < state.events.get_oldest_sequence() {
            return Err(CursorError::Evicted);
        }
        if cursor > state.count_items() {
            return Err(CursorError::OutOfRange);
        }
        state.opened_reader_count += 1;
        let id = state.opened_reader_count;
        state.readers.push(ReaderSlot { id, cursor, waker: None });
        Ok(JournalReader { journal: self.clone(), id, cursor })
    }
}

impl Stream for JournalReader {
    type Item = Bytes;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let Self { journal, id, cursor } = self.get_mut();
        let mut guard = journal.state.lock();
        let state = &mut *guard;
        let Some(slot_index) = state.readers.iter().position(|slot| slot.id == *id) else { return Poll::Ready(None) };
        if *cursor == state.count_items() {
            if !state.closing_frames.is_empty() {
                return Poll::Ready(None);
            }
            state.readers[slot_index].waker =
                Some(ReaderWaker { waker: context.waker().clone(), idle_since: Instant::now() });
            return Poll::Pending;
        }

        let batch = state.events.get_batch((*cursor).max(1));
        let next_cursor = batch.as_ref().map_or((*cursor).max(1), |batch| get_cursor_after_event(batch.last_sequence));
        let closing_frames = next_cursor.checked_sub(get_cursor_after_event(state.events.get_last_sequence()));
        let closing_frames = closing_frames.map(|items_read| state.closing_frames.get_frames_after(items_read));
        let content_bytes = batch.as_ref().map_or(0, |batch| batch.parts.len()) + closing_frames.map_or(0, <[u8]>::len);
        let mut frames = Vec::with_capacity(content_bytes + FRAMING_BYTES);
        if *cursor == 0 {
            journal.frame_writer.append_task(&mut frames);
            *cursor = 1;
        }
        if let Some(batch) = batch {
            journal.frame_writer.append_events(*cursor, batch.last_sequence, batch.parts, &mut frames);
            *cursor = get_cursor_after_event(batch.last_sequence);
            state.sent_offset = state.sent_offset.max(batch.end_offset);
        }
        if let Some(closing_frames) = closing_frames {
            frames.extend_from_slice(closing_frames);
            *cursor = state.count_items();
            state.is_delivered = !state.closing_frames.is_empty();
        }
        state.readers[slot_index].cursor = *cursor;
        state.trim_to_budget(&journal.budget);
        drop(guard);
        journal.change_notifier.notify_waiters();
        Poll::Ready(Some(frames.into()))
    }
}

impl Drop for JournalReader {
    fn drop(&mut self) {
        self.journal.state.lock().readers.retain(|slot| slot.id != self.id);
        self.journal.change_notifier.notify_waiters();
    }
}
