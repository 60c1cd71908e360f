//! Executes a turn's tool calls: the permission check, the approval, the tool itself, and the events that report it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use codec::event::{self, RunDegraded, ToolPending, ToolResult};
use codec::{CommandResult, Failure, Permissions, RunId, TurnCommand, TurnSetup};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;
use telemetry::TraceSpan;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::arguments::convert_whole_floats;
use super::builtin::BuiltinTool;
use super::command::RunCommandTool;
use super::redaction_mark_guard::RedactionMarkGuard;
use super::tool::{CallContext, Tool, ToolExecutionError, ToolInvocation, ToolOutput, ToolSpec};
use super::user_command::run_user_command;
use crate::approval::ApprovalGate;
use crate::events::{EventSink, run_with_heartbeats};
use crate::sandbox::Sandbox;
use crate::truncate::HeadTailBuffer;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// The limit on concurrent read-only calls in one turn.
const MAX_CONCURRENT_CALLS: u32 = 16;

/// The state that all turns of a run share.
pub(super) struct RunTools {
    pub(super) run_id: RunId,
    pub(super) tools: Vec<Arc<dyn Tool>>,
    pub(super) gate: Arc<ApprovalGate>,
    pub(super) redaction_mark_guard: Arc<RedactionMarkGuard>,
    pub(super) max_output_bytes: usize,
    pub(super) max_command_timeout: Duration,
    /// `None` if the run has no workspace.
    pub(super) sandbox: Option<Arc<Sandbox>>,
}

/// The tools of one turn.
#[derive(Clone)]
pub(crate) struct TurnTools(Arc<CallExecutor>);

struct CallExecutor {
    run: Arc<RunTools>,
    permissions: Permissions,
    events: EventSink,
    /// A read-only call acquires one permit, and any other call acquires all. Permits are granted in FIFO order.
    call_permits: Semaphore,
    cancellation: CancellationToken,
    tracker: TaskTracker,
    is_degraded: AtomicBool,
}

impl TurnTools {
    pub(super) fn new(run: Arc<RunTools>, permissions: Permissions, events: EventSink) -> Self {
        let (cancellation, tracker, is_degraded) = Default::default();
        let call_permits = Semaphore::new(MAX_CONCURRENT_CALLS as usize);
        Self(Arc::new(CallExecutor { run, permissions, events, call_permits, cancellation, tracker, is_degraded }))
    }

    /// Lists the tools that this turn's permissions allow.
    pub fn list_specs(&self) -> impl Iterator<Item = &ToolSpec> {
        self.0.list_specs()
    }

    /// Executes `call`. A call that is not read-only never overlaps another call of its turn.
    ///
    /// The output is for the model and is not redacted. The events that report the call are.
    pub async fn call(&self, call: ToolInvocation) -> ToolOutput {
        tokio::select! {
            biased;
            () = self.0.cancellation.cancelled() => {
                ToolOutput { content: "The turn has ended.".into(), is_error: true }
            }
            output = self.0.tracker.track_future(self.0.execute_call(call)) => output,
        }
    }

    /// Executes `calls` in order, and adjacent read-only ones concurrently.
    ///
    /// Each result is appended to `outputs` as its batch completes, so a cancelled caller knows which calls ran.
    pub async fn execute_calls(&self, calls: Vec<ToolInvocation>, outputs: &mut Vec<ToolOutput>) {
        let is_read_only = |call: &ToolInvocation| self.0.find_tool(&call.name).is_some_and(|tool| tool.is_read_only());
        let mut calls = calls.into_iter().peekable();
        while let Some(first_call) = calls.next() {
            let is_concurrent = is_read_only(&first_call);
            let batch = std::iter::once(first_call)
                .chain(std::iter::from_fn(|| calls.next_if(|call| is_concurrent && is_read_only(call))));
            let batch: Vec<_> = batch.map(|call| self.call(call)).collect();
            outputs.extend(join_all(batch).await);
        }
    }

    /// Passes the turn's input to the [`RedactionMarkGuard`], because it may quote redacted output.
    pub(crate) fn inspect_input(&self, prompt: &str, setup: &TurnSetup) {
        self.0.run.redaction_mark_guard.inspect_input(prompt, setup);
    }

    /// Runs the command of a command turn.
    pub(crate) async fn run_user_command(&self, command: &TurnCommand) -> Result<CommandResult, Failure> {
        let (executor, run) = (&self.0, &self.0.run);
        let context = executor.create_call_context(executor.events.get_task_id().to_owned());
        let result = run_user_command(command, run.sandbox.as_deref(), run.max_command_timeout, &context);
        executor.run_with_pending_events(result, RunCommandTool::NAME, &context).await
    }

    /// Cancels the running calls, and waits until their processes are reaped and their writes are complete.
    pub(crate) async fn cancel_calls(&self) {
        self.0.cancellation.cancel();
        self.0.tracker.close();
        self.0.tracker.wait().await;
    }
}

impl CallExecutor {
    fn list_specs(&self) -> impl Iterator<Item = &ToolSpec> {
        self.run.tools.iter().filter(|tool| tool.is_allowed(&self.permissions)).map(|tool| tool.get_spec())
    }

    fn find_tool(&self, name: &str) -> Option<&dyn Tool> {
        self.run.tools.iter().find(|tool| tool.get_spec().name == name).map(Arc::as_ref)
    }

