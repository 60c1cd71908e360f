//! The gateway's own queries on the engine's database: admission, listings, releases, receipts and webhooks.

mod admission;
mod handle;
mod rate_limits;
mod receipt_record;
mod receipts;
mod releases;
mod run_record;
mod runs;
#[cfg(test)]
mod tests;
mod webhooks;

pub(crate) use admission::AdmissionResult;
pub(crate) use handle::Store;
pub(crate) use receipt_record::{CallOutcome, Receipt};
pub(crate) use receipts::{CallRejection, MAX_CALLS_PER_RUN, PartnerCall, hash_tool_call};
pub(crate) use run_record::{OriginKind, RunOrigin, RunRecord};
pub(crate) use runs::{PageCursor, RunFilter};
pub(crate) use webhooks::{MAX_WEBHOOKS, Webhook, WebhookDelivery, WebhookInsertion};
