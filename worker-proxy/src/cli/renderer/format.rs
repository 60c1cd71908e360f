//! One-line summaries of tool calls, token usage and durations.

use serde_json::Value;
use worker_proxy::codec::event::{ToolCall, Usage};

/// The arguments that identify what a tool call acts on, in order of preference.
const SUBJECT_ARGUMENTS: [&str; 6] = ["command", "pattern", "path", "url", "question", "intent"];

/// Returns what `call` acts on: its command, its paths or another subject argument, or else all its arguments.
pub fn format_tool_subject(call: &ToolCall) -> String {
    let arguments: Value = call.arguments.parse().unwrap_or_default();
    if let Some(patch) = arguments["patch"].as_str() {
        let is_header = |line: &&str| line.starts_with("+++ ") || (line.starts_with("*** ") && line.contains("File: "));
        let files = patch.lines().filter(is_header).filter_map(|line| line.split_whitespace().next_back());
        return files.map(|file| file.trim_start_matches("b/")).collect::<Vec<_>>().join(", ");
    }
    match SUBJECT_ARGUMENTS.iter().find_map(|name| arguments[name].as_str()) {
        Some(subject) => subject.to_owned(),
        None if arguments.as_object().is_some_and(serde_json::Map::is_empty) => String::new(),
        None => call.arguments.get().to_owned(),
    }
}

/// Formats `usage` as in `gpt-6.2-sol · 1,204 tokens in (800 cached), 96 out · first token 0.4 s · 3.1 s`.
pub fn format_usage(usage: &Usage) -> String {
    let parts = [
        usage.model_id.clone(),
        Some(format_token_counts(usage)),
        usage.time_to_first_token_ms.map(|milliseconds| format!("first token {}", format_duration(milliseconds))),
        Some(format!("{} in all", format_duration(usage.duration_ms))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

fn format_token_counts(usage: &Usage) -> String {
    if usage.input_tokens == 0 && usage.output_tokens == 0 {
        return "token usage unknown".to_owned();
    }
    let [input_count, cached_count, output_count] =
        [usage.input_tokens, usage.cached_input_tokens, usage.output_tokens].map(format_count);
    let cached_text = if usage.cached_input_tokens > 0 { format!(" ({cached_count} cached)") } else { String::new() };
    let qualifier = if usage.tokens_unknown { "at least " } else { "" };
    format!("{qualifier}{input_count} tokens in{cached_text}, {output_count} out")
}

pub fn format_duration(milliseconds: u64) -> String {
    match milliseconds {
        ..1_000 => format!("{milliseconds} ms"),
        1_000..60_000 => format!("{}.{} s", milliseconds / 1_000, milliseconds % 1_000 / 100),
        _ => format!("{} min {} s", milliseconds / 60_000, milliseconds % 60_000 / 1_000),
    }
}

/// Formats `count` with thousands separators.
fn format_count(count: u64) -> String {
    if count < 1_000 { count.to_string() } else { format!("{},{:03}", format_count(count / 1_000), count % 1_000) }
}
