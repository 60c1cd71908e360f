//! The Turnbridge worker: claims a warm agent host and delegates turns to it.
//!
//! A [`Pool`] gives a [`Run`]; a [`RemoteAgentProxy`] on that run starts a [`Turn`], which is a stream of
//! [`RunEvent`]s that ends in an [`Outcome`] or an [`Error`].
//!
//! | To | Start with |
//! |---|---|
//! | get a host | [`kubernetes::KubernetesPool`], [`FixedPool`], or `LocalPool` with the feature `local` |
//! | resume after a crash | [`WorkflowAgent::resume`], and [`History`] if the pod died too |
//! | decide approval requests | [`Approver`] |
//! | work on a repository | [`Repository`] and [`RunBranch`] |
//! | have work reviewed and tested | [`Workflow`], or [`RemoteWorkflowAgentFactory`] for a graph of your own |
//! | write a pool of your own | [`HostClient`], [`Claim`], [`TokenKey`] and [`Run::new`] |

pub mod engine;

/// Warm pods on Kubernetes: the pools that workers claim from, their manager, and their status.
pub mod kubernetes {
    pub use crate::pool::SandboxClaimPool;
    pub use crate::pool::kubernetes::*;
}

mod agents;
mod approver;
mod client;
mod error;
mod history;
mod pool;
mod preview;
mod project;
mod repository;
mod run;
mod turn;
mod workflow;

pub use agents::{
    AgentProfile, AssistantReply, BrokerTokens, BuildVerdict, OperatorAssistant, RaiVerdict,
    RemoteWorkflowAgentFactory, Role, RubberduckVerdict, Verdict, VerdictError,
};
pub use approver::{Approver, Decision};
pub use client::{HostAddress, HostClient, HostState};
pub use codec;
pub use codec::{ByokProvider, ErrorCode, Event, RunConfig, RunEvent, RunId, Secret};
pub use error::{Error, ErrorKind};
pub use history::History;
pub use net::tls::ClientTls;
#[cfg(feature = "local")]
pub use pool::{Certificates, LocalPool, LocalSettings};
pub use pool::{FixedPool, Pool, TokenKey};
pub use preview::Preview;
pub use project::TestCommand;
pub use repository::{ChangedFile, FileStatus, GitServer, Repository, RunBranch};
pub use run::{Claim, Run};
pub use turn::{Outcome, RemoteAgentProxy, Turn, TurnHandle, TurnLimits, TurnRequest, WorkflowAgent};
pub use workflow::{EventLog, LogEntry, NotTestedCause, Report, Status, Step, StepRecord, TestRun, Workflow};
