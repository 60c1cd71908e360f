//! Handles a caller's message: starts a run, or passes a reply on to one.

use std::time::Duration;

use codec::a2a::{self, Message};
use serde_json::json;
use telemetry::TraceParent;
use worker_proxy::engine::sql::{
    LogFollower, RunEntry, RunHead, RunProgress, RunState, RunStatus, RunUuid, SequencedEntry,
};

use super::access::AccessLevel;
use super::control::{RunControl, Submission};
use crate::catalog::PublishedRelease;
use crate::error::ApiError;
use crate::identity::Caller;
use crate::name::AgentId;
use crate::partner::CALL_DEPTH_KEY;
use crate::policy::SUBMIT_SCOPE;
use crate::store::{AdmissionResult, OriginKind, RunOrigin, RunRecord};
use crate::{digest, message};

impl RunControl {
    /// Starts a run, or replies to the one that the message names. Returns the run in its new state.
    pub(crate) async fn submit_message(
        &self,
        caller: &Caller,
        agent: &AgentId,
        submission: Submission,
    ) -> Result<(RunRecord, AccessLevel), ApiError> {
        message::validate_envelope(&submission.message)?;
        if submission.message.task_id.is_empty() {
            Ok((self.start_run(caller, agent, submission).await?, AccessLevel::Owner))
        } else {
            self.submit_reply(caller, agent, submission).await
        }
    }

    async fn start_run(&self, caller: &Caller, agent: &AgentId, submission: Submission) -> Result<RunRecord, ApiError> {
        caller.require_scope(SUBMIT_SCOPE)?;
        if caller.tenant != agent.tenant {
            return Err(ApiError::NotFound);
        }
        let Submission { mut message, accepted_output_modes, webhook } = submission;
        let message_hash = digest::hash_json(&json!([message.context_id, message.parts]));
        // A duplicate is answered even if the release has changed or been withdrawn since.
        if let Some(original_run) =
            self.store.find_run_by_message(&caller.compute_storage_key(), &agent.name, &message.message_id).await?
        {
            return check_duplicate(original_run, &message_hash);
        }
        let published_release = self.catalog.get(agent).ok_or(ApiError::NotFound)?;
        message::validate_parts(&message, &published_release.release.get_input_modes())?;
        message::validate_output_modes(&accepted_output_modes, &published_release.release.get_output_modes())?;

        let run = build_run_record(caller, &published_release, &message, message_hash, self.read_call_depth(&message)?);
        (message.task_id, message.context_id) = (run.id.to_string(), run.context_id.clone());
        let first_entries = [
            SequencedEntry { seq: 1, entry: RunEntry::Message(Box::new(message)) },
            SequencedEntry { seq: run.last_seq, entry: RunEntry::Status(run.status.clone()) },
        ];
        // Acquired before the insert, so that the adoption loop does not take the new run for an orphan.
        let permit = self.supervisor.acquire_permit(run.id);
        let limits = self.policy.get_active().policy.get_limits(&agent.tenant);
        match self.store.admit_run(&run, &first_entries, webhook.as_ref(), limits).await? {
            AdmissionResult::Admitted => {
                tracing::info!(run_id = %run.id, %agent, workload = caller.identity.workload, "run accepted");
                permit.into_iter().for_each(|permit| permit.spawn_driver(run.clone()));
                Ok(run)
            }
            AdmissionResult::Duplicate(original_run) => check_duplicate(*original_run, &run.message_hash),
            AdmissionResult::TooManyRuns => Err(ApiError::LimitExceeded {
                limit: format!("{} runs at once", limits.concurrent_runs),
                retry_after: Duration::from_secs(1),
            }),
            AdmissionResult::RateLimited { retry_after } => {
                Err(ApiError::LimitExceeded { limit: format!("{} runs a minute", limits.runs_per_minute), retry_after })
            }
        }
    }

    /// Waits until `run` has ended or needs input, and returns it in that state.
    pub(crate) async fn wait_until_idle(&self, mut run: RunRecord) -> Result<RunRecord, ApiError> {
        let mut log_follower = LogFollower::new(&self.store, run.id, run.last_seq);
        while matches!(run.status.state, RunState::Accepted | RunState::Running) {
            let entries = log_follower.read_entries(&self.store).await?;
            if entries.iter().any(|sequenced_entry| matches!(sequenced_entry.entry, RunEntry::Status(_))) {
                run = self.store.find_run(run.id).await?.ok_or(ApiError::TaskNotFound)?;
            }
        }
        Ok(run)
    }

    fn read_call_depth(&self, message: &Message) -> Result<u32, ApiError> {
        let Some(value) = message.metadata.as_ref().and_then(|metadata| metadata.get(CALL_DEPTH_KEY)) else {
            return Ok(0);
        };
        let depth = codec::protojson::deserialize_integer(value)
            .map_err(|error| ApiError::invalid(format!("{CALL_DEPTH_KEY}: {error}")))?;
        match self.policy.get_active().policy.max_call_depth {
            limit if depth > limit => {
                Err(ApiError::invalid(format!("this call is {depth} agents deep, and the limit is {limit}")))
            }
            _ => Ok(depth),
        }
    }
}

fn build_run_record(
    caller: &Caller,
    published_release: &PublishedRelease,
    message: &Message,
    message_hash: String,
    call_depth: u32,
) -> RunRecord {
    let status = RunStatus::new(RunState::Accepted, 2);
    let granted_operations =
        published_release.release.operations.iter().filter(|operation| caller.scope.contains(operation.as_str()));
    RunRecord {
        agent: published_release.release.get_agent_id(),
        caller: caller.compute_storage_key(),
        context_id: if message.context_id.is_empty() {
            uuid::Uuid::new_v4().to_string()
        } else {
            message.context_id.clone()
        },
        message_id: message.message_id.clone(),
        message_hash,
        release_hash: published_release.hash.clone(),
        origin: RunOrigin {
            kind: OriginKind::ExternalCaller,
            identity: caller.identity.clone(),
            scope: caller.scope.clone(),
            operations: granted_operations.copied().collect(),
            call_depth,
            traceparent: TraceParent::current().to_header_value(),
        },
        head: RunHead {
            id: RunUuid::generate(),
            progress: RunProgress::default(),
            last_seq: status.seq,
            epoch: 1,
            status,
        },
    }
}

fn check_duplicate(original_run: RunRecord, message_hash: &str) -> Result<RunRecord, ApiError> {
    if original_run.message_hash == message_hash {
        return Ok(original_run);
    }
    let reason =
        format!("this messageId started task {} with other content; give each message its own", original_run.id);
    Err(a2a::Error::custom(409, "MESSAGE_ID_REUSED", reason).into())
}
