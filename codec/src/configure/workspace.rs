//! The directory or checkout that a run's tools operate on.

use super::purpose::Purpose;
use crate::error_code::ErrorCode;
use crate::failure::Failure;
use std::path::PathBuf;

/// The `workspaceMode`, with the fields that it needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkspaceSpec {
    /// No directory was named: an empty one of the host's own, or none for `OperatorAssistant`.
    Unspecified,
    /// A directory under the host's workspace root, changed in place.
    Shared(PathBuf),
    /// A private checkout, from which nothing is published.
    LocalReadOnly(CheckoutSpec),
    /// A private checkout, written back as one commit after each successful turn.
    LocalWritable(CheckoutSpec, CommitAuthor),
}

/// The exact tree to check out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckoutSpec {
    /// `sourceRepositoryPath`: a path that the host can read, or an HTTPS URL.
    pub source: String,
    /// The ref to fetch.
    pub source_ref: String,
    /// The commit that the ref must name.
    pub base_commit_sha: String,
    /// That commit's tree.
    pub expected_tree_hash: String,
    /// If set, it must equal the host's scratch root.
    pub scratch_root: Option<PathBuf>,
    /// `gitExcludePatterns`: lines in `.gitignore` syntax. A write-back leaves out the new files that they match.
    pub exclude_patterns: Vec<String>,
}

/// The author of write-back commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitAuthor {
    /// `commitAuthorName`.
    pub name: String,
    /// `commitAuthorEmail`.
    pub email: String,
}

impl WorkspaceSpec {
    /// The checkout, in the local modes.
    pub fn get_checkout(&self) -> Option<&CheckoutSpec> {
        match self {
            Self::LocalReadOnly(checkout) | Self::LocalWritable(checkout, _) => Some(checkout),
            Self::Unspecified | Self::Shared(_) => None,
        }
    }

    pub(super) fn validate(&self, purpose: Purpose) -> Result<(), Failure> {
        let reject_mode = |message| Err(Failure::permanent(ErrorCode::WorkspaceModeInvalid, message));
        match (purpose, self) {
            (Purpose::ImplementationTurn, Self::LocalWritable(_, author)) => author.validate()?,
            (Purpose::ImplementationTurn, _) | (_, Self::LocalWritable(..)) => {
                return reject_mode(
                    "the purpose ImplementationTurn and the workspaceMode LocalWritable need each other",
                );
            }
            (Purpose::AssemblyBuildTest, Self::Unspecified | Self::Shared(_)) => {
                return reject_mode("the purpose AssemblyBuildTest needs the workspaceMode LocalReadOnly");
            }
            _ => {}
        }
        self.get_checkout().map_or(Ok(()), CheckoutSpec::validate)
    }
}

impl CheckoutSpec {
    fn validate(&self) -> Result<(), Failure> {
        for (field, id) in [("baseCommitSha", &self.base_commit_sha), ("expectedTreeHash", &self.expected_tree_hash)] {
            if !matches!(id.len(), 40 | 64) || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                return Err(Failure::permanent(
                    ErrorCode::WorkspaceConfigurationInvalid,
                    format!("{field} must be 40 or 64 hex digits"),
                ));
            }
        }
        // Git would read these as an option or a refspec.
        let name = &self.source_ref;
        if name.is_empty()
            || name.starts_with(['-', '+'])
            || name.contains(|c: char| c.is_control() || " :*^~".contains(c))
        {
            return Err(Failure::permanent(
                ErrorCode::WorkspaceSourceRefInvalid,
                format!("sourceRef {name:?} is not the name of a ref"),
            ));
        }
        Ok(())
    }
}

impl CommitAuthor {
    fn validate(&self) -> Result<(), Failure> {
        for (field, value) in [("commitAuthorName", &self.name), ("commitAuthorEmail", &self.email)] {
            if value.trim().is_empty() || value.contains(|c: char| c.is_control() || c == '<' || c == '>') {
                let message = format!("{field} must not be blank or hold <, > or control characters");
                return Err(Failure::permanent(ErrorCode::WorkspaceCommitIdentityInvalid, message));
            }
        }
        Ok(())
    }
}
