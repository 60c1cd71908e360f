//! Keeps configured secrets out of events, errors and logs. The model's input and the workspace are never redacted.

use codec::event::ToolResult;
use codec::{Event, Failure, Secret};
use parking_lot::RwLock;
use serde_json::Value;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) const REDACTION_MARK: &str = "[REDACTED]";
/// Shorter values are placeholders for servers that need no key (`x`, `ollama`), and would match ordinary text.
const MIN_SECRET_BYTES: usize = 8;
/// A stream buffers a trailing prefix of a secret from this length on. Buffering shorter ones would delay every word
/// that ends in the secret's first letter.
const MIN_BUFFERED_PREFIX_BYTES: usize = 4;
/// A flush redacts a buffered prefix of a secret above this length. A shorter one, such as `sk-ant-`, may be public.
const MAX_FLUSHED_PREFIX_BYTES: usize = 12;

/// The secrets that the host has been given. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Redactor(Arc<RedactorState>);

#[derive(Debug, Default)]
struct RedactorState {
    /// Longest first, because one secret may contain another.
    secrets: RwLock<Vec<Secret>>,
    has_redacted: AtomicBool,
}

impl Redactor {
    /// Redacts `secret` from now on.
    pub fn add_secret(&self, secret: &Secret) {
        let full_value = secret.expose().trim();
        let mut secrets = self.0.secrets.write();
        for value in std::iter::once(full_value).chain(split_header_value(full_value)) {
            if value.len() >= MIN_SECRET_BYTES && !secrets.iter().any(|known_secret| known_secret.expose() == value) {
                secrets.push(Secret::new(value));
            }
        }
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.expose().len()));
    }

    /// Returns `text` with every secret replaced by `[REDACTED]`.
    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        for secret in self.0.secrets.read().iter() {
            if contains_secret(text.as_bytes(), secret.expose()) {
                text = text.replace(secret.expose(), REDACTION_MARK).into();
                self.0.has_redacted.store(true, Relaxed);
            }
        }
        text
    }

    /// Whether [`Redactor::redact`] has replaced a secret so far.
    pub(crate) fn has_redacted(&self) -> bool {
        self.0.has_redacted.load(Relaxed)
    }

    /// Removes the start of a secret from the end of truncated `bytes`, where `redact` would not recognize it.
    pub(crate) fn trim_partial_secret_end<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[..find_partial_secret(&self.0.secrets.read(), bytes, 0).unwrap_or(bytes.len())]
    }

    /// Removes the end of a secret from the start of truncated `bytes`, where `redact` would not recognize it.
    pub(crate) fn trim_partial_secret_start<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let secrets = self.0.secrets.read();
        let overlaps = secrets.iter().map(|secret| secret.expose().as_bytes()).filter_map(|secret| {
            (1..=secret.len().min(bytes.len())).rfind(|&length| secret.ends_with(&bytes[..length]))
        });
        &bytes[overlaps.max().unwrap_or(0)..]
    }

    pub(crate) fn redact_failure(&self, failure: Failure) -> Failure {
        Failure { message: self.redact(&failure.message).into_owned(), ..failure }
    }

    /// Returns `event` with every string in its payload redacted.
    pub(crate) fn redact_event(&self, event: Event) -> Event {
        let is_clean = match &event {
            // Tool results are the largest events, so they are searched without being serialized.
            Event::ToolResult(ToolResult { call_id, content }) => {
                [call_id, content].iter().all(|text| matches!(self.redact(text), Cow::Borrowed(_)))
            }
            event => serde_json::to_vec(event).is_ok_and(|json| self.is_json_free_of_secrets(&json)),
        };
        if is_clean {
            return event;
        }
        let mut payload = serde_json::json!(event);
        if !self.redact_value(&mut payload) {
            return event;
        }
        Event::Other(codec::event::OtherEvent { kind: event.kind().into(), payload: payload.into() })
    }

    /// The fast path: whether a substring search proves that `json` contains no secret.
    fn is_json_free_of_secrets(&self, json: &[u8]) -> bool {
        let needs_no_escape = |secret: &str| !secret.contains(|c| matches!(c, '"' | '\\' | ..' '));
        let is_absent = |secret| needs_no_escape(secret) && !contains_secret(json, secret);
        // `\u` and `\/` can encode characters that need no escape.
        let has_optional_escape =
            memchr::memchr_iter(b'\\', json).any(|index| matches!(json.get(index + 1), Some(b'u' | b'/')));
        !has_optional_escape && self.0.secrets.read().iter().map(Secret::expose).all(is_absent)
    }

    fn redact_value(&self, value: &mut Value) -> bool {
        match value {
            Value::String(text) => match self.redact(text) {
                Cow::Owned(redacted_text) => {
                    *text = redacted_text;
                    true
                }
                Cow::Borrowed(_) => false,
            },
            Value::Array(items) => {
                items.iter_mut().fold(false, |is_changed, item| self.redact_value(item) | is_changed)
            }
            Value::Object(fields) => {
                let field_count = fields.len();
                fields.retain(|name, _| matches!(self.redact(name), Cow::Borrowed(_)));
                let has_dropped_field = fields.len() < field_count;
                fields.values_mut().fold(has_dropped_field, |is_changed, field| self.redact_value(field) | is_changed)
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => false,
        }
    }
}

