//! Reads the operator's YAML files, with errors that name the file and the line.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

/// An error in a file, displayed as `path:line: message`.
#[derive(Debug, thiserror::Error)]
pub(crate) struct YamlFileError {
    path: PathBuf,
    line: Option<u64>,
    message: String,
}

impl YamlFileError {
    pub(crate) fn new(path: &Path, line: Option<u64>, message: impl fmt::Display) -> Self {
        Self { path: path.to_owned(), line, message: message.to_string() }
    }
}

impl fmt::Display for YamlFileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.path.display(), self.message)
    }
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>, YamlFileError> {
    std::fs::read(path).map_err(|error| YamlFileError::new(path, None, error))
}

pub(crate) fn parse_file<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, YamlFileError> {
    // Unlike `from_slice`, `from_reader` handles byte order marks. The source snippet is omitted from the error,
    // because it could put a release's instructions in the log.
    serde_saphyr::from_reader(bytes).map_err(|error| {
        YamlFileError::new(
            path,
            error.location().map(|location| location.line()),
            error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter),
        )
    })
}

/// The sorted paths of the YAML files under `directory`, or `directory` itself if it is a file. Skips hidden entries,
/// such as editors' temporary files and the `..data` directories of a ConfigMap.
pub(crate) fn list_files(directory: &Path) -> Result<Vec<PathBuf>, YamlFileError> {
    if directory.is_file() {
        return Ok(vec![directory.to_owned()]);
    }
    let build_read_error = |error| YamlFileError::new(directory, None, error);
    let mut files = Vec::new();
    for entry in directory.read_dir().map_err(build_read_error)? {
        let entry = entry.map_err(build_read_error)?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if path.is_dir() {
            files.extend(list_files(&path)?);
        } else if path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml"))
        {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
