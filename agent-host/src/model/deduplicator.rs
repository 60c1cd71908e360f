//! Emits the text of one reply so that a retried request never emits any of it twice.

use std::time::Duration;

use codec::event::ModelRetry;

use crate::events::EventSink;

/// The maximum size of one reply's retained text. The rest is only streamed.
pub(super) const MAX_RETAINED_TEXT_BYTES: usize = 4 << 20;
const TRUNCATION_NOTICE: &str = "\n[The rest of this reply was streamed, and is too long to keep.]";

/// Suppresses the prefix that a retry has in common with the failed attempt. If the retry then differs, a `model.retry`
/// event discards the emitted text, and the new text is emitted from its start.
pub(crate) struct TextDeduplicator {
    events: EventSink,
    emitted_text: String,
    /// Bytes that were emitted beyond [`MAX_RETAINED_TEXT_BYTES`].
    truncated_bytes: usize,
    /// Length in bytes of the prefix of `emitted_text` that the current attempt has produced.
    matched_bytes: usize,
    failed_attempts: u64,
}

impl TextDeduplicator {
    pub fn new(events: EventSink) -> Self {
        Self { events, emitted_text: String::new(), truncated_bytes: 0, matched_bytes: 0, failed_attempts: 0 }
    }

    pub async fn emit_text(&mut self, mut text: &str) {
        let unmatched_text = &self.emitted_text[self.matched_bytes..];
        if unmatched_text.starts_with(text) {
            self.matched_bytes += text.len();
            return;
        }
        match text.strip_prefix(unmatched_text) {
            Some(new_text) => text = new_text,
            None => self.discard_emitted_text().await,
        }
        if self.truncated_bytes == 0 && self.emitted_text.len() + text.len() <= MAX_RETAINED_TEXT_BYTES {
            self.emitted_text.push_str(text);
        } else {
            self.truncated_bytes += text.len();
        }
        self.matched_bytes = self.emitted_text.len();
        self.events.emit_delta(text).await;
    }

    /// Emits `model.retry` for a failed attempt, after which another starts in `delay`.
    pub async fn report_retry(&mut self, reason: String, delay: Duration) {
        self.failed_attempts += 1;
        let delay_ms = delay.as_millis() as u64;
        self.events.emit(ModelRetry { attempt: self.failed_attempts, delay_ms, reason, discarded_bytes: 0 }).await;
        self.restart_reply().await;
    }

    /// Compares the following text with the start of the emitted text.
    pub async fn restart_reply(&mut self) {
        self.matched_bytes = 0;
        // Text that was not retained cannot be compared.
        if self.truncated_bytes > 0 {
            self.discard_emitted_text().await;
        }
    }

    /// Returns the reply's text, and resets the state for the next reply.
    pub async fn finish_reply(&mut self) -> String {
        if self.matched_bytes < self.emitted_text.len() {
            self.discard_emitted_text().await;
        }
        let Self { mut emitted_text, truncated_bytes, .. } = std::mem::replace(self, Self::new(self.events.clone()));
        if truncated_bytes > 0 {
            emitted_text.push_str(TRUNCATION_NOTICE);
        }
        emitted_text
    }

    /// Tells the reader to discard all emitted text, then emits again the prefix that the current attempt matched.
    async fn discard_emitted_text(&mut self) {
        let reason = "The reply that was cut off is replaced by a new one.".into();
        let discarded_bytes = (self.events.get_redactor().redact(&self.emitted_text).len()
            + std::mem::take(&mut self.truncated_bytes)) as u64;
        self.emitted_text.truncate(self.matched_bytes);
        self.events.emit(ModelRetry { attempt: self.failed_attempts, delay_ms: 0, reason, discarded_bytes }).await;
        self.events.emit_delta(&self.emitted_text).await;
    }
}
