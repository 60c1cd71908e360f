//! The command of a command turn. The user named it, so it needs no approval.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use codec::event::{ToolCall, ToolResult};
use codec::{CommandResult, CommandStatus, ErrorCode, Failure, Operation, TurnCommand};
use jiff::Timestamp;
use serde_json::json;

use super::builtin::BuiltinTool;
use super::command::{RunCommandTool, append_note};
use super::tool::CallContext;
use crate::sandbox::Sandbox;
use crate::truncate::HeadTailBuffer;

/// Runs `command` for at most `max_timeout`, and reports it with the events of a `run_command` call.
///
/// Fails only if the command cannot be run. A nonzero exit code or a timeout is a result.
pub(super) async fn run_user_command(
    command: &TurnCommand,
    sandbox: Option<&Sandbox>,
    max_timeout: Duration,
    context: &CallContext,
) -> Result<CommandResult, Failure> {
    let CallContext { id, events, permissions, tracker, .. } = context;
    if !permissions.allows_operation(Operation::ShellExecute) {
        let message = "the command was not run: the turn's permissions do not allow shell.execute";
        return Err(Failure::permanent(ErrorCode::CommandNotPermitted, message));
    }
    let create_failure =
        |cause: &dyn std::fmt::Display| Failure::permanent(ErrorCode::CommandNotStarted, cause.to_string());
    let sandbox = sandbox.ok_or_else(|| create_failure(&"The command could not be run: the run has no workspace"))?;
    let timeout = Duration::from_millis(command.timeout_ms).min(max_timeout);
    let timeout_ms = timeout.as_millis() as u64;
    context.deadline.get_or_init(|| Timestamp::now().checked_add(timeout).unwrap_or(Timestamp::MAX));
    let arguments = json!({"command": command.script, "timeout_ms": timeout_ms}).into();
    events.emit(ToolCall { call_id: id.clone(), tool_name: RunCommandTool::NAME.into(), arguments }).await;

    let _idle_guard = events.suspend_idle_timeout();
    let process = sandbox.spawn_command(&command.script, Path::new(""), permissions, tracker).await;
    let process = process.map_err(|error| create_failure(&error))?;
    let mut output = HeadTailBuffer::new(context.get_max_body_bytes());
    let (exit, timed_out) = process.run_until(tokio::time::sleep(timeout), |bytes| output.push_bytes(bytes)).await;
    let exit_status = exit.map_err(|error| create_failure(&error))?.status;
    let status = match exit_status.code() {
        _ if timed_out => CommandStatus::TimedOut { timeout_ms },
        Some(code) => CommandStatus::Exited { code },
        None => CommandStatus::Signaled { signal: exit_status.signal().unwrap_or_default() },
    };
    let output = events.get_redactor().redact(&output.to_text(events.get_redactor())).into_owned();
    events.emit(ToolResult { call_id: id.clone(), content: append_note(&output, &status.to_string()) }).await;
    Ok(CommandResult { status, output })
}
