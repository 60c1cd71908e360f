//! Runs one driver task for each run that this gateway owns.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use telemetry::{TraceParent, TraceSpan};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;
use worker_proxy::engine::sql::RunUuid;

use super::execution::RunExecutor;
use crate::store::RunRecord;

pub(crate) struct RunSupervisor {
    pub(super) executor: RunExecutor,
    /// The runs for which a [`RunPermit`] exists.
    active_runs: Mutex<HashSet<RunUuid>>,
    driver_tasks: TaskTracker,
    shutdown: CancellationToken,
}

impl RunSupervisor {
    pub(crate) fn new(executor: RunExecutor) -> Self {
        let (active_runs, driver_tasks, shutdown) = Default::default();
        Self { executor, active_runs, driver_tasks, shutdown }
    }

    /// Returns `None` if `run` already has a driver in this process.
    pub(super) fn acquire_permit(self: &Arc<Self>, run: RunUuid) -> Option<RunPermit> {
        self.active_runs.lock().insert(run).then(|| RunPermit { supervisor: self.clone(), run })
    }

    /// Stops every driver and leaves its turn running, so that a peer or a successor can adopt the run at once.
    pub(crate) async fn hand_over_runs(&self) {
        self.shutdown.cancel();
        self.driver_tasks.close();
        self.driver_tasks.wait().await;
        if let Err(error) = self.executor.store.unregister_owner().await {
            tracing::warn!(%error, "cannot hand the runs over; peers will adopt them after the owner timeout");
        }
    }
}

/// The exclusive right to drive one run in this process.
pub(super) struct RunPermit {
    supervisor: Arc<RunSupervisor>,
    run: RunUuid,
}

impl RunPermit {
    pub(super) fn spawn_driver(self, run: RunRecord) {
        let trace_span = TraceParent::parse(run.origin.traceparent.as_deref())
            .in_scope(|| TraceSpan::for_gateway_run(&run.agent, &run.id));
        let trace_parent = trace_span.to_trace_parent();
        let log_span =
            tracing::info_span!(parent: None, "run", run_id = %run.id, trace_id = trace_parent.get_trace_id());
        let driver_tasks = self.supervisor.driver_tasks.clone();
        let driver = async move {
            let permit = self;
            let execution = trace_span.run_in_span(permit.supervisor.executor.execute_run(&run, &trace_span));
            if let Some(Err(error)) = permit.supervisor.shutdown.run_until_cancelled(execution).await {
                tracing::warn!(%error, "stopped driving the run");
            }
        };
        driver_tasks.spawn(driver.instrument(log_span));
    }
}

impl Drop for RunPermit {
    fn drop(&mut self) {
        self.supervisor.active_runs.lock().remove(&self.run);
    }
}
