//! Runs each A2A message once as a turn, and opens any number of readers of its journal.

use super::contexts::ContextStore;
use super::executor::{ContextState, HostTurnExecutor, TurnParameters};
use super::registry::{RetainedTurn, TurnRecord, TurnRegistry};
use crate::events::{
    CursorError, EventSink, Journal, JournalBudget, JournalReader, TurnCompletion, TurnSettings, get_terminal_state,
};
use crate::redact::Redactor;
use codec::a2a::{Error, ErrorKind, TaskState};
use codec::event::Usage;
use codec::{ErrorCode, Failure, Permissions, RunId, TaskId, TurnMessage, TurnSetup};
use futures::FutureExt;
use parking_lot::Mutex;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use telemetry::{TraceSpan, metrics};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

/// The timeout for closing the tools of a turn that has stopped.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a draining host keeps running after it sent a turn's last frame, so that a worker that did not receive the
/// frame can detect the broken connection and resume.
const RESUME_WINDOW: Duration = Duration::from_secs(10);

/// Admits turns, runs each as a task of its own, and serves their journals.
pub(crate) struct A2ATurnBridgeAgent {
    pub executor: HostTurnExecutor,
    run_id: RunId,
    permissions: Permissions,
    settings: TurnSettings,
    redactor: Redactor,
    budget: Arc<JournalBudget>,
    /// One lock, so that a turn is recorded and its context acquired atomically.
    state: Mutex<BridgeState>,
    /// Each turn's task lasts until its journal has been read. Closed once the host drains.
    turn_tasks: TaskTracker,
    /// The parent of every turn's own token.
    shutdown_token: CancellationToken,
}

#[derive(Default)]
struct BridgeState {
    registry: TurnRegistry,
    contexts: ContextStore<ContextState>,
}

/// A turn that has been recorded and not yet closed.
struct AdmittedTurn {
    task_id: TaskId,
    context_id: String,
    journal: Arc<Journal>,
    cancellation: CancellationToken,
    span: TraceSpan,
}

impl A2ATurnBridgeAgent {
    pub(crate) fn new(
        executor: HostTurnExecutor,
        run_id: RunId,
        permissions: Permissions,
        settings: TurnSettings,
        redactor: Redactor,
    ) -> Arc<Self> {
        let (budget, state, turn_tasks, shutdown_token) = Default::default();
        Arc::new(Self { executor, run_id, permissions, settings, redactor, budget, state, turn_tasks, shutdown_token })
    }

    /// Starts the message's turn, unless it was received before, and reads it from the beginning.
    pub(crate) fn stream_turn(self: &Arc<Self>, message: TurnMessage) -> Result<JournalReader, Error> {
        let task_id = TaskId::from_message_id(&message.message_id);
        let BridgeState { registry, contexts } = &mut *self.state.lock();
        let fingerprint = registry.compute_fingerprint(&message);
        let context_id = if message.context_id.is_empty() { task_id.to_string() } else { message.context_id };
        let create_journal = || Journal::new(task_id, &context_id, message.form, self.budget.clone());
        match registry.get_record(task_id) {
            Some(TurnRecord::Received(recorded_fingerprint, _)) if recorded_fingerprint == fingerprint => {}
            Some(TurnRecord::Received(..)) => {
                let message = "this messageId was used with other content: give each turn an id of its own";
                return Err(Error::custom(409, "MESSAGE_ID_REUSED", message));
            }
            Some(TurnRecord::CancelledBeforeStart) => {
                let journal = create_journal();
                journal.close(&Err(create_cancellation_failure()));
                registry.begin_turn(task_id, fingerprint, RetainedTurn { journal, cancellation: None });
                registry.end_turn(task_id, TaskState::Canceled);
                registry.retire_turn(task_id);
            }
            None => {
                let setup = message.setup.unwrap_or(TurnSetup { is_revision: true, ..TurnSetup::default() });
                let permissions = self.admit_turn(&setup)?;
                registry.check_capacity()?;
                let context = match setup.command {
                    Some(_) => contexts.begin_command_turn().map(|()| None)?,
                    None => contexts.acquire_context(&context_id, setup.is_revision && setup.history.is_empty())?,
                };
                let context = context.filter(|_| setup.is_revision).unwrap_or_default();
                let (journal, cancellation) = (create_journal(), self.shutdown_token.child_token());
                registry.begin_turn(
                    task_id,
                    fingerprint,
                    RetainedTurn { journal: journal.clone(), cancellation: Some(cancellation.clone()) },
                );
                let events = EventSink::new(task_id.to_string(), journal.clone(), self.redactor.clone());
                let (run_id, task_id_text) = (self.run_id.as_str(), events.get_task_id());
                let span = TraceSpan::for_turn(run_id, task_id_text, &context_id);
                let log_span = tracing::info_span!(
                    "turn",
                    run_id,
                    task_id = task_id_text,
                    trace_id = span.to_trace_parent().get_trace_id()
                );
                let parameters = TurnParameters { prompt: message.prompt, setup, permissions, events };
                let turn = AdmittedTurn { task_id, context_id, journal, cancellation, span };
                // Boxed, so that the large future is not copied into each wrapper around it.
                self.turn_tasks
                    .spawn(Box::pin(self.clone().drive_turn(turn, context, parameters)).instrument(log_span));
            }
        }
        open_journal_reader(registry, task_id, 0)
    }

