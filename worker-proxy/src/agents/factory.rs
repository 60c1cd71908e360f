//! Creates the proxy of each workflow agent.

use std::sync::Arc;

use super::profile::{AgentProfile, ProfileSet, Role};
use crate::approver::{Approver, Decision};
use crate::run::Run;
use crate::turn::RemoteAgentProxy;

/// The five workflow agents on one run. Each has a conversation of its own, so their turns can run concurrently,
/// and an upper bound on its permissions (ceiling), which the host enforces.
#[derive(Clone)]
pub struct RemoteWorkflowAgentFactory {
    run: Run,
    profiles: ProfileSet,
    approver: Arc<dyn Approver>,
    attempt: i32,
}

impl RemoteWorkflowAgentFactory {
    /// Agents with the default profiles, whose approval requests are denied.
    pub fn new(run: &Run) -> Self {
        Self { run: run.clone(), profiles: ProfileSet::default(), approver: Arc::new(Decision::Deny), attempt: 1 }
    }

    /// Replaces the profile of one role.
    #[must_use]
    pub fn with_profile(mut self, profile: AgentProfile) -> Self {
        self.profiles.set_profile(profile);
        self
    }

    /// Sends approval requests and questions to `approver`.
    #[must_use]
    pub fn with_approver(self, approver: Arc<dyn Approver>) -> Self {
        Self { approver, ..self }
    }

    /// Sets the ceilings' `attempt`, 1 by default. The host refuses a ceiling unless it equals that of the run's binding.
    #[must_use]
    pub fn with_attempt(self, attempt: i32) -> Self {
        Self { attempt, ..self }
    }

    /// Returns the agent for `role`.
    pub fn get_agent(&self, role: Role) -> RemoteAgentProxy {
        let profile = self.profiles.get_profile(role);
        let proxy = RemoteAgentProxy::new(&self.run)
            .with_prompt_context(&profile.charter)
            .with_ceiling(profile.build_ceiling(self.run.id(), self.attempt))
            .with_limits(profile.limits)
            .with_approver(self.approver.clone());
        match role {
            Role::Worker => proxy,
            _ => proxy.with_context(format!("{}-{}", self.run.id(), role.id())),
        }
    }

    /// Returns the agent that does the task, with all of the run's permissions.
    pub fn get_worker_agent(&self) -> RemoteAgentProxy {
        self.get_agent(Role::Worker)
    }

    /// Returns the responsible-AI reviewer, which has read-only permissions.
    pub fn get_rai_agent(&self) -> RemoteAgentProxy {
        self.get_agent(Role::Rai)
    }

    /// Returns the code reviewer, which has read-only permissions.
    pub fn get_rubberduck_agent(&self) -> RemoteAgentProxy {
        self.get_agent(Role::Rubberduck)
    }

    /// Returns the agent that assesses a test run. It needs a separate run from [`AgentProfile::build_run_config`],
    /// because its commands may write only in a disposable checkout.
    pub fn get_build_test_agent(&self) -> RemoteAgentProxy {
        self.get_agent(Role::BuildTest)
    }

    /// Returns the agent that summarizes the run, which has read-only permissions.
    pub fn get_scribe_agent(&self) -> RemoteAgentProxy {
        self.get_agent(Role::Scribe)
    }
}
