//! Finds the command that tests a project.

use codec::ErrorCode;

use super::config::{self, ProjectConfig};
use super::manifest::{BUILD_SYSTEMS, Manifest};
use crate::error::Error;
use crate::repository::RunBranch;

/// The shell command that builds and tests a project, from the root of its repository.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TestCommand {
    /// The command line.
    pub command: String,
    /// The file that it comes from, or `None` if the caller gave it.
    pub source_file: Option<&'static str>,
}

impl TestCommand {
    /// Returns `explicit_command`, else `test` from `turnbridge.toml`, else the command of the first manifest that
    /// defines tests. The files are read at the base commit of `branch`.
    ///
    /// An invalid `turnbridge.toml` is an error even if `explicit_command` is given.
    pub(crate) async fn find_for_branch(
        branch: &RunBranch,
        explicit_command: Option<&str>,
    ) -> Result<Option<Self>, Error> {
        let config = ProjectConfig::parse(&branch.read_base_file(config::FILE_NAME).await?.unwrap_or_default())?;
        match (explicit_command.map(str::trim), config.test) {
            (Some(""), _) => Err(Error::permanent(ErrorCode::TestCommandInvalid, "the test command is empty")),
            (Some(command), _) => Ok(Some(Self { command: command.to_owned(), source_file: None })),
            (None, Some(command)) => Ok(Some(Self { command, source_file: Some(config::FILE_NAME) })),
            (None, None) => Self::find_in_manifests(branch).await,
        }
    }

    async fn find_in_manifests(branch: &RunBranch) -> Result<Option<Self>, Error> {
        let root_entries = branch.list_base_entries().await?;
        for build_system in BUILD_SYSTEMS {
            let mut names = build_system.manifest_names.iter().copied();
            let Some(name) = names.find(|name| root_entries.iter().any(|entry| entry == name)) else { continue };
            let Some(contents) = branch.read_base_file(name).await? else { continue };
            let text = String::from_utf8_lossy(&contents);
            let manifest = Manifest { text: text.trim_start_matches('\u{feff}'), root_entries: &root_entries };
            if let Some(command) = (build_system.get_test_command)(&manifest) {
                return Ok(Some(Self { command: command.to_owned(), source_file: Some(name) }));
            }
        }
        Ok(None)
    }
}
