//! The `read_file` and `list_directory` tools.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use codec::Operation;
use schemars::JsonSchema;
use serde::Deserialize;

use super::text::{TextError, TextFile, has_utf16_bom};
use crate::redact::Redactor;
use crate::sandbox::{WorkspaceFileError, WorkspaceRoot, read_file_bounded};
use crate::tools::builtin::BuiltinTool;
use crate::tools::tool::{CallContext, ToolExecutionError};
use crate::truncate::{skip_partial_character, truncate_utf8};

/// The limit on the bytes that `offset` and `byte_offset` skip. One line of a sparse file can have terabytes.
const MAX_SKIPPED_BYTES: u64 = 1 << 30;

pub(super) struct ReadFileTool(pub(super) Arc<WorkspaceRoot>);

#[derive(Deserialize, JsonSchema)]
pub(super) struct ReadArguments {
    path: String,
    /// First line, from 1
    #[serde(default)]
    offset: usize,
    /// Number of lines
    limit: Option<usize>,
    /// Bytes to skip in the first line
    #[serde(default)]
    byte_offset: usize,
}

impl BuiltinTool for ReadFileTool {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a text file.";
    const OPERATION: Operation = Operation::WorkspaceRead;
    const IS_READ_ONLY: bool = true;
    type Arguments = ReadArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let root = self.0.clone();
        let reader = PageReader {
            first_line: arguments.offset.max(1),
            byte_offset: arguments.byte_offset,
            max_lines: arguments.limit.filter(|&limit| limit > 0),
            max_bytes: context.get_max_body_bytes(),
            redactor: context.events.get_redactor().clone(),
        };
        let read_file = move || {
            let path = root.to_relative_path(&arguments.path)?;
            Ok(reader.read_file(&root, path).map_err(|error| WorkspaceFileError::new(path, error))?)
        };
        context.run_blocking(read_file).await
    }
}

/// Reads the part of a file that one call returns.
struct PageReader {
    first_line: usize,
    byte_offset: usize,
    max_lines: Option<usize>,
    max_bytes: usize,
    redactor: Redactor,
}

impl PageReader {
    fn read_file(&self, root: &WorkspaceRoot, path: &Path) -> io::Result<String> {
        let (file, metadata) = root.open_file(path)?;
        let mut file = BufReader::new(file);
        if has_utf16_bom(file.fill_buf()?) {
            let text = TextFile::decode(&read_file_bounded(file, metadata.len())?).map_err(io::Error::other)?;
            return self.read_page(text.as_bytes(), text.as_bytes().len());
        }
        self.read_page(file, metadata.len() as usize)
    }

    fn read_page(&self, mut file: impl BufRead, file_size: usize) -> io::Result<String> {
        self.skip_to_start(&mut file)?;
        let mut bytes = Vec::with_capacity(file_size.min(self.max_bytes) + 1);
        file.take(self.max_bytes as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.is_empty() && self.byte_offset == 0 {
            return Ok("[the file is empty]".into());
        }
        let (mut page, mut note) = self.select_page(&bytes);
        if memchr::memchr(0, page).is_some() {
            return Err(io::Error::other(TextError::Binary));
        }
        if self.byte_offset > 0 {
            page = skip_partial_character(page);
        } else if self.first_line == 1 {
            page = page.strip_prefix("\u{feff}".as_bytes()).unwrap_or(page);
        }
        let Ok(text) = str::from_utf8(page) else {
            note += "\n[the file is not UTF-8: \u{fffd} stands for bytes that cannot be shown]";
            return Ok(String::from_utf8_lossy(page).into_owned() + &note);
        };
        Ok([text, &note].concat())
    }

    /// Advances `file` to `byte_offset` in `first_line`.
    fn skip_to_start(&self, file: &mut impl BufRead) -> io::Result<()> {
        let mut file = file.take(MAX_SKIPPED_BYTES);
        let build_error = |remaining_bytes: u64, message: String| match remaining_bytes {
            0 => io::Error::other("the offset is over 1 GiB into the file"),
            _ => io::Error::other(message),
        };
        for line in 1..self.first_line {
            if file.skip_until(b'\n')? == 0 || file.fill_buf()?.is_empty() {
                return Err(build_error(
                    file.limit(),
                    format!("the offset is past the last line, which is line {line}"),
                ));
            }
        }
        // This stops early, after the line ending, only if `byte_offset` is beyond the line.
        if file.by_ref().take(self.byte_offset as u64).skip_until(b'\n')? < self.byte_offset {
            return Err(build_error(file.limit(), format!("byte_offset is past the end of line {}", self.first_line)));
        }
        Ok(())
    }

    /// Returns the prefix of `bytes` that is within the limits, and a note that says how to read the rest.
    fn select_page<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], String) {
        let limited_bytes = truncate_utf8(bytes, self.max_bytes);
        let line_endings = memchr::memchr_iter(b'\n', limited_bytes).take(self.max_lines.unwrap_or(usize::MAX));
        let (line_count, end) = line_endings.fold((0, 0), |(count, _), index| (count + 1, index + 1));
        let next_line = self.first_line + line_count;
        if end == bytes.len() || (limited_bytes.len() == bytes.len() && Some(line_count) != self.max_lines) {
            (bytes, String::new())
        } else if line_count > 0 {
            (&bytes[..end], format!("[the file goes on: read on with offset {next_line}]"))
        } else {
            let page = Some(self.redactor.trim_partial_secret_end(limited_bytes)).filter(|page| !page.is_empty());
            let page = page.unwrap_or(limited_bytes);
            let note = format!(
                "\n[line {next_line} is cut off here: read on with offset {next_line} and byte_offset {}; the next \
                 line is at offset {}]",
                self.byte_offset + page.len(),
                next_line + 1
            );
            (page, note)
        }
    }
}

pub(super) struct ListDirectoryTool(pub(super) Arc<WorkspaceRoot>);

#[derive(Deserialize, JsonSchema)]
pub(super) struct ListArguments {
    #[serde(default)]
    path: String,
}

impl BuiltinTool for ListDirectoryTool {
    const NAME: &str = "list_directory";
    const DESCRIPTION: &str = "List a directory.";
    const OPERATION: Operation = Operation::WorkspaceRead;
    const IS_READ_ONLY: bool = true;
    type Arguments = ListArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let root = self.0.clone();
        let list_entries = move || {
            let path = root.to_relative_path(&arguments.path)?;
            Ok(list_directory(&root, path).map_err(|error| WorkspaceFileError::new(path, error))?)
        };
        context.run_blocking(list_entries).await
    }
}

fn list_directory(root: &WorkspaceRoot, path: &Path) -> io::Result<String> {
    let mut names = Vec::new();
    for entry in root.as_dir().read_dir(path)? {
        let entry = entry?;
        let suffix = if entry.file_type()?.is_dir() { "/" } else { "" };
        names.push(format!("{}{suffix}", entry.file_name().display()));
    }
    names.sort_unstable();
    Ok(if names.is_empty() { "[the directory is empty]".into() } else { names.join("\n") })
}
