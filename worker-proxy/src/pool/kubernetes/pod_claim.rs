//! A run's claim on its pod, and the takeover of that claim by another worker.

use std::sync::Arc;

use async_trait::async_trait;
use codec::{ErrorCode, RunId};
use tokio_util::sync::CancellationToken;

use super::{
    context::PoolContext,
    lease::{PodBinding, RunLease},
    lease_holder::LeaseHolder,
    pod::{HostPod, create_pod_gone_error},
};
use crate::{
    client::{HostClient, HostState},
    error::Error,
    run::{Claim, Run},
};

/// The Lease and the pod of a configured run.
pub(super) struct PodClaim {
    /// Keeps the pool's watches running for the lifetime of the run.
    pub pool: Arc<PoolContext>,
    pub holder: LeaseHolder,
    pub pod: HostPod,
    pub pod_terminated: CancellationToken,
}

#[async_trait]
impl Claim for PodClaim {
    async fn release(&self) -> Result<(), Error> {
        self.pool.release_run(&self.holder, Some(&self.pod)).await
    }

    async fn wait_until_lost(&self) -> Error {
        tokio::select! {
            biased;
            () = self.pod_terminated.cancelled() => create_pod_gone_error(&self.pod.name),
            () = self.holder.lease_lost().cancelled() => match self.holder.was_taken_over() {
                // Not retryable, because a retry would take the run back.
                true => Error::permanent(ErrorCode::RunTakenOver, "another worker has taken the run over"),
                false => Error::host_gone("the run was released, or reaped because its Lease was not renewed"),
            },
        }
    }
}

/// A run's host, probed before its Lease is taken over, so that a worker which cannot use the host does not take it
/// from one that can. It shows that this worker has the run's token key, and that the host either accepts this worker's
/// certificate or has terminated.
pub(super) struct ProbedHost<'a> {
    pub state: HostState,
    pool: &'a Arc<PoolContext>,
    run_id: &'a RunId,
    pod: HostPod,
    client: HostClient,
    pod_terminated: CancellationToken,
}

impl<'a> ProbedHost<'a> {
    pub async fn probe_host(
        pool: &'a Arc<PoolContext>,
        run_id: &'a RunId,
        binding: &PodBinding,
        pod: HostPod,
    ) -> Result<Self, Error> {
        let pod_terminated = pool.pods.get_termination_token(&pod.uid);
        let client = pool.credentials.create_client(run_id, binding, &pod)?;
        let state = pod_terminated.run_until_cancelled(client.probe()).await.unwrap_or(Ok(HostState::Unusable))?;
        Ok(Self { state, pool, run_id, pod, client, pod_terminated })
    }

    /// Makes `holder_identity` the holder of `lease`. Requires the state [`HostState::OwnRun`]. Returns `None` if the
    /// Lease has changed since it was read.
    pub async fn take_over_run(self, lease: RunLease, holder_identity: &str) -> Result<Option<Run>, Error> {
        let Self { pool, run_id, pod, client, pod_terminated, .. } = self;
        let holder = LeaseHolder::take_over_lease(&pool.leases, lease, holder_identity).await?;
        let claim = holder.map(|holder| PodClaim { pool: pool.clone(), holder, pod, pod_terminated });
        Ok(claim.map(|claim| Run::new(run_id.clone(), client, claim)))
    }
}

/// Fails unless `state` shows that the host is configured for `run_id`.
pub(super) fn require_own_run(state: HostState, run_id: &RunId) -> Result<(), Error> {
    match state {
        HostState::OwnRun => Ok(()),
        HostState::Standby => Err(Error::run_not_found(run_id)),
        HostState::Unusable => Err(Error::host_gone("its pod has restarted, or holds another run")),
    }
}
