//! The worker's side of a workspace: a branch that hosts check out, and that only verified write-backs move.
//!
//! The worker never checks the agent's files out and runs no hooks, so nothing that the agent wrote is executed here.

mod base_commit;
mod branch;
mod excludes;
mod git_repository;
mod snapshot;
mod write_back;

pub use branch::{ChangedFile, FileStatus, RunBranch};
pub use git::GitServer;
pub use git_repository::Repository;
