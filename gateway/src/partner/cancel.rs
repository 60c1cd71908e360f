//! Propagates a run's cancellation or failure to the tasks that it started at partners.

use std::{collections::HashMap, time::Duration};

use futures::future::join_all;
use worker_proxy::engine::sql::StoreError;

use super::calls::{PartnerService, discover_endpoint};
use crate::name::Name;
use crate::store::{CallOutcome, Receipt, RunRecord};

/// The longest that an unresponsive partner can delay the end of a run.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

impl PartnerService {
    /// Sends `CancelTask` for each unfinished partner task of `run`. A partner's refusal is only logged.
    pub(crate) async fn cancel_tasks(&self, run: &RunRecord) -> Result<(), StoreError> {
        // A continued task has several receipts, and the last one has its current state.
        let mut latest_receipts = HashMap::<Name, HashMap<String, Receipt>>::new();
        for receipt in self.store.list_receipts(run.id).await? {
            if let Some(task) = receipt.remote_task.clone() {
                latest_receipts.entry(receipt.connection.clone()).or_default().insert(task, receipt);
            }
        }
        let cancellations = join_all(
            latest_receipts.into_iter().map(|(connection, tasks)| self.cancel_connection_tasks(run, connection, tasks)),
        );
        if tokio::time::timeout(CANCEL_TIMEOUT, cancellations).await.is_err() {
            tracing::warn!(run_id = %run.id, "a partner did not answer a cancellation in time");
        }
        Ok(())
    }

    async fn cancel_connection_tasks(&self, run: &RunRecord, connection: Name, mut tasks: HashMap<String, Receipt>) {
        tasks.retain(|_, receipt| matches!(receipt.outcome, CallOutcome::Unknown | CallOutcome::InputRequired));
        let partner = self.policy.get_active().get_partner(&run.agent.tenant, &connection);
        let Some(partner) = partner.filter(|_| !tasks.is_empty()) else { return };
        let Some(endpoint) = &discover_endpoint(&partner, run.id, &connection).await else { return };
        join_all(tasks.into_iter().map(
            async |(task, mut receipt)| match endpoint.cancel_task(&task, &mut receipt).await {
                Ok(()) => self.store_result(endpoint, &mut receipt, Ok(())).await,
                Err(_) => {
                    tracing::warn!(run_id = %run.id, call_id = receipt.call_id, "a partner did not cancel its task")
                }
            },
        ))
        .await;
    }
}
