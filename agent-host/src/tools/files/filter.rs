//! Selects files by a glob pattern.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};

use crate::sandbox::WorkspaceRoot;
use crate::tools::tool::ToolExecutionError;

pub(super) enum FileFilter<'a> {
    All,
    /// A pattern without a slash matches names at any depth.
    Name(GlobSet),
    /// A pattern with a slash matches paths relative to the workspace or to `start`.
    Path {
        glob: GlobSet,
        start: &'a Path,
        /// The literal directories of the pattern, before its first wildcard.
        prefix: PathBuf,
    },
}

impl<'a> FileFilter<'a> {
    pub(super) fn new(root: &WorkspaceRoot, start: &'a Path, pattern: &str) -> Result<Self, ToolExecutionError> {
        let relative_pattern = root.to_relative_path(pattern)?.to_string_lossy();
        let relative_pattern = relative_pattern.trim_start_matches("./");
        let glob = GlobBuilder::new(relative_pattern).literal_separator(true).build();
        // A set of one glob picks a faster strategy than a regular expression, where there is one.
        let glob = glob.and_then(|glob| GlobSet::new([glob])).map_err(|error| format!("Invalid glob: {error}"))?;
        let literal_prefix = relative_pattern.split(['*', '?', '[', '{', '\\']).next().unwrap_or_default();
        let prefix = literal_prefix.rsplit_once('/').unwrap_or_default().0.into();
        Ok(if pattern.contains('/') { Self::Path { glob, start, prefix } } else { Self::Name(glob) })
    }

    pub(super) fn matches_file(&self, directory: &Path, name: &OsStr) -> bool {
        match self {
            Self::All => true,
            Self::Name(glob) => glob.is_match(name),
            Self::Path { glob, start, .. } => {
                list_relative_paths(&directory.join(name), start).any(|path| glob.is_match(path))
            }
        }
    }

    /// Whether the subdirectory `name` of `directory` can contain a matching file.
    pub(super) fn may_match_under(&self, directory: &Path, name: &OsStr) -> bool {
        let Self::Path { start, prefix, .. } = self else { return true };
        list_relative_paths(&directory.join(name), start)
            .any(|path| path.starts_with(prefix) || prefix.starts_with(path))
    }
}

/// Returns `path` relative to the workspace, and relative to `start` if it is beneath it.
fn list_relative_paths<'a>(path: &'a Path, start: &Path) -> impl Iterator<Item = &'a Path> {
    let path_from_start = (!start.as_os_str().is_empty()).then(|| path.strip_prefix(start).ok());
    std::iter::once(path).chain(path_from_start.flatten())
}
