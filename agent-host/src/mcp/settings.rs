//! The operator's settings for the MCP broker.

use std::path::PathBuf;

use codec::{ErrorCode, Failure, RunConfig, Secret};
use url::Url;

use crate::credential_url;

/// How the host reaches an MCP broker.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct McpSettings {
    /// The MCP broker, for runs that hold a token for it. A run cannot override it
    #[arg(long, env = "AGENT_HOST_MCP_URL", value_name = "URL")]
    pub mcp_url: Option<Url>,

    /// PEM certificates to trust for the broker, in addition to the system's
    #[arg(long, env = "AGENT_HOST_MCP_CA_FILE", value_name = "FILE")]
    pub mcp_ca_file: Option<PathBuf>,

    /// Send the broker's token over plain HTTP to addresses other than loopback
    #[arg(long, env = "AGENT_HOST_ALLOW_PLAIN_HTTP_MCP")]
    pub allow_plain_http_mcp: bool,

    /// The timeout of one call of a broker's tool
    #[arg(long, env = "AGENT_HOST_MCP_CALL_TIMEOUT_SECONDS", default_value_t = 900, value_name = "SECONDS")]
    pub mcp_call_timeout_seconds: u32,

    /// How long a call that the broker rejected waits for the worker to send a new token
    #[arg(long, env = "AGENT_HOST_MCP_RENEWAL_TIMEOUT_SECONDS", default_value_t = 60, value_name = "SECONDS")]
    pub mcp_renewal_timeout_seconds: u32,
}

impl McpSettings {
    /// Rejects a `config` with a broker token but no broker URL to which it can be sent securely.
    pub fn validate_config(&self, config: &RunConfig) -> Result<(), Failure> {
        self.resolve_broker(config).map(drop)
    }

    /// The broker's URL and token, if `config` has a token.
    pub(super) fn resolve_broker<'a>(
        &'a self,
        config: &'a RunConfig,
    ) -> Result<Option<(&'a Url, &'a Secret)>, Failure> {
        let Some(token) = &config.mcp_broker_token else { return Ok(None) };
        let build_error = |message| Err(Failure::permanent(ErrorCode::InvalidConfiguration, message));
        let Some(url) = self.mcp_url.as_ref().or(config.mcp_endpoint.as_ref()) else {
            return build_error("mcpBrokerToken needs a broker: send mcpEndpoint, or start the host with --mcp-url");
        };
        if !matches!(url.scheme(), "http" | "https") {
            return build_error("The MCP broker's URL must start with https:// or http://");
        }
        if !self.allow_plain_http_mcp {
            credential_url::require_encryption(url, "The MCP broker's URL", "AGENT_HOST_ALLOW_PLAIN_HTTP_MCP")?;
        }
        Ok(Some((url, token)))
    }
}