    async fn execute_call(&self, ToolInvocation { id, name, arguments }: ToolInvocation) -> ToolOutput {
        let tool = self.find_tool(&name);
        let permit_count = if tool.is_some_and(Tool::is_read_only) { 1 } else { MAX_CONCURRENT_CALLS };
        let _permits = self.call_permits.acquire_many(permit_count).await;
        let parsed_arguments =
            serde_json::from_str(if arguments.trim().is_empty() { "{}" } else { &arguments }).map(Value::Object);
        let arguments =
            parsed_arguments.as_ref().map_or_else(|_| serde_json::json!({ "unparsed": arguments }).into(), Into::into);
        self.events.emit(event::ToolCall { call_id: id.clone(), tool_name: name.clone(), arguments }).await;

        let context = self.create_call_context(id);
        // The name of an unknown tool is arbitrary model output, and must not become a metric label.
        let span = TraceSpan::for_tool(if tool.is_some() { &name } else { "unknown" });
        span.set_attribute("gen_ai.tool.call.id", &self.events.get_redactor().redact(&context.id));
        let result = match (tool, parsed_arguments) {
            (Some(tool), Ok(arguments)) => span.run_in_span(self.authorize_and_call(tool, arguments, &context)).await,
            (Some(_), Err(error)) => Err(format!("The arguments must be a JSON object: {error}.").into()),
            (None, _) => {
                let names: Vec<_> = self.list_specs().map(|spec| spec.name.as_str()).collect();
                Err(format!("There is no tool named `{name}`. The tools are: {}.", names.join(", ")).into())
            }
        };
        let is_error = result.is_err();
        if is_error {
            span.set_error("tool_error");
        }
        tracing::debug!(tool = tool.map(|tool| tool.get_spec().name.as_str()), is_error, "tool call ended");
        let mut content = result.unwrap_or_else(|error| error.0);
        if content.len() > context.max_output_bytes {
            let mut buffer = HeadTailBuffer::new(context.max_output_bytes);
            buffer.push_bytes(content.as_bytes());
            content = buffer.to_text(self.events.get_redactor());
        }
        // The sink redacts only the event. A model that read a mark instead of a file's text would write the mark back.
        if is_error {
            self.events.emit(event::ToolError { call_id: context.id, error_message: content.clone() }).await;
        } else {
            self.events.emit(ToolResult { call_id: context.id, content: content.clone() }).await;
        }
        ToolOutput { content, is_error }
    }

    async fn authorize_and_call(
        &self,
        tool: &dyn Tool,
        mut arguments: Value,
        context: &CallContext,
    ) -> Result<String, ToolExecutionError> {
        let name = &tool.get_spec().name;
        if !tool.is_allowed(&self.permissions) {
            return Err(self.deny_call(name, "this turn's permissions do not allow it", context).await);
        }
        if !tool.is_read_only() {
            self.run
                .redaction_mark_guard
                .validate_arguments(&arguments, self.events.get_redactor())
                .map_err(|error| error.to_string())?;
        }
        convert_whole_floats(&mut arguments);
        if let Some(target) = tool.get_approval_target(&arguments, context)
            && let Err(error) = self.run.gate.request_approval(name, target, &arguments, &self.events).await
        {
            return Err(self.deny_call(name, &error.to_string(), context).await);
        }
        self.run_with_pending_events(tool.call(arguments, context), name, context).await
    }

    fn create_call_context(&self, id: String) -> CallContext {
        CallContext {
            id,
            events: self.events.clone(),
            permissions: self.permissions.clone(),
            max_output_bytes: self.run.max_output_bytes.min(self.permissions.get_policy().max_output_bytes),
            redaction_mark_guard: self.run.redaction_mark_guard.clone(),
            tracker: self.tracker.clone(),
            cancellation: self.cancellation.clone(),
            deadline: OnceLock::new(),
        }
    }

    /// Awaits `future`, and meanwhile emits `tool.execution_pending` for the call to `tool_name`.
    async fn run_with_pending_events<T>(
        &self,
        future: impl Future<Output = T>,
        tool_name: &str,
        context: &CallContext,
    ) -> T {
        let started_at_utc = Timestamp::now();
        let build_heartbeat = |elapsed: Duration| ToolPending {
            run_id: self.run.run_id.to_string(),
            tool_call_id: context.id.clone(),
            tool_name: tool_name.to_owned(),
            started_at_utc,
            deadline_utc: context.deadline.get().copied(),
            elapsed_seconds: elapsed.as_secs(),
        };
        run_with_heartbeats(future, &self.events, HEARTBEAT_INTERVAL, build_heartbeat).await
    }

    /// Returns the error for the model. The first denial of a turn also emits `run.degraded`.
    async fn deny_call(&self, tool_name: &str, reason: &str, context: &CallContext) -> ToolExecutionError {
        if !self.is_degraded.swap(true, Relaxed) {
            let binding = self.permissions.get_binding();
            let degraded_event = RunDegraded {
                call_id: context.id.clone(),
                tool_name: tool_name.to_owned(),
                reason: reason.to_owned(),
                permission_binding_id: binding.map(|binding| binding.binding_id.clone()),
                permission_binding_version: binding.map(|binding| binding.version.clone()),
                permission_source: binding.map(|binding| binding.source.clone()),
                permission_attempt: binding.and_then(|binding| binding.attempt.try_into().ok()),
            };
            self.events.emit(degraded_event).await;
        }
        format!(
            "This call to {tool_name} was denied: {reason}. Do not retry it or work around it. Go on without it, and \
             say what was left undone."
        )
        .into()
    }
}
