//! Reads one streamed reply.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use codec::sse::SseReader;
use net::http_client::format_causes;
use reqwest::Response;
use tokio::time::{Instant, sleep, timeout};

use super::accumulator::ResponseAccumulator;
use super::classify::{find_error_object, parse_error};
use super::deduplicator::TextDeduplicator;
use super::error::{ProviderError, ProviderErrorKind};
use super::format::WireFormat;
use super::usage::UsageTracker;
use crate::events::EventSink;

/// The size limit of one SSE event. The Responses API repeats a whole reply in its last event.
const MAX_EVENT_BYTES: usize = 32 << 20;
pub(super) const MAX_ERROR_BYTES: usize = 16 << 10;
/// How long to wait for the end of a finished reply's body, so that its connection can be reused.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);
/// For how many stall timeouts a provider may send only keep-alive events, as Claude does while it thinks.
const MAX_KEEP_ALIVE_TIMEOUTS: u32 = 12;

/// The consumers of a reply's events, text and token usage.
pub(crate) struct StreamObserver<'a> {
    pub events: &'a EventSink,
    pub usage_tracker: &'a mut UsageTracker,
    pub deduplicator: &'a mut TextDeduplicator,
    /// Whether the text is emitted to the user. A compaction summary is not.
    pub should_emit_text: bool,
}

/// Reads `response` into `accumulator`, which holds the token usage also after an error.
pub(super) async fn read_stream(
    mut response: Response,
    format: &dyn WireFormat,
    stall_timeout: Duration,
    accumulator: &mut ResponseAccumulator,
    observer: &mut StreamObserver<'_>,
) -> Result<(), ProviderError> {
    let sse_reader = SseReader::new(MAX_EVENT_BYTES);
    let mut parser = StreamParser { format, sse_reader, accumulator, body_prefix: Some(Vec::new()) };
    let mut last_progress_at = Instant::now();
    let mut deadline = last_progress_at + stall_timeout;
    // The timer is reset only when it fires, which is far cheaper than a reset for every delta.
    let mut stall_timer = pin!(sleep(stall_timeout));
    let error_if_incomplete = loop {
        tokio::select! {
            biased;
            chunk = response.chunk() => match chunk {
                Ok(Some(chunk)) => parser.parse_chunk(chunk, observer).await?,
                Ok(None) => {
                    // Terminates a last event that lacks its blank line.
                    parser.parse_chunk(Bytes::from_static(b"\n\n"), observer).await?;
                    break ProviderError::new(ProviderErrorKind::StreamDropped, "the stream ended before the reply did");
                }
                Err(error) => break ProviderError::new(ProviderErrorKind::StreamDropped, format_causes(&error)),
            },
            () = &mut stall_timer => stall_timer.as_mut().reset(deadline),
        }
        if parser.accumulator.has_terminal_event {
            let _ = timeout(DRAIN_TIMEOUT, async { while let Ok(Some(_)) = response.chunk().await {} }).await;
            break ProviderError::new(ProviderErrorKind::InvalidResponse, "the stream holds no reply");
        }
        let now = Instant::now();
        let has_progress = std::mem::take(&mut parser.accumulator.has_progress);
        let has_keep_alive = std::mem::take(&mut parser.accumulator.has_keep_alive);
        if has_progress {
            last_progress_at = now;
        }
        if has_progress || has_keep_alive {
            deadline = (now + stall_timeout).min(last_progress_at + stall_timeout * MAX_KEEP_ALIVE_TIMEOUTS);
            observer.events.record_progress();
        }
        if now >= deadline && !has_progress {
            break build_stall_error(now - last_progress_at);
        }
    };
    parser.check_complete(error_if_incomplete)
}

pub(super) fn build_stall_error(idle_time: Duration) -> ProviderError {
    ProviderError::new(ProviderErrorKind::StreamStalled, format!("no output for {} s", idle_time.as_secs()))
}

struct StreamParser<'a> {
    format: &'a dyn WireFormat,
    sse_reader: SseReader,
    accumulator: &'a mut ResponseAccumulator,
    /// The start of the body, retained until the first event shows that it is an event stream.
    body_prefix: Option<Vec<u8>>,
}

impl StreamParser<'_> {
    async fn parse_chunk(&mut self, mut chunk: Bytes, observer: &mut StreamObserver<'_>) -> Result<(), ProviderError> {
        if let Some(prefix) = &mut self.body_prefix {
            prefix.extend(chunk.iter().take(MAX_ERROR_BYTES - prefix.len()));
        }
        let accumulator = &mut *self.accumulator;
        while !accumulator.has_terminal_event {
            let event = self.sse_reader.read_message(&mut chunk);
            let event = event.map_err(|error| ProviderError::new(ProviderErrorKind::OutputLimit, error.to_string()))?;
            let Some(event) = event else { break };
            self.body_prefix = None;
            match event.data.trim_ascii() {
                data if event.event == "error" => return Err(parse_error(None, data)),
                "[DONE]" => accumulator.has_terminal_event = true,
                json if json.starts_with('{') => self.format.decode_event(json, accumulator)?,
                _ => {}
            }
            accumulator.check_size()?;
            if accumulator.has_progress {
                observer.usage_tracker.record_first_token();
            }
            if observer.should_emit_text && !accumulator.pending_text.is_empty() {
                observer.deduplicator.emit_text(&accumulator.pending_text).await;
            }
            accumulator.pending_text.clear();
        }
        Ok(())
    }

    /// Succeeds if the provider ended the reply, regardless of how the connection then ended.
    fn check_complete(self, error_if_incomplete: ProviderError) -> Result<(), ProviderError> {
        let body = String::from_utf8_lossy(self.body_prefix.as_deref().unwrap_or_default());
        match body.trim_start().chars().next() {
            Some('{' | '[') if serde_json::from_str(&body).is_ok_and(|json| find_error_object(&json).is_some()) => {
                Err(parse_error(None, &body))
            }
            Some('{' | '[' | '<') => {
                Err(ProviderError::new(ProviderErrorKind::EndpointNotFound, format!("it sent a document: {body}")))
            }
            _ if self.accumulator.is_complete() => Ok(()),
            _ => Err(error_if_incomplete),
        }
    }
}
