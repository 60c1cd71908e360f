//! Detects a full context window from token counts, where the provider does not name it as the cause.

use crate::model::{FinishReason, MIN_CONTEXT_TOKENS, ModelReply, ProviderError, ProviderErrorKind};
use crate::runtime::transcript::Transcript;

/// Exceeds every model's context window. It bounds memory if a provider never reports an overflow.
const MAX_TRANSCRIPT_BYTES: usize = 8 << 20;
/// The percentage of a known context window at which the conversation is compacted.
const COMPACTION_THRESHOLD_PERCENT: u64 = 80;
/// A provider's default output limit is assumed to be at least this many tokens.
const MIN_DEFAULT_OUTPUT_TOKENS: u64 = 1000;

/// How often one request is compacted and resent for an error that is only suspected to be an overflow.
const MAX_SUSPECTED_OVERFLOWS: u32 = 2;

/// The overflow state of one turn.
pub(super) struct OverflowDetector {
    /// The operator's `--context-window`.
    context_window: Option<u64>,
    /// The largest transcript that the provider has accepted in this turn.
    max_accepted_bytes: usize,
    /// The unclassified errors since the last reply.
    unclassified_error_count: u32,
    /// The input and output tokens of the previous reply, if it was truncated.
    previous_truncated_tokens: Option<u64>,
}

impl OverflowDetector {
    pub fn new(context_window: Option<u64>) -> Self {
        Self { context_window, max_accepted_bytes: 0, unclassified_error_count: 0, previous_truncated_tokens: None }
    }

    /// The size in bytes to which `transcript` must be compacted before the next request, if it is nearly too large.
    pub fn get_compaction_target(&self, transcript: &Transcript) -> Option<usize> {
        let (bytes, tokens) = (transcript.get_byte_count(), transcript.estimate_tokens());
        match self.context_window {
            Some(window) if tokens > window / 100 * COMPACTION_THRESHOLD_PERCENT => {
                Some((bytes as f64 * (window as f64 / tokens as f64).min(1.0) / 2.0) as usize)
            }
            _ => (bytes > MAX_TRANSCRIPT_BYTES).then_some(MAX_TRANSCRIPT_BYTES / 4),
        }
    }

    /// Discards the token count of the previous reply, which is not comparable with those after a compaction.
    pub fn record_compaction(&mut self) {
        self.previous_truncated_tokens = None;
    }

    /// Records the unclassified `error`, and returns whether it may be an overflow: it names no parameter but the
    /// messages, and `transcript` is larger than any that the provider has accepted.
    pub fn record_error(&mut self, error: &ProviderError, transcript: &Transcript) -> bool {
        self.unclassified_error_count += 1;
        self.unclassified_error_count <= MAX_SUSPECTED_OVERFLOWS
            && error.kind == ProviderErrorKind::RequestRejected
            && matches!(error.parameter.as_deref(), None | Some("messages" | "input" | "prompt"))
            && transcript.get_byte_count() > self.max_accepted_bytes
            && transcript.estimate_tokens() >= MIN_CONTEXT_TOKENS
    }

    /// Records that the provider sent `reply` for `transcript`, and returns whether a full context window truncated it.
    /// `output_limit` is the limit in the request.
    pub fn record_reply(&mut self, reply: &ModelReply, transcript: &Transcript, output_limit: Option<u64>) -> bool {
        self.max_accepted_bytes = self.max_accepted_bytes.max(transcript.get_byte_count());
        self.unclassified_error_count = 0;
        let (output_tokens, total_tokens) = (reply.tokens.output, reply.tokens.get_total_tokens());
        let is_truncated = reply.finish_reason == Some(FinishReason::Length);
        let previous_total_tokens =
            std::mem::replace(&mut self.previous_truncated_tokens, is_truncated.then_some(total_tokens));
        if !is_truncated || total_tokens < MIN_CONTEXT_TOKENS {
            return false;
        }
        match (self.context_window, output_limit) {
            (Some(window), _) => total_tokens >= window / 100 * COMPACTION_THRESHOLD_PERCENT,
            // The margin allows for a provider that counts a few tokens fewer than it generated.
            (None, Some(limit)) => output_tokens < limit / 10 * 9,
            // A continuation adds tokens unless the window caps them.
            (None, None) => {
                output_tokens < MIN_DEFAULT_OUTPUT_TOKENS
                    || previous_total_tokens.is_some_and(|previous_tokens| total_tokens <= previous_tokens)
            }
        }
    }
}
