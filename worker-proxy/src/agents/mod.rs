//! Agents with roles: the five of a workflow, and the Operator Assistant.

mod assistant;
mod factory;
mod profile;
mod verdict;

pub use assistant::{AssistantReply, BrokerTokens, OperatorAssistant};
pub use factory::RemoteWorkflowAgentFactory;
pub(crate) use profile::ProfileSet;
pub use profile::{AgentProfile, Role};
pub use verdict::{BuildVerdict, RaiVerdict, RubberduckVerdict, Verdict, VerdictError};
