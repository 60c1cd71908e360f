//! Shortens a conversation that has outgrown the model's context window.
//!
//! Old tool results are truncated first, since that costs no request and the model can fetch them again. If that is not
//! enough, the model summarizes all but the most recent steps.

use crate::model::{
    ModelClient, ModelMessage, ModelMessagePart, ProviderError, ProviderErrorKind, RequestOptions, RequestSender,
    StreamObserver,
};
use crate::runtime::prompt::CONTINUE_PROMPT;
use crate::runtime::transcript::{MIN_EXCERPT_BYTES, format_messages};
use crate::truncate::truncate_middle;

/// Less text than this is not summarized. A summary request that overflows is halved, down to this size.
const MIN_SUMMARY_INPUT_BYTES: usize = 1024;

const SUMMARY_PROMPT: &str = "\
You are given the record of an agent's work, which no longer fits its context window. Write the notes from which it \
will continue: what the user asked for and any constraints, what has been done and learned, the files changed, the \
errors met, and what remains. Keep exact names, paths and values. Write only the notes.";

/// Shortens `messages` to about `target_bytes`, or as far as possible. The running turn's `task` is kept unchanged.
pub(super) async fn compact_messages(
    client: &ModelClient,
    model: &str,
    messages: &[ModelMessage],
    task: &str,
    target_bytes: usize,
    observer: &mut StreamObserver<'_>,
) -> Result<Vec<ModelMessage>, ProviderError> {
    let mut compacted_messages = truncate_tool_results(messages, target_bytes);
    let recent_start = find_recent_steps_start(&compacted_messages, target_bytes / 2);
    let total_bytes = count_bytes(&compacted_messages);
    let old_bytes = count_bytes(&compacted_messages[..recent_start]).saturating_sub(task.len());
    if total_bytes <= target_bytes || old_bytes < MIN_SUMMARY_INPUT_BYTES.max(total_bytes / 10) {
        return Ok(compacted_messages);
    }
    let summary = request_summary(client, model, &messages[..recent_start], target_bytes, observer).await?;
    let summary = truncate_middle(&summary, target_bytes / 2);
    let summary_messages = [
        ModelMessage::User("Recall what has happened in this conversation so far.".into()),
        ModelMessage::Assistant(vec![ModelMessagePart::from_text(format!(
            "My notes on the work so far:\n\n{summary}"
        ))]),
        ModelMessage::User(task.into()),
    ];
    compacted_messages.splice(..recent_start, summary_messages);
    Ok(compacted_messages)
}

fn count_bytes(messages: &[ModelMessage]) -> usize {
    messages.iter().map(ModelMessage::count_bytes).sum()
}

/// Truncates each result to an excerpt, except the most recent ones that fit a quarter of `target_bytes` together.
fn truncate_tool_results(messages: &[ModelMessage], target_bytes: usize) -> Vec<ModelMessage> {
    let mut truncated_messages = messages.to_vec();
    let mut remaining_bytes = target_bytes / 4;
    for (index_from_end, message) in truncated_messages.iter_mut().rev().enumerate() {
        let ModelMessage::ToolResults(results) = message else { continue };
        let bytes_per_result = remaining_bytes / results.len().max(1);
        for result in results {
            let limit =
                if index_from_end == 0 || result.content.len() <= bytes_per_result { bytes_per_result } else { 0 };
            result.content = truncate_middle(&result.content, limit.max(MIN_EXCERPT_BYTES)).into_owned();
            remaining_bytes = remaining_bytes.saturating_sub(result.content.len());
        }
    }
    truncated_messages
}

/// The index of the first of the running turn's most recent steps that fit `max_bytes` together.
fn find_recent_steps_start(messages: &[ModelMessage], max_bytes: usize) -> usize {
    let (mut start, mut byte_count) = (messages.len(), 0);
    // The model must see an answer that it is continuing, or it would start it again.
    while let [.., ModelMessage::Assistant(_), ModelMessage::User(text)] = &messages[..start]
        && text == CONTINUE_PROMPT
    {
        start -= 2;
    }
    while let [.., reply @ ModelMessage::Assistant(_), results @ ModelMessage::ToolResults(_)] = &messages[..start] {
        byte_count += reply.count_bytes() + results.count_bytes();
        if byte_count > max_bytes {
            break;
        }
        start -= 2;
    }
    start
}

async fn request_summary(
    client: &ModelClient,
    model: &str,
    messages: &[ModelMessage],
    target_bytes: usize,
    observer: &mut StreamObserver<'_>,
) -> Result<String, ProviderError> {
    let mut input_bytes = target_bytes.max(MIN_SUMMARY_INPUT_BYTES);
    loop {
        let mut sender =
            RequestSender::new(client, RequestOptions { model, system_prompt: SUMMARY_PROMPT, tools: &[] });
        match sender.send_with_retries(&[ModelMessage::User(format_messages(messages, input_bytes))], observer).await {
            Ok(reply) => {
                let texts = reply.parts.into_iter().filter_map(|part| match part {
                    ModelMessagePart::Text { text, .. } => Some(text),
                    _ => None,
                });
                // If the reply has no text, an excerpt replaces the summary.
                let summary = texts.reduce(|joined_text, text| joined_text + &text);
                return Ok(summary.unwrap_or_else(|| format_messages(messages, target_bytes / 4)));
            }
            Err(error) if error.kind == ProviderErrorKind::ContextExceeded && input_bytes > MIN_SUMMARY_INPUT_BYTES => {
                input_bytes /= 2
            }
            Err(error) => return Err(error),
        }
    }
}
