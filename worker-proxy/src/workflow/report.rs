//! A workflow's result.

use serde::Serialize;

use super::log::StepRecord;
use crate::error::Error;

/// How a workflow ended. The branch holds the last revision in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// The test command succeeded, and both reviews and Build/Test approved the same tree.
    #[strum(to_string = "approved by both reviews and the build")]
    Approved,
    /// The branch does not differ from its base commit.
    #[strum(to_string = "the worker changed nothing")]
    NoChanges,
    /// The worker left no change, after it reported failure or was asked for a revision.
    #[strum(to_string = "abandoned by the worker")]
    GaveUp,
    /// A reviewer requested changes when no revision was left.
    #[strum(to_string = "blocked, because a review still asks for changes")]
    BlockedByReview,
    /// The test command failed, or Build/Test requested changes, when no revision was left.
    #[strum(to_string = "blocked, because the build or the tests fail")]
    BlockedByBuild,
    /// The responsible-AI review refused the change in any form.
    #[strum(to_string = "rejected by the responsible-AI review")]
    Rejected,
    /// The tests could not be run. [`Report::not_tested_cause`] says why.
    #[strum(to_string = "blocked, because it is not tested")]
    NotTested,
}

/// The reason for [`Status::NotTested`]. Its text says what to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum NotTestedCause {
    /// Neither the caller, `turnbridge.toml` nor a manifest names a test command.
    #[strum(to_string = "No test command was found. Name one with --test-command (`Workflow::with_test_command`), \
                         or with `test = \"COMMAND\"` in turnbridge.toml at the repository's root")]
    NoTestCommand,
    /// The host is too old to run a command without the model.
    #[strum(to_string = "The agent host is too old to run the test command. Upgrade it, and run the workflow again")]
    UnsupportedHost,
    /// Build/Test's verdict was `DECLINED`.
    #[strum(to_string = "Build/Test reports that the tests cannot run here. If they download dependencies, add \
                         --build-network (`AgentProfile::with_network`); --test-command names another command")]
    Declined,
}

/// The result of [`crate::Workflow::run`], besides the branch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use = "only `Status::Approved` means that the branch is ready to merge"]
pub struct Report {
    /// How the workflow ended.
    pub status: Status,
    /// Set if `status` is [`Status::NotTested`].
    pub not_tested_cause: Option<NotTestedCause>,
    /// The Scribe's summary. Its failure does not change `status`.
    pub summary: Result<String, Error>,
    /// Every step, in order.
    pub steps: Vec<StepRecord>,
}
