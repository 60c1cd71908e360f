//! The HTTP client and the credential for one outbound partner connection of the policy.

use std::time::Duration;

use codec::Secret;

use crate::{
    fetch,
    policy::{OutboundSettings, read_secret_from_env},
};

/// The limit for one request to a partner, and for polling the task that it starts.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub(crate) struct OutboundConnection {
    pub settings: OutboundSettings,
    /// The bearer token that `settings.token_env` names.
    pub token: Option<Secret>,
    pub client: reqwest::Client,
}

impl OutboundConnection {
    pub(crate) fn new(settings: &OutboundSettings) -> anyhow::Result<Self> {
        let token = settings.token_env.as_deref().map(read_secret_from_env).transpose()?;
        let client = fetch::build_client(settings.ca_file.as_deref(), CALL_TIMEOUT)?;
        Ok(Self { settings: settings.clone(), token, client })
    }

    /// Removes the bearer token from `text`, so that a partner's response cannot pass it to a pod.
    pub(crate) fn redact_token(&self, text: &str) -> String {
        self.token.as_ref().map_or_else(|| text.to_owned(), |token| text.replace(token.expose(), "[REDACTED]"))
    }
}
