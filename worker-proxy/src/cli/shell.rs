//! Quoting for the shell commands that the program suggests.

use std::ffi::OsStr;

/// Quotes `word` for a POSIX shell. Quoting fails only on NUL, which no path or ref name contains.
pub fn quote_word(word: impl AsRef<OsStr>) -> String {
    shlex::try_quote(&word.as_ref().to_string_lossy()).unwrap_or_default().into_owned()
}
