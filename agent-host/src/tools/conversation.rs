//! The tools through which the model reports to the user and asks questions.

use std::sync::Arc;

use codec::Operation;
use codec::event::{Intent, RunOutcome};
use schemars::JsonSchema;
use serde::Deserialize;

use super::builtin::BuiltinTool;
use super::tool::{CallContext, ToolExecutionError};
use crate::approval::ApprovalGate;

const ACKNOWLEDGEMENT_RESULT: &str = "Noted.";
const NO_ANSWER_RESULT: &str = "Nobody answered. Do not ask again: use your best judgement, and say what you assumed.";

pub(super) struct ReportIntentTool;

#[derive(Deserialize, JsonSchema)]
pub(super) struct IntentArguments {
    intent: String,
}

impl BuiltinTool for ReportIntentTool {
    const NAME: &str = "report_intent";
    const DESCRIPTION: &str = "Say in a few words what you are about to do.";
    const OPERATION: Operation = Operation::Observe;
    const IS_READ_ONLY: bool = true;
    type Arguments = IntentArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        context.events.emit(Intent { intent: arguments.intent }).await;
        Ok(ACKNOWLEDGEMENT_RESULT.into())
    }
}

pub(super) struct ReportOutcomeTool;

#[derive(Deserialize, JsonSchema)]
pub(super) struct OutcomeArguments {
    achieved: bool,
    reason: String,
}

impl BuiltinTool for ReportOutcomeTool {
    const NAME: &str = "report_outcome";
    const DESCRIPTION: &str = "Say whether you achieved the task, and why.";
    const OPERATION: Operation = Operation::Observe;
    const IS_READ_ONLY: bool = true;
    type Arguments = OutcomeArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        context.events.emit(RunOutcome { achieved: arguments.achieved, reason: arguments.reason }).await;
        Ok(ACKNOWLEDGEMENT_RESULT.into())
    }
}

pub(super) struct AskQuestionTool(pub(super) Arc<ApprovalGate>);

#[derive(Deserialize, JsonSchema)]
pub(super) struct QuestionArguments {
    question: String,
}

impl BuiltinTool for AskQuestionTool {
    const NAME: &str = "ask_question";
    const DESCRIPTION: &str = "Ask the user a question and wait for the answer.";
    const OPERATION: Operation = Operation::HumanInteraction;
    type Arguments = QuestionArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        Ok(self.0.ask_question(&arguments.question, &context.events).await.unwrap_or_else(|| NO_ANSWER_RESULT.into()))
    }
}
