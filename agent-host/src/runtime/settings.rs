//! The operator's settings for the runtimes.

use std::path::PathBuf;

use codec::{ErrorCode, Failure, Provider, RunConfig};

use crate::model::{ModelSettings, TurnUsageLimits};
use crate::value_parsers::parse_env_variable;

pub(super) const NO_COPILOT_FEATURE_REASON: &str = "it was built without the `copilot` feature";

/// How the host runs turns.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct RuntimeSettings {
    #[command(flatten)]
    pub turn_limits: TurnUsageLimits,

    /// Compact a conversation before it fills this window [default: when the provider reports that it is full]
    #[arg(long, env = "AGENT_HOST_CONTEXT_WINDOW", value_name = "TOKENS")]
    pub context_window: Option<u64>,

    #[command(flatten)]
    pub model: ModelSettings,

    /// The `copilot-runtime` or `copilot` program, for runs with a Copilot credential
    #[arg(long, env = "AGENT_HOST_COPILOT_PROGRAM", value_name = "FILE")]
    pub copilot_program: Option<PathBuf>,

    /// An environment variable for the Copilot program, such as GH_HOST=example.ghe.com. May be repeated
    #[arg(long, env = "AGENT_HOST_COPILOT_ENV", value_name = "NAME=VALUE", value_parser = parse_env_variable)]
    pub copilot_env: Vec<(String, String)>,
}

impl RuntimeSettings {
    /// Rejects a `config` whose provider this host cannot use. It starts nothing, so the host can stay in standby.
    pub fn validate_config(&self, config: &RunConfig) -> Result<(), Failure> {
        match &config.provider {
            Provider::Byok(provider) => self.model.validate_provider(provider),
            Provider::Copilot(_) => self.resolve_copilot_program().map(drop),
        }
    }

    pub(super) fn resolve_copilot_program(&self) -> Result<PathBuf, Failure> {
        if cfg!(not(feature = "copilot")) {
            return Err(build_copilot_unavailable_error(NO_COPILOT_FEATURE_REASON));
        }
        let program = self.copilot_program.as_ref().ok_or_else(|| {
            build_copilot_unavailable_error(
                "it has no Copilot program. Use the Copilot image, or set AGENT_HOST_COPILOT_PROGRAM",
            )
        })?;
        program.canonicalize().map_err(|error| {
            build_copilot_unavailable_error(format!("AGENT_HOST_COPILOT_PROGRAM is {}: {error}", program.display()))
        })
    }
}

pub(super) fn build_copilot_unavailable_error(reason: impl std::fmt::Display) -> Failure {
    Failure::permanent(ErrorCode::CopilotUnavailable, format!("This host cannot use a copilotCredential: {reason}."))
}
