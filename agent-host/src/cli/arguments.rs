//! The host's command line, assembled from each module's settings.

use crate::callbacks::CallbackSettings;
use crate::events::TurnSettings;
use crate::lifecycle::LifecycleSettings;
use crate::mcp::McpSettings;
use crate::run::RunSettings;
use crate::runtime::RuntimeSettings;
use crate::server::ServerSettings;
use crate::tools::ToolSettings;
use crate::workspace::WorkspaceSettings;
use clap::Parser;
use std::path::PathBuf;

const HELP_EXAMPLES: &str = "\
Examples:
  On this machine, for `worker-proxy run --host http://127.0.0.1:8088`:
    agent-host --workspace-root ~/src

  In a pod:
    agent-host --tls-dir /tls --state-dir /state --workspace-root /workspace --scratch-root /scratch";

/// Waits in standby for one run's configuration, then runs that run's agent turns and streams them over A2A.
#[derive(Debug, Parser)]
#[command(name = "agent-host", version, after_help = HELP_EXAMPLES, args_override_self = true)]
pub(super) struct HostArguments {
    #[command(flatten)]
    pub server: ServerSettings,

    #[command(flatten)]
    pub lifecycle: LifecycleSettings,

    #[command(flatten)]
    pub callbacks: CallbackSettings,

    /// Exit when standard input closes, and delete this directory. A local pool uses it so that its hosts end with it
    #[arg(long, value_name = "DIR", hide = true)]
    pub ephemeral: Option<PathBuf>,

    /// Print a completion script for this shell, and exit
    #[arg(long, value_name = "SHELL")]
    pub completions: Option<clap_complete::Shell>,

    #[command(flatten, next_help_heading = "Workspaces")]
    pub workspace: WorkspaceSettings,

    #[command(flatten, next_help_heading = "Turns")]
    pub turns: TurnSettings,

    #[command(flatten, next_help_heading = "Tools")]
    pub tools: ToolSettings,

    #[command(flatten, next_help_heading = "Models")]
    pub runtime: RuntimeSettings,

    #[command(flatten, next_help_heading = "MCP")]
    pub mcp: McpSettings,

    #[command(flatten)]
    pub telemetry: telemetry::TelemetryFlags<AgentHost>,
}

#[derive(Debug)]
pub(super) struct AgentHost;

impl telemetry::Program for AgentHost {
    const NAME: &str = "agent-host";
    const ENV_PREFIX: &str = "AGENT_HOST";
    const DEFAULT_LOG_FILTER: &str = "info";

    fn list_metric_groups() -> Vec<telemetry::metrics::MetricGroup> {
        vec![telemetry::metrics::HOST]
    }
}

impl HostArguments {
    /// Collects the settings that the run needs from the flags of each module.
    pub(super) fn build_run_settings(&self) -> RunSettings {
        let private_directories = [&self.server.tls_dir, &self.lifecycle.state_dir].into_iter().flatten();
        RunSettings {
            protected_directories: private_directories.chain([&self.workspace.scratch_root]).cloned().collect(),
            callbacks: self.callbacks.clone(),
            workspace: self.workspace.clone(),
            turns: self.turns,
            tools: self.tools.clone(),
            runtime: self.runtime.clone(),
            mcp: self.mcp.clone(),
        }
    }
}
