//! The command-line flags of the tools.

use std::path::Path;
use std::time::Duration;

use net::address_policy::AllowedDestination;

use crate::sandbox::SandboxSettings;
use crate::value_parsers::parse_seconds;

/// Limits and exceptions for the tools.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct ToolSettings {
    /// The sandbox's flags.
    #[command(flatten)]
    pub sandbox: SandboxSettings,

    /// The maximum timeout of a command
    #[arg(long = "command-seconds", env = "AGENT_HOST_COMMAND_SECONDS", value_name = "N")]
    #[arg(default_value = "1800", value_parser = parse_seconds)]
    pub command_timeout: Duration,

    /// The minimum timeout that the model may set for a command. Models tend to underestimate builds
    #[arg(long = "min-command-seconds", env = "AGENT_HOST_MIN_COMMAND_SECONDS", value_name = "N")]
    #[arg(default_value = "60", value_parser = parse_seconds)]
    pub min_command_timeout: Duration,

    /// How long a gated call waits for a decision before its approval request expires
    #[arg(long = "approval-seconds", env = "AGENT_HOST_APPROVAL_SECONDS", value_name = "N")]
    #[arg(default_value = "300", value_parser = parse_seconds)]
    pub approval_timeout: Duration,

    /// How long a question waits for its answer
    #[arg(long = "question-seconds", env = "AGENT_HOST_QUESTION_SECONDS", value_name = "N")]
    #[arg(default_value = "1800", value_parser = parse_seconds)]
    pub question_timeout: Duration,

    /// The maximum size of a tool call's result. A run's policy can lower it
    #[arg(long, env = "AGENT_HOST_MAX_TOOL_OUTPUT", value_name = "BYTES", default_value_t = 128 << 10)]
    pub max_tool_output: usize,

    /// Private addresses, CIDR ranges or host names that web_fetch may reach
    #[arg(long, env = "AGENT_HOST_FETCH_ALLOW", value_name = "HOST", value_delimiter = ',')]
    pub fetch_allow: Vec<AllowedDestination>,
}

impl ToolSettings {
    /// Fails if a granted directory is missing, or if commands could read one of `protected_directories`.
    pub fn validate_grants(&self, protected_directories: &[&Path]) -> anyhow::Result<()> {
        self.sandbox.validate_grants(protected_directories)
    }
}