    /// Reads a turn after `cursor`. Never starts a turn.
    pub(crate) fn resume_turn(&self, message_id: &str, cursor: u64) -> Result<JournalReader, Error> {
        open_journal_reader(&self.state.lock().registry, TaskId::from_message_id(message_id), cursor)
    }

    /// Checks that a new turn may start, and returns its permissions.
    fn admit_turn(&self, setup: &TurnSetup) -> Result<Permissions, Error> {
        if self.turn_tasks.is_closed() {
            return Err(Error::custom(503, "HOST_DRAINING", "this host is shutting down, and starts no turn"));
        }
        if self.budget.is_exhausted() {
            return Err(Error::custom(
                429,
                "JOURNALS_FULL",
                "too many events are waiting to be read: read earlier turns first",
            ));
        }
        if setup.run_id.as_deref().is_some_and(|run_id| !self.run_id.is_same_or_parent_of(run_id)) {
            return Err(Error::custom(409, "RUN_MISMATCH", "the setup's runId names another run than this host's"));
        }
        let Some(binding) = &setup.effective_permission_binding else { return Ok(self.permissions.clone()) };
        binding.verify(&self.run_id).and_then(|()| self.permissions.narrow_to(binding)).map_err(Error::invalid)
    }

    async fn drive_turn(self: Arc<Self>, turn: AdmittedTurn, mut context: ContextState, parameters: TurnParameters) {
        let AdmittedTurn { task_id, context_id, journal, cancellation, span } = turn;
        let is_command_turn = parameters.setup.command.is_some();
        let (events, started_at) = (parameters.events.clone(), Instant::now());
        let turn_future = Box::pin(
            AssertUnwindSafe(span.run_in_span(self.executor.execute_turn(&mut context, parameters))).catch_unwind(),
        );
        let result = tokio::select! {
            biased;
            () = cancellation.cancelled() => match self.shutdown_token.is_cancelled() {
                true => Err(create_shutdown_failure()),
                false => Err(create_cancellation_failure()),
            },
            result = turn_future => result.unwrap_or_else(|_| Err(create_panic_failure())),
            failure = self.settings.enforce_timeouts(&journal, &events) => Err(failure),
        };
        let _ = timeout(CLEANUP_TIMEOUT, AssertUnwindSafe(context.close_tools()).catch_unwind()).await;
        events.flush_text();
        if let Some(usage) = events.take_usage() {
            events.append(Usage { duration_ms: started_at.elapsed().as_millis() as u64, ..usage }.into());
        }
        let result = match result {
            Ok(completion) => {
                Ok(TurnCompletion { answer: self.redactor.redact(&completion.answer).into_owned(), ..completion })
            }
            Err(failure) => Err(self.redactor.redact_failure(failure)),
        };
        record_turn_telemetry(span, &result);
        {
            // The context is released before any reader sees the end, so the next turn never finds it busy.
            let BridgeState { registry, contexts } = &mut *self.state.lock();
            match is_command_turn {
                true => contexts.end_command_turn(),
                false => contexts.release_context(context_id, context.get_retained_bytes(), context),
            }
            registry.end_turn(task_id, get_terminal_state(&result));
            journal.close(&result);
        }
        drop(result);
        self.settings.wait_for_delivery(&journal).await;
        self.state.lock().registry.retire_turn(task_id);
    }

