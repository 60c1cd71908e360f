//! The tools through which the model manages previews.

use std::sync::Arc;

use codec::Operation;
use codec::preview::{HealthRequest, ObserveRequest, StartRequest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::builtin::{BuiltinTool, into_tool};
use super::command::get_command_approval_target;
use super::tool::{CallContext, Tool, ToolExecutionError};
use crate::approval::ApprovalTarget;
use crate::preview::PreviewManager;

pub(super) fn build_preview_tools(manager: &Arc<PreviewManager>) -> [Arc<dyn Tool>; 4] {
    [
        into_tool(StartPreviewTool(manager.clone())),
        into_tool(ObserveBoundPortTool(manager.clone())),
        into_tool(HealthCheckTool(manager.clone())),
        into_tool(StopPreviewTool(manager.clone())),
    ]
}

fn serialize_reply(reply: &impl Serialize) -> Result<String, ToolExecutionError> {
    serde_json::to_string(reply).map_err(|error| error.to_string().into())
}

struct StartPreviewTool(Arc<PreviewManager>);

#[derive(Deserialize, JsonSchema)]
struct StartArguments {
    command: String,
    cwd: Option<String>,
}

impl BuiltinTool for StartPreviewTool {
    const NAME: &str = "start_preview_process";
    const DESCRIPTION: &str = "Start a server that keeps running. The command must stay in the foreground.";
    const OPERATION: Operation = Operation::PreviewManage;
    const REQUIRES_NETWORK: bool = true;
    type Arguments = StartArguments;

    fn get_approval_target(&self, arguments: Self::Arguments, context: &CallContext) -> Option<ApprovalTarget> {
        get_command_approval_target(arguments.command, &context.permissions)
    }

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let request = StartRequest { command: arguments.command, cwd: arguments.cwd, ..StartRequest::default() };
        serialize_reply(&self.0.start_preview(request, &context.permissions).await?)
    }
}

struct ObserveBoundPortTool(Arc<PreviewManager>);

#[derive(Deserialize, JsonSchema)]
struct ObserveArguments {
    session_id: String,
    #[serde(rename = "timeoutSeconds")]
    timeout_seconds: Option<u64>,
    #[serde(rename = "healthPath")]
    health_path: Option<String>,
}

impl BuiltinTool for ObserveBoundPortTool {
    const NAME: &str = "observe_bound_port";
    const DESCRIPTION: &str = "Wait until a preview answers, and get its port.";
    const OPERATION: Operation = Operation::PreviewManage;
    const REQUIRES_NETWORK: bool = true;
    const IS_READ_ONLY: bool = true;
    type Arguments = ObserveArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let _idle_timeout_guard = context.events.suspend_idle_timeout();
        let request = ObserveRequest { timeout_seconds: arguments.timeout_seconds, health_path: arguments.health_path };
        serialize_reply(&self.0.get_session(&arguments.session_id)?.observe_bound_port(request).await)
    }
}

struct HealthCheckTool(Arc<PreviewManager>);

#[derive(Deserialize, JsonSchema)]
struct HealthCheckArguments {
    session_id: String,
    port: u16,
    path: Option<String>,
}

impl BuiltinTool for HealthCheckTool {
    const NAME: &str = "health_check";
    const DESCRIPTION: &str = "Send one HTTP request to a preview.";
    const OPERATION: Operation = Operation::PreviewManage;
    const REQUIRES_NETWORK: bool = true;
    const IS_READ_ONLY: bool = true;
    type Arguments = HealthCheckArguments;

    async fn call(&self, arguments: Self::Arguments, _: &CallContext) -> Result<String, ToolExecutionError> {
        let request = HealthRequest { port: arguments.port, path: arguments.path };
        serialize_reply(&self.0.get_session(&arguments.session_id)?.check_health(request).await)
    }
}

struct StopPreviewTool(Arc<PreviewManager>);

#[derive(Deserialize, JsonSchema)]
struct StopArguments {
    session_id: String,
}

impl BuiltinTool for StopPreviewTool {
    const NAME: &str = "stop_preview_process";
    const DESCRIPTION: &str = "Stop a preview.";
    const OPERATION: Operation = Operation::PreviewManage;
    const REQUIRES_NETWORK: bool = true;
    type Arguments = StopArguments;

    async fn call(&self, arguments: Self::Arguments, _: &CallContext) -> Result<String, ToolExecutionError> {
        serialize_reply(&self.0.get_session(&arguments.session_id)?.stop_process("tool_stop".into()).await)
    }
}
