//! The commit that a writable turn leaves for the worker.

use crate::protojson::deserialize_integer;
use serde::{Deserialize, Serialize};

/// A prepared write-back. It comes from the pod, so the worker checks every field before it moves a branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct WriteBack {
    /// The run's id.
    pub run_id: String,
    /// The ref that the checkout came from.
    pub source_ref: String,
    /// Where the commit was pushed. Absent when nothing changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writeback_ref: Option<String>,
    /// The commit that the turn began on.
    pub base_commit_sha: String,
    /// The commit that it made, or the base when nothing changed.
    pub result_commit_sha: String,
    /// That commit's tree.
    pub result_tree_sha: String,
    /// How many paths differ between the two.
    #[serde(deserialize_with = "deserialize_integer")]
    pub changed_path_count: u64,
    /// Whether any path differs.
    pub has_changes: bool,
}

impl WriteBack {
    /// The media type of its part.
    pub const MEDIA_TYPE: &str = "application/x-agentweaver-prepared-writeback+json";
}
