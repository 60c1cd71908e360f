//! The state of a run's approval requests and questions, and the grants that approve later calls.

use std::num::NonZeroUsize;

use codec::Event;
use codec::control::{ApprovalScope, DecisionReply, DecisionRequest, DecisionState, PendingRequests};
use jiff::Timestamp;
use lru::LruCache;
use tokio::sync::oneshot;

use super::target::ApprovalTarget;

/// How many resolved requests are retained, so that a repeated decision gets the same reply.
const MAX_RESOLVED_REQUESTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(super) enum RequestKind {
    Approval { tool_name: String, target: ApprovalTarget },
    Question,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Resolution {
    Approved,
    Denied,
    Answered(Option<String>),
    Expired,
}

pub(super) struct PendingRequest {
    pub(super) id: String,
    pub(super) task_id: String,
    pub(super) kind: RequestKind,
    /// The redacted event that announced the request.
    pub(super) event: Event,
    pub(super) sender: oneshot::Sender<Resolution>,
}

impl PendingRequest {
    fn build_reply(&self) -> DecisionReply {
        let mut reply = build_empty_reply(DecisionState::Pending);
        if let Event::ApprovalRequired(request) = &self.event {
            (reply.tool_name, reply.url) = (Some(request.tool_name.clone()), request.url.clone());
        }
        reply
    }
}

/// An approval whose scope also covers later calls.
struct ScopeGrant {
    request_id: String,
    tool_name: String,
    /// `None` covers every call of the tool.
    target: Option<ApprovalTarget>,
    id: Option<String>,
    state: GrantState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GrantState {
    Provisional { expires_at: Timestamp },
    Final,
    RolledBack,
}

impl GrantState {
    fn is_active(self) -> bool {
        match self {
            Self::Provisional { expires_at } => Timestamp::now() < expires_at,
            Self::Final => true,
            Self::RolledBack => false,
        }
    }
}

pub(super) struct ApprovalStore {
    /// In order of creation.
    pending_requests: Vec<PendingRequest>,
    /// The reply to a repeated decision, by request id.
    resolved_replies: LruCache<String, DecisionReply>,
    grants: Vec<ScopeGrant>,
}

impl ApprovalStore {
    pub(super) fn new() -> Self {
        Self {
            pending_requests: Vec::new(),
            resolved_replies: LruCache::sparse(MAX_RESOLVED_REQUESTS),
            grants: Vec::new(),
        }
    }

    pub(super) fn insert_request(&mut self, request: PendingRequest) {
        self.pending_requests.push(request);
    }

    pub(super) fn get_request_state(&self, request_id: &str) -> DecisionReply {
        let pending_reply =
            self.pending_requests.iter().find(|request| request.id == request_id).map(PendingRequest::build_reply);
        let reply = pending_reply.or_else(|| self.resolved_replies.peek(request_id).cloned());
        reply.unwrap_or_else(|| build_empty_reply(DecisionState::Unknown))
    }

    /// Lists the pending requests of the turn `task_id`, or of every turn if it is `None`.
    pub(super) fn list_pending_requests(&self, task_id: Option<&str>) -> PendingRequests {
        let mut requests = PendingRequests::default();
        for request in
            self.pending_requests.iter().filter(|request| task_id.is_none_or(|task_id| task_id == request.task_id))
        {
            match &request.event {
                Event::ApprovalRequired(approval) => requests.approvals.push(approval.clone()),
                Event::QuestionAsked(question) => requests.questions.push(question.clone()),
                _ => {}
            }
        }
        requests
    }

    /// Applies the first `resolution` of a request. For a later one, only returns the request's state.
    pub(super) fn resolve_request(&mut self, request_id: &str, resolution: Resolution) -> DecisionReply {
        self.apply_resolution(request_id, resolution).0
    }

    /// Also returns the request's kind, if `resolution` was applied.
    fn apply_resolution(&mut self, request_id: &str, resolution: Resolution) -> (DecisionReply, Option<RequestKind>) {
        let Some(index) = self.pending_requests.iter().position(|request| request.id == request_id) else {
            return (self.get_request_state(request_id), None);
        };
        let state = match (&self.pending_requests[index].kind, &resolution) {
            (RequestKind::Approval { .. }, Resolution::Approved) => DecisionState::Approved,
            (RequestKind::Approval { .. }, Resolution::Denied) => DecisionState::Denied,
            (RequestKind::Question, Resolution::Answered(_)) => DecisionState::Answered,
            (_, Resolution::Expired) => DecisionState::Expired,
            _ => return (build_empty_reply(DecisionState::Unknown), None),
        };
        let request = self.pending_requests.remove(index);
        let reply = DecisionReply { resolved: true, state, ..request.build_reply() };
        let _ = request.sender.send(resolution);
        self.resolved_replies.put(request.id, reply.clone());
        (DecisionReply { applied: true, ..reply }, Some(request.kind))
    }

    /// Approves a call, and stores a grant if `decision.scope` is wider than `once`.
    pub(super) fn approve_request(&mut self, decision: DecisionRequest) -> DecisionReply {
        let DecisionRequest { request_id, scope, scope_grant_id, scope_expires_at, .. } = decision;
        let state = match (&scope_grant_id, scope_expires_at) {
            (None, None) => GrantState::Final,
            (_, expires_at) => GrantState::Provisional { expires_at: expires_at.unwrap_or(Timestamp::MAX) },
        };
        if !state.is_active() {
            return self.resolve_request(&request_id, Resolution::Denied);
        }
        let (mut reply, kind) = self.apply_resolution(&request_id, Resolution::Approved);
        if let Some(RequestKind::Approval { tool_name, target }) = kind.filter(|_| scope != ApprovalScope::Once) {
            reply.scope_grant_id.clone_from(&scope_grant_id);
            self.resolved_replies.put(request_id.clone(), DecisionReply { applied: false, ..reply.clone() });
            let target = (scope == ApprovalScope::Run).then_some(target);
            self.grants.push(ScopeGrant { request_id, tool_name, target, id: scope_grant_id, state });
        }
        reply
    }

    pub(super) fn has_active_grant(&self, tool_name: &str, target: &ApprovalTarget) -> bool {
        self.grants.iter().any(|grant| {
            grant.tool_name == tool_name
                && grant.target.as_ref().is_none_or(|granted_target| granted_target == target)
                && grant.state.is_active()
        })
    }

    /// Moves a provisional grant to `new_state`. Returns whether the grant exists and is now in that state.
    pub(super) fn set_grant_state(&mut self, request_id: &str, grant_id: &str, new_state: GrantState) -> bool {
        let is_match =
            |grant: &&mut ScopeGrant| grant.request_id == request_id && grant.id.as_deref() == Some(grant_id);
        let Some(grant) = self.grants.iter_mut().find(is_match) else { return false };
        if matches!(grant.state, GrantState::Provisional { .. }) {
            grant.state = if grant.state.is_active() { new_state } else { GrantState::RolledBack };
        }
        grant.state == new_state
    }
}

fn build_empty_reply(state: DecisionState) -> DecisionReply {
    DecisionReply { resolved: false, applied: false, state, tool_name: None, url: None, scope_grant_id: None }
}
