//! Server-sent events from a byte stream, with a bound on their size.

use bytes::Bytes;
use sse_core::{SseDecoder, SseEvent};
use std::num::NonZeroUsize;

pub use sse_core::MessageEvent as SseMessage;

/// A frame was larger than the reader's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an SSE frame is larger than the limit of {0} bytes")]
pub struct FrameTooLarge(pub usize);

/// Reassembles frames from chunks with arbitrary boundaries.
#[derive(Debug)]
pub struct SseReader {
    decoder: SseDecoder,
    max_frame_bytes: usize,
}

impl SseReader {
    /// A reader that refuses frames of more than `max_frame_bytes` bytes.
    pub fn new(max_frame_bytes: usize) -> Self {
        Self {
            decoder: SseDecoder::with_limit(NonZeroUsize::new(max_frame_bytes).unwrap_or(NonZeroUsize::MIN)),
            max_frame_bytes,
        }
    }

    /// Consumes `chunk` up to the end of the next frame. `None` means that `chunk` is exhausted.
    pub fn read_message(&mut self, chunk: &mut Bytes) -> Result<Option<SseMessage>, FrameTooLarge> {
        while let Some(event) = self.decoder.next(chunk) {
            if let SseEvent::Message(message) = event.map_err(|_| FrameTooLarge(self.max_frame_bytes))? {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}
