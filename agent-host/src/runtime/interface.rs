//! The traits that a runtime implements.

use async_trait::async_trait;
use codec::event::Usage;
use codec::{CopilotCredential, ErrorCode, Failure, HistoryEntry};

use crate::events::EventSink;
use crate::tools::TurnTools;

/// One run's connection to its model.
pub trait Runtime: Send + Sync {
    /// Creates a conversation that begins with `history`.
    fn create_conversation(&self, history: Vec<HistoryEntry>) -> Box<dyn Conversation>;

    /// Replaces the Copilot credential, also for turns that are running.
    fn renew_credential(&self, _credential: CopilotCredential) -> Result<(), Failure> {
        Err(Failure::permanent(ErrorCode::InvalidConfiguration, "This run has no Copilot credential to renew"))
    }
}

/// The message history of one context, across its turns.
#[async_trait]
pub trait Conversation: Send {
    /// Runs one turn. Dropping the future cancels the model request, and the conversation stays usable.
    async fn run_turn(&mut self, turn: TurnInput) -> Result<TurnOutput, Failure>;

    /// The host memory, in bytes, that the conversation retains between turns.
    fn get_retained_bytes(&self) -> usize {
        0
    }
}

/// The input of a turn.
pub struct TurnInput {
    /// The task.
    pub prompt: String,
    /// Appended to the system prompt.
    pub prompt_context: Option<String>,
    /// Overrides the run's model. It is never blank.
    pub model: Option<String>,
    /// Receives the turn's events.
    pub events: EventSink,
    /// The tools that the model may call.
    pub(crate) tools: TurnTools,
}

/// The result of a successful turn.
pub struct TurnOutput {
    /// The model's text after its last tool call.
    pub answer: String,
    /// The turn's token usage and timing.
    pub usage: Usage,
}
