//! Requests to the Agentweaver API at `toolApprovalApiBaseUrl`: approval policies and provider validation.

use crate::credential_url;
use codec::{ErrorCode, Failure, RunConfig, RunId, Secret};
use net::http_client::format_causes;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use std::time::Duration;
use url::Url;

const POLICY_TIMEOUT: Duration = Duration::from_secs(2);
const VALIDATION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct CallbackSettings {
    /// Send the turn token to a toolApprovalApiBaseUrl that is plain HTTP and not on loopback
    #[arg(long, env = "AGENT_HOST_ALLOW_PLAIN_HTTP_CALLBACKS")]
    pub allow_plain_http_callbacks: bool,
}

impl CallbackSettings {
    /// Rejects a `toolApprovalApiBaseUrl` that would receive the turn token unencrypted.
    pub(crate) fn validate_config(&self, config: &RunConfig) -> Result<(), Failure> {
        match &config.tool_approval_api_base_url {
            Some(url) if !self.allow_plain_http_callbacks => credential_url::require_encryption(
                url,
                "toolApprovalApiBaseUrl",
                "AGENT_HOST_ALLOW_PLAIN_HTTP_CALLBACKS",
            ),
            _ => Ok(()),
        }
    }
}

#[derive(Clone)]
pub(crate) struct CallbackClient {
    client: Client,
    base_url: Url,
    run_id: RunId,
    token: Secret,
    provider_key: Option<String>,
}

impl CallbackClient {
    pub(crate) fn new(config: &RunConfig, turn_token: &Secret) -> Result<Option<Self>, Failure> {
        let Some(base_url) = config.tool_approval_api_base_url.clone() else { return Ok(None) };
        Ok(Some(Self {
            client: credential_url::build_client(&base_url, None)?,
            base_url,
            run_id: config.run_id.clone(),
            token: turn_token.clone(),
            provider_key: config.model_provider_key.clone(),
        }))
    }

    fn build_request(&self, method: Method, path: [&str; 2]) -> RequestBuilder {
        let mut url = self.base_url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "runs", self.run_id.as_str()]).extend(path);
        }
        let request = self.client.request(method, url).bearer_auth(self.token.expose());
        request
            .header("x-agentweaver-run-id", self.run_id.as_str())
            .header("x-agentweaver-run-token", self.token.expose())
    }

    /// Whether the API's policy approves every call of `tool`. False if the request fails.
    pub(crate) async fn is_tool_auto_approved(&self, tool: &str) -> bool {
        #[derive(Deserialize)]
        struct ApprovalPolicy {
            auto_approved: bool,
        }
        let fetch_policy = async {
            let reply = self
                .build_request(Method::GET, ["tool-approval-policies", tool])
                .timeout(POLICY_TIMEOUT)
                .send()
                .await?;
            let body = axum::body::Body::new(reqwest::Body::from(reply.error_for_status()?));
            anyhow::Ok(
                codec::from_json::<ApprovalPolicy>(&axum::body::to_bytes(body, MAX_REPLY_BYTES).await?)?.auto_approved,
            )
        };
        fetch_policy
            .await
            .inspect_err(|error| tracing::warn!(%error, "the approval policy is unavailable"))
            .unwrap_or(false)
    }

    /// Fails a turn unless the run's provider is still the one that it was configured with.
    pub(crate) async fn validate_provider(&self) -> Result<(), Failure> {
        let Some(key) = &self.provider_key else { return Ok(()) };
        let request = self.build_request(Method::POST, ["model-provider", "validate"]).timeout(VALIDATION_TIMEOUT);
        let reply = request.json(&serde_json::json!({"expected_provider_key": key})).send().await;
        let cause = match reply.map(|reply| reply.status()) {
            Ok(StatusCode::NO_CONTENT) => return Ok(()),
            Ok(StatusCode::CONFLICT) => {
                return Err(Failure::permanent(
                    ErrorCode::ModelProviderChanged,
                    "the run's model provider has changed since it began",
                ));
            }
            Ok(status) => status.to_string(),
            Err(error) => format_causes(&error),
        };
        let message =
            format!("{} did not confirm the run's model provider: {cause}", credential_url::format_url(&self.base_url));
        Err(Failure::retryable(ErrorCode::ModelProviderValidationUnavailable, message))
    }
}
