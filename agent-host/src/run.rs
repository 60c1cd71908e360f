//! A configured run: its workspace, tools and runtime, and the bridge that runs its turns.

use crate::callbacks::{CallbackClient, CallbackSettings};
use crate::events::TurnSettings;
use crate::mcp::{McpBroker, McpSettings};
use crate::redact::Redactor;
use crate::runtime::{Runtime, RuntimeSettings, start_runtime};
use crate::tools::{ToolRegistry, ToolSettings};
use crate::turn::{A2ATurnBridgeAgent, HostTurnExecutor};
use crate::workspace::{Workspace, WorkspaceSettings};
use codec::configure::ConfigureRequest;
use codec::{CopilotCredential, ErrorCode, Failure, RunConfig, Secret, WorkspaceSpec};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

/// The settings of the modules that a run is built from.
pub(crate) struct RunSettings {
    /// The directories with the host's own files, which no tool may access.
    pub protected_directories: Vec<PathBuf>,
    pub callbacks: CallbackSettings,
    pub workspace: WorkspaceSettings,
    pub turns: TurnSettings,
    pub tools: ToolSettings,
    pub runtime: RuntimeSettings,
    pub mcp: McpSettings,
}

pub(crate) struct ConfiguredRun {
    pub request: Arc<ConfigureRequest>,
    pub bridge: Arc<A2ATurnBridgeAgent>,
    redactor: Redactor,
    release_token: CancellationToken,
    /// The parent of the host's private directory and of the commands' home and temp directories.
    directory: TempDir,
}

impl ConfiguredRun {
    /// Rejects a `config` that `settings` forbid. Has no side effects.
    pub(crate) fn validate_config(settings: &RunSettings, config: &RunConfig) -> Result<(), Failure> {
        settings.runtime.validate_config(config)?;
        settings.mcp.validate_config(config)?;
        settings.callbacks.validate_config(config)?;
        settings.workspace.validate_config(config)?;
        let WorkspaceSpec::Shared(shared_directory) = &config.workspace else { return Ok(()) };
        let resolve_path = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        match settings
            .protected_directories
            .iter()
            .find(|protected_directory| resolve_path(protected_directory).starts_with(resolve_path(shared_directory)))
        {
            Some(protected_directory) => {
                let message =
                    format!("sharedWorkingDirectory holds the host's own files in {}", protected_directory.display());
                Err(Failure::permanent(ErrorCode::WorkspaceConfigurationInvalid, message))
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn set_up(
        settings: &RunSettings,
        request: Arc<ConfigureRequest>,
        redactor: &Redactor,
        custom_runtime: Option<&Arc<dyn Runtime>>,
        release_token: &CancellationToken,
    ) -> Result<Self, Failure> {
        let config = &request.config;
        let scratch_root = &settings.workspace.scratch_root;
        let (directory, private_directory, scratch_directory) =
            create_run_directories(scratch_root).map_err(|error| {
                Failure::retryable(
                    ErrorCode::AgenthostConfigureUnexpectedException,
                    format!("could not write in the scratch root {}: {error}", scratch_root.display()),
                )
            })?;
        let runtime = async {
            match custom_runtime {
                Some(runtime) => Ok(runtime.clone()),
                None => start_runtime(&settings.runtime, config, &private_directory).await,
            }
        };
        let (workspace, runtime, broker) = tokio::try_join!(
            Workspace::from_config(&settings.workspace, config, &private_directory),
            runtime,
            McpBroker::connect(&settings.mcp, config),
        )?;
        let mcp_tools = broker.as_ref().map(McpBroker::list_tools).unwrap_or_default();
        let callbacks = CallbackClient::new(config, &request.turn_token)?;
        let tool_registry = ToolRegistry::new(
            &settings.tools,
            config,
            callbacks.clone(),
            workspace.as_ref(),
            &scratch_directory,
            mcp_tools,
        )?;
        let executor = HostTurnExecutor { runtime, tool_registry, workspace, broker, callbacks };
        let bridge = A2ATurnBridgeAgent::new(
            executor,
            config.run_id.clone(),
            config.get_permissions(),
            settings.turns,
            redactor.clone(),
        );
        Ok(Self { request, bridge, redactor: redactor.clone(), release_token: release_token.clone(), directory })
    }

    pub(crate) fn get_working_directory(&self) -> Option<PathBuf> {
        self.bridge.executor.workspace.as_ref().map(|workspace| workspace.root().into())
    }

    pub(crate) fn build_tool_router(&self) -> axum::Router {
        self.bridge.executor.tool_registry.build_routes()
    }

    pub(crate) async fn write_back(&self) -> Result<Option<codec::WriteBack>, Failure> {
        match &self.bridge.executor.workspace {
            Some(workspace) => workspace.write_back().await,
            None => Ok(None),
        }
    }

    pub(crate) fn renew_mcp_token(&self, token: Secret) -> Result<(), Failure> {
        let Some(broker) = self.bridge.executor.broker.as_ref().filter(|_| !token.is_blank()) else {
            return Err(Failure::permanent(
                ErrorCode::InvalidConfiguration,
                "mcpBrokerToken is blank, or this run has no MCP broker",
            ));
        };
        self.redactor.add_secret(&token);
        broker.renew_token(token);
        Ok(())
    }

    pub(crate) fn renew_copilot_credential(&self, credential: CopilotCredential) -> Result<(), Failure> {
        credential.validate().map_err(|cause| Failure::permanent(ErrorCode::InvalidConfiguration, cause))?;
        self.redactor.add_secret(&credential.access_token);
        self.bridge.executor.runtime.renew_credential(credential)
    }

    /// Shuts the run down immediately. The process then exits, even if this future is dropped.
    pub(crate) async fn release(&self) {
        let _exit_guard = self.release_token.drop_guard_ref();
        self.shut_down(Duration::ZERO).await;
    }

    pub(crate) async fn shut_down(&self, grace_period: Duration) {
        self.bridge.drain(grace_period).await;
        self.bridge.executor.tool_registry.stop_previews().await;
        // The process exits while requests still reference this run, so `TempDir::drop` never runs.
        let _ = fs::remove_dir_all(&self.directory);
        self.bridge.executor.workspace.iter().for_each(Workspace::remove_directory);
    }
}

fn create_run_directories(scratch_root: &Path) -> std::io::Result<(TempDir, PathBuf, PathBuf)> {
    fs::create_dir_all(scratch_root)?;
    let directory =
        tempfile::Builder::new().prefix("run-").permissions(Permissions::from_mode(0o700)).tempdir_in(scratch_root)?;
    let [private_directory, scratch_directory] = ["host", "commands"].map(|name| directory.path().join(name));
    fs::create_dir(&private_directory)?;
    fs::create_dir(&scratch_directory)?;
    Ok((directory, private_directory, scratch_directory))
}
