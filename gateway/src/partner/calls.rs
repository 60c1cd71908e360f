//! Makes one partner call: checks that it is allowed, stores its receipt, sends it and polls for the result.

use std::sync::Arc;

use codec::{
    Secret,
    a2a::{Message, Metadata, Part, Role},
};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use worker_proxy::engine::sql::{RunUuid, StoreError};

use super::{
    client::{PartnerEndpoint, RequestError},
    in_flight::{InFlightCalls, MAX_CALLS_IN_FLIGHT},
};
use crate::store::{
    CallOutcome, CallRejection, MAX_CALLS_PER_RUN, PartnerCall, Receipt, RunRecord, Store, hash_tool_call,
};
use crate::{
    digest,
    live_policy::LivePolicy,
    name::Name,
    outbound_connection::OutboundConnection,
    policy::ApprovalRequirement,
    release::{PARTNER_OPERATION, Release},
};

/// The metadata key for the number of agents between a message and the first caller.
pub(crate) const CALL_DEPTH_KEY: &str = "turnbridge/callDepth";

const UNKNOWN_OUTCOME_MESSAGE: &str = "The outcome of this call is unknown: the partner may have acted on it. Do not send it again; \
                              tell the user.";

/// The connections that a run may call.
pub(crate) fn list_allowed_connections<'a>(
    run: &RunRecord,
    release: &'a Release,
) -> impl Iterator<Item = &'a Name> + use<'a> {
    let is_allowed = run.origin.operations.contains(&PARTNER_OPERATION);
    release.connections.iter().filter(move |_| is_allowed)
}

/// Generates a token that starts with the run id, so that the store needs no index on tokens.
pub(crate) fn generate_broker_token(run: RunUuid) -> Secret {
    Secret::new(format!("{run}.{}", Secret::random().expose()))
}

