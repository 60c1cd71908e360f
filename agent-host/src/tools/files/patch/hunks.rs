//! Locates each hunk in a file by its content.

use std::ops::Range;

use memchr::memmem;

use super::parse::{Hunk, HunkLine};
use crate::tools::files::mismatch::describe_white_space_mismatch;
use crate::tools::files::text::{ends_at_line_start, split_lines};

type TrimFunction = fn(&[u8]) -> &[u8];

const NO_TRIM: TrimFunction = |line| line;
/// Models omit trailing white space. Indentation must match, because it can be significant.
const TRIM_END: TrimFunction = <[u8]>::trim_ascii_end;

/// Returns the ranges of `text` that `hunks` replace, each with its replacement. They exclude context lines.
pub(super) fn compute_edits(text: &[u8], hunks: &[Hunk<'_>]) -> Result<Vec<(Range<usize>, String)>, String> {
    let lines = split_lines(text);
    let line_starts: Vec<_> =
        std::iter::once(0).chain(memchr::memchr_iter(b'\n', text).map(|index| index + 1)).collect();
    let get_offset = |line: usize| line_starts.get(line).copied().unwrap_or(text.len());
    let ends_in_newline = ends_at_line_start(text);

    let (mut edits, mut line) = (Vec::new(), 0);
    for (index, hunk) in hunks.iter().enumerate() {
        let is_nested =
            hunks[..index].last().is_some_and(|outer_hunk| outer_hunk.anchor.is_some() && outer_hunk.lines.is_empty());
        line = locate_hunk(&lines, line, hunk, is_nested).map_err(|reason| format!("hunk {} {reason}", index + 1))?;
        let is_context = |line: &HunkLine<'_>| matches!(line, HunkLine::Context(_));
        for group in hunk.lines.chunk_by(|a, b| is_context(a) == is_context(b)) {
            let (first_line_index, mut replacement) = (line, String::new());
            for hunk_line in group {
                match hunk_line {
                    HunkLine::Added(added_text) => replacement.extend([added_text, "\n"]),
                    HunkLine::Context(_) | HunkLine::Removed(_) => line += 1,
                }
            }
            if line == lines.len() && !replacement.is_empty() {
                if first_line_index == line && !ends_in_newline {
                    replacement.insert(0, '\n');
                }
                if !hunk.has_final_newline.unwrap_or(ends_in_newline) {
                    replacement.pop();
                }
            }
            if !group.iter().any(is_context) {
                edits.push((get_offset(first_line_index)..get_offset(line), replacement));
            }
        }
    }
    Ok(edits)
}

/// Returns the indexes, from `start_index` on, of the lines that equal `text`, or else of those that contain it as
/// whole words.
fn find_anchor_lines(lines: &[&[u8]], start_index: usize, text: &[u8]) -> Vec<usize> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let splits_word = |line: &[u8], index: usize| {
        line.get(index.wrapping_sub(1)..=index).is_some_and(|pair| pair.iter().all(is_word))
    };
    let contains_text = |line: &[u8]| {
        memmem::find_iter(line, text).any(|index| !splits_word(line, index) && !splits_word(line, index + text.len()))
    };
    let exact_matches: Vec<_> = (start_index..lines.len()).filter(|&index| lines[index].trim_ascii() == text).collect();
    if exact_matches.is_empty() {
        (start_index..lines.len()).filter(|&index| contains_text(lines[index])).collect()
    } else {
        exact_matches
    }
}

/// Returns the index of the line at which `hunk` begins, at or after `start_index`. `is_nested` means that another
/// `@@` line directly precedes the hunk's own.
fn locate_hunk(lines: &[&[u8]], mut start_index: usize, hunk: &Hunk<'_>, is_nested: bool) -> Result<usize, String> {
    let anchors =
        hunk.anchor.map(|anchor| find_anchor_lines(lines, start_index, anchor.as_bytes())).unwrap_or_default();
    if let Some(anchor) = hunk.anchor {
        start_index = *anchors.first().ok_or_else(|| format!("is to follow `{anchor}`, which is not there"))?;
    }
    let old_lines = hunk.lines.iter().filter_map(|line| {
        if let HunkLine::Context(text) | HunkLine::Removed(text) = line { Some(*text) } else { None }
    });
    let old_lines: Vec<_> = old_lines.collect();
    let Some(first_old_line) = old_lines.first() else {
        return Ok(match (hunk.line_number, hunk.anchor) {
            (Some(line), _) => line.clamp(start_index, lines.len()),
            (None, Some(_)) if hunk.lines.is_empty() => start_index,
            (None, Some(_)) => start_index + 1,
            (None, None) if hunk.lines.is_empty() => start_index,
            (None, None) => lines.len(),
        });
    };
    let describe_mismatch = || {
        let hint = describe_white_space_mismatch(&lines.join(&b'\n'), &old_lines.join("\n"));
        let is_verbatim = || {
            lines.windows(old_lines.len()).any(|window| {
                window.iter().zip(&old_lines).all(|(line, old_line)| TRIM_END(line) == TRIM_END(old_line.as_bytes()))
            })
        };
        let hint = hint.filter(|_| !is_verbatim());
        let hint = hint.as_deref().unwrap_or("Read the file again, copy the lines exactly, and keep hunks in order");
        format!("does not match it, from `{first_old_line}` on. {hint}")
    };
    let max_start_index = lines
        .len()
        .checked_sub(old_lines.len())
        .filter(|&max_start_index| max_start_index >= start_index)
        .ok_or_else(describe_mismatch)?;
    if hunk.is_at_end {
        start_index = max_start_index;
    }
    let matches_at = |index: usize, trim: TrimFunction| {
        old_lines.iter().zip(&lines[index..]).all(|(old_line, line)| trim(old_line.as_bytes()) == trim(line))
    };
    if let Some(expected_index) =
        hunk.line_number.map(|line| line.saturating_sub(1).clamp(start_index, max_start_index))
    {
        let nearest_index = (0..=max_start_index - start_index).find_map(|distance| {
            let candidates = [expected_index.wrapping_sub(distance), expected_index + distance].into_iter();
            candidates
                .filter(|&index| (start_index..=max_start_index).contains(&index) && matches_at(index, TRIM_END))
                .min_by_key(|&index| !matches_at(index, NO_TRIM))
        });
        return nearest_index.ok_or_else(describe_mismatch);
    }
    let find_first_match =
        |start_index: usize, trim| (start_index..=max_start_index).find(|&index| matches_at(index, trim));
    let trim =
        if hunk.anchor.is_none() && find_first_match(start_index, NO_TRIM).is_some() { NO_TRIM } else { TRIM_END };
    let match_index = find_first_match(start_index, trim).ok_or_else(describe_mismatch)?;
    let duplicate_search_start = match hunk.anchor {
        Some(_) => anchors.into_iter().find(|&index| index > match_index && !is_nested),
        None => Some(match_index + 1),
    };
    match duplicate_search_start.and_then(|start_index| find_first_match(start_index, trim)) {
        Some(_) => Err("fits in more than one place. Give it more lines of context".into()),
        None => Ok(match_index),
    }
}
