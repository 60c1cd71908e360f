//! The native implementations of [`Runtime`] and [`Conversation`].

use std::sync::Arc;

use async_trait::async_trait;
use codec::{ByokProvider, Failure, HistoryEntry};

use super::turn::run_turn;
use crate::model::ModelClient;
use crate::runtime::interface::{Conversation, Runtime, TurnInput, TurnOutput};
use crate::runtime::settings::RuntimeSettings;
use crate::runtime::transcript::Transcript;

#[derive(Clone)]
pub(in crate::runtime) struct NativeRuntime {
    client: Arc<ModelClient>,
    settings: Arc<RuntimeSettings>,
}

impl NativeRuntime {
    pub fn new(settings: &RuntimeSettings, provider: &ByokProvider) -> Result<Self, Failure> {
        Ok(Self { client: ModelClient::new(&settings.model, provider)?.into(), settings: settings.clone().into() })
    }
}

impl Runtime for NativeRuntime {
    fn create_conversation(&self, history: Vec<HistoryEntry>) -> Box<dyn Conversation> {
        Box::new(NativeConversation { runtime: self.clone(), transcript: Transcript::from_history(history) })
    }
}

struct NativeConversation {
    runtime: NativeRuntime,
    transcript: Transcript,
}

#[async_trait]
impl Conversation for NativeConversation {
    async fn run_turn(&mut self, input: TurnInput) -> Result<TurnOutput, Failure> {
        run_turn(&self.runtime.client, &self.runtime.settings, &mut self.transcript, input).await
    }

    fn get_retained_bytes(&self) -> usize {
        self.transcript.get_byte_count()
    }
}
