//! Decodes a text file to LF line endings, and encodes edits back with the file's own encoding and line endings.

use std::ops::Range;
use std::time::{Duration, Instant};

use encoding_rs::{Encoding, UTF_8, UTF_16BE};
use memchr::memmem;
use similar::Algorithm;

const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
/// After this time, the line diff of one edit is approximated.
const DIFF_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum TextError {
    #[error("it is a binary file")]
    Binary,
    #[error("it is not UTF-8, so only ASCII can be written into it safely")]
    NonAsciiText,
    #[error("it is not UTF-8, and the change would begin right after a character that is not ASCII")]
    SplitCharacter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FileEncoding {
    Utf8 {
        has_bom: bool,
    },
    Utf16 {
        is_big_endian: bool,
    },
    /// Any other encoding. Only its ASCII bytes are interpreted.
    Unknown,
}

#[derive(Debug)]
pub(super) struct TextFile {
    encoding: FileEncoding,
    /// The content without a BOM and with LF for each CRLF. It is UTF-8 unless `encoding` is unknown.
    normalized_content: Vec<u8>,
    /// The offsets in `normalized_content` of the LFs that were CRLFs, in ascending order.
    crlf_offsets: Vec<usize>,
}

pub(super) fn has_utf16_bom(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some_and(|(encoding, _)| encoding != UTF_8)
}

pub(super) fn normalize_line_endings(text: &str) -> String {
    text.replace("\r\n", "\n")
}

impl TextFile {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, TextError> {
        let (encoding, bom_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
        let decoded_text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[bom_length..]);
        let (encoding, bytes) = match &decoded_text {
            Some(text) if encoding == UTF_8 => (FileEncoding::Utf8 { has_bom: bom_length > 0 }, text.as_bytes()),
            Some(text) => (FileEncoding::Utf16 { is_big_endian: encoding == UTF_16BE }, text.as_bytes()),
            None if encoding == UTF_8 => (FileEncoding::Unknown, bytes),
            None => return Err(TextError::Binary),
        };
        if memchr::memchr(0, bytes).is_some() {
            return Err(TextError::Binary);
        }
        let (mut normalized_content, mut crlf_offsets, mut position) = (Vec::with_capacity(bytes.len()), Vec::new(), 0);
        for offset in memmem::find_iter(bytes, b"\r\n") {
            normalized_content.extend_from_slice(&bytes[position..offset]);
            crlf_offsets.push(normalized_content.len());
            position = offset + 1;
        }
        normalized_content.extend_from_slice(&bytes[position..]);
        Ok(Self { encoding, normalized_content, crlf_offsets })
    }

    /// Returns the content with LF line endings and no BOM.
    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.normalized_content
    }

    /// Sets an unknown encoding to UTF-8 if the file's new `content` is not ASCII. Returns whether it did.
    ///
    /// `content` with U+FFFD is excluded: `read_file` shows undecodable bytes so, and writing it would destroy them.
    pub(super) fn convert_to_utf8_if_needed(&mut self, content: &str) -> bool {
        let is_needed = self.encoding == FileEncoding::Unknown && !content.is_ascii() && !content.contains('\u{fffd}');
        if is_needed {
            self.encoding = FileEncoding::Utf8 { has_bom: false };
        }
        is_needed
    }

    /// Returns the file's bytes after `edits`: ascending ranges of [`TextFile::as_bytes`], each with its replacement.
    ///
    /// A line that stays or is modified keeps its line ending. An added line gets the ending of its neighbour.
    pub(super) fn apply_edits<'a>(
        &self,
        edits: impl IntoIterator<Item = (Range<usize>, &'a str)>,
    ) -> Result<Vec<u8>, TextError> {
        let text = self.as_bytes();
        let has_line_ending = memchr::memchr(b'\n', text).is_some();
        let mut output = Vec::with_capacity(text.len() + self.crlf_offsets.len());
        let (mut edits, mut position) = (edits.into_iter().peekable(), 0);
        while let Some((first_range, _)) = edits.peek() {
            // A block is a run of whole lines, with all the edits that touch them.
            let line_start = memchr::memrchr(b'\n', &text[position..first_range.start]);
            let block_start = line_start.map_or(position, |index| position + index + 1);
            let (mut block_end, mut new_block) = (first_range.start + 1, Vec::new());
            self.copy_unchanged(position..block_start, &mut output);
            position = block_start;
            let mut line_end = 0;
            while let Some((range, replacement)) = edits.next_if(|(range, _)| range.start < block_end) {
                self.validate_edit(&range, replacement)?;
                new_block.extend_from_slice(&text[position..range.start]);
                if has_line_ending {
                    new_block.extend(normalize_line_endings(replacement).bytes());
                } else {
                    new_block.extend(replacement.bytes());
                }
                position = range.end;
                if position >= line_end {
                    line_end =
                        memchr::memchr(b'\n', &text[position..]).map_or(text.len(), |index| position + index + 1);
                }
                let is_line_aligned = ends_at_line_start(&text[..position]) && ends_at_line_start(&new_block);
                block_end = if is_line_aligned { position } else { line_end };
            }
            new_block.extend_from_slice(&text[position..block_end]);
            self.write_block(block_start..block_end, &new_block, &mut output);
            position = block_end;
        }
        self.copy_unchanged(position..text.len(), &mut output);
        Ok(self.encode(output))
    }

    fn validate_edit(&self, range: &Range<usize>, replacement: &str) -> Result<(), TextError> {
        // In multi-byte encodings such as Shift JIS, the second byte of a character can be in the ASCII range.
        let bytes_at_start = self.normalized_content.get(range.start.wrapping_sub(1)..=range.start);
        match (self.encoding, bytes_at_start) {
            (FileEncoding::Unknown, _) if !replacement.is_ascii() => Err(TextError::NonAsciiText),
            (FileEncoding::Unknown, Some([0x80..=0xff, 0x30..=0xff])) => Err(TextError::SplitCharacter),
            _ => Ok(()),
        }
    }

    /// Appends `range` to `output` with its original line endings.
    fn copy_unchanged(&self, range: Range<usize>, output: &mut Vec<u8>) {
        let mut position = range.start;
        let first_index = self.crlf_offsets.partition_point(|&offset| offset < range.start);
        for &offset in self.crlf_offsets[first_index..].iter().take_while(|&&offset| offset < range.end) {
            output.extend_from_slice(&self.normalized_content[position..offset]);
            output.push(b'\r');
            position = offset;
        }
        output.extend_from_slice(&self.normalized_content[position..range.end]);
    }

    /// Appends `new_block` to `output`. Each line gets the ending of the corresponding line of `old_range`.
    fn write_block(&self, old_range: Range<usize>, new_block: &[u8], output: &mut Vec<u8>) {
        if self.crlf_offsets.is_empty() {
            return output.extend_from_slice(new_block);
        }
        let old_block = &self.normalized_content[old_range.clone()];
        let inner_line_starts = memchr::memchr_iter(b'\n', old_block).map(|index| old_range.start + index + 1);
        let line_starts =
            std::iter::once(old_range.start).chain(inner_line_starts.filter(|&start| start < old_range.end));
        let old_is_crlf: Vec<_> = line_starts.map(|start| self.is_crlf_line(start)).collect();
        let [old_lines, new_lines] = [old_block, new_block].map(split_lines);
        let mut new_is_crlf = vec![old_is_crlf[0]; new_lines.len()];
        if old_is_crlf.contains(&!old_is_crlf[0]) {
            let deadline = Some(Instant::now() + DIFF_TIMEOUT);
            for operation in similar::capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, deadline) {
                let (old_indexes, new_indexes) = (operation.old_range(), operation.new_range());
                let last_old_index = old_indexes.end.saturating_sub(1);
                for (new_index, old_index) in new_indexes.zip(old_indexes.start..) {
                    new_is_crlf[new_index] = old_is_crlf[old_index.min(last_old_index)];
                }
            }
        }
        for (line, is_crlf) in new_block.split_inclusive(|&byte| byte == b'\n').zip(new_is_crlf) {
            match line.strip_suffix(b"\n") {
                Some(content) if is_crlf => output.extend(content.iter().chain(b"\r\n")),
                _ => output.extend_from_slice(line),
            }
        }
    }

    /// Whether the line at `line_start` ends in CRLF. A last line without an ending follows the line before it.
    fn is_crlf_line(&self, line_start: usize) -> bool {
        let ending = memchr::memchr(b'\n', &self.normalized_content[line_start..]).map(|index| line_start + index);
        let ending = ending.or_else(|| memchr::memrchr(b'\n', &self.normalized_content));
        ending.is_some_and(|offset| self.crlf_offsets.binary_search(&offset).is_ok())
    }

    fn encode(&self, bytes: Vec<u8>) -> Vec<u8> {
        match self.encoding {
            FileEncoding::Utf8 { has_bom: true } if !bytes.starts_with(UTF8_BOM) => [UTF8_BOM, &bytes].concat(),
            FileEncoding::Utf8 { .. } | FileEncoding::Unknown => bytes,
            FileEncoding::Utf16 { is_big_endian } => {
                let text = String::from_utf8_lossy(&bytes);
                let units = std::iter::once(0xfeff).chain(text.encode_utf16());
                units.flat_map(|unit| if is_big_endian { unit.to_be_bytes() } else { unit.to_le_bytes() }).collect()
            }
        }
    }
}

