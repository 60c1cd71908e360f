//! Escapes text from a model, a tool or a pod, so that it cannot control the terminal or hide other text.

use std::borrow::Cow;

/// Control characters other than LF and tab, bidirectional marks, line separators and tag characters.
fn is_control(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e001f}')
}

/// The fast path. It has no early exit, so that it compiles to vector instructions.
fn is_printable_ascii(text: &str) -> bool {
    text.bytes().fold(true, |is_printable, byte| is_printable & matches!(byte, b' '..=b'~'))
}

/// Escapes each character for which [`is_control`] holds, and drops a CR at the end of a line.
///
/// The chunks of a stream need no shared state, since escaping its first character disables a whole sequence.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\r' if matches!(chars.peek(), None | Some('\n')) => {}
            c if is_control(c) => escaped.extend(c.escape_default()),
            c => escaped.push(c),
        }
    }
    escaped.into()
}

/// Joins the lines of `original`, escapes them, and truncates the result to `width` characters.
pub fn truncate_line(original: &str, width: usize) -> String {
    let lines = original.lines().map(str::trim).filter(|line| !line.is_empty());
    let joined_chars = lines.flat_map(|line| " ⏎ ".chars().chain(line.chars())).skip(3);
    let prefix: String = joined_chars.map(|c| if c == '\t' { ' ' } else { c }).take(width + 1).collect();
    let escaped = escape_controls(&prefix);
    if escaped.chars().count() <= width {
        return escaped.into_owned();
    }
    escaped.chars().take(width.saturating_sub(1)).chain(['…']).collect()
}

/// Escapes the control characters that JSON allows in a string, without changing the value of `json`.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    if is_printable_ascii(json) || !json.contains(|c| is_control(c) || c == '\n') {
        return json.into();
    }
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            // Valid JSON has these only between tokens.
            '\n' | '\r' => escaped.push(' '),
            c if is_control(c) => {
                escaped.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")))
            }
            c => escaped.push(c),
        }
    }
    escaped.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTROL_SEQUENCES: &str = "ok\x1b]52;c;ZXZpbA==\x07\x1b[2K\rfine\u{9b}1A\u{202e}txt.exe\x08\x7f";

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(
            escape_controls(CONTROL_SEQUENCES),
            r"ok\u{1b}]52;c;ZXZpbA==\u{7}\u{1b}[2K\rfine\u{9b}1A\u{202e}txt.exe\u{8}\u{7f}"
        );
    }

    #[test]
    fn printable_text_is_unchanged() {
        assert_eq!(escape_controls("déjà vu 🦀\tשלום\r\nnext\n"), "déjà vu 🦀\tשלום\nnext\n");
    }

    #[test]
    fn a_line_is_truncated_to_the_width() {
        assert_eq!(truncate_line("  one\n two ", 9), "one ⏎ two");
        assert_eq!(truncate_line("éééé éééé", 7), "éééé é…");
        assert_eq!(truncate_line("\x1b\x1b\x1b", 7), r"\u{1b}…");
    }

    #[test]
    fn escaped_json_is_one_line_with_the_same_value() {
        let original = serde_json::json!({ "delta": CONTROL_SEQUENCES });
        let pretty_json = serde_json::to_string_pretty(&original).unwrap();
        let escaped = escape_json(&pretty_json);
        assert!(!escaped.contains(|c| is_control(c) || c == '\n'));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&escaped).unwrap(), original);
    }
}
