//! Opening and closing a Copilot session, with its built-in tools, hooks and configuration discovery disabled.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use codec::{ErrorCode, Failure, Secret};
use github_copilot_sdk::Error;
use github_copilot_sdk::session::Session;
use github_copilot_sdk::subscription::{EventSubscription, RecvErrorKind};
use github_copilot_sdk::tool::ToolHandler;
use github_copilot_sdk::types::{
    DeferMode, LargeToolOutputConfig, MemoryConfiguration, RequestId, ResumeSessionConfig, SessionConfig, SessionEvent,
    SessionId, SystemMessageConfig, Tool, ToolInvocation as SdkToolInvocation, ToolResult, ToolResultExpanded,
};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::error::{build_auth_required_error, build_runtime_failed_error};
use super::process::{CopilotProcess, ProcessManager};
use crate::redact::Redactor;
use crate::runtime::interface::TurnInput;
use crate::runtime::prompt::build_system_prompt;
use crate::tools::{ToolInvocation, ToolOutput, ToolSpec};

/// The SDK drops events beyond this many unread ones, so a dedicated task reads them.
const EVENT_BUFFER_CAPACITY: usize = 4096;
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A runtime that takes longer to stop a turn is killed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);

/// Fills a `SessionConfig` or a `ResumeSessionConfig`, which share these fields but no trait.
macro_rules! configure_session {
    ($config:expr, $process:expr, $token:expr, $system_prompt:expr, $tools:expr) => {{
        let mut config = $config;
        config.client_name = Some("turnbridge".into());
        config.github_token = Some($token.expose().trim().into());
        config.working_directory = Some($process.home_directory.clone());
        config.system_message = Some(SystemMessageConfig::new().with_mode("replace").with_content($system_prompt));
        config.tools = Some($tools);
        config.available_tools = Some(vec!["custom:*".into()]);
        config.disabled_mcp_servers = Some(vec!["github-mcp-server".into()]);
        config.included_builtin_skills = Some(Vec::new());
        config.memory = Some(MemoryConfiguration::disabled());
        // `large_output` would write long results to files that the host's tools cannot read.
        config.large_output = Some(LargeToolOutputConfig::new().with_enabled(false));
        config.event_buffer_capacity = Some(EVENT_BUFFER_CAPACITY);
        for flag in [
            &mut config.streaming,
            &mut config.skip_custom_instructions,
            &mut config.skip_embedding_retrieval,
            &mut config.custom_agents_local_only,
        ] {
            *flag = Some(true);
        }
        for flag in [
            &mut config.enable_config_discovery,
            &mut config.enable_on_demand_instruction_discovery,
            &mut config.enable_file_hooks,
            &mut config.enable_host_git_operations,
            &mut config.enable_session_store,
            &mut config.enable_skills,
            &mut config.enable_session_telemetry,
            &mut config.enable_experimental_mode,
            &mut config.manage_schedule_enabled,
        ] {
            *flag = Some(false);
        }
        config
    }};
}

/// Opens a session and deletes it, so that a rejected credential fails `/configure` and not the first turn.
pub(super) async fn verify_token(process: &CopilotProcess, token: &Secret) -> Result<(), Failure> {
    let config = configure_session!(SessionConfig::default(), process, token, "", Vec::new());
    let session =
        wait_for_session(process, token, process.client.create_session(config)).await.map_err(|mut failure| {
            if failure.code == ErrorCode::GithubCopilotAuthRequired {
                failure.code = ErrorCode::AgenthostConfigureCopilotUnauthorized;
            }
            failure
        })?;
    let _ = timeout(CLOSE_TIMEOUT, process.client.delete_session(session.id())).await;
    Ok(())
}

