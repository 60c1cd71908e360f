//! The names of a run's directories and refs.

use codec::RunId;

/// The first 16 hex digits of the SHA-256 of `run_id`, for paths and refs.
pub fn hash_run_id(run_id: &RunId) -> String {
    run_id.compute_digest().chars().take(16).collect()
}

/// The prefix of the refs that hold the write-backs of `run_id`.
pub fn format_write_back_prefix(run_id: &RunId) -> String {
    format!("refs/agentweaver/writeback/{}/", hash_run_id(run_id))
}
