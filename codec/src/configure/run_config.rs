//! A run's validated settings and credentials.

use super::provider::Provider;
use super::purpose::Purpose;
use super::workspace::WorkspaceSpec;
use crate::binding::{Binding, Operation};
use crate::error_code::ErrorCode;
use crate::failure::Failure;
use crate::ids::RunId;
use crate::permissions::Permissions;
use crate::secret::Secret;
use url::Url;

/// One run's settings and credentials.
#[derive(Clone, Debug, PartialEq)]
pub struct RunConfig {
    /// The run's id.
    pub run_id: RunId,
    /// The model, and the credential for it.
    pub provider: Provider,
    /// What the run is for.
    pub purpose: Purpose,
    /// The directory or checkout that its tools operate on.
    pub workspace: WorkspaceSpec,
    /// The permission binding. If `None`, [`Operation::DEFAULT`] and [`crate::Policy::default`].
    pub binding: Option<Binding>,
    /// Whether gated tools run without waiting for a decision. Destructive commands still wait.
    pub auto_approve_tools: bool,
    /// The token for the host's git fetch and push. Kept only with a local checkout.
    pub repository_access_token: Option<Secret>,
    /// A second bearer for the preview routes. Kept only with `preview.manage`.
    pub preview_runner_credential: Option<Secret>,
    /// For the MCP broker. Only `OperatorAssistant`, which needs it, and `PublishedAgent` may have one.
    pub mcp_broker_token: Option<Secret>,
    /// The MCP broker, unless the operator has set one.
    pub mcp_endpoint: Option<Url>,
    /// The base URL of the provider-validation and approval-policy callbacks.
    pub tool_approval_api_base_url: Option<Url>,
    /// Echoed in the provider-validation callback, which is made only when this is set.
    pub model_provider_key: Option<String>,
}

impl RunConfig {
    /// A run with the default permissions, in an empty directory of the host's own.
    pub fn new(run_id: RunId, provider: impl Into<Provider>) -> Self {
        Self {
            run_id,
            provider: provider.into(),
            purpose: Purpose::Default,
            workspace: WorkspaceSpec::Unspecified,
            binding: None,
            auto_approve_tools: false,
            repository_access_token: None,
            preview_runner_credential: None,
            mcp_broker_token: None,
            mcp_endpoint: None,
            tool_approval_api_base_url: None,
            model_provider_key: None,
        }
    }

    /// The upper bound on the permissions of this run's turns.
    pub fn get_permissions(&self) -> Permissions {
        Permissions::for_run(self.binding.as_ref())
    }

    /// Every credential held, for redaction.
    pub fn list_secrets(&self) -> impl Iterator<Item = &Secret> {
        let scoped_secrets = [&self.repository_access_token, &self.preview_runner_credential, &self.mcp_broker_token];
        self.provider.list_secrets().into_iter().chain(scoped_secrets.into_iter().flatten())
    }

    /// Checks what a host would check, so that a worker claims no pod for an invalid configuration.
    pub fn validate(&self) -> Result<(), Failure> {
        self.provider.validate().map_err(create_invalid_error)?;
        if let Some(binding) = &self.binding {
            binding.verify(&self.run_id).map_err(create_invalid_error)?;
        }
        match (self.purpose, &self.mcp_broker_token) {
            (Purpose::OperatorAssistant, None) => {
                return Err(create_invalid_error("OperatorAssistant needs an mcpBrokerToken"));
            }
            (Purpose::OperatorAssistant | Purpose::PublishedAgent, _) | (_, None) => {}
            (purpose, Some(_)) => {
                return Err(create_invalid_error(format!("mcpBrokerToken is refused for the purpose {purpose}")));
            }
        }
        self.workspace.validate(self.purpose)
    }

    pub(super) fn drop_unneeded_credentials(mut self) -> Self {
        if self.workspace.get_checkout().is_none() {
            self.repository_access_token = None;
        }
        if !self.get_permissions().allows_operation(Operation::PreviewManage) {
            self.preview_runner_credential = None;
        }
        self
    }
}

pub(super) fn create_invalid_error(message: impl Into<String>) -> Failure {
    Failure::permanent(ErrorCode::InvalidConfiguration, message)
}
