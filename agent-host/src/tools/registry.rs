//! Builds the tools of one run.

use std::path::Path;
use std::sync::Arc;

use codec::event::{SandboxSelected, SandboxWarning};
use codec::{ErrorCode, Failure, Permissions, RunConfig, WorkspaceSpec};

use super::builtin::into_tool;
use super::command::RunCommandTool;
use super::conversation::{AskQuestionTool, ReportIntentTool, ReportOutcomeTool};
use super::fetch::WebFetchTool;
use super::files::build_file_tools;
use super::preview::build_preview_tools;
use super::settings::ToolSettings;
use super::tool::Tool;
use super::turn::{RunTools, TurnTools};
use crate::approval::{self, ApprovalGate};
use crate::callbacks::CallbackClient;
use crate::events::EventSink;
use crate::preview::{self, PreviewManager};
use crate::sandbox::{Isolation, Sandbox, WorkspaceRoot};
use crate::workspace::Workspace;

/// The tools that the turns of one run can call, with their sandbox, approvals and previews.
pub(crate) struct ToolRegistry {
    run_tools: Arc<RunTools>,
    previews: Option<Arc<PreviewManager>>,
}

impl ToolRegistry {
    /// Registers the built-in tools if there is a `workspace`, and then `extra_tools`.
    ///
    /// The home and temporary directories of commands are created in `scratch_directory`.
    pub fn new(
        settings: &ToolSettings,
        config: &RunConfig,
        callbacks: Option<CallbackClient>,
        workspace: Option<&Workspace>,
        scratch_directory: &Path,
        extra_tools: Vec<Arc<dyn Tool>>,
    ) -> Result<Arc<Self>, Failure> {
        let gate = Arc::new(ApprovalGate::new(config, callbacks, settings.approval_timeout, settings.question_timeout));
        let (mut tools, mut sandbox, mut previews) = (Vec::new(), None, None);
        if let Some(directory) = workspace.map(Workspace::root) {
            let build_failure = |directory: &Path, error| {
                let message = format!("tools cannot use {}: {error}", directory.display());
                Failure::permanent(ErrorCode::WorkspacePathInvalid, message)
            };
            let is_workspace_disposable = matches!(config.workspace, WorkspaceSpec::LocalReadOnly(_));
            let sandbox = sandbox.insert(Arc::new(
                Sandbox::new(&settings.sandbox, directory, scratch_directory, is_workspace_disposable)
                    .map_err(|error| build_failure(scratch_directory, error))?,
            ));
            let root = Arc::new(WorkspaceRoot::open(directory).map_err(|error| build_failure(directory, error))?);
            tools.extend(build_file_tools(&root));
            tools.extend([
                into_tool(RunCommandTool::new(settings, config, sandbox.clone())),
                into_tool(WebFetchTool::new(settings)),
                into_tool(AskQuestionTool(gate.clone())),
                into_tool(ReportIntentTool),
                into_tool(ReportOutcomeTool),
            ]);
            tools.extend(build_preview_tools(previews.insert(Arc::new(PreviewManager::new(
                config,
                sandbox.clone(),
                root,
            )))));
        }
        for tool in extra_tools {
            let name = &tool.get_spec().name;
            if tools.iter().any(|registered_tool| registered_tool.get_spec().name == *name) {
                return Err(Failure::permanent(ErrorCode::ToolNameConflict, format!("two tools are named `{name}`")));
            }
            tools.push(tool);
        }
        let run_tools = Arc::new(RunTools {
            run_id: config.run_id.clone(),
            tools,
            gate,
            redaction_mark_guard: Arc::default(),
            max_output_bytes: settings.max_tool_output,
            max_command_timeout: settings.command_timeout,
            sandbox,
        });
        Ok(Arc::new(Self { run_tools, previews }))
    }

    /// Returns the tools of one turn, after emitting `sandbox.selected`, which says how commands are confined.
    pub async fn start_turn(&self, permissions: Permissions, events: EventSink) -> TurnTools {
        let (backend, is_real_isolation, reason) = match self.run_tools.sandbox.as_deref().map(Sandbox::get_isolation) {
            Some(Isolation::Kernel) => ("landlock", true, "Landlock and seccomp confine commands."),
            Some(Isolation::Pod(missing_support)) => ("pod", true, missing_support.as_str()),
            Some(Isolation::Unavailable(reason)) => ("none", false, reason.as_str()),
            None => ("none", false, "This run has no workspace, and runs no commands."),
        };
        events.emit(SandboxSelected { backend: backend.into(), is_real_isolation, reason: reason.into() }).await;
        if backend == "pod" {
            let message = format!("Only the pod is sure to confine commands, which may reach what is in it: {reason}.");
            events
                .emit(SandboxWarning { category: "partial_confinement".into(), message, backend: backend.into() })
                .await;
        }
        TurnTools::new(self.run_tools.clone(), permissions, events)
    }

    /// Builds the routes for approvals, answers and previews. The caller adds authentication.
    pub fn build_routes(&self) -> axum::Router {
        approval::build_routes(self.run_tools.gate.clone()).merge(preview::build_routes(self.previews.clone()))
    }

    /// Kills the run's previews, and waits until their processes are reaped.
    pub async fn stop_previews(&self) {
        if let Some(previews) = &self.previews {
            previews.stop_all_previews().await;
        }
    }
}
