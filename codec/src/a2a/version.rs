//! Protocol version negotiation.

use super::error::{Error, ErrorKind};

/// The supported A2A protocol version.
pub const VERSION: &str = "1.0";
/// The header, or query parameter, that names the caller's version.
pub const VERSION_HEADER: &str = "a2a-version";

/// Accepts `1.0` with any patch number. A missing version means 0.3.
pub fn check_version(version: Option<&str>) -> Result<(), Error> {
    let version = version.map(str::trim).filter(|version| !version.is_empty());
    match version.and_then(|version| version.strip_prefix(VERSION)) {
        Some(patch) if patch.is_empty() || patch.starts_with('.') => Ok(()),
        _ => Err(Error::new(
            ErrorKind::VersionNotSupported,
            format!("A2A-Version is {}; send A2A-Version: {VERSION}", version.unwrap_or("missing, which means 0.3")),
        )),
    }
}
