//! Run Control: admits each A2A task as a run, controls access to it, and has the engine drive it.

mod access;
mod control;
mod execution;
mod maintenance;
mod reply;
mod submission;
mod supervisor;

pub(crate) use access::{AccessLevel, ListQuery};
pub(crate) use control::{RunControl, Submission};
pub use execution::TurnFactory;
pub(crate) use execution::{ExecutionBackend, RunExecutor};
pub(crate) use supervisor::RunSupervisor;
