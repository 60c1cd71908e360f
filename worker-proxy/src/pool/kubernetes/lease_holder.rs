//! Holds a run's Lease: renews it in the background, and writes to it only while this claim is its holder.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, api::PostParams};
use net::backoff::add_jitter;
use tokio::sync::{Mutex, Notify};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    api::{self, ApiResponse, Cluster},
    lease::RunLease,
};
use crate::error::Error;

const MIN_RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The Lease API, with a separate concurrency limit for holders, so that a burst of claims delays no renewal.
#[derive(Clone)]
pub(super) struct LeaseClient {
    claim_api: Api<Lease>,
    holder_api: Api<Lease>,
}

impl LeaseClient {
    pub fn new(cluster: &Cluster) -> Self {
        Self { claim_api: cluster.namespaced_api(), holder_api: cluster.with_separate_limit().namespaced_api() }
    }

    pub async fn read_lease(&self, name: &str) -> Result<Option<RunLease>, Error> {
        read_lease(&self.claim_api, name).await
    }
}

/// Dropping the last clone only stops the renewals: another worker can attach, or the manager reaps the run.
#[derive(Clone)]
pub(super) struct LeaseHolder {
    state: Arc<HolderState>,
    _renewal_task: Arc<AbortOnDropHandle<()>>,
}

struct HolderState {
    api: Api<Lease>,
    /// Locked for the duration of a write, so that this holder's writes never conflict with each other.
    lease: Mutex<RunLease>,
    /// Restarts the renewal timer after an update, which renews the Lease and may change its TTL.
    lease_updated: Notify,
    lease_lost: CancellationToken,
    was_taken_over: AtomicBool,
}

async fn read_lease(leases: &Api<Lease>, name: &str) -> Result<Option<RunLease>, Error> {
    Ok(api::send_with_retry("read a run's Lease", || leases.get(name)).await?.ok().map(RunLease))
}

/// Returns `None` if the Lease was changed or deleted after `lease` was read.
async fn replace_lease(leases: &Api<Lease>, lease: &RunLease) -> Result<Option<RunLease>, Error> {
    let params = PostParams::default();
    let response = api::send_with_retry("update a run's Lease", || leases.replace(lease.name(), &params, &lease.0));
    Ok(response.await?.ok().map(RunLease))
}

impl LeaseHolder {
    /// Returns `None` if the Lease exists. It may be the caller's own, if the response to an earlier attempt was lost.
    pub async fn create_lease(client: &LeaseClient, lease: &RunLease) -> Result<Option<Self>, Error> {
        let params = PostParams::default();
        let response = api::send_with_retry("create a run's Lease", || client.claim_api.create(&params, &lease.0));
        Ok(response.await?.ok().map(|created_lease| Self::start_renewal(client, RunLease(created_lease))))
    }

    /// Makes `holder` the holder of `lease`. Returns `None` if the Lease has changed since it was read.
    pub async fn take_over_lease(
        client: &LeaseClient,
        mut lease: RunLease,
        holder: &str,
    ) -> Result<Option<Self>, Error> {
        lease.set_holder(holder);
        Ok(replace_lease(&client.claim_api, &lease)
            .await?
            .map(|written_lease| Self::start_renewal(client, written_lease)))
    }

    /// Holds the Lease `name` if its holder is already `holder`, as it is after a write whose response was lost.
    pub async fn recover_lease(client: &LeaseClient, name: &str, holder: &str) -> Result<Option<Self>, Error> {
        let lease = client.read_lease(name).await?.filter(|lease| lease.holder() == holder);
        Ok(lease.map(|lease| Self::start_renewal(client, lease)))
    }

    fn start_renewal(client: &LeaseClient, lease: RunLease) -> Self {
        let state = Arc::new(HolderState {
            api: client.holder_api.clone(),
            lease: Mutex::new(lease),
            lease_updated: Notify::new(),
            lease_lost: CancellationToken::new(),
            was_taken_over: AtomicBool::new(false),
        });
        let renewal_task = tokio::spawn(state.clone().renew_lease_periodically());
        Self { state, _renewal_task: AbortOnDropHandle::new(renewal_task).into() }
    }

    pub async fn get_lease(&self) -> RunLease {
        self.state.lease.lock().await.clone()
    }

