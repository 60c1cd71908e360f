//! The fuzz target's entry point to the patch parser and the file decoder.

use super::hunks::compute_edits;
use super::parse::parse_patch;
use crate::tools::files::text::TextFile;

/// Applies the hunks of the first file in `patch` to `file`. Returns `None` if they are rejected.
pub fn apply_patch_to_bytes(file: &[u8], patch: &str) -> Option<Vec<u8>> {
    let (text, file_patches) = (TextFile::decode(file).ok()?, parse_patch(patch).ok()?);
    let edits = compute_edits(text.as_bytes(), &file_patches.first()?.hunks).ok()?;
    text.apply_edits(edits.iter().map(|(range, replacement)| (range.clone(), replacement.as_str()))).ok()
}
