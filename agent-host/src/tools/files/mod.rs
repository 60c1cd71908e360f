//! The file tools. They run in the host process, so a [`WorkspaceRoot`] resolves every path beneath the workspace.

mod edit;
mod filter;
mod mismatch;
mod patch;
mod read;
mod search;
mod text;
mod walk;

use std::sync::Arc;

#[cfg(feature = "fuzzing")]
pub use self::patch::fuzz::apply_patch_to_bytes;
use super::builtin::into_tool;
use super::tool::Tool;
use crate::sandbox::WorkspaceRoot;

pub(super) fn build_file_tools(root: &Arc<WorkspaceRoot>) -> [Arc<dyn Tool>; 7] {
    [
        into_tool(read::ReadFileTool(root.clone())),
        into_tool(read::ListDirectoryTool(root.clone())),
        into_tool(search::GlobTool(root.clone())),
        into_tool(search::GrepSearchTool(root.clone())),
        into_tool(edit::WriteFileTool(root.clone())),
        into_tool(edit::StrReplaceEditorTool(root.clone())),
        into_tool(patch::ApplyPatchTool(root.clone())),
    ]
}