    /// Applies `change` and renews the Lease. Returns `false` if the Lease is deleted or has another holder.
    pub async fn update_lease(&self, change: impl Fn(&mut RunLease)) -> Result<bool, Error> {
        let result = self.state.update_lease(change).await;
        self.state.lease_updated.notify_one();
        result
    }

    /// Cancelled once the Lease is known to be deleted or to have another holder. An API outage does not cancel it.
    pub fn lease_lost(&self) -> &CancellationToken {
        &self.state.lease_lost
    }

    /// Whether the Lease was lost to another holder, rather than deleted.
    pub fn was_taken_over(&self) -> bool {
        self.state.was_taken_over.load(Ordering::SeqCst)
    }

    /// Deletes the Lease and returns its last state, or `None` if it has another holder.
    pub async fn delete_lease(&self) -> Result<Option<RunLease>, Error> {
        let state = &self.state;
        let mut lease = state.lease.lock().await;
        loop {
            let params = api::create_delete_params(lease.uid(), Some(lease.resource_version()));
            match api::send_with_retry("delete a run's Lease", || state.api.delete(lease.name(), &params)).await? {
                ApiResponse::Conflict if state.reload_lease(&mut lease).await? => {}
                ApiResponse::Conflict => return Ok(None),
                ApiResponse::Success(_) | ApiResponse::NotFound => {
                    state.lease_lost.cancel();
                    return Ok(Some(lease.clone()));
                }
            }
        }
    }
}

impl HolderState {
    async fn update_lease(&self, change: impl Fn(&mut RunLease)) -> Result<bool, Error> {
        let mut lease = self.lease.lock().await;
        while !self.lease_lost.is_cancelled() {
            let mut changed_lease = lease.clone();
            change(&mut changed_lease);
            changed_lease.set_renew_time();
            if let Some(written_lease) = replace_lease(&self.api, &changed_lease).await? {
                *lease = written_lease;
                return Ok(true);
            }
            self.reload_lease(&mut lease).await?;
        }
        Ok(false)
    }

    /// Reads the Lease into `lease` after a conflict, which may be with this holder's own write whose response was
    /// lost. Returns whether this is still the holder.
    async fn reload_lease(&self, lease: &mut RunLease) -> Result<bool, Error> {
        match read_lease(&self.api, lease.name()).await? {
            Some(current_lease) if current_lease.uid() == lease.uid() && current_lease.holder() == lease.holder() => {
                *lease = current_lease
            }
            current_lease => {
                self.was_taken_over.store(current_lease.is_some(), Ordering::SeqCst);
                self.lease_lost.cancel();
            }
        }
        Ok(!self.lease_lost.is_cancelled())
    }

    /// Renews the Lease a third of its TTL after each write, until it is lost.
    async fn renew_lease_periodically(self: Arc<Self>) {
        while !self.lease_lost.is_cancelled() {
            let (period, run_id) = {
                let lease = self.lease.lock().await;
                (lease.get_ttl() / 3, lease.run_id().to_owned())
            };
            if tokio::time::timeout(period, self.lease_updated.notified()).await.is_ok() {
                continue;
            }
            while let Err(error) = self.update_lease(|_| ()).await {
                tracing::warn!(run_id, %error, "cannot renew the run's Lease; its turns continue");
                // The delay does not grow: after an outage, a renewal must succeed within one TTL.
                tokio::time::sleep(add_jitter((period / 4).max(MIN_RENEWAL_RETRY_DELAY))).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use kube::{Client, client::Body};
    use tokio::time::Instant;

    use super::{super::spec::PoolSpec, *};

    #[tokio::test(start_paused = true)]
    async fn a_renewal_does_not_queue_behind_claims() {
        let echo_request = async |request: http::Request<Body>| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            http::Response::builder().body(request.into_body())
        };
        let client = LeaseClient::new(&Cluster::new(Client::new(tower::service_fn(echo_request), "n")));
        let lease = RunLease::new(&PoolSpec::create_example(), "r", &Default::default());
        let holder = LeaseHolder::create_lease(&client, &lease).await.unwrap().unwrap();
        let claims =
            join_all((0..api::MAX_CONCURRENT_REQUESTS * 4).map(|_| LeaseHolder::create_lease(&client, &lease)));
        let renewal = async {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let start = Instant::now();
            assert_eq!((holder.update_lease(|_| ()).await, start.elapsed().as_secs()), (Ok(true), 1));
        };
        tokio::join!(claims, renewal);
    }
}
