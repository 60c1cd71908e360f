//! Callers' commands to an existing run: approvals, answers and cancellation.

use std::time::Duration;

use codec::a2a::{Content, ErrorKind, Message};
use serde_json::json;
use tokio::time::Instant;
use worker_proxy::engine::InputReply;
use worker_proxy::engine::sql::{
    CommandAction, CommandRecord, InputRequest, InputRequestKind, ReplyOutcome, RunState, RunUuid, Topic,
};

use super::access::AccessLevel;
use super::control::{RunControl, Submission};
use crate::{digest, error::ApiError, identity::Caller, name::AgentId, policy::APPROVE_SCOPE, store::RunRecord};

/// How long a request waits for the run's owner to apply its command. After that, the stored command stays queued.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

impl RunControl {
    pub(super) async fn submit_reply(
        &self,
        caller: &Caller,
        agent: &AgentId,
        submission: Submission,
    ) -> Result<(RunRecord, AccessLevel), ApiError> {
        let Submission { mut message, webhook, .. } = submission;
        let run = self.load_run(agent, &message.task_id).await?;
        let hash = digest::hash_json(&json!([caller.compute_storage_key(), message.message_id, message.parts]));
        let is_duplicate = self.store.find_reply_outcome(run.id, &hash).await?.is_some();
        // An approver whose decision ended the wait may still repeat it.
        let access_level = caller
            .get_access_level(&run)
            .or((is_duplicate && caller.scope.contains(APPROVE_SCOPE)).then_some(AccessLevel::Approver));
        let access_level = access_level.ok_or(ApiError::TaskNotFound)?;
        if !message.context_id.is_empty() && message.context_id != run.context_id {
            return Err(ApiError::invalid("message.contextId is not that of the task"));
        }
        if !is_duplicate {
            let request = find_addressed_request(&run, &message)?.clone();
            let reply = parse_reply(caller, &request, &message)?;
            if find_data_field(&message, "requestId").is_none() {
                self.reject_ambiguous_reply(caller, &run).await?;
            }
            if let (Some(webhook), AccessLevel::Owner) = (&webhook, access_level) {
                self.add_webhook(&run, webhook).await?;
            }
            message.context_id.clone_from(&run.context_id);
            let command = build_command(caller, CommandAction::Reply { request, reply, message: Box::new(message) });
            if !self.store.queue_command(run.id, &command, &hash).await?
                && self.store.find_reply_outcome(run.id, &hash).await?.is_none()
            {
                return Err(ApiError::new(ErrorKind::UnsupportedOperation, "another reply to this request came first"));
            }
        }
        let run = self.wait_for_command_outcome(run.id, Some(&hash)).await?;
        let reason = match self.store.find_reply_outcome(run.id, &hash).await? {
            Some(ReplyOutcome::TooLate) => "the reply came too late and had no effect: the request was no longer open",
            Some(ReplyOutcome::Open) if run.status.state.has_ended() => "the task ended before it confirmed the reply",
            _ => return Ok((run, access_level)),
        };
        Err(ApiError::new(ErrorKind::UnsupportedOperation, reason))
    }

    /// Rejects a reply without `requestId` if it may be meant for an earlier request that `caller` could reply to, and
    /// that has since expired or been resolved by another caller.
    async fn reject_ambiguous_reply(&self, caller: &Caller, run: &RunRecord) -> Result<(), ApiError> {
        let can_approve = caller.scope.contains(APPROVE_SCOPE);
        let request_count = run.progress.questions_asked + if can_approve { run.progress.approvals_asked } else { 0 };
        let own_replies = self.store.list_commands(run.id).await?.into_iter().filter(|(command, outcome)| {
            let is_counted =
                can_approve || matches!(command.action, CommandAction::Reply { reply: InputReply::Answer(_), .. });
            is_counted && command.by == json!(caller.identity) && *outcome == ReplyOutcome::Applied
        });
        if own_replies.count() + 1 >= request_count {
            return Ok(());
        }
        Err(ApiError::invalid(
            "another request was resolved by another caller or expired: get the task, and name the `requestId` in a data part",
        ))
    }