pub(super) fn format_tool_name(connection: &Name) -> String {
    format!("call_{connection}")
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CallArguments {
    message: String,
    task_id: Option<String>,
}

/// Why a call was not made. The message is the tool result for the model.
#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
    #[error("{0}")]
    Rejected(String),
    #[error("The call was not made: the gateway could not record it.")]
    Store(#[from] StoreError),
}

fn reject_call(reason: &str) -> CallError {
    CallError::Rejected(format!("The call was not made: {reason}."))
}

pub(crate) struct PartnerService {
    pub(super) store: Arc<Store>,
    pub(super) policy: Arc<LivePolicy>,
    in_flight: InFlightCalls,
}

impl PartnerService {
    pub(crate) fn new(store: Arc<Store>, policy: Arc<LivePolicy>) -> Self {
        Self { store, policy, in_flight: InFlightCalls::default() }
    }

    /// The partners that the release, the caller's scope and the active policy all allow for `run`.
    pub(super) async fn list_partners(
        &self,
        run: &RunRecord,
    ) -> Result<Vec<(Name, Arc<OutboundConnection>)>, StoreError> {
        let (release, active_policy) = (self.store.get_release(&run.release_hash).await?, self.policy.get_active());
        let find_partner = |name: &Name| Some((name.clone(), active_policy.get_partner(&run.agent.tenant, name)?));
        Ok(list_allowed_connections(run, &release).filter_map(find_partner).collect())
    }

    pub(super) async fn call_partner(
        &self,
        run: &RunRecord,
        tool: &str,
        call_id: &str,
        arguments: &Value,
    ) -> Result<Receipt, CallError> {
        let permit = self.in_flight.acquire_permit(run.id, call_id);
        let permit = permit
            .ok_or_else(|| reject_call(&format!("this run already has {MAX_CALLS_IN_FLIGHT} calls in flight")))?;
        let _guard = permit.lock_call().await;
        let allowed_partner =
            self.list_partners(run).await?.into_iter().find(|(name, _)| format_tool_name(name) == tool);
        let (connection, partner) = allowed_partner.ok_or_else(|| reject_call("this run has no such tool"))?;
        if run.origin.call_depth >= self.policy.get_active().policy.max_call_depth {
            return Err(reject_call("too many agents are already calling one another; answer without the partner"));
        }
        let CallArguments { message, task_id } =
            CallArguments::deserialize(arguments).map_err(|error| reject_call(&error.to_string()))?;
        let task_id = task_id.filter(|id| !id.is_empty());
        let call = PartnerCall {
            run: run.id,
            call_id,
            request_hash: hash_tool_call(tool, arguments),
            message_hash: digest::hash_json(&json!([connection, message, task_id])),
            // The host requests the approval, but a compromised host may not wait for it.
            needs_approval: partner.settings.approval == ApprovalRequirement::Required,
        };
        if let Some(rejection) = self.store.find_call_rejection(&call).await? {
            return self.handle_rejection(&partner, &call, rejection).await;
        }
        let mut message = build_message(run, call_id, message);
        if let Some(task_id) = task_id {
            // A tenant's runs share one credential at the partner, so a run may continue only its own tasks.
            let earlier_receipt = self.store.find_receipt_by_task(run.id, &connection, &task_id).await?;
            let earlier_receipt = earlier_receipt
                .ok_or_else(|| reject_call("taskId is not from an earlier call of this run to this partner"))?;
            message.context_id = earlier_receipt.remote_context.unwrap_or_default();
            message.task_id =
                if earlier_receipt.outcome == CallOutcome::InputRequired { task_id } else { String::new() };
        }
        let endpoint = discover_endpoint(&partner, run.id, &connection).await;
        let endpoint = endpoint.ok_or_else(|| reject_call("the partner's card is unavailable or not trusted"))?;

        let mut receipt = Receipt {
            run: run.id,
            call_id: call_id.to_owned(),
            connection,
            card_hash: endpoint.card_hash.clone(),
            request_hash: call.request_hash.clone(),
            response_hash: None,
            remote_task: None,
            remote_context: None,
            started_at: Timestamp::now(),
            finished_at: None,
            outcome: CallOutcome::Unknown,
            result: UNKNOWN_OUTCOME_MESSAGE.into(),
        };
        if let Some(rejection) = self.store.insert_receipt(&call, &receipt).await? {
            return self.handle_rejection(&partner, &call, rejection).await;
        }
        let send_result = endpoint.send_message(message, &mut receipt).await;
        self.store_result(&endpoint, &mut receipt, send_result).await;
        if let Err(error) = self.cancel_tasks_if_run_aborted(run).await {
            tracing::warn!(run_id = %run.id, %error, "cannot tell whether the run ended during a call");
        }
        Ok(self.poll_pending_task(&endpoint, receipt).await)
    }

    /// Cancels the partner tasks of `run` if it was cancelled or failed during the send, when the new task's id was not
    /// yet stored.
    async fn cancel_tasks_if_run_aborted(&self, run: &RunRecord) -> Result<(), StoreError> {
        let has_ended_early = self.store.find_run(run.id).await?.is_some_and(|run| run.status.state.has_ended_early());
        if has_ended_early || self.store.has_cancellation(run.id).await? {
            self.cancel_tasks(run).await
        } else {
            Ok(())
        }
    }

    async fn handle_rejection(
        &self,
        partner: &OutboundConnection,
        call: &PartnerCall<'_>,
        rejection: CallRejection,
    ) -> Result<Receipt, CallError> {
        match rejection {
            CallRejection::Duplicate(earlier_receipt) if earlier_receipt.request_hash != call.request_hash => {
                Err(reject_call("its id belongs to another call"))
            }
            CallRejection::OutcomeUnknown(earlier_receipt) if earlier_receipt.remote_task.is_none() => {
                Err(reject_call("the same call was made before and may have taken effect; tell the user"))
            }
            CallRejection::Duplicate(earlier_receipt) | CallRejection::OutcomeUnknown(earlier_receipt) => {
                Ok(self.resume_polling(partner, *earlier_receipt).await)
            }
            CallRejection::NotApproved => Err(reject_call("nobody has approved it")),
            CallRejection::TooManyCalls => {
                Err(reject_call(&format!("this run has made its {MAX_CALLS_PER_RUN} calls to partners")))
            }
        }
    }

    /// Polls the task of an earlier call whose outcome is unknown. Polling has no side effects.
    async fn resume_polling(&self, partner: &OutboundConnection, receipt: Receipt) -> Receipt {
        if receipt.get_pending_task_id().is_some()
            && let Some(endpoint) = discover_endpoint(partner, receipt.run, &receipt.connection).await
        {
            return self.poll_pending_task(&endpoint, receipt).await;
        }
        receipt
    }

    /// Polls the pending task of `receipt`, if it has one, until it ends or requires input.
    async fn poll_pending_task(&self, endpoint: &PartnerEndpoint<'_>, mut receipt: Receipt) -> Receipt {
        if let Some(task) = receipt.get_pending_task_id().map(str::to_owned) {
            let poll_result = endpoint.poll_task(&task, &mut receipt).await;
            self.store_result(endpoint, &mut receipt, poll_result).await;
        }
        receipt
    }

    /// Applies `result` to `receipt`, and stores the receipt.
    pub(super) async fn store_result(
        &self,
        endpoint: &PartnerEndpoint<'_>,
        receipt: &mut Receipt,
        result: Result<(), RequestError>,
    ) {
        receipt.finished_at = (result.is_err() || receipt.get_pending_task_id().is_none()).then(Timestamp::now);
        match result {
            Ok(()) => {}
            Err(RequestError::Rejected(reason)) => {
                (receipt.outcome, receipt.result) = (CallOutcome::Failed, format!("The call failed: {reason}"))
            }
            Err(RequestError::OutcomeUnknown(error)) => {
                tracing::warn!(run_id = %receipt.run, call_id = receipt.call_id, "a partner call has no known outcome: {error:#}")
            }
        }
        receipt.result = endpoint.partner.redact_token(&receipt.result);
        if let Err(error) = self.store.update_receipt(receipt).await {
            tracing::warn!(run_id = %receipt.run, %error, "cannot complete a receipt; it stays unknown");
        }
    }
}

pub(super) async fn discover_endpoint<'a>(
    partner: &'a OutboundConnection,
    run: RunUuid,
    connection: &Name,
) -> Option<PartnerEndpoint<'a>> {
    let endpoint_result = partner.fetch_endpoint().await;
    endpoint_result
        .inspect_err(|error| tracing::warn!(run_id = %run, %connection, "the partner's card is unusable: {error:#}"))
        .ok()
}

fn build_message(run: &RunRecord, call_id: &str, text: String) -> Message {
    Message {
        // Derived from `call_id`, so that the partner can deduplicate too.
        message_id: format!("{}-{}", run.id, codec::TaskId::from_message_id(call_id)),
        role: Role::User,
        parts: vec![Part::text(text)],
        metadata: Some(Metadata::from_iter([(CALL_DEPTH_KEY.into(), (run.origin.call_depth + 1).into())])),
        ..Message::default()
    }
}
