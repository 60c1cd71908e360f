//! A workflow's settings.

use std::sync::Arc;
use std::time::Duration;

use codec::RunConfig;
use tokio_util::sync::CancellationToken;

use super::log::EventLog;
use crate::agents::{AgentProfile, ProfileSet};
use crate::approver::{Approver, Decision};
use crate::error::Error;
use crate::project::TestCommand;
use crate::repository::RunBranch;

/// Turns a task into a reviewed and tested branch. `examples/workflow.rs` is a complete program.
#[derive(Clone)]
pub struct Workflow {
    pub(super) config: RunConfig,
    pub(super) branch: RunBranch,
    pub(super) profiles: ProfileSet,
    pub(super) max_revisions: u32,
    pub(super) model: Option<String>,
    test_command: Option<String>,
    pub(super) test_timeout: Option<Duration>,
    pub(super) approver: Arc<dyn Approver>,
    pub(super) log: Arc<dyn EventLog>,
    pub(super) cancellation: CancellationToken,
}

impl Workflow {
    /// The default of [`Self::with_max_revisions`].
    pub const DEFAULT_MAX_REVISIONS: u32 = 2;

    /// A workflow on `branch`, with the run id, provider and permissions of `config`. Approval requests are denied.
    pub fn new(config: RunConfig, branch: RunBranch) -> Self {
        Self {
            config,
            branch,
            profiles: ProfileSet::default(),
            max_revisions: Self::DEFAULT_MAX_REVISIONS,
            model: None,
            test_command: None,
            test_timeout: None,
            approver: Arc::new(Decision::Deny),
            log: Arc::new(()),
            cancellation: CancellationToken::new(),
        }
    }

    /// Replaces the profile of one role.
    #[must_use]
    pub fn with_profile(mut self, profile: AgentProfile) -> Self {
        self.profiles.set_profile(profile);
        self
    }

    /// Sets how many revisions the reviews and the tests together may request.
    #[must_use]
    pub fn with_max_revisions(self, max_revisions: u32) -> Self {
        Self { max_revisions, ..self }
    }

    /// Uses `model` for every turn, instead of the provider's model.
    #[must_use]
    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Tests the branch with the shell command `command`, instead of the one from `turnbridge.toml` or a manifest.
    #[must_use]
    pub fn with_test_command(self, command: impl Into<String>) -> Self {
        Self { test_command: Some(command.into()), ..self }
    }

    /// Kills the test command after `timeout`, which is then a failed test. The default is the shortest time limit of
    /// Build/Test's profile: 12 minutes. A host's own limit on commands also applies.
    #[must_use]
    pub fn with_test_timeout(self, timeout: Duration) -> Self {
        Self { test_timeout: Some(timeout), ..self }
    }

    /// Sends approval requests and questions to `approver`.
    #[must_use]
    pub fn with_approver(self, approver: Arc<dyn Approver>) -> Self {
        Self { approver, ..self }
    }

    /// Sends every event to `log`.
    #[must_use]
    pub fn with_log(self, log: Arc<dyn EventLog>) -> Self {
        Self { log, ..self }
    }

    /// Cancels the running turns, and releases the pods, when `cancellation` is cancelled.
    #[must_use]
    pub fn with_cancellation_token(self, cancellation: CancellationToken) -> Self {
        Self { cancellation, ..self }
    }

    /// Returns the command that will test the branch: that of [`Self::with_test_command`], else `test` in
    /// `turnbridge.toml`, else the one that a manifest implies. The files are read at the branch's base commit.
    ///
    /// Fails with `project_config_invalid` if `turnbridge.toml` is invalid.
    pub async fn find_test_command(&self) -> Result<Option<TestCommand>, Error> {
        TestCommand::find_for_branch(&self.branch, self.test_command.as_deref()).await
    }
}