    pub(crate) async fn cancel_run(
        &self,
        caller: &Caller,
        agent: &AgentId,
        task_id: &str,
    ) -> Result<RunRecord, ApiError> {
        let mut run = self.find_own_run(caller, agent, task_id).await?;
        if !run.status.state.has_ended() {
            self.store.queue_command(run.id, &build_command(caller, CommandAction::Cancel), "").await?;
            run = self.wait_for_command_outcome(run.id, None).await?;
        }
        match run.status.state {
            RunState::Completed | RunState::Failed => {
                Err(ApiError::new(ErrorKind::TaskNotCancelable, "the task has already ended"))
            }
            _ => Ok(run),
        }
    }

    /// Waits until the run has ended, or the reply with this hash has an outcome.
    async fn wait_for_command_outcome(&self, id: RunUuid, reply_hash: Option<&str>) -> Result<RunRecord, ApiError> {
        let (mut log_subscription, deadline) = (self.store.subscribe(Topic::Log(id)), Instant::now() + COMMAND_TIMEOUT);
        loop {
            let has_outcome = match reply_hash {
                Some(hash) => self.store.find_reply_outcome(id, hash).await? != Some(ReplyOutcome::Open),
                None => false,
            };
            let run = self.store.find_run(id).await?.ok_or(ApiError::TaskNotFound)?;
            if has_outcome || run.status.state.has_ended() || Instant::now() >= deadline {
                return Ok(run);
            }
            log_subscription.wait_for_change().await;
        }
    }
}

fn build_command(caller: &Caller, action: CommandAction) -> CommandRecord {
    CommandRecord { by: json!(caller.identity), at: jiff::Timestamp::now(), action }
}

/// Returns the string field `name` of one of the data parts of `message`.
fn find_data_field<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    message.parts.iter().find_map(|part| match &part.content {
        Content::Data(data) => data.get(name)?.as_str(),
        _ => None,
    })
}

fn find_addressed_request<'a>(run: &'a RunRecord, message: &Message) -> Result<&'a InputRequest, ApiError> {
    let build_unsupported_error = |reason| ApiError::new(ErrorKind::UnsupportedOperation, reason);
    match (run.status.waiting_for.as_slice(), find_data_field(message, "requestId")) {
        ([], _) => Err(build_unsupported_error(
            "the task is not waiting for input; to follow it up, send its contextId without a taskId",
        )),
        (requests, Some(id)) => requests
            .iter()
            .find(|request| request.id == id)
            .ok_or_else(|| build_unsupported_error("the task is not waiting for that requestId")),
        ([only_request], None) => Ok(only_request),
        (_, None) => {
            Err(ApiError::invalid("the task has several open requests: name one as `requestId` in a data part"))
        }
    }
}

fn parse_reply(caller: &Caller, request: &InputRequest, message: &Message) -> Result<InputReply, ApiError> {
    let text = message.parts.iter().filter_map(|part| part.as_text()).collect::<Vec<_>>().join("\n\n");
    match request.kind {
        InputRequestKind::Question { .. } => match find_data_field(message, "answer").unwrap_or(&text) {
            answer if answer.trim().is_empty() => {
                Err(ApiError::invalid("answer with text, or with `answer` in a data part"))
            }
            answer => Ok(InputReply::Answer(answer.to_owned())),
        },
        InputRequestKind::Approval { .. } => {
            caller.require_scope(APPROVE_SCOPE)?;
            match find_data_field(message, "decision").unwrap_or(&text).trim().to_ascii_lowercase().as_str() {
                "approve" | "approved" | "yes" => Ok(InputReply::Approve),
                "deny" | "denied" | "no" => Ok(InputReply::Deny),
                _ => Err(ApiError::invalid("reply \"approve\" or \"deny\", as text or as `decision` in a data part")),
            }
        }
    }
}