/// Returns the tokens in a header value such as `Bearer TOKEN` or `a=TOKEN; b=TOKEN`. A server may echo one alone.
fn split_header_value(value: &str) -> impl Iterator<Item = &str> {
    let items = value.split([';', ',']).filter_map(|item| item.split_whitespace().next_back());
    items.flat_map(|item| [item, item.split_once('=').map_or(item, |(_, value)| value.trim_matches('"'))])
}

fn contains_secret(text: &[u8], secret: &str) -> bool {
    memchr::memmem::find(text, secret.as_bytes()).is_some()
}

/// Redacts text that arrives in chunks, including a secret that spans several chunks.
#[derive(Debug, Default)]
pub(crate) struct StreamRedactor {
    /// The suffix of the text so far that is a prefix of a secret.
    window: String,
    /// The length of the prefix of `window` that has been emitted.
    emitted_bytes: usize,
    output: String,
}

impl StreamRedactor {
    /// Appends `chunk`, and returns the text that can be emitted now.
    pub(crate) fn push(&mut self, redactor: &Redactor, chunk: &str) -> &str {
        let secrets = redactor.0.secrets.read();
        self.output.clear();
        self.window.push_str(chunk);
        let mut search_start = 0;
        while let Some(secret_range) = find_first_secret(&secrets, &self.window, search_start) {
            self.emit_until(secret_range.start);
            self.output.push_str(REDACTION_MARK);
            (search_start, self.emitted_bytes) = (secret_range.end, secret_range.end);
        }
        let end = self.window.len();
        let partial_start = find_partial_secret(&secrets, self.window.as_bytes(), search_start).unwrap_or(end);
        self.emit_until(if end - partial_start >= MIN_BUFFERED_PREFIX_BYTES { partial_start } else { end });
        self.window.drain(..partial_start);
        self.emitted_bytes -= partial_start;
        &self.output
    }

    /// Returns the buffered text. If a later chunk completes the secret, its remainder is still redacted.
    pub(crate) fn flush(&mut self) -> &str {
        self.output.clear();
        if self.window.len() > MAX_FLUSHED_PREFIX_BYTES.max(self.emitted_bytes) {
            self.output.push_str(REDACTION_MARK);
            self.emitted_bytes = self.window.len();
        }
        self.emit_until(self.window.len());
        &self.output
    }

    fn emit_until(&mut self, end: usize) {
        if end > self.emitted_bytes {
            self.output.push_str(&self.window[self.emitted_bytes..end]);
            self.emitted_bytes = end;
        }
    }
}

/// Returns the range of the leftmost secret in `text[start_offset..]`, and of the longest if several start there.
fn find_first_secret(secrets: &[Secret], text: &str, start_offset: usize) -> Option<Range<usize>> {
    let rest = &text[start_offset..];
    let candidates = secrets.iter().map(Secret::expose).filter(|secret| secret.len() <= rest.len());
    candidates
        .filter_map(|secret| rest.find(secret).map(|index| start_offset + index..start_offset + index + secret.len()))
        .min_by_key(|secret_range| secret_range.start)
}

