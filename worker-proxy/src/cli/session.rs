//! The flags that `run` and `workflow` share, and the state built from them.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use worker_proxy::codec::{Binding, Operation, Policy};
use worker_proxy::{Approver, Pool, RunConfig, TurnLimits};

use crate::approver::{ApprovalMode, TerminalApprover};
use crate::exit::{self, ExitReason};
use crate::hosts::{self, HostArgs};
use crate::provider::ProviderArgs;
use crate::renderer::{Layout, TerminalRenderer};
use crate::task::TaskArgs;
use crate::workspace_target::WorkspaceArgs;

#[derive(clap::Args)]
pub struct SessionArgs {
    #[command(flatten)]
    task: TaskArgs,

    /// Print one JSON event a line, and nothing else, on standard output. The last has the branch and the result
    #[arg(long)]
    json: bool,

    /// What to do about calls that need approval: web fetches, and commands that look destructive
    #[arg(long, value_name = "WHICH", default_value = "ask", ignore_case = true, help_heading = "Permissions")]
    approve: ApprovalMode,

    /// Make every command need approval
    #[arg(long, help_heading = "Permissions")]
    confirm_commands: bool,

    /// Let commands use the network, and offer the agent web_fetch
    #[arg(long, help_heading = "Permissions")]
    allow_network: bool,

    #[command(flatten)]
    provider: ProviderArgs,

    #[command(flatten)]
    pub workspace: WorkspaceArgs,

    #[command(flatten)]
    pub hosts: HostArgs,
}

pub struct Session {
    pub task: String,
    pub config: RunConfig,
    pub model: Option<String>,
    pub turn_limits: TurnLimits,
    pub pool: Box<dyn Pool>,
    pub renderer: Arc<TerminalRenderer>,
    pub approver: Arc<dyn Approver>,
    pub cancellation: CancellationToken,
}

impl SessionArgs {
    /// Reads the task and connects to the pool. A local host's commands may also write `writable_directory`.
    pub async fn open_session(&self, layout: Layout, writable_directory: Option<&Path>) -> Result<Session> {
        let mut config = self.provider.create_run_config()?;
        let operations =
            Operation::DEFAULT.iter().copied().chain(self.allow_network.then_some(Operation::NetworkAccess));
        let policy = Policy {
            network_enabled: self.allow_network,
            require_approval_for_all_shell: self.confirm_commands,
            ..Policy::default()
        };
        config.binding = Some(Binding::new(&config.run_id, operations, policy));
        // Read before the signal handlers are installed, so that Ctrl-C ends a blocked read of standard input.
        let task = self.task.read_task()?;

        let cancellation = exit::install_signal_handlers()?;
        let pool = self.hosts.create_pool(self.workspace.git_ca_file.as_deref(), writable_directory);
        let pool = cancellation.run_until_cancelled(pool).await.ok_or(ExitReason::Cancelled)??;
        let renderer = Arc::new(TerminalRenderer::new(layout, self.json));
        let approver = Arc::new(TerminalApprover::new(self.approve, renderer.clone()));
        let (model, turn_limits) = (self.provider.model.clone(), hosts::get_turn_limits());
        Ok(Session { task, config, model, turn_limits, pool, renderer, approver, cancellation })
    }
}
