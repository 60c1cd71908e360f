//! Executes one turn with the run's runtime, tools and workspace.

use crate::callbacks::CallbackClient;
use crate::events::{EventSink, TurnCompletion};
use crate::mcp::McpBroker;
use crate::runtime::{Conversation, Runtime, TurnInput};
use crate::tools::{ToolRegistry, TurnTools};
use crate::workspace::Workspace;
use codec::{Failure, Operation, Permissions, TurnSetup};
use std::sync::Arc;

/// The input of one turn.
pub(super) struct TurnParameters {
    pub prompt: String,
    pub setup: TurnSetup,
    pub permissions: Permissions,
    pub events: EventSink,
}

/// The components of a configured run that its turns share.
pub(crate) struct HostTurnExecutor {
    pub runtime: Arc<dyn Runtime>,
    pub tool_registry: Arc<ToolRegistry>,
    pub workspace: Option<Workspace>,
    pub broker: Option<McpBroker>,
    pub callbacks: Option<CallbackClient>,
}

/// The state of one `contextId`. The default has no conversation.
#[derive(Default)]
pub(super) struct ContextState {
    conversation: Option<Box<dyn Conversation>>,
    /// Stored outside the turn's future, so that a dropped turn's commands are still killed and reaped.
    tools: Option<TurnTools>,
}

impl ContextState {
    /// The memory that the conversation uses between turns.
    pub(super) fn get_retained_bytes(&self) -> usize {
        self.conversation.as_ref().map_or(0, |conversation| conversation.get_retained_bytes())
    }

    /// Stops the turn's running tool calls, and waits until their processes are reaped.
    pub(super) async fn close_tools(&mut self) {
        if let Some(tools) = &self.tools {
            tools.cancel_calls().await;
            self.tools = None;
        }
    }
}

impl HostTurnExecutor {
    /// Runs one turn. The future is dropped on cancellation or timeout, so the caller must then call
    /// [`ContextState::close_tools`].
    pub(super) async fn execute_turn(
        &self,
        context: &mut ContextState,
        turn: TurnParameters,
    ) -> Result<TurnCompletion, Failure> {
        let TurnParameters { prompt, setup, permissions, events } = turn;
        if let Some(command) = &setup.command {
            let tools = context.tools.insert(self.tool_registry.start_turn(permissions, events).await);
            let result = Box::pin(tools.run_user_command(command)).await?;
            return Ok(TurnCompletion { command: Some(result), ..TurnCompletion::default() });
        }
        if let Some(callbacks) = &self.callbacks {
            // Rarely used futures are boxed, so that they do not enlarge every turn's future.
            Box::pin(callbacks.validate_provider()).await?;
        }
        // A reviewer's turn must not write back the incomplete edits of a concurrent turn.
        let may_change_files = [Operation::WorkspaceWrite, Operation::ShellExecute]
            .iter()
            .any(|operation| permissions.allows_operation(*operation));
        let tools = context.tools.insert(self.tool_registry.start_turn(permissions, events.clone()).await).clone();
        tools.inspect_input(&prompt, &setup);
        let conversation = context.conversation.get_or_insert_with(|| self.runtime.create_conversation(setup.history));
        let model = setup.model_id.filter(|model| !model.trim().is_empty());
        let input =
            TurnInput { prompt, prompt_context: setup.system_prompt_context, model, events: events.clone(), tools };
        let output = conversation.run_turn(input).await?;
        events.record_usage(&output.usage);

        // No tool may write while the commit is created.
        context.close_tools().await;
        let write_back = match self.workspace.as_ref().filter(|_| may_change_files) {
            Some(workspace) => Box::pin(workspace.write_back()).await?,
            None => None,
        };
        Ok(TurnCompletion { answer: output.answer, write_back, command: None })
    }
}