/// Returns the start of the longest suffix of `text[start_offset..]` that is a prefix of a secret.
fn find_partial_secret(secrets: &[Secret], text: &[u8], start_offset: usize) -> Option<usize> {
    let start_offsets = secrets.iter().filter_map(|secret| {
        let secret = secret.expose().as_bytes();
        let min_start_offset = start_offset.max(text.len().saturating_sub(secret.len()));
        (min_start_offset..text.len()).find(|&index| text[index] == secret[0] && secret.starts_with(&text[index..]))
    });
    start_offsets.min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use codec::event::ToolCall;
    use serde_json::json;

    const API_KEY: &str = "sk-s3cr3t-\"é\"-sk-value";

    fn build_redactor() -> Redactor {
        let redactor = Redactor::default();
        for secret in [API_KEY, "Bearer token-0123456789", "id=\"cookie-0123\"; theme=dark", "k"] {
            redactor.add_secret(&Secret::new(secret));
        }
        redactor
    }

    #[test]
    fn replaces_secrets_and_leaves_placeholders() {
        let text = format!("ok {API_KEY} and token-0123456789, cookie-0123, dark.");
        assert_eq!(build_redactor().redact(&text), "ok [REDACTED] and [REDACTED], [REDACTED], dark.");
    }

    #[test]
    fn a_secret_split_at_any_index_is_redacted_and_other_text_is_preserved() {
        let (redactor, mut random) = (build_redactor(), fastrand::Rng::with_seed(1));
        let text: Vec<char> = format!("é sk-s3 sk-{API_KEY}{API_KEY} asks sk-s3cr").chars().collect();
        for _ in 0..2000 {
            let (mut stream, mut output, mut rest) = (StreamRedactor::default(), String::new(), text.as_slice());
            while !rest.is_empty() {
                let (chunk, remaining_text) = rest.split_at(random.usize(1..=rest.len().min(30)));
                output += stream.push(&redactor, &String::from_iter(chunk));
                rest = remaining_text;
            }
            output += stream.flush();
            let parts: Vec<_> = output.split(REDACTION_MARK).collect();
            let leaked_prefixes = [parts[0].strip_prefix("é sk-s3 sk-").unwrap(), parts[1]];
            assert!(leaked_prefixes.iter().all(|start| "sk-".starts_with(start)), "{output}");
            assert_eq!(parts[2..], [" asks sk-s3cr"]);
        }
    }

    #[test]
    fn text_that_ends_like_a_secrets_first_letter_is_not_delayed() {
        assert_eq!(StreamRedactor::default().push(&build_redactor(), "words"), "words");
    }

    #[test]
    fn flush_redacts_a_long_prefix_of_a_secret() {
        let mut stream = StreamRedactor::default();
        assert_eq!(stream.push(&build_redactor(), &format!("key {}", &API_KEY[..API_KEY.len() - 1])), "key ");
        assert_eq!([stream.flush().to_owned(), stream.flush().to_owned()], [REDACTION_MARK, ""]);
    }

    #[test]
    fn a_secret_in_an_event_is_redacted_in_every_json_encoding() {
        let encodings = [
            ("plain/secret", "plain/secret"),
            ("plain/secret", r"plain\/secret"),
            ("plain/secret", r"\u0070lain/secret"),
            ("tab\tin-secret", r"tab\tin-secret"),
            (r#"quoted"secret"#, r#"quoted\"secret"#),
            (r"slashed\secret", r"slashed\\secret"),
        ];
        for (secret, encoding) in encodings {
            let redactor = Redactor::default();
            redactor.add_secret(&Secret::new(secret));
            let arguments = serde_json::from_str(&format!(r#""{encoding}""#)).unwrap();
            let event = ToolCall { call_id: "c".into(), tool_name: "t".into(), arguments };
            assert_eq!(json!(redactor.redact_event(event.into()))["arguments"], REDACTION_MARK, "{encoding}");
        }
    }

    #[test]
    fn redacts_every_string_of_an_event() {
        let arguments = json!({"list": [API_KEY], API_KEY: 1, "n": 2}).into();
        let event =
            build_redactor().redact_event(ToolCall { call_id: "c".into(), tool_name: "t".into(), arguments }.into());
        assert_eq!(event.kind(), "tool.call");
        assert_eq!(
            json!(event),
            json!({"callId": "c", "toolName": "t", "arguments": {"list": [REDACTION_MARK], "n": 2}})
        );
        for (call_id, content) in [(API_KEY, "text"), ("c", API_KEY)] {
            let event =
                build_redactor().redact_event(ToolResult { call_id: call_id.into(), content: content.into() }.into());
            assert_eq!(
                json!(event),
                json!({
                    "callId": call_id.replace(API_KEY, REDACTION_MARK),
                    "content": content.replace(API_KEY, REDACTION_MARK),
                })
            );
        }
    }
}
