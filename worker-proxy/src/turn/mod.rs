//! Starts and resumes turns on a remote host.

mod approval_dispatcher;
mod connection;
mod instrumentation;
mod limits;
mod request;
mod stream;
mod validator;

pub use limits::TurnLimits;
pub use request::{TurnHandle, TurnRequest};
pub use stream::Turn;
pub use validator::Outcome;

use crate::approver::Approver;
use crate::error::{Error, ErrorKind};
use crate::run::Run;
use approval_dispatcher::ApprovalDispatcher;
use async_trait::async_trait;
use codec::frame::get_cursor_after_event;
use codec::{Binding, ErrorCode, PartForm, TurnMessage, TurnSetup};
use connection::TurnConnection;
use instrumentation::TurnInstrumentation;
use std::sync::Arc;
use validator::SequenceValidator;

/// A turn's last two events carry its usage and its result, so a worker that resumes after them must read them again.
const REREAD_EVENT_COUNT: u64 = 2;

/// The interface through which a workflow starts and resumes turns.
#[async_trait]
pub trait WorkflowAgent: Send + Sync {
    /// The handle that `request` will have. Store it before the turn starts, to resume the turn after a crash.
    fn handle(&self, request: &TurnRequest) -> TurnHandle;

    /// Starts a turn. If the pod has had this `messageId` before, replays that turn instead.
    async fn turn(&self, request: TurnRequest) -> Result<Turn, Error>;

    /// Continues a turn after the last event that was *stored*, 0 for none. It never starts one: if the pod has
    /// not had the turn, the error is `task_not_found`.
    async fn resume(&self, handle: &TurnHandle, last_stored_sequence: u64) -> Result<Turn, Error>;
}

/// One conversation on a run's host. Proxies with different contexts can run turns concurrently.
#[derive(Clone)]
pub struct RemoteAgentProxy {
    run: Run,
    context_id: String,
    prompt_context: Option<String>,
    ceiling: Option<Binding>,
    limits: TurnLimits,
    approver: Option<Arc<dyn Approver>>,
}

impl RemoteAgentProxy {
    /// An agent with all of the run's permissions, in the context named after the run.
    pub fn new(run: &Run) -> Self {
        let (run, context_id) = (run.clone(), run.id().to_string());
        Self { run, context_id, prompt_context: None, ceiling: None, limits: TurnLimits::default(), approver: None }
    }

    /// Uses the separate conversation `context_id`.
    #[must_use]
    pub fn with_context(self, context_id: impl Into<String>) -> Self {
        Self { context_id: context_id.into(), ..self }
    }

    /// Appends instructions to the host's system prompt.
    #[must_use]
    pub fn with_prompt_context(self, instructions: impl Into<String>) -> Self {
        Self { prompt_context: Some(instructions.into()), ..self }
    }

    /// Limits the permissions of this agent's turns to `binding`. The host enforces the limit.
    #[must_use]
    pub fn with_ceiling(self, binding: Binding) -> Self {
        Self { ceiling: Some(binding), ..self }
    }

    /// Replaces the default limits.
    #[must_use]
    pub fn with_limits(self, limits: TurnLimits) -> Self {
        Self { limits, ..self }
    }

    /// Passes approval requests and questions to `approver`. Without one they are only events, for [`Run::decide`] and
    /// [`Run::answer`], and expire if neither is called.
    #[must_use]
    pub fn with_approver(self, approver: Arc<dyn Approver>) -> Self {
        Self { approver: Some(approver), ..self }
    }

    /// The run whose host executes this agent's turns.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// [`WorkflowAgent::turn`], for a request or just a prompt.
    pub async fn turn(&self, request: impl Into<TurnRequest>) -> Result<Turn, Error> {
        let request = request.into();
        if request.command.is_some() && !self.run.supports_command_turns().await? {
            let message = "the agent host's version cannot run a command turn: upgrade the host";
            return Err(Error::permanent(ErrorCode::CommandTurnUnsupported, message).with_kind(ErrorKind::Refused));
        }
        let handle = self.handle(&request);
        let setup = TurnSetup {
            run_id: Some(self.run.id().to_string()),
            is_revision: request.is_revision,
            model_id: request.model,
            system_prompt_context: self.prompt_context.clone(),
            effective_permission_binding: self.ceiling.clone(),
            history: request.history,
            command: request.command,
        };
        let message = TurnMessage {
            message_id: request.message_id,
            context_id: self.context_id.clone(),
            setup: Some(setup),
            form: PartForm::Data,
            prompt: request.prompt,
        };
        let body = Some(message.to_json().into());
        let connection = TurnConnection::open(self.run.clone(), message.message_id, body, 0, self.limits);
        let (instrumentation, connection) =
            TurnInstrumentation::start(&handle, &self.context_id).trace_request(&handle, connection).await?;
        Ok(Turn::new(
            self.run.clone(),
            handle,
            connection,
            instrumentation,
            SequenceValidator::default(),
            0,
            self.create_dispatcher(),
        ))
    }

    fn create_dispatcher(&self) -> Option<ApprovalDispatcher> {
        self.approver.clone().map(|approver| ApprovalDispatcher::new(self.run.clone(), approver))
    }
}

#[async_trait]
impl WorkflowAgent for RemoteAgentProxy {
    fn handle(&self, request: &TurnRequest) -> TurnHandle {
        let (run_id, pod_uid) = (self.run.id().clone(), self.run.pod_uid().into());
        TurnHandle { run_id, pod_uid, message_id: request.message_id.clone() }
    }

    async fn turn(&self, request: TurnRequest) -> Result<Turn, Error> {
        Self::turn(self, request).await
    }

    async fn resume(&self, handle: &TurnHandle, last_stored_sequence: u64) -> Result<Turn, Error> {
        if handle.run_id != *self.run.id() {
            let message = format!("the turn belongs to the run {}, not {}", handle.run_id, self.run.id());
            return Err(Error::permanent(ErrorCode::RunMismatch, message));
        }
        if handle.pod_uid != self.run.pod_uid() {
            return Err(Error::host_gone("the run has moved to another pod since this turn began"));
        }
        let start_sequence = last_stored_sequence.saturating_sub(REREAD_EVENT_COUNT);
        let cursor = get_cursor_after_event(start_sequence);
        let connection = TurnConnection::open(self.run.clone(), handle.message_id.clone(), None, cursor, self.limits);
        let (instrumentation, connection) =
            TurnInstrumentation::start(handle, &self.context_id).trace_request(handle, connection).await?;
        let mut approval_dispatcher = self.create_dispatcher();
        if let Some(approval_dispatcher) = &mut approval_dispatcher {
            // The previous worker may have stored a request and crashed before deciding it.
            let pending = self.run.get_pending_requests(&handle.message_id).await?;
            pending.approvals.into_iter().for_each(|request| approval_dispatcher.dispatch_approval(request));
            pending.questions.into_iter().for_each(|question| approval_dispatcher.dispatch_question(question));
        }
        Ok(Turn::new(
            self.run.clone(),
            handle.clone(),
            connection,
            instrumentation,
            SequenceValidator::from_last_sequence(start_sequence),
            last_stored_sequence,
            approval_dispatcher,
        ))
    }
}