    /// Cancels a turn and waits for its clean-up, or prevents the start of one not yet received.
    pub(crate) async fn cancel_turn(&self, task_id: TaskId) -> Result<(), Error> {
        let journal = {
            let registry = &mut self.state.lock().registry;
            if registry.get_record(task_id).is_none() {
                registry.check_capacity()?;
                registry.cancel_before_start(task_id);
            }
            registry
                .get_retained_turn(task_id)
                .inspect(|turn| turn.cancellation.iter().for_each(CancellationToken::cancel))
                .map(|turn| turn.journal.clone())
        };
        if let Some(journal) = journal {
            journal.wait_until_closed().await;
        }
        match self.state.lock().registry.get_record(task_id) {
            Some(TurnRecord::Received(_, state)) if state != TaskState::Canceled => {
                Err(Error::new(ErrorKind::TaskNotCancelable, format!("the turn has already ended as {state:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Starts no more turns, waits up to `grace_period` for running ones to finish and be read, and then fails them.
    pub(crate) async fn drain(&self, grace_period: Duration) {
        self.turn_tasks.close();
        let wait_for_delivery = async {
            self.turn_tasks.wait().await;
            let last_retired_at = self.state.lock().registry.last_retired_at;
            if let Some(last_retired_at) = last_retired_at {
                sleep_until(last_retired_at + RESUME_WINDOW).await;
            }
        };
        if timeout(grace_period, wait_for_delivery).await.is_err() {
            self.shutdown_token.cancel();
            let journals: Vec<_> = self.state.lock().registry.list_journals().collect();
            for journal in journals {
                journal.wait_until_closed().await;
            }
        }
    }
}

fn open_journal_reader(registry: &TurnRegistry, task_id: TaskId, cursor: u64) -> Result<JournalReader, Error> {
    let create_evicted_error = || {
        Error::custom(410, "JOURNAL_GONE", "the turn has run, but its events from that point are no longer retained")
    };
    match (registry.get_retained_turn(task_id), registry.get_record(task_id)) {
        (Some(turn), _) => turn.journal.open_reader(cursor).map_err(|error| match error {
            CursorError::Evicted => create_evicted_error(),
            CursorError::OutOfRange => Error::invalid(format!("Last-Event-ID {cursor} is beyond the turn's last item")),
        }),
        (None, Some(TurnRecord::Received(..))) => Err(create_evicted_error()),
        (None, Some(TurnRecord::CancelledBeforeStart) | None) => {
            Err(Error::new(ErrorKind::TaskNotFound, "this host has received no turn with that messageId"))
        }
    }
}

fn record_turn_telemetry(span: TraceSpan, result: &Result<TurnCompletion, Failure>) {
    let Err(Failure { code, retryable, .. }) = result else {
        tracing::debug!("turn completed");
        return metrics::HOST_TURNS.increment("completed");
    };
    tracing::info!(%code, retryable, "turn failed");
    metrics::HOST_TURNS.increment(if *code == ErrorCode::TurnCancelled { "cancelled" } else { "failed" });
    span.set_error(code);
}

fn create_cancellation_failure() -> Failure {
    Failure::permanent(ErrorCode::TurnCancelled, "the turn was cancelled")
}

fn create_shutdown_failure() -> Failure {
    Failure::retryable(ErrorCode::AgentHostShuttingDown, "the host began to shut down before the turn had finished")
}

fn create_panic_failure() -> Failure {
    Failure::retryable(ErrorCode::AgentTurnInternalError, "the host panicked during the turn: see the host's log")
}
