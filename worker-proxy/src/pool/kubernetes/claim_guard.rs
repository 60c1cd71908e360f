//! Rolls back what an incomplete claim has created in the cluster, if the claim fails or is dropped.

use std::{sync::Arc, time::Duration};

use tokio::{task::JoinHandle, time::timeout};
use tracing::Instrument;

use super::{api, context::PoolContext, lease::RunLease, lease_holder::LeaseHolder, pod::HostPod};
use crate::error::Error;

/// The limit on waiting for the API calls that follow a failed claim. The manager reaps whatever they leave.
pub(super) const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Deletes the Lease and the pod of an incomplete claim on drop, unless [`commit`](Self::commit) was called.
pub(super) struct ClaimGuard {
    pool: Arc<PoolContext>,
    /// The Lease's name and this claim's holder identity. Set before the first write, because a write whose response
    /// is lost may have been applied.
    lease_identity: Option<(String, String)>,
    /// A task that the rollback awaits, because a dropped request could still be applied after the rollback.
    pending_write: Option<JoinHandle<Result<Option<LeaseHolder>, Error>>>,
    /// Set once a write has made this claim the Lease's holder.
    pub holder: Option<LeaseHolder>,
    /// The pod that the Lease is known to own.
    pub adopted_pod: Option<HostPod>,
}

impl ClaimGuard {
    pub fn new(pool: &Arc<PoolContext>) -> Self {
        Self { pool: pool.clone(), lease_identity: None, pending_write: None, holder: None, adopted_pod: None }
    }

    /// Creates `lease`. Leaves `holder` unset if the run has a Lease already.
    pub async fn create_lease(&mut self, lease: RunLease) -> Result<(), Error> {
        self.lease_identity = Some((lease.name().into(), lease.holder().into()));
        let leases = self.pool.leases.clone();
        self.run_write(async move { LeaseHolder::create_lease(&leases, &lease).await }).await
    }

    /// Takes over `existing_lease`, which `create_lease` conflicted with. Leaves `holder` unset if the Lease has
    /// changed since it was read.
    pub async fn take_over_lease(&mut self, existing_lease: RunLease, holder_identity: String) -> Result<(), Error> {
        let leases = self.pool.leases.clone();
        self.run_write(async move { LeaseHolder::take_over_lease(&leases, existing_lease, &holder_identity).await })
            .await
    }

    async fn run_write(
        &mut self,
        write: impl Future<Output = Result<Option<LeaseHolder>, Error>> + Send + 'static,
    ) -> Result<(), Error> {
        (self.holder, self.adopted_pod) = (None, None);
        let result = self.pending_write.insert(tokio::spawn(write)).await;
        self.pending_write = None;
        self.holder = result.map_err(|_| api::create_timeout_error("write a run's Lease"))??;
        Ok(())
    }

    /// Keeps the Lease and the pod, which now belong to the run.
    pub fn commit(mut self) {
        self.lease_identity = None;
    }

    /// Starts the same rollback as a drop, and waits up to [`CLEANUP_TIMEOUT`] for it.
    pub async fn roll_back(mut self) {
        if let Some(rollback) = self.spawn_rollback() {
            _ = timeout(CLEANUP_TIMEOUT, rollback).await;
        }
    }

    /// Releases the run, unless its pod is from an earlier claim: that pod is left for a later claim or the manager.
    fn spawn_rollback(&mut self) -> Option<JoinHandle<()>> {
        let (lease_name, holder_identity) = self.lease_identity.take()?;
        let (pool, pending_write) = (self.pool.clone(), self.pending_write.take());
        let (holder, adopted_pod) = (self.holder.take(), self.adopted_pod.take());
        let rollback = async move {
            let mut holder = match pending_write {
                Some(write) => write.await.ok().and_then(Result::ok).flatten(),
                None => holder,
            };
            let release = async {
                if holder.is_none() {
                    holder = LeaseHolder::recover_lease(&pool.leases, &lease_name, &holder_identity).await?;
                }
                match holder {
                    Some(holder) if !holder.get_lease().await.has_inherited_pod() => {
                        pool.release_run(&holder, adopted_pod.as_ref()).await
                    }
                    _ => Ok(()),
                }
            };
            if let Err(error) = release.await {
                tracing::warn!(lease = lease_name, %error, "cannot roll back a claim; the pool manager will reap it");
            }
        };
        Some(self.pool.rollback_tasks.spawn_on(rollback.in_current_span(), &self.pool.runtime))
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        self.spawn_rollback();
    }
}
