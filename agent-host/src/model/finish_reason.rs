//! The allowlist of finish reasons, for all wire formats.

use super::error::{ProviderError, ProviderErrorKind};

/// Why a usable reply ended. Providers misreport whether it called tools, so only its calls decide that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    Stop,
    /// The output limit was reached, or the context window: most providers report both alike.
    Length,
}

/// Parses a finish reason in any letter case. Every `reason` that is not known to leave a usable reply is an error.
pub(crate) fn parse_finish_reason(reason: &str) -> Result<FinishReason, ProviderError> {
    // Gemini appends its own reason, as in `content_filter: SAFETY`.
    let name = reason.split(':').next().unwrap_or_default().trim().to_ascii_lowercase().replace('-', "_");
    let kind = match name.as_str() {
        "stop" | "stop_sequence" | "end" | "end_turn" | "eos" | "eos_token" | "complete" | "completed" | "normal"
        | "tool_calls" | "tool_call" | "tool_use" | "function_call" => return Ok(FinishReason::Stop),
        "length" | "max_tokens" | "max_output_tokens" => return Ok(FinishReason::Length),
        "model_context_window_exceeded" | "model_length" | "context_length_exceeded" => {
            ProviderErrorKind::ContextExceeded
        }
        "content_filter"
        | "content_filtered"
        | "refusal"
        | "safety"
        | "recitation"
        | "prohibited_content"
        | "blocklist"
        | "spii"
        | "sensitive"
        | "guardrail_intervened" => ProviderErrorKind::ContentFiltered,
        "function_call_filter" | "malformed_function_call" | "malformed_tool_use" | "unexpected_tool_call" => {
            ProviderErrorKind::InvalidToolCalls
        }
        "error" | "failed" | "abort" | "network_error" | "insufficient_system_resource" => {
            ProviderErrorKind::Unavailable
        }
        _ => ProviderErrorKind::UnknownFinishReason,
    };
    Err(ProviderError::new(kind, format!("the reply ended with {reason}")))
}
