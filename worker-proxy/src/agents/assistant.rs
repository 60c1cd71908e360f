//! The Operator Assistant: a chat whose only tools come from an MCP broker.

use std::sync::Arc;

use async_trait::async_trait;
use codec::{Binding, Event, Operation, Policy, Purpose, RunConfig, RunEvent, Secret, WorkspaceSpec};
use tokio_util::task::AbortOnDropHandle;

use crate::approver::Approver;
use crate::error::Error;
use crate::pool::Pool;
use crate::run::Run;
use crate::turn::{Outcome, RemoteAgentProxy, Turn, TurnRequest};

/// A source of tokens for the MCP broker. A [`Secret`] is a source of one constant token.
#[async_trait]
pub trait BrokerTokens: Send + Sync + 'static {
    /// Returns a currently valid token. Called at the start of the chat, and whenever the host requests a new token.
    async fn issue_token(&self) -> Result<Secret, Error>;
}

#[async_trait]
impl BrokerTokens for Secret {
    async fn issue_token(&self) -> Result<Secret, Error> {
        Ok(self.clone())
    }
}

/// One chat, on one pod. It has no workspace, and each tool that is not marked read-only waits for the approver.
#[derive(Clone)]
pub struct OperatorAssistant {
    proxy: RemoteAgentProxy,
    tokens: Arc<dyn BrokerTokens>,
}

impl OperatorAssistant {
    /// Claims a pod for `config.run_id`, or attaches to the pod that the run already has.
    pub async fn start(
        pool: &dyn Pool,
        config: RunConfig,
        tokens: Arc<dyn BrokerTokens>,
        approver: Arc<dyn Approver>,
    ) -> Result<Self, Error> {
        let mcp_operations = [Operation::AgentweaverRead, Operation::AgentweaverWrite];
        let binding =
            config.binding.clone().unwrap_or_else(|| Binding::new(&config.run_id, mcp_operations, Policy::default()));
        let config = RunConfig {
            purpose: Purpose::OperatorAssistant,
            workspace: WorkspaceSpec::Unspecified,
            binding: Some(binding),
            auto_approve_tools: false,
            mcp_broker_token: Some(tokens.issue_token().await?),
            ..config
        };
        let proxy = RemoteAgentProxy::new(&pool.acquire(config).await?).with_approver(approver);
        Ok(Self { proxy, tokens }.with_charter(include_str!("charters/operator.md")))
    }

    /// Replaces the instructions.
    #[must_use]
    pub fn with_charter(self, charter: impl Into<String>) -> Self {
        Self { proxy: self.proxy.with_prompt_context(charter), ..self }
    }

    /// Sends the chat's next message.
    pub async fn say(&self, message: impl Into<String>) -> Result<AssistantReply, Error> {
        self.turn(TurnRequest::revision(message)).await
    }

    /// Sends any request, such as one with the history of a chat that has moved to a new pod.
    pub async fn turn(&self, request: TurnRequest) -> Result<AssistantReply, Error> {
        Ok(AssistantReply { turn: self.proxy.turn(request).await?, assistant: self.clone(), token_renewal_task: None })
    }

    /// The run that holds the pod. Release it when the chat is over.
    pub fn run(&self) -> &Run {
        self.proxy.run()
    }

    async fn renew_token(self) {
        let renewal = async { self.run().renew_mcp_token(self.tokens.issue_token().await?).await };
        if let Err(error) = renewal.await {
            tracing::warn!(run_id = %self.run().id(), %error, "could not renew the MCP broker token");
        }
    }
}

/// The assistant's turn. Reading it also answers the host's requests for a new broker token.
#[must_use = "a turn that nobody reads is cancelled after five minutes"]
pub struct AssistantReply {
    turn: Turn,
    assistant: OperatorAssistant,
    token_renewal_task: Option<AbortOnDropHandle<()>>,
}

impl AssistantReply {
    /// Returns the next event. This method is cancellation-safe.
    pub async fn next(&mut self) -> Option<Result<RunEvent, Error>> {
        let next_event = self.turn.next().await;
        if let Some(Ok(RunEvent { event: Event::McpTokenRefreshRequired(_), .. })) = &next_event {
            self.token_renewal_task = Some(AbortOnDropHandle::new(tokio::spawn(self.assistant.clone().renew_token())));
        }
        next_event
    }

    /// The underlying turn, to cancel it or to store its handle.
    pub fn turn(&self) -> &Turn {
        &self.turn
    }

    /// Consumes the remaining events, and returns the turn's result.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        while self.next().await.is_some() {}
        self.turn.finish().await
    }
}