/// Awaits `open_future`, unless it times out or `process` exits. The error has `token` redacted.
async fn wait_for_session(
    process: &CopilotProcess,
    token: &Secret,
    open_future: impl Future<Output = Result<Session, Error>>,
) -> Result<Session, Failure> {
    let result = timeout(OPEN_TIMEOUT, process.exit_token.run_until_cancelled(open_future)).await;
    let result = result.map_err(|_| build_runtime_failed_error("it opened no session in time"))?;
    result.ok_or_else(|| build_runtime_failed_error("it exited"))?.map_err(|error| {
        let redactor = Redactor::default();
        redactor.add_secret(token);
        let cause = redactor.redact(&error.to_string()).into_owned();
        if cause.split(|c: char| !c.is_alphanumeric()).any(|word| matches!(word, "401" | "403")) {
            build_auth_required_error(&cause)
        } else {
            build_runtime_failed_error(cause)
        }
    })
}

/// A conversation's session between its turns, when it exists only in the runtime's files.
#[derive(Default)]
pub(super) struct StoredSession {
    /// Set once the runtime has accepted a prompt, and so has stored the session.
    id: Option<SessionId>,
    close_task: Option<JoinHandle<()>>,
}

impl StoredSession {
    pub fn exists(&self) -> bool {
        self.id.is_some()
    }

    pub async fn open_session(
        &mut self,
        process_manager: &ProcessManager,
        input: &TurnInput,
        token: &Secret,
    ) -> Result<OpenSession<'_>, Failure> {
        if let Some(close_task) = &mut self.close_task {
            let _ = close_task.await;
            self.close_task = None;
        }
        let process = process_manager.ensure_running().await?;
        let (calls, call_receiver) = mpsc::unbounded_channel();
        let handler = Arc::new(CallForwarder { calls, seen_request_ids: Default::default() });
        let tools: Vec<_> = input.tools.list_specs().map(|spec| build_sdk_tool(spec, handler.clone())).collect();
        let system_prompt = build_system_prompt(input.prompt_context.as_deref());
        let open_future = async {
            match self.id.clone() {
                None => {
                    let mut config = configure_session!(SessionConfig::default(), process, token, system_prompt, tools);
                    config.model = input.model.clone();
                    process.client.create_session(config).await
                }
                Some(id) => {
                    let mut config =
                        configure_session!(ResumeSessionConfig::new(id), process, token, system_prompt, tools);
                    // Without a model the session keeps its last one. A blank one gives Copilot's default.
                    config.model = Some(input.model.clone().unwrap_or_default());
                    // A call that a crash left open must not run a second time.
                    config.continue_pending_work = Some(false);
                    process.client.resume_session(config).await
                }
            }
        };
        let session = Arc::new(wait_for_session(&process, token, open_future).await?);
        let (sender, message_receiver) = mpsc::unbounded_channel();
        let reader = AbortOnDropHandle::new(tokio::spawn(forward_messages(session.subscribe(), call_receiver, sender)));
        Ok(OpenSession {
            stored_session: self,
            process,
            session,
            message_receiver,
            is_busy: false,
            _reader_task: reader,
        })
    }

    /// Removes the session's files.
    pub fn delete_files(&mut self, process_manager: Arc<ProcessManager>) {
        let (Some(id), close_task) = (self.id.take(), self.close_task.take()) else { return };
        tokio::spawn(async move {
            if let Some(close_task) = close_task {
                let _ = close_task.await;
            }
            let Some(process) = process_manager.get_process().await else { return };
            let _ = timeout(CLOSE_TIMEOUT, process.client.delete_session(&id)).await;
        });
    }
}

/// What the runtime sends during a turn, in the order in which it sent it.
pub(super) enum RuntimeMessage {
    Event(SessionEvent),
    Call(ToolInvocation, oneshot::Sender<ToolOutput>),
    /// The SDK dropped events.
    EventsDropped,
}

