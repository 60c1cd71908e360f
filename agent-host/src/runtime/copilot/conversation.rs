//! The Copilot implementations of [`Runtime`] and [`Conversation`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use codec::{CopilotCredential, ErrorCode, Failure, HistoryEntry};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::error::{build_auth_required_error, build_runtime_failed_error};
use super::process::ProcessManager;
use super::session::{StoredSession, verify_token};
use super::turn::CopilotTurn;
use crate::model::TurnUsageLimits;
use crate::runtime::interface::{Conversation, Runtime, TurnInput, TurnOutput};
use crate::runtime::settings::RuntimeSettings;
use crate::runtime::transcript::{Transcript, format_messages};

const MAX_HISTORY_BYTES: usize = 200_000;
const RESUME_PROMPT: &str =
    "The connection was interrupted. Carry on with the task from where you were, repeating nothing.";

#[derive(Clone)]
pub(in crate::runtime) struct CopilotRuntime {
    turn_limits: TurnUsageLimits,
    process_manager: Arc<ProcessManager>,
    credential: Arc<Mutex<CopilotCredential>>,
}

impl CopilotRuntime {
    /// Starts the Copilot program, and verifies `credential` with it.
    pub async fn start_process(
        settings: &RuntimeSettings,
        credential: &CopilotCredential,
        private_directory: &Path,
    ) -> Result<Self, Failure> {
        let process_manager = Arc::new(ProcessManager::new(settings, private_directory)?);
        verify_token(&*process_manager.ensure_running().await?, &credential.access_token).await?;
        Ok(Self {
            turn_limits: settings.turn_limits,
            process_manager,
            credential: Mutex::new(credential.clone()).into(),
        })
    }
}

impl Runtime for CopilotRuntime {
    fn create_conversation(&self, history: Vec<HistoryEntry>) -> Box<dyn Conversation> {
        let history_text = (!history.is_empty())
            .then(|| format_messages(Transcript::from_history(history).get_messages(), MAX_HISTORY_BYTES));
        Box::new(CopilotConversation { runtime: self.clone(), session: StoredSession::default(), history_text })
    }

    fn renew_credential(&self, credential: CopilotCredential) -> Result<(), Failure> {
        *self.credential.lock() = credential;
        Ok(())
    }
}

struct CopilotConversation {
    runtime: CopilotRuntime,
    session: StoredSession,
    /// The SDK accepts no message history, so the first prompt includes it as text.
    history_text: Option<String>,
}

#[async_trait]
impl Conversation for CopilotConversation {
    async fn run_turn(&mut self, input: TurnInput) -> Result<TurnOutput, Failure> {
        let Self { runtime, session, history_text } = self;
        let mut turn = CopilotTurn::new(&input, runtime.turn_limits);
        loop {
            let credential = runtime.credential.lock().clone();
            if credential.expires_at <= Timestamp::now() {
                return Err(build_auth_required_error(&format!("it expired at {}", credential.expires_at)));
            }
            let prompt = match history_text {
                _ if turn.is_prompt_stored => RESUME_PROMPT.into(),
                Some(history) if !session.exists() => {
                    format!("The conversation so far:\n\n{history}\nThe new message:\n\n{}", input.prompt)
                }
                _ => input.prompt.clone(),
            };
            let attempt = async {
                let session = session.open_session(&runtime.process_manager, &input, &credential.access_token).await?;
                let exit_token = session.process.exit_token.clone();
                let result = exit_token.run_until_cancelled(turn.run_prompt(session, prompt)).await;
                result.unwrap_or_else(|| Err(build_runtime_failed_error("it exited during the turn")))
            };
            match attempt.await {
                // A session keeps the token that it was opened with, so a renewed token requires reopening it.
                Err(failure)
                    if failure.code == ErrorCode::GithubCopilotAuthRequired
                        && *runtime.credential.lock() != credential =>
                {
                    let reason = "Continuing with the renewed Copilot credential.".into();
                    turn.deduplicator.report_retry(reason, Duration::ZERO).await;
                }
                result => return result.map(|()| turn.into_output()),
            }
        }
    }
}

impl Drop for CopilotConversation {
    fn drop(&mut self) {
        self.session.delete_files(self.runtime.process_manager.clone());
    }
}
