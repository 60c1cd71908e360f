//! The service that every A2A binding calls. Its operations are in the sibling modules.

use std::sync::Arc;

use codec::a2a::Message;

use super::supervisor::RunSupervisor;
use crate::catalog::Catalog;
use crate::error::ApiError;
use crate::live_policy::LivePolicy;
use crate::store::{MAX_WEBHOOKS, RunRecord, Store, Webhook, WebhookInsertion};

/// The only entry point to runs for callers.
pub(crate) struct RunControl {
    pub store: Arc<Store>,
    pub policy: Arc<LivePolicy>,
    pub catalog: Catalog,
    pub supervisor: Arc<RunSupervisor>,
}

/// A caller's message with the configuration of its request.
pub(crate) struct Submission {
    pub message: Message,
    pub accepted_output_modes: Vec<String>,
    pub webhook: Option<Webhook>,
}

impl RunControl {
    /// Adds `webhook` to `run`, or replaces the one with the same id.
    pub(crate) async fn add_webhook(&self, run: &RunRecord, webhook: &Webhook) -> Result<(), ApiError> {
        let per_minute = self.policy.get_active().policy.get_limits(&run.agent.tenant).webhooks_per_minute;
        match self.store.add_webhook(run.id, webhook, per_minute).await? {
            WebhookInsertion::Added => Ok(()),
            WebhookInsertion::TooMany => {
                Err(ApiError::invalid(format!("a task has at most {MAX_WEBHOOKS} push notification configurations")))
            }
            WebhookInsertion::RateLimited { retry_after } => Err(ApiError::LimitExceeded {
                limit: format!("{per_minute} new push notification configurations a minute"),
                retry_after,
            }),
        }
    }
}
