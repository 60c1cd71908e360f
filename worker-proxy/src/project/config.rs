//! `turnbridge.toml`, at the root of a repository.

use codec::ErrorCode;
use serde::{Deserialize, Deserializer};

use crate::error::Error;

pub(super) const FILE_NAME: &str = "turnbridge.toml";

/// The contents of `turnbridge.toml`. Every key is optional.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ProjectConfig {
    /// The shell command that builds and tests the project.
    #[serde(default, deserialize_with = "deserialize_command")]
    pub test: Option<String>,
}

impl ProjectConfig {
    /// Parses the file's `contents`. The error is `project_config_invalid`, and names the line.
    pub fn parse(contents: &[u8]) -> Result<Self, Error> {
        let build_error = |offset: usize, cause: &str| {
            let line_number = 1 + contents.iter().take(offset).filter(|byte| **byte == b'\n').count();
            Error::permanent(ErrorCode::ProjectConfigInvalid, format!("{FILE_NAME}, line {line_number}: {cause}"))
        };
        let text = str::from_utf8(contents)
            .map_err(|error| build_error(error.valid_up_to(), "the text is not UTF-8; save the file as UTF-8"))?;
        toml::from_str(text).map_err(|error| build_error(error.span().unwrap_or_default().start, error.message()))
    }
}

/// Rejects a blank command, which a shell would run successfully, and converts a multi-line string's CRLF to LF.
fn deserialize_command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match String::deserialize(deserializer)?.trim() {
        "" => Err(serde::de::Error::custom("the command is empty")),
        command => Ok(Some(command.replace("\r\n", "\n"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_mark_and_crlf_do_not_change_the_command() {
        for contents in ["test = '''\nmake\nmake check\n'''", "\u{feff}test = '''\r\nmake\r\nmake check\r\n'''\r\n"] {
            assert_eq!(ProjectConfig::parse(contents.as_bytes()).unwrap().test.unwrap(), "make\nmake check");
        }
        assert_eq!(ProjectConfig::parse(b"# No keys.\n"), Ok(ProjectConfig::default()));
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        for (contents, expected) in [
            (&b"# Tests\r\n\r\ntests = 'make'"[..], "line 3: unknown field `tests`, expected `test`"),
            (b"test = 'make'\n[build]\n", "line 2: unknown field `build`"),
            (b"\ntest = 'make", "line 2: "),
            (b"test = 'a'\ntest = 'b'", "line 2: duplicate key"),
            (b"\ntest = ['make']", "line 2: invalid type: sequence, expected a string"),
            (b"\ntest = ' '", "line 2: the command is empty"),
            (b"\n# caf\xe9", "line 2: the text is not UTF-8"),
        ] {
            let error = ProjectConfig::parse(contents).unwrap_err();
            assert!(error.message.starts_with(&format!("turnbridge.toml, {expected}")), "{error}");
        }
    }
}
