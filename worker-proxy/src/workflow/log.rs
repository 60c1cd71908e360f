//! The worker's record of a workflow.

use async_trait::async_trait;
use codec::event::Usage;
use codec::{CommandResult, CommandStatus, RunEvent};
use serde::Serialize;

use crate::agents::Role;
use crate::error::Error;
use crate::turn::TurnHandle;

/// One agent's part in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    /// The agent's role.
    pub agent: Role,
    /// Starts at 1. Each revision begins a new round.
    pub round: u32,
}

/// The result of a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// The step.
    #[serde(flatten)]
    pub step: Step,
    /// The agent's answers, separated by a blank line.
    pub answer: String,
    /// The verdict that the workflow acted on. For Build/Test it is never `APPROVED` if `test_run` failed.
    pub verdict: Option<&'static str>,
    /// The run of the test command, in a Build/Test step.
    pub test_run: Option<TestRun>,
    /// The token usage of each of the agent's turns.
    pub usage: Vec<Usage>,
}

/// One run of the project's test command.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TestRun {
    /// The command line.
    pub command: String,
    /// Its exit status and output.
    #[serde(flatten)]
    pub result: CommandResult,
}

impl TestRun {
    pub(super) fn is_timed_out(&self) -> bool {
        matches!(self.result.status, CommandStatus::TimedOut { .. })
    }
}

/// An entry of an [`EventLog`].
#[derive(Clone, Copy, Debug)]
pub enum LogEntry<'a> {
    /// A turn is about to start. Its handle resumes it.
    TurnStarting(&'a TurnHandle),
    /// One of that turn's events.
    Event(&'a RunEvent),
    /// The step has finished.
    Finished(&'a StepRecord),
}

/// Receives a workflow's events. The workflow waits for each call, and stops at the first error. `()` discards them.
#[async_trait]
pub trait EventLog: Send + Sync {
    /// Takes the next entry. Those of the two reviewers are interleaved.
    async fn append(&self, step: Step, entry: LogEntry<'_>) -> Result<(), Error>;

    /// Called after each batch of entries, so that a buffered log can write them without delay.
    async fn flush(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[async_trait]
impl EventLog for () {
    async fn append(&self, _: Step, _: LogEntry<'_>) -> Result<(), Error> {
        Ok(())
    }
}
