//! The `write_file` and `str_replace_editor` tools.

use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use codec::Operation;
use memchr::memmem;
use schemars::JsonSchema;
use serde::Deserialize;

use super::mismatch::describe_white_space_mismatch;
use super::text::{TextError, TextFile, normalize_line_endings};
use crate::sandbox::{FileContent, MAX_FILE_BYTES, WorkspaceFileError, WorkspaceRoot};
use crate::tools::builtin::BuiltinTool;
use crate::tools::tool::{CallContext, ToolExecutionError};

pub(super) fn build_edit_error(path: &Path, reason: impl Display) -> ToolExecutionError {
    format!("{} was not changed: {reason}", path.display()).into()
}

pub(super) struct WriteFileTool(pub(super) Arc<WorkspaceRoot>);

#[derive(Deserialize, JsonSchema)]
pub(super) struct WriteArguments {
    path: String,
    content: String,
}

impl BuiltinTool for WriteFileTool {
    const NAME: &str = "write_file";
    const DESCRIPTION: &str = "Create or overwrite a file.";
    const OPERATION: Operation = Operation::WorkspaceWrite;
    type Arguments = WriteArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let root = self.0.clone();
        context.run_blocking(move || write_file(&root, arguments)).await
    }
}

fn write_file(
    root: &WorkspaceRoot,
    WriteArguments { path, content }: WriteArguments,
) -> Result<String, ToolExecutionError> {
    let editor = root.lock_editor();
    let path = editor.resolve_write_path(&path)?;
    let to_edit_error = |error: TextError| build_edit_error(&path, error);
    let (mut new_file, mut note) = (FileContent { bytes: content.as_bytes().to_vec(), metadata: None }, "");
    if let Ok((file, metadata)) = root.open_file(&path)
        && metadata.len() > MAX_FILE_BYTES
    {
        // The first block is enough to reject a binary file.
        let mut reader = BufReader::new(file);
        TextFile::decode(reader.fill_buf().map_err(|error| WorkspaceFileError::new(&path, error))?)
            .map_err(to_edit_error)?;
        new_file.metadata = Some(metadata);
    } else if let Some(FileContent { bytes, metadata }) = editor.read_file(&path)? {
        let mut text = TextFile::decode(&bytes).map_err(to_edit_error)?;
        let is_converted = text.convert_to_utf8_if_needed(&content);
        let bytes = text.apply_edits([(0..text.as_bytes().len(), &*content)]).map_err(to_edit_error)?;
        if is_converted {
            note = " It was in another encoding, and is now UTF-8.";
        } else if bytes != new_file.bytes {
            note = " It keeps the line ends and the encoding that it had.";
        }
        new_file = FileContent { bytes, metadata };
    }
    editor.write_file(&path, &new_file)?;
    Ok(format!("Wrote {} ({} bytes).{note}", path.display(), new_file.bytes.len()))
}

pub(super) struct StrReplaceEditorTool(pub(super) Arc<WorkspaceRoot>);

#[derive(Deserialize, JsonSchema)]
pub(super) struct ReplaceArguments {
    path: String,
    old_str: String,
    new_str: String,
    #[serde(default)]
    replace_all: bool,
}

impl BuiltinTool for StrReplaceEditorTool {
    const NAME: &str = "str_replace_editor";
    const DESCRIPTION: &str = "Edit a file by replacing exact text that occurs once.";
    const OPERATION: Operation = Operation::WorkspaceWrite;
    type Arguments = ReplaceArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let root = self.0.clone();
        context.run_blocking(move || replace_text(&root, &arguments)).await
    }
}

fn replace_text(root: &WorkspaceRoot, arguments: &ReplaceArguments) -> Result<String, ToolExecutionError> {
    let editor = root.lock_editor();
    let path = editor.resolve_write_path(&arguments.path)?;
    let FileContent { bytes, metadata } =
        editor.read_file(&path)?.ok_or_else(|| WorkspaceFileError::NotFound(path.clone()))?;
    let text = TextFile::decode(&bytes).map_err(|error| build_edit_error(&path, error))?;
    let old_text = normalize_line_endings(&arguments.old_str);
    if old_text.is_empty() {
        return Err(build_edit_error(&path, "old_str is empty"));
    }
    let find_matches = || memmem::find_iter(text.as_bytes(), &old_text);
    let match_count = find_matches().count();
    if match_count == 0 {
        let hint = describe_white_space_mismatch(text.as_bytes(), &old_text);
        let hint = hint.as_deref().unwrap_or("Read the file, and copy the text exactly");
        return Err(build_edit_error(&path, format!("old_str does not occur in it. {hint}")));
    }
    if match_count > 1 && !arguments.replace_all {
        let reason = format!("old_str occurs {match_count} times. Include the lines around it, or set replace_all");
        return Err(build_edit_error(&path, reason));
    }
    if match_count.saturating_mul(arguments.new_str.len()) as u64 > MAX_FILE_BYTES {
        return Err(build_edit_error(&path, "it would grow too large"));
    }
    let edits = find_matches().map(|start| (start..start + old_text.len(), arguments.new_str.as_str()));
    let bytes = text.apply_edits(edits).map_err(|error| build_edit_error(&path, error))?;
    editor.write_file(&path, &FileContent { bytes, metadata })?;
    Ok(format!("Edited {} in {match_count} place{}.", path.display(), if match_count == 1 { "" } else { "s" }))
}