/// Splits `text` into lines without their LF.
pub(super) fn split_lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\n").unwrap_or(line)).collect()
}

pub(super) fn ends_at_line_start(text: &[u8]) -> bool {
    text.last().is_none_or(|&byte| byte == b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace_first(file: &[u8], old_text: &str, new_text: &str) -> Result<Vec<u8>, TextError> {
        let text = TextFile::decode(file)?;
        let start = memmem::find(text.as_bytes(), old_text.as_bytes()).unwrap();
        text.apply_edits([(start..start + old_text.len(), new_text)])
    }

    #[test]
    fn an_edit_preserves_line_endings_the_bom_and_the_encoding() {
        let cases: [(&[u8], &str, &str, &[u8]); 13] = [
            (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
            (b"a\nb\r\nc\n", "b", "x\ny", b"a\nx\r\ny\r\nc\n"),
            (b"a\nb", "b", "x\r\ny", b"a\nx\ny"),
            (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nb\nx\nd", b"a\r\nb\nx\r\nd\n"),
            (b"a\r\nb\nc\r\n", "a\nb\nc", "a\nx\nb\nc", b"a\r\nx\r\nb\nc\r\n"),
            (b"a\r\nb\nc\n", "a\nb", "a", b"a\r\nc\n"),
            (b"a\r\nb\nc", "a\nb", "b", b"b\nc"),
            (b"a\r\na\nb", "a\n", "", b"a\nb"),
            (b"a", "a", "x\r\ny", b"x\r\ny"),
            (b"\xef\xbb\xbfa\r\nb", "a\nb", "é\n", b"\xef\xbb\xbf\xc3\xa9\r\n"),
            (b"\xff\xfea\0\r\0\n\0", "a", "é", b"\xff\xfe\xe9\0\r\0\n\0"),
            (b"\xfe\xff\0a\0b", "a", "c", b"\xfe\xff\0c\0b"),
            (b"caf\xe9 = 1\n", "1", "2", b"caf\xe9 = 2\n"),
        ];
        for (file, old_text, new_text, expected) in cases {
            assert_eq!(replace_first(file, old_text, new_text).unwrap(), expected, "{old_text:?} to {new_text:?}");
        }
    }

    #[test]
    fn random_edits_change_only_their_ranges_and_identity_edits_change_nothing() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let file: String = (0..random.usize(..12)).map(|_| ["a", "b", "\n", "\r\n"][random.usize(..4)]).collect();
            let (text, normalized_content) =
                (TextFile::decode(file.as_bytes()).unwrap(), normalize_line_endings(&file));
            let mut bounds: Vec<_> =
                (0..random.usize(..4) * 2).map(|_| random.usize(..=normalized_content.len())).collect();
            bounds.sort_unstable();
            let ranges: Vec<_> = bounds.chunks(2).map(|pair| pair[0]..pair[1]).collect();
            let identity_edits = ranges.iter().map(|range| (range.clone(), &normalized_content[range.clone()]));
            assert_eq!(text.apply_edits(identity_edits).unwrap(), file.as_bytes());

            let edits: Vec<_> =
                ranges.into_iter().map(|range| (range, ["", "x", "\n", "x\ny"][random.usize(..4)])).collect();
            let mut expected = normalized_content.clone();
            edits.iter().rev().for_each(|(range, replacement)| expected.replace_range(range.clone(), replacement));
            let edited_text = String::from_utf8(text.apply_edits(edits).unwrap()).unwrap();
            assert_eq!(normalize_line_endings(&edited_text), expected);
        }
    }

    #[test]
    fn a_million_edits_on_one_line_take_one_pass() {
        let text = TextFile::decode("a,".repeat(1 << 20).as_bytes()).unwrap();
        let edits = memchr::memchr_iter(b',', text.as_bytes()).map(|index| (index..index + 1, "\n"));
        assert!(text.apply_edits(edits).unwrap() == "a\n".repeat(1 << 20).as_bytes());
    }

    #[test]
    fn an_edit_that_could_corrupt_a_file_is_rejected() {
        assert_eq!(replace_first(b"caf\xe9 = 1\n", "1", "é"), Err(TextError::NonAsciiText));
        assert_eq!(replace_first(b"\x95\\ \n", "\\", "/"), Err(TextError::SplitCharacter));
        assert_eq!(replace_first(b"a\0b", "a", "b"), Err(TextError::Binary));
    }

    #[test]
    fn decoding_and_encoding_round_trip() {
        let mut random = fastrand::Rng::with_seed(2);
        let chunks: [&[u8]; 9] = [b"a", b"\r", b"\n", b"\r\n", b"\xe9", b"\xc3\xa9", b"\xff\xfe", b"\xfe\xff", b"b "];
        for _ in 0..2000 {
            let mut file = if random.bool() { UTF8_BOM.to_vec() } else { Vec::new() };
            file.extend((0..random.usize(..8)).flat_map(|_| chunks[random.usize(..chunks.len())]));
            if let Ok(text) = TextFile::decode(&file) {
                assert_eq!(text.apply_edits([]).unwrap(), file);
            }
        }
    }
}
