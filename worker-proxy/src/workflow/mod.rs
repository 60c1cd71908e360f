//! A complete workflow: the worker's turn, two reviews, the tests, revisions up to a limit, and a summary.
//!
//! The worker orders the steps, evaluates the verdicts and writes the log. Pods only run turns.

mod builder;
mod graph;
mod log;
mod prompts;
mod report;
mod steps;

pub use builder::Workflow;
pub use log::{EventLog, LogEntry, Step, StepRecord, TestRun};
pub use report::{NotTestedCause, Report, Status};
