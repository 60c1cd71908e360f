//! A run: one configured host, held until it is released.

use crate::approver::Decision;
use crate::client::HostClient;
use crate::error::Error;
use async_trait::async_trait;
use codec::a2a::AgentCard;
use codec::control::{AnswerRequest, DecisionReply, DecisionRequest, McpTokenRenewal, PendingRequests};
use codec::{CopilotCredential, ErrorCode, RunId, Secret, TaskId, TurnCommand, route};
use serde::de::IgnoredAny;
use std::sync::Arc;

/// A pool's exclusive use of a host. Dropping it leaves the host running, for another worker or the pool manager.
#[async_trait]
pub trait Claim: Send + Sync + 'static {
    /// Destroys the host, unless another worker has taken the run over. It is idempotent.
    async fn release(&self) -> Result<(), Error>;

    /// Resolves once the pool knows that the host is gone, which stops a turn's reconnection attempts.
    async fn wait_until_lost(&self) -> Error {
        std::future::pending().await
    }
}

/// A configured host. Clones share it, and dropping the last clone leaves the host running.
#[derive(Clone)]
pub struct Run(Arc<RunInner>);

struct RunInner {
    id: RunId,
    host: HostClient,
    claim: Box<dyn Claim>,
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Run").field("id", self.id()).field("pod_uid", &self.pod_uid()).finish()
    }
}

impl Run {
    /// Creates a run on a configured `host`. [`crate::Pool`] implementations call this.
    pub fn new(id: RunId, host: HostClient, claim: impl Claim) -> Self {
        Self(Arc::new(RunInner { id, host, claim: Box::new(claim) }))
    }

    /// The run's id.
    pub fn id(&self) -> &RunId {
        &self.0.id
    }

    /// The UID of the run's pod, or the host's URL if it is not in a pod.
    pub fn pod_uid(&self) -> &str {
        self.0.host.pod_uid()
    }

    /// Destroys the host, with the credentials that it holds and any turn that is still running.
    pub async fn release(self) -> Result<(), Error> {
        self.0.claim.release().await
    }

    /// Awaits `work` and then releases the run, also if `work` fails. An error of `work` takes precedence over an
    /// error of the release.
    ///
    /// Dropping this future before `work` has ended, as a worker does at shutdown, releases nothing: another worker
    /// can attach to the run.
    pub async fn release_after<T, E: From<Error>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let result = work.await;
        let release_result = self.0.claim.release().await;
        let value = result?;
        release_result?;
        Ok(value)
    }

    /// Cancels the turn `message_id`, or prevents its start. A turn that has ended is left as it is.
    pub async fn cancel(&self, message_id: &str) -> Result<(), Error> {
        let path = format!("{}/tasks/{}:cancel", route::A2A, TaskId::from_message_id(message_id));
        match self.host().post(&path, &serde_json::Map::new()).await {
            Err(error) if error.code != ErrorCode::TaskNotCancelable => Err(error),
            Ok(IgnoredAny) | Err(_) => Ok(()),
        }
    }

    /// Decides a `tool.approval_required`. The first decision is final, and the reply holds it.
    pub async fn decide(&self, request_id: &str, decision: Decision) -> Result<DecisionReply, Error> {
        let (path, scope) = match decision {
            Decision::Approve(scope) => (route::TOOL_APPROVALS, scope),
            Decision::Deny => (route::TOOL_DENIALS, Default::default()),
        };
        self.host().post(path, &DecisionRequest { request_id: request_id.into(), scope, ..Default::default() }).await
    }

    /// Answers an `agent.question_asked`. `None` tells the agent that no user is available.
    pub async fn answer(&self, request_id: &str, answer: Option<String>) -> Result<DecisionReply, Error> {
        self.host().post(route::QUESTION_ANSWERS, &AnswerRequest { request_id: request_id.into(), answer }).await
    }

    /// The approval requests and questions that the turn `message_id` is waiting for.
    pub async fn get_pending_requests(&self, message_id: &str) -> Result<PendingRequests, Error> {
        self.host().get(&format!("{}?taskId={}", route::PENDING_REQUESTS, TaskId::from_message_id(message_id))).await
    }

    /// Whether the host runs [`TurnRequest::command`](crate::TurnRequest::command) turns, according to its agent card.
    pub async fn supports_command_turns(&self) -> Result<bool, Error> {
        let card: AgentCard = self.host().get(&format!("{}/card", route::A2A)).await?;
        Ok(card.skills.iter().any(|skill| skill.id == TurnCommand::SKILL_ID))
    }

    /// Replaces the MCP broker token, even during a turn.
    pub async fn renew_mcp_token(&self, mcp_broker_token: Secret) -> Result<(), Error> {
        self.host().post(route::MCP_TOKEN, &McpTokenRenewal { mcp_broker_token }).await
    }

    /// Replaces the Copilot credential, even during a turn.
    pub async fn renew_copilot_credential(&self, credential: &CopilotCredential) -> Result<(), Error> {
        self.host().post(route::COPILOT_CREDENTIAL, credential).await
    }

    pub(crate) fn host(&self) -> &HostClient {
        &self.0.host
    }

    pub(crate) async fn wait_until_lost(&self) -> Error {
        self.0.claim.wait_until_lost().await
    }
}
