//! The steps that a workflow's graph is made of, each run by the engine and written to the workflow's log.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use codec::{ErrorCode, Event, RunConfig, RunEvent, RunId};

use super::builder::Workflow;
use super::log::{EventLog, LogEntry, Step, StepRecord, TestRun};
use super::prompts;
use crate::agents::{RemoteWorkflowAgentFactory, Role, Verdict};
use crate::engine::{self, HostTurn, LogStore, TurnLog};
use crate::error::Error;
use crate::pool::Pool;
use crate::run::Run;
use crate::turn::{Outcome, RemoteAgentProxy, TurnLimits, TurnRequest, WorkflowAgent};

/// How much longer than the test timeout the worker waits for the host to report that timeout.
const TEST_REPORT_MARGIN: Duration = Duration::from_secs(120);

/// Calls `run_steps` with a pod of `pool` that is configured for `role`, and releases the pod afterwards.
pub(super) async fn drive_run_for_role<T, Steps: Future<Output = Result<T, Error>>>(
    workflow: &Workflow,
    pool: &dyn Pool,
    role: Role,
    run_id: &RunId,
    run_steps: impl FnOnce(Run) -> Steps,
) -> Result<T, Error> {
    let config = RunConfig { run_id: run_id.clone(), ..workflow.config.clone() };
    let config = workflow.profiles.get_profile(role).build_run_config(config, &workflow.branch);
    engine::drive_run(pool, run_id, config, &LogStore::new(&(), &workflow.cancellation), run_steps).await
}

/// Runs the turns of one step, and accumulates its record.
pub(super) struct StepRunner<'a> {
    workflow: &'a Workflow,
    agent: RemoteAgentProxy,
    log: StepLog<'a>,
    record: StepRecord,
}

impl<'a> StepRunner<'a> {
    pub fn new(workflow: &'a Workflow, run: &Run, step: Step) -> Self {
        let agent = RemoteWorkflowAgentFactory::new(run)
            .with_profile(workflow.profiles.get_profile(step.agent).clone())
            .with_approver(workflow.approver.clone())
            .with_attempt(workflow.config.binding.as_ref().map_or(1, |binding| binding.attempt))
            .get_agent(step.agent);
        let log = StepLog { log: workflow.log.as_ref(), step, has_reported_failure: AtomicBool::new(false) };
        let record = StepRecord { step, answer: String::new(), verdict: None, test_run: None, usage: Vec::new() };
        Self { workflow, agent, log, record }
    }

    /// Runs a turn of the step's agent, and returns its answer.
    pub async fn run_agent(&mut self, mut request: TurnRequest) -> Result<String, Error> {
        if let Some(model) = &self.workflow.model {
            request = request.with_model(model);
        }
        let outcome = self.drive_turn(self.agent.clone(), request).await?;
        if !self.record.answer.is_empty() {
            self.record.answer += "\n\n";
        }
        self.record.answer += &outcome.answer;
        self.record.usage.push(outcome.usage);
        Ok(outcome.answer)
    }

    /// Gets the agent's verdict on `prompt`, and asks once more if the answer does not end with one. If the second
    /// answer does not either, logs the step and fails with `verdict_unreadable`.
    pub async fn request_verdict<V: Verdict>(&mut self, prompt: &str) -> Result<V, Error> {
        let verdict = match V::read(&self.run_agent(TurnRequest::new(prompt)).await?) {
            Err(error) => V::read(&self.run_agent(TurnRequest::revision(prompts::format_verdict_retry(&error))).await?),
            verdict => verdict,
        };
        match verdict {
            Ok(verdict) => Ok(verdict),
            Err(error) => {
                let role = self.finish_step(None).await?.step.agent;
                Err(Error::retryable(ErrorCode::VerdictUnreadable, format!("{role} was asked twice, but {error}")))
            }
        }
    }

    /// Runs `command` in the sandbox, without the model. Reaching the test timeout is a result, not an error.
    pub async fn run_tests(&mut self, command: &str) -> Result<TestRun, Error> {
        let limits = self.workflow.profiles.get_profile(self.record.step.agent).limits;
        let default_timeout = limits.total_time.min(limits.stall_time.unwrap_or(Duration::MAX));
        let timeout = self.workflow.test_timeout.unwrap_or(default_timeout);
        let limits = TurnLimits { total_time: timeout.saturating_add(TEST_REPORT_MARGIN), stall_time: None, ..limits };
        let agent = self.agent.clone().with_limits(limits);
        // Without `set -e`, only the last line of a script would decide its exit code.
        let script = if command.trim().contains('\n') { format!("set -e\n{command}") } else { command.to_owned() };
        let outcome = self.drive_turn(agent, TurnRequest::command(script, timeout)).await?;
        let result =
            outcome.command.ok_or_else(|| Error::from_protocol_violation("the test command's turn has no result"))?;
        Ok(self.record.test_run.insert(TestRun { command: command.to_owned(), result }).clone())
    }

    /// Whether the agent's last `report_outcome` call said that it did not achieve its task.
    pub fn has_reported_failure(&self) -> bool {
        self.log.has_reported_failure.load(Ordering::Relaxed)
    }

    /// Logs the end of the step, and returns its record.
    pub async fn finish_step(&self, verdict: Option<&'static str>) -> Result<StepRecord, Error> {
        let record = StepRecord { verdict, ..self.record.clone() };
        self.log.append_entry(LogEntry::Finished(&record)).await?;
        Ok(record)
    }

    async fn drive_turn(&self, agent: RemoteAgentProxy, request: TurnRequest) -> Result<Outcome, Error> {
        self.log.append_entry(LogEntry::TurnStarting(&agent.handle(&request))).await?;
        let branch = (self.record.step.agent == Role::Worker).then_some(&self.workflow.branch);
        let turn = HostTurn::new(agent, request).with_write_back(branch);
        let report = engine::drive_turn(&turn, &LogStore::new(&self.log, &self.workflow.cancellation)).await;
        if let Err(error) = &report.write_back
            && report.outcome.as_ref().err() != Some(error)
        {
            tracing::warn!(run_id = %self.agent.run().id(), %error, "the unfinished turn's edits may be lost");
        }
        report.outcome
    }
}

/// Passes one step's entries to the workflow's [`EventLog`].
struct StepLog<'a> {
    log: &'a dyn EventLog,
    step: Step,
    has_reported_failure: AtomicBool,
}

impl StepLog<'_> {
    async fn append_entry(&self, entry: LogEntry<'_>) -> Result<(), Error> {
        self.log.append(self.step, entry).await?;
        self.log.flush().await
    }
}

#[async_trait]
impl TurnLog for StepLog<'_> {
    async fn append_events(&self, events: &[RunEvent]) -> Result<(), Error> {
        for event in events {
            if let Event::RunOutcome(outcome) = &event.event {
                self.has_reported_failure.store(!outcome.achieved, Ordering::Relaxed);
            }
            self.log.append(self.step, LogEntry::Event(event)).await?;
        }
        self.log.flush().await
    }
}
