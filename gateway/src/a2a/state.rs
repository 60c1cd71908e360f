//! The state that all request handlers share.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::push::WebhookSender;
use crate::{keys::SigningKeys, run::RunControl};

pub(crate) struct ApiState {
    pub run_control: Arc<RunControl>,
    pub signing_keys: Arc<SigningKeys>,
    pub webhook_sender: Arc<WebhookSender>,
    /// Cancelled at shutdown. It aborts open streams, so that their clients reconnect to another replica.
    pub shutdown: CancellationToken,
}
