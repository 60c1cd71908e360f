//! Passes a turn's approval requests and questions to an [`Approver`], and sends its replies to the host.

use crate::approver::Approver;
use crate::error::{Error, ErrorKind};
use crate::run::Run;
use codec::Event;
use codec::control::DecisionReply;
use codec::event::{ApprovalRequired, QuestionAsked};
use std::collections::HashMap;
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;

/// Only a faulty or compromised host has more open requests than this. The excess is left to expire.
const MAX_OPEN_REQUESTS: usize = 256;

/// Calls the approver once for each request id.
pub(super) struct ApprovalDispatcher {
    run: Run,
    approver: Arc<dyn Approver>,
    tasks_by_request_id: HashMap<String, AbortOnDropHandle<()>>,
}

impl ApprovalDispatcher {
    pub(super) fn new(run: Run, approver: Arc<dyn Approver>) -> Self {
        Self { run, approver, tasks_by_request_id: HashMap::new() }
    }

    pub(super) fn handle_event(&mut self, event: &Event) {
        match event {
            Event::ApprovalRequired(request) => self.dispatch_approval(request.clone()),
            Event::QuestionAsked(question) => self.dispatch_question(question.clone()),
            Event::ApprovalResolved(resolved) => drop(self.tasks_by_request_id.remove(&resolved.request_id)),
            Event::QuestionAnswered(answered) => drop(self.tasks_by_request_id.remove(&answered.request_id)),
            _ => {}
        }
    }

    pub(super) fn dispatch_approval(&mut self, request: ApprovalRequired) {
        let (run, approver) = (self.run.clone(), self.approver.clone());
        self.spawn_task(request.request_id.clone(), async move {
            let decision = approver.decide(&request).await;
            send_until_delivered(|| run.decide(&request.request_id, decision)).await;
        });
    }

    pub(super) fn dispatch_question(&mut self, question: QuestionAsked) {
        let (run, approver) = (self.run.clone(), self.approver.clone());
        self.spawn_task(question.request_id.clone(), async move {
            let answer = approver.answer(&question).await;
            send_until_delivered(|| run.answer(&question.request_id, answer.clone())).await;
        });
    }

    fn spawn_task(&mut self, request_id: String, task: impl Future<Output = ()> + Send + 'static) {
        if self.tasks_by_request_id.len() < MAX_OPEN_REQUESTS {
            self.tasks_by_request_id.entry(request_id).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(task)));
        }
    }
}

/// Repeats `send` while the host is unreachable, so that a user's decision survives any outage that the turn does.
/// `send` has its own backoff, and dropping the turn aborts this.
async fn send_until_delivered<F: Future<Output = Result<DecisionReply, Error>>>(send: impl Fn() -> F) {
    while let Err(error) = send().await {
        tracing::warn!(%error, "could not deliver a decision");
        if error.kind != ErrorKind::Unreachable {
            break;
        }
    }
}
