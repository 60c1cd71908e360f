//! The operator's settings for model requests.

use std::path::PathBuf;

use codec::{ByokProvider, Failure};

use super::endpoint::build_headers;
use crate::credential_url;

/// How the host calls a model provider.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct ModelSettings {
    /// The most tokens in one reply [default: the provider's, or a Claude model's maximum]
    #[arg(long, env = "AGENT_HOST_MAX_OUTPUT_TOKENS", value_name = "TOKENS")]
    pub max_output_tokens: Option<u64>,

    /// How often a model request is retried after a transient error
    #[arg(long, env = "AGENT_HOST_PROVIDER_RETRIES", default_value_t = 5, value_name = "COUNT")]
    pub provider_retries: u32,

    /// How long a model may send no text, reasoning or arguments before its request is retried
    #[arg(long, env = "AGENT_HOST_PROVIDER_STALL_SECONDS", default_value_t = 300, value_name = "SECONDS")]
    pub provider_stall_seconds: u32,

    /// PEM certificates to trust for the model provider, in addition to the system's
    #[arg(long, env = "AGENT_HOST_PROVIDER_CA_FILE", value_name = "FILE")]
    pub provider_ca_file: Option<PathBuf>,

    /// Send a provider's key over plain HTTP to addresses other than loopback
    #[arg(long, env = "AGENT_HOST_ALLOW_PLAIN_HTTP_PROVIDER")]
    pub allow_plain_http_provider: bool,
}

impl ModelSettings {
    /// Rejects a `provider` whose headers are invalid, or whose credential would be sent unencrypted.
    pub fn validate_provider(&self, provider: &ByokProvider) -> Result<(), Failure> {
        build_headers(provider)?;
        let has_credential = !provider.api_key.is_blank() || !provider.headers.is_empty();
        if has_credential && !self.allow_plain_http_provider {
            let field = "byokProviderConfiguration.baseUrl";
            credential_url::require_encryption(&provider.base_url, field, "AGENT_HOST_ALLOW_PLAIN_HTTP_PROVIDER")?;
        }
        Ok(())
    }
}
