//! The `apply_patch` tool.

mod apply;
#[cfg(feature = "fuzzing")]
pub(super) mod fuzz;
mod hunks;
mod parse;

pub(super) use self::apply::ApplyPatchTool;
