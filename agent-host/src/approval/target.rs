//! The subject of an approval request.

use serde_json::Value;

/// What the user is asked to approve. An approval with the scope `run` covers later calls with an equal target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ApprovalTarget {
    /// Fetching this URL.
    Url(String),
    /// Running this command. Neither `autoApproveTools` nor the policy callback covers it.
    Command(String),
    /// A call with these arguments.
    Arguments(Value),
}
