//! Truncates output in the middle, because its head has the first error and its tail has the summary.

use std::borrow::Cow;
use std::collections::VecDeque;

use crate::redact::Redactor;

/// Reserved for the note that replaces the omitted bytes.
const NOTE_BYTES: usize = 48;

/// Retains the head and the tail of a byte stream of any length, `max_bytes` in all.
#[derive(Debug)]
pub(crate) struct HeadTailBuffer {
    max_bytes: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total_bytes: u64,
}

impl HeadTailBuffer {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, head: Vec::new(), tail: VecDeque::new(), total_bytes: 0 }
    }

    pub(crate) fn push_bytes(&mut self, bytes: &[u8]) {
        self.total_bytes += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(self.max_bytes / 2 - self.head.len()));
        self.head.extend(head);
        let tail_capacity = self.max_bytes.div_ceil(2);
        let rest = &rest[rest.len().saturating_sub(tail_capacity)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(tail_capacity));
        self.tail.extend(rest);
    }

    /// Returns the retained text, with a note for the omitted bytes. It splits no secret that `redactor` knows.
    pub(crate) fn to_text(&self, redactor: &Redactor) -> String {
        let (tail_front, tail_back) = self.tail.as_slices();
        let retained_bytes = [&self.head, tail_front, tail_back].concat();
        if self.total_bytes == retained_bytes.len() as u64 {
            return String::from_utf8_lossy(&retained_bytes).into_owned();
        }
        let half_bytes = self.max_bytes.saturating_sub(NOTE_BYTES) / 2;
        let head = redactor.trim_partial_secret_end(truncate_utf8(&retained_bytes, half_bytes));
        let tail = redactor
            .trim_partial_secret_start(skip_partial_character(&retained_bytes[retained_bytes.len() - half_bytes..]));
        let omitted_bytes = self.total_bytes - (head.len() + tail.len()) as u64;
        format!(
            "{}\n[... {omitted_bytes} bytes omitted ...]\n{}",
            String::from_utf8_lossy(head),
            String::from_utf8_lossy(tail)
        )
    }
}

/// Returns `text`, or its head and tail if it is longer than `max_bytes`.
pub(crate) fn truncate_middle(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let mut buffer = HeadTailBuffer::new(max_bytes);
    buffer.push_bytes(text.as_bytes());
    buffer.to_text(&Redactor::default()).into()
}

/// Returns the longest prefix of `bytes` that has at most `max_bytes` and splits no UTF-8 character.
pub(crate) fn truncate_utf8(bytes: &[u8], max_bytes: usize) -> &[u8] {
    if bytes.len() <= max_bytes {
        return bytes;
    }
    let boundary = (max_bytes.saturating_sub(3)..=max_bytes).rfind(|&index| !is_continuation_byte(bytes[index]));
    &bytes[..boundary.unwrap_or(max_bytes)]
}

/// Returns `bytes` without the remainder of a UTF-8 character that began before them.
pub(crate) fn skip_partial_character(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take(3).take_while(|&&byte| is_continuation_byte(byte)).count()..]
}

fn is_continuation_byte(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_keeps_head_and_tail_within_the_limit_and_counts_omitted_bytes() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..500 {
            let text: String = (0..random.usize(..400)).map(|_| ['a', 'é', '語', '🦀'][random.usize(..4)]).collect();
            let max_bytes = random.usize(NOTE_BYTES..600);
            let mut buffer = HeadTailBuffer::new(max_bytes);
            text.as_bytes().chunks(random.usize(1..700)).for_each(|chunk| buffer.push_bytes(chunk));
            let truncated_text = buffer.to_text(&Redactor::default());
            assert_eq!(truncated_text, truncate_middle(&text, max_bytes));
            assert!(truncated_text.len() <= max_bytes);
            if let Some((head, rest)) = truncated_text.split_once("\n[... ") {
                let (omitted_bytes, tail) = rest.split_once(" bytes omitted ...]\n").unwrap();
                assert!(text.starts_with(head) && text.ends_with(tail));
                assert_eq!(head.len() + omitted_bytes.parse::<usize>().unwrap() + tail.len(), text.len());
            }
        }
    }
}
