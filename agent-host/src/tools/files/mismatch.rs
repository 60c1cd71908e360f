//! Explains a failed match whose only cause is white space.

use crate::truncate::truncate_middle;

const MAX_EXCERPT_BYTES: usize = 4 << 10;

/// Finds the first lines of `file` that contain `expected` when all white space is ignored, and quotes them.
pub(super) fn describe_white_space_mismatch(file: &[u8], expected: &str) -> Option<String> {
    let file = String::from_utf8_lossy(file);
    let expected: String = expected.split_whitespace().collect();
    let compact_file: String = file.split_whitespace().collect();
    let match_start = compact_file.find(&expected).filter(|_| !expected.is_empty())?;
    let match_end = match_start + expected.len();

    let (mut excerpt, mut first_line, mut last_line, mut compact_offset) = (String::new(), None, 0, 0);
    for (line, line_number) in file.split_inclusive('\n').zip(1_usize..) {
        if compact_offset >= match_end {
            break;
        }
        compact_offset += line.split_whitespace().map(str::len).sum::<usize>();
        if compact_offset > match_start {
            first_line.get_or_insert(line_number);
            last_line = line_number;
            excerpt.push_str(line);
        }
    }
    let location = match first_line? {
        first_line if first_line == last_line => format!("line {first_line}"),
        first_line => format!("lines {first_line} to {last_line}"),
    };
    let excerpt = truncate_middle(&excerpt, MAX_EXCERPT_BYTES);
    Some(format!("It differs only in white space from {location}. Copy the text exactly from here:\n{excerpt}"))
}