/// A session during a turn. Dropping it stops the model and closes the session.
pub(super) struct OpenSession<'a> {
    stored_session: &'a mut StoredSession,
    pub process: Arc<CopilotProcess>,
    session: Arc<Session>,
    pub message_receiver: mpsc::UnboundedReceiver<RuntimeMessage>,
    /// Whether the runtime is working on a prompt.
    pub is_busy: bool,
    _reader_task: AbortOnDropHandle<()>,
}

impl OpenSession<'_> {
    pub async fn send_prompt(&mut self, prompt: String) -> Result<(), Failure> {
        self.is_busy = true;
        self.session.send(prompt).await.map_err(build_runtime_failed_error)?;
        Ok(())
    }

    /// Records that the runtime has stored the prompt, so that the session can be resumed.
    pub fn mark_stored(&mut self) {
        self.stored_session.id = Some(self.session.id().clone());
    }
}

impl Drop for OpenSession<'_> {
    fn drop(&mut self) {
        let (process, session, is_busy) = (self.process.clone(), self.session.clone(), self.is_busy);
        self.stored_session.close_task = Some(tokio::spawn(async move {
            let close_session = async {
                if is_busy {
                    let _ = session.abort().await;
                }
                let _ = session.disconnect().await;
            };
            if timeout(CLOSE_TIMEOUT, process.exit_token.run_until_cancelled(close_session)).await.is_err() {
                process.exit_token.cancel();
            }
        }));
    }
}

/// Merges `events` and `calls` into `message_sender`.
async fn forward_messages(
    mut events: EventSubscription,
    mut calls: mpsc::UnboundedReceiver<RuntimeMessage>,
    message_sender: mpsc::UnboundedSender<RuntimeMessage>,
) {
    loop {
        let message = tokio::select! {
            // Events first, so that a call is never delivered before the text that precedes it.
            biased;
            event = events.recv() => match event {
                Ok(event) => RuntimeMessage::Event(event),
                Err(error) if matches!(error.kind(), RecvErrorKind::Lagged(_)) => RuntimeMessage::EventsDropped,
                Err(_) => return,
            },
            Some(call) = calls.recv() => call,
        };
        if message_sender.send(message).is_err() {
            return;
        }
    }
}

fn build_sdk_tool(spec: &ToolSpec, handler: Arc<CallForwarder>) -> Tool {
    let mut tool = Tool::new(&spec.name).with_description(&spec.description).with_handler(handler);
    tool.parameters = spec.parameters.as_object().cloned().unwrap_or_default().into_iter().collect();
    // Otherwise a hidden built-in tool of the same name would answer, without permission checks or approval.
    tool.overrides_built_in_tool = true;
    tool.skip_permission = true;
    tool.defer = Some(DeferMode::Never);
    tool
}

/// Forwards calls to the turn, so that they are cancelled with it.
struct CallForwarder {
    calls: mpsc::UnboundedSender<RuntimeMessage>,
    /// Requests come as events, which the runtime may send twice.
    seen_request_ids: parking_lot::Mutex<HashSet<RequestId>>,
}

#[async_trait]
impl ToolHandler for CallForwarder {
    async fn call(&self, invocation: SdkToolInvocation) -> Result<ToolResult, Error> {
        if invocation.request_id.is_some_and(|request| !self.seen_request_ids.lock().insert(request)) {
            return std::future::pending().await;
        }
        let arguments = match invocation.arguments {
            serde_json::Value::Null => String::new(),
            serde_json::Value::String(unparsed_json) => unparsed_json,
            arguments => arguments.to_string(),
        };
        let (reply, reply_receiver) = oneshot::channel();
        let _ = self.calls.send(RuntimeMessage::Call(
            ToolInvocation { id: invocation.tool_call_id, name: invocation.tool_name, arguments },
            reply,
        ));
        // A result for a cancelled turn would start another model request before the abort arrives.
        let Ok(ToolOutput { content, is_error }) = reply_receiver.await else { return std::future::pending().await };
        Ok(ToolResult::Expanded(ToolResultExpanded::new(content, if is_error { "failure" } else { "success" })))
    }
}
