//! The trait that decides approval requests and answers questions during a turn.

use async_trait::async_trait;
use codec::control::ApprovalScope;
use codec::event::{ApprovalRequired, QuestionAsked};

/// The answer to a `tool.approval_required`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// The call runs. A scope wider than `Once` also approves later calls.
    Approve(ApprovalScope),
    /// The call does not run, and the model is told that it was denied.
    Deny,
}

impl Decision {
    /// Approves only this call.
    pub const APPROVE: Self = Self::Approve(ApprovalScope::Once);
}

/// Decides approval requests and answers the agent's questions.
///
/// Each call runs in its own task while events continue to arrive, and is dropped if its request expires, is
/// resolved elsewhere, or the [`crate::Turn`] is dropped. A [`Decision`] is an approver that always returns itself.
#[async_trait]
pub trait Approver: Send + Sync + 'static {
    /// Whether the call may run.
    async fn decide(&self, request: &ApprovalRequired) -> Decision;

    /// The answer, or `None` to let the agent continue without one.
    async fn answer(&self, _question: &QuestionAsked) -> Option<String> {
        None
    }
}

#[async_trait]
impl Approver for Decision {
    async fn decide(&self, _: &ApprovalRequired) -> Decision {
        *self
    }
}
