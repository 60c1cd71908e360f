//! The `run_command` tool.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use codec::{Operation, Permissions, RunConfig};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::builtin::BuiltinTool;
use super::settings::ToolSettings;
use super::tool::{CallContext, ToolExecutionError};
use crate::approval::ApprovalTarget;
use crate::sandbox::Sandbox;
use crate::truncate::HeadTailBuffer;

/// The message and the name of the errno that the seccomp filter returns for a network socket, in lower case.
const DENIED_SOCKET_ERROR_TEXTS: [&str; 2] = ["network is down", "enetdown"];
const NO_NETWORK_NOTE: &str = "; commands have no network, not even to listen on loopback, because the run lacks the \
    network.access permission or networkEnabled. Retrying will not help";

/// Returns the target to approve if the policy in `permissions` gates `command`.
///
/// `destructiveCommandPatterns` prevent mistakes and are not a security boundary: the sandbox confines the command.
pub(super) fn get_command_approval_target(command: String, permissions: &Permissions) -> Option<ApprovalTarget> {
    let normalize_command = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    let (policy, normalized_command) = (permissions.get_policy(), normalize_command(&command));
    let mut patterns = policy.destructive_command_patterns.iter().map(|pattern| normalize_command(pattern));
    let is_destructive = patterns.any(|pattern| !pattern.is_empty() && normalized_command.contains(&pattern));
    (is_destructive || policy.require_approval_for_all_shell).then_some(ApprovalTarget::Command(command))
}

pub(super) struct RunCommandTool {
    sandbox: Arc<Sandbox>,
    min_timeout: Duration,
    max_timeout: Duration,
    has_network: bool,
    has_shared_memory: bool,
}

impl RunCommandTool {
    pub(super) fn new(settings: &ToolSettings, config: &RunConfig, sandbox: Arc<Sandbox>) -> Self {
        Self {
            sandbox,
            min_timeout: settings.min_command_timeout,
            max_timeout: settings.command_timeout,
            has_network: config.get_permissions().allows_command_network(),
            has_shared_memory: settings.sandbox.command_writable.iter().any(|path| path == Path::new("/dev/shm")),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RunCommandArguments {
    command: String,
    timeout_ms: Option<u64>,
    /// Why, in a few words
    #[expect(dead_code, reason = "the approval gate reads it from the JSON arguments")]
    description: Option<String>,
}

impl BuiltinTool for RunCommandTool {
    const NAME: &str = "run_command";
    const DESCRIPTION: &str = "Run a shell command in the workspace. Its background processes end with it. Its sandbox \
        has no pseudo-terminals";
    const OPERATION: Operation = Operation::ShellExecute;
    type Arguments = RunCommandArguments;

    /// Names the sandbox's restrictions, so that the model does not attribute their errors to the code under test.
    fn build_description(&self) -> String {
        let network = if self.has_network { "" } else { ", no network or loopback" };
        let shared_memory = if self.has_shared_memory {
            ""
        } else {
            ", and no /dev/shm unless the user adds it to AGENT_HOST_COMMAND_WRITABLE"
        };
        format!("{}{network}{shared_memory}.", Self::DESCRIPTION)
    }

    fn get_approval_target(&self, arguments: Self::Arguments, context: &CallContext) -> Option<ApprovalTarget> {
        get_command_approval_target(arguments.command, &context.permissions)
    }

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let requested_timeout = arguments.timeout_ms.filter(|&timeout_ms| timeout_ms > 0).map(Duration::from_millis);
        let timeout = requested_timeout.unwrap_or(self.max_timeout).max(self.min_timeout).min(self.max_timeout);
        context.deadline.get_or_init(|| Timestamp::now().checked_add(timeout).unwrap_or(Timestamp::MAX));
        let _idle_timeout_guard = context.events.suspend_idle_timeout();

        let CallContext { permissions, tracker, events, .. } = context;
        let process = self.sandbox.spawn_command(&arguments.command, Path::new(""), permissions, tracker).await?;
        let mut output = HeadTailBuffer::new(context.get_max_body_bytes());
        let (exit, timed_out) = process.run_until(tokio::time::sleep(timeout), |bytes| output.push_bytes(bytes)).await;
        let (mut note, output) = (exit?.to_string(), output.to_text(events.get_redactor()));
        if timed_out {
            return Err(append_note(&output, &format!("timed out after {timeout:?}, and was killed")).into());
        }
        if !permissions.allows_command_network() && reports_denied_socket(&output) {
            note += NO_NETWORK_NOTE;
        }
        Ok(append_note(&output, &note))
    }
}

fn reports_denied_socket(output: &str) -> bool {
    let output = output.to_ascii_lowercase();
    DENIED_SOCKET_ERROR_TEXTS.iter().any(|errno| output.contains(errno))
}

pub(super) fn append_note(output: &str, note: &str) -> String {
    let separator = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
    format!("{output}{separator}[{note}]")
}
