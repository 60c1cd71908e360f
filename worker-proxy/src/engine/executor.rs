//! The interface through which the driver controls one turn, and its implementation for agent hosts.

use async_trait::async_trait;
use codec::a2a::Artifact;
use codec::control::DecisionState;
use codec::{ErrorCode, RunEvent};
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::store::InputReply;
use crate::approver::Decision;
use crate::error::Error;
use crate::repository::RunBranch;
use crate::run::Run;
use crate::turn::{Outcome, RemoteAgentProxy, Turn, TurnRequest, WorkflowAgent};

/// Executes one turn. Dropping it leaves the turn running.
#[async_trait]
pub trait TurnExecutor: Send + Sync {
    /// Streams the turn up to [`TurnUpdate::End`], and starts it unless it has been started before. With
    /// `resume_after`, the stream begins after the event with that sequence number.
    fn stream_updates(&self, resume_after: Option<u64>) -> BoxStream<'_, TurnUpdate>;

    /// Resolves the request `request_id`. Idempotent. The error is permanent if the request was resolved differently.
    async fn send_reply(&self, request_id: &str, reply: &InputReply) -> Result<(), Error>;

    /// Stops the turn, or prevents its start.
    async fn cancel_turn(&self) -> Result<(), Error>;

    /// Returns the branch that receives the turn's changes, and the run that holds them.
    fn get_write_back_target(&self) -> Option<(&RunBranch, &Run)> {
        None
    }
}

/// An item of [`TurnExecutor::stream_updates`].
#[derive(Debug)]
pub enum TurnUpdate {
    /// The next event.
    Event(RunEvent),
    /// An A2A artifact other than the answer text.
    Artifact(Box<Artifact>),
    /// The turn's result. It is the last item.
    End(Box<Result<Outcome, Error>>),
}

/// A turn on an agent host.
pub struct HostTurn {
    agent: RemoteAgentProxy,
    request: TurnRequest,
    branch: Option<RunBranch>,
}

impl HostTurn {
    /// Creates the turn in which `agent` handles `request`.
    pub fn new(agent: RemoteAgentProxy, request: TurnRequest) -> Self {
        Self { agent, request, branch: None }
    }

    /// Writes the turn's changes back to `branch`, however the turn ends.
    #[must_use]
    pub fn with_write_back(self, branch: Option<&RunBranch>) -> Self {
        Self { branch: branch.cloned(), ..self }
    }

    async fn open_turn(&self, resume_after: Option<u64>) -> Result<Box<Turn>, Error> {
        if let Some(sequence) = resume_after {
            match self.agent.resume(&self.agent.handle(&self.request), sequence).await {
                // The earlier owner stopped before its request reached the host.
                Err(error) if error.code == ErrorCode::TaskNotFound && sequence == 0 => {}
                resume_result => return resume_result.map(Box::new),
            }
        }
        self.agent.turn(self.request.clone()).await.map(Box::new)
    }
}

#[async_trait]
impl TurnExecutor for HostTurn {
    fn stream_updates(&self, resume_after: Option<u64>) -> BoxStream<'_, TurnUpdate> {
        let read_update = |state: Option<Result<Box<Turn>, Error>>| async move {
            let result = match state? {
                Ok(mut turn) => match Turn::next(&mut turn).await {
                    Some(Ok(event)) => return Some((TurnUpdate::Event(event), Some(Ok(turn)))),
                    Some(Err(_)) | None => Box::pin(turn.finish()).await,
                },
                Err(error) => Err(error),
            };
            Some((TurnUpdate::End(Box::new(result)), None))
        };
        stream::once(self.open_turn(resume_after)).flat_map(move |turn| stream::unfold(Some(turn), read_update)).boxed()
    }

    async fn send_reply(&self, request_id: &str, reply: &InputReply) -> Result<(), Error> {
        let run = self.agent.run();
        let (response, expected_state) = match reply {
            InputReply::Approve => (run.decide(request_id, Decision::APPROVE).await?, DecisionState::Approved),
            InputReply::Deny => (run.decide(request_id, Decision::Deny).await?, DecisionState::Denied),
            InputReply::Answer(text) => (run.answer(request_id, Some(text.clone())).await?, DecisionState::Answered),
        };
        // `response.applied` is false when a new owner repeats a reply that did arrive, so `state` is checked.
        if response.state == expected_state {
            Ok(())
        } else {
            Err(Error::permanent(ErrorCode::ReplyTooLate, format!("the request's state is {:?}", response.state)))
        }
    }

    async fn cancel_turn(&self) -> Result<(), Error> {
        self.agent.run().cancel(self.request.message_id()).await
    }

    fn get_write_back_target(&self) -> Option<(&RunBranch, &Run)> {
        self.branch.as_ref().map(|branch| (branch, self.agent.run()))
    }
}
