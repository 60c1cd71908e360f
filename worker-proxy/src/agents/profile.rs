//! The roles of the five workflow agents, with the instructions, permissions and limits of each.

use std::time::Duration;

use codec::{Binding, Operation, Policy, Purpose, RunConfig, RunId};
use serde::Serialize;

use crate::error::Error;
use crate::repository::RunBranch;
use crate::turn::TurnLimits;

const READ_OPERATIONS: &[Operation] = &[Operation::Observe, Operation::WorkspaceRead, Operation::WorkspaceSearch];
const BUILD_OPERATIONS: &[Operation] =
    &[Operation::Observe, Operation::WorkspaceRead, Operation::WorkspaceSearch, Operation::ShellExecute];

/// A workflow agent's role. `Display` gives its name for users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, strum::Display)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Does the task.
    Worker,
    /// Reviews for responsible-AI risks, and gives a [`crate::RaiVerdict`].
    #[strum(to_string = "RAI")]
    Rai,
    /// Looks for defects, and gives a [`crate::RubberduckVerdict`].
    Rubberduck,
    /// Assesses the test run of the exact tree, and gives a [`crate::BuildVerdict`].
    #[strum(to_string = "Build/Test")]
    BuildTest,
    /// Summarizes the run.
    Scribe,
}

impl Role {
    /// All five, in the order in which they act.
    pub const ALL: [Self; 5] = [Self::Worker, Self::Rai, Self::Rubberduck, Self::BuildTest, Self::Scribe];

    /// The role's name in context ids and flags.
    pub fn id(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Rai => "rai",
            Self::Rubberduck => "rubberduck",
            Self::BuildTest => "build-test",
            Self::Scribe => "scribe",
        }
    }
}

/// The instructions (charter), permissions and turn limits of one agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentProfile {
    pub(super) role: Role,
    pub(super) charter: String,
    pub(crate) limits: TurnLimits,
    operations: &'static [Operation],
    has_network_access: bool,
}

impl AgentProfile {
    /// Returns the default profile of `role`.
    pub fn for_role(role: Role) -> Self {
        let build_limits = |total_minutes, stall_minutes| TurnLimits {
            total_time: Duration::from_mins(total_minutes),
            stall_time: Some(Duration::from_mins(stall_minutes)),
            ..TurnLimits::default()
        };
        let (charter, operations, limits) = match role {
            Role::Worker => (include_str!("charters/worker.md"), Operation::ALL, TurnLimits::default()),
            Role::Rai => (include_str!("charters/rai.md"), READ_OPERATIONS, build_limits(15, 10)),
            Role::Rubberduck => (include_str!("charters/rubberduck.md"), READ_OPERATIONS, build_limits(15, 10)),
            Role::BuildTest => (include_str!("charters/build-test.md"), BUILD_OPERATIONS, build_limits(20, 12)),
            Role::Scribe => (include_str!("charters/scribe.md"), READ_OPERATIONS, build_limits(10, 10)),
        };
        Self { role, charter: charter.to_owned(), limits, operations, has_network_access: false }
    }

    /// Replaces the instructions. A reviewer's `charter` must ask for a last line of `VERDICT: WORD`.
    #[must_use]
    pub fn with_charter(self, charter: impl Into<String>) -> Self {
        Self { charter: charter.into(), ..self }
    }

    /// Replaces the limits of each turn.
    #[must_use]
    pub fn with_limits(self, limits: TurnLimits) -> Self {
        Self { limits, ..self }
    }

    /// Lets the agent use the network, and with Build/Test the test command too, to download dependencies.
    #[must_use]
    pub fn with_network(self) -> Self {
        Self { has_network_access: true, ..self }
    }

    /// The role that this profile configures.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The instructions.
    pub fn charter(&self) -> &str {
        &self.charter
    }

    /// The configuration of a pod for this agent: `config` with the role's purpose, a checkout of `branch` in the
    /// role's mode, and a binding no wider than the role's ceiling.
    pub async fn build_run_config(&self, config: RunConfig, branch: &RunBranch) -> Result<RunConfig, Error> {
        let run_permissions = config.get_permissions();
        let operations =
            self.operations.iter().copied().filter(|operation| run_permissions.allows_operation(*operation));
        let network_enabled = self.has_network_access || run_permissions.get_policy().network_enabled;
        let policy = Policy { network_enabled, ..run_permissions.get_policy().clone() };
        let attempt = config.binding.as_ref().map_or(1, |binding| binding.attempt);
        let binding = self.build_binding(&config.run_id, attempt, operations, policy);
        let config = RunConfig { binding: Some(binding), ..config };
        match self.role {
            Role::Worker => branch.writable(config).await,
            Role::BuildTest => branch.read_only(RunConfig { purpose: Purpose::AssemblyBuildTest, ..config }).await,
            Role::Rai | Role::Rubberduck | Role::Scribe => {
                branch.read_only(RunConfig { purpose: Purpose::Default, ..config }).await
            }
        }
    }

    /// Returns the upper bound on the agent's operations. Its policy is unrestricted, so the run's policy applies.
    pub(super) fn build_ceiling(&self, run_id: &RunId, attempt: i32) -> Binding {
        let policy = Policy {
            network_enabled: true,
            destructive_command_patterns: Vec::new(),
            max_output_bytes: i32::MAX as usize,
            ..Policy::default()
        };
        self.build_binding(run_id, attempt, self.operations.iter().copied(), policy)
    }

    fn build_binding(
        &self,
        run_id: &RunId,
        attempt: i32,
        operations: impl Iterator<Item = Operation>,
        policy: Policy,
    ) -> Binding {
        let operations = operations.chain(self.has_network_access.then_some(Operation::NetworkAccess));
        Binding { attempt, scope: self.role.id().to_owned(), ..Binding::new(run_id, operations, policy) }.with_hashes()
    }
}

/// A profile for each role.
#[derive(Clone, Debug)]
pub(crate) struct ProfileSet([AgentProfile; 5]);

impl Default for ProfileSet {
    fn default() -> Self {
        Self(Role::ALL.map(AgentProfile::for_role))
    }
}

impl ProfileSet {
    pub(crate) fn get_profile(&self, role: Role) -> &AgentProfile {
        &self.0[role as usize]
    }

    pub(crate) fn set_profile(&mut self, profile: AgentProfile) {
        let role = profile.role;
        self.0[role as usize] = profile;
    }
}
