//! The source of a pool's pods, which is all that differs between the two backends.

mod agent_sandbox;
mod deployment;
mod interface;
mod queue;
mod reservation;

pub(super) use agent_sandbox::AgentSandboxSource;
pub(super) use deployment::{DeploymentSource, diagnose_deployment};
pub(super) use interface::PodSource;
pub(super) use reservation::CandidatePod;
