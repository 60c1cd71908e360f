//! Emits approval requests and questions, waits for the worker's response, and expires them on timeout.

use std::time::Duration;

use codec::event::{
    ApprovalPending, ApprovalRequired, ApprovalResolved, AutoApproved, QuestionAnswered, QuestionAsked,
};
use codec::{Event, RunConfig, RunId};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::store::{ApprovalStore, PendingRequest, RequestKind, Resolution};
use super::target::ApprovalTarget;
use crate::callbacks::CallbackClient;
use crate::events::{EventSink, run_with_heartbeats};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const DISPLAY_ID_LENGTH: usize = 8;

/// Why a gated call may not run. The model receives the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApprovalError {
    #[error("approval was refused")]
    Denied,
    #[error("the approval request expired, because nobody approved it in time")]
    Expired,
}

/// The approvals and questions of one run.
pub(crate) struct ApprovalGate {
    pub(super) run_id: RunId,
    pub(super) store: Mutex<ApprovalStore>,
    auto_approve: bool,
    callbacks: Option<CallbackClient>,
    approval_timeout: Duration,
    question_timeout: Duration,
}

impl ApprovalGate {
    pub(crate) fn new(
        config: &RunConfig,
        callbacks: Option<CallbackClient>,
        approval_timeout: Duration,
        question_timeout: Duration,
    ) -> Self {
        Self {
            run_id: config.run_id.clone(),
            store: Mutex::new(ApprovalStore::new()),
            auto_approve: config.auto_approve_tools,
            callbacks,
            approval_timeout,
            question_timeout,
        }
    }

    /// Waits until the call to `tool_name` is approved or denied, or until `approval_timeout` expires the request.
    pub(crate) async fn request_approval(
        &self,
        tool_name: &str,
        target: ApprovalTarget,
        arguments: &Value,
        events: &EventSink,
    ) -> Result<(), ApprovalError> {
        let (request_id, tool_name) = (generate_request_id(), tool_name.to_owned());
        let (url, command, message) = match &target {
            ApprovalTarget::Url(url) => (Some(url.clone()), None, format!("Allow the agent to fetch {url}?")),
            ApprovalTarget::Command(command) => {
                (None, Some(command.clone()), format!("Allow the agent to run `{command}`?"))
            }
            ApprovalTarget::Arguments(_) => (None, None, format!("Allow the agent to call {tool_name}?")),
        };
        if self.is_preapproved(&tool_name, &target).await {
            events.emit(AutoApproved { request_id, tool_name, url }).await;
            return Ok(());
        }
        let display_id = request_id[..DISPLAY_ID_LENGTH].to_owned();
        let heartbeat = ApprovalPending {
            request_id: request_id.clone(),
            display_id: display_id.clone(),
            tool_name: tool_name.clone(),
        };
        let request = ApprovalRequired {
            request_id: request_id.clone(),
            display_id,
            tool_name: tool_name.clone(),
            url,
            intention: command.as_ref().and(arguments["description"].as_str()).map(str::to_owned),
            command,
            arguments: Some(arguments.into()),
            message,
        };
        let kind = RequestKind::Approval { tool_name, target };
        let resolution =
            self.wait_for_resolution_or_expiry(&request_id, kind, request.into(), self.approval_timeout, events);
        let resolution = run_with_heartbeats(resolution, events, HEARTBEAT_INTERVAL, |_| heartbeat.clone()).await;
        let (approved, expired) = (resolution == Resolution::Approved, resolution == Resolution::Expired);
        events.emit(ApprovalResolved { request_id, run_id: self.run_id.to_string(), approved, expired }).await;
        match resolution {
            Resolution::Approved => Ok(()),
            Resolution::Expired => Err(ApprovalError::Expired),
            Resolution::Denied | Resolution::Answered(_) => Err(ApprovalError::Denied),
        }
    }

    async fn is_preapproved(&self, tool_name: &str, target: &ApprovalTarget) -> bool {
        if self.store.lock().has_active_grant(tool_name, target) {
            return true;
        }
        match (target, &self.callbacks) {
            (ApprovalTarget::Command(_), _) => false,
            (_, Some(callbacks)) if !self.auto_approve => callbacks.is_tool_auto_approved(tool_name).await,
            _ => self.auto_approve,
        }
    }

    /// Returns the answer, or `None` if the worker has none or `question_timeout` expires.
    pub(crate) async fn ask_question(&self, question: &str, events: &EventSink) -> Option<String> {
        let request_id = generate_request_id();
        let request = QuestionAsked { request_id: request_id.clone(), question: question.to_owned() }.into();
        let resolution = self
            .wait_for_resolution_or_expiry(&request_id, RequestKind::Question, request, self.question_timeout, events)
            .await;
        let timed_out = resolution == Resolution::Expired;
        let answer = if let Resolution::Answered(answer) = resolution { answer } else { None };
        events.emit(QuestionAnswered { request_id, answer: answer.clone().unwrap_or_default(), timed_out }).await;
        answer
    }

    /// Emits `request` and waits for the worker's response. The approval or question expires after `timeout`.
    async fn wait_for_resolution_or_expiry(
        &self,
        request_id: &str,
        kind: RequestKind,
        request: Event,
        timeout: Duration,
        events: &EventSink,
    ) -> Resolution {
        let _idle_timeout_guard = events.suspend_idle_timeout();
        let (sender, mut receiver) = oneshot::channel();
        // The request is stored before it is emitted, so that an immediate decision finds it.
        self.store.lock().insert_request(PendingRequest {
            id: request_id.to_owned(),
            task_id: events.get_task_id().to_owned(),
            kind,
            event: redact_request(&request, events),
            sender,
        });
        let expiry_guard = ApprovalExpiryGuard { store: &self.store, request_id };
        events.emit(request).await;
        if let Ok(Ok(resolution)) = tokio::time::timeout(timeout, &mut receiver).await {
            return resolution;
        }
        // A decision that arrives between the timeout and this drop was reported as applied, so it takes precedence.
        drop(expiry_guard);
        receiver.try_recv().unwrap_or(Resolution::Expired)
    }
}

/// Expires an approval request or question that is still pending on drop: after its timeout, or when its turn ends.
struct ApprovalExpiryGuard<'a> {
    store: &'a Mutex<ApprovalStore>,
    request_id: &'a str,
}

impl Drop for ApprovalExpiryGuard<'_> {
    fn drop(&mut self) {
        self.store.lock().resolve_request(self.request_id, Resolution::Expired);
    }
}

/// Returns `request` as the worker receives it. Redaction yields an untyped event, which is decoded again.
fn redact_request(request: &Event, events: &EventSink) -> Event {
    let redacted_event = events.get_redactor().redact_event(request.clone());
    Event::from_payload(request.kind(), serde_json::json!(redacted_event)).unwrap_or(redacted_event)
}

fn generate_request_id() -> String {
    Uuid::new_v4().simple().to_string()
}
