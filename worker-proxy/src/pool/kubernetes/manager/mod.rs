//! The pool manager. Every write is conditional on the state that was read, so any number of managers may run.

mod lease_timers;
mod scaler;
mod snapshot;

use std::{convert::Infallible, sync::Arc, time::Duration};

use codec::ErrorCode;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::{apps::v1::Deployment, coordination::v1::Lease, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    api::{ApiResource, Patch, PatchParams},
    runtime::{
        reflector::{Store, store::Writer},
        watcher,
    },
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::Notify, time::Instant};

use self::{
    lease_timers::{LeaseTimers, TrackedLease},
    scaler::Scaler,
    snapshot::PoolSnapshot,
};
use super::{
    api::{self, Cluster},
    lease::RunLease,
    pod::{HostPod, PodPhase},
    pod_watch::PodWatch,
    settings::ClusterSettings,
    spec::{self, PoolBackend, PoolSpec, SpecWatch},
    watch::{self, WatchTask},
};
use crate::error::Error;

/// A claim that has waited for less than this may only be between two API requests, and does not count as demand.
const DEMAND_DEBOUNCE: Duration = Duration::from_millis(200);
const MAX_HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_DELETES: usize = 16;

/// Reaps and scales each pool in `pool_names`, or if that is empty, all pools that the namespace has now. It continues
/// through API outages, and returns only if it cannot start.
pub async fn manage_pools(settings: &ClusterSettings, pool_names: &[String]) -> Result<Infallible, Error> {
    let cluster = Cluster::connect(settings).await?;
    let mut managers = Vec::new();
    for pool_name in spec::resolve_pool_names(&cluster, pool_names).await? {
        managers.push(Box::pin(PoolManager::start(&cluster, &pool_name).await?.run_forever()));
    }
    Ok(futures::future::select_all(managers).await.0)
}

struct PoolManager {
    cluster: Cluster,
    spec: SpecWatch,
    pods: PodWatch,
    lease_store: Store<Lease>,
    lease_timers: Arc<Mutex<LeaseTimers>>,
    demand_changed: Arc<Notify>,
    _lease_watch: WatchTask,
}

impl PoolManager {
    async fn start(cluster: &Cluster, pool_name: &str) -> Result<Self, Error> {
        let spec = SpecWatch::start(cluster, pool_name).await?;
        spec.get_latest()?;
        let (lease_timers, demand_changed) = (Arc::<Mutex<LeaseTimers>>::default(), Arc::<Notify>::default());
        let (timers, notify) = (lease_timers.clone(), demand_changed.clone());
        let handle_change = move |uid: &str, lease: Option<&Lease>| {
            if timers.lock().update_lease(uid, lease.cloned().map(RunLease).as_ref()) {
                notify.notify_one();
            }
        };
        let config = watcher::Config::default().labels(&RunLease::format_selector(pool_name));
        let events = watch::stream_events(cluster.namespaced_api(), config);
        let (lease_store, _lease_watch) =
            watch::start_reflector("watch the pool's Leases", Writer::default(), events, handle_change).await?;
        let pods = PodWatch::start(cluster, pool_name, |_, _| ()).await?;
        tracing::info!(pool = pool_name, namespace = cluster.namespace(), "managing");
        Ok(Self { cluster: cluster.clone(), spec, pods, lease_store, lease_timers, demand_changed, _lease_watch })
    }

    async fn run_forever(self) -> Infallible {
        tokio::select! {
            never = self.reap_periodically() => never,
            never = self.scale_periodically() => never,
        }
    }

    /// Short enough that an outage which could expire a held Lease includes a whole heartbeat.
    fn get_heartbeat_period(&self) -> Duration {
        self.spec.get_latest().map_or(MAX_HEARTBEAT_PERIOD, |pool| (pool.lease_ttl / 6).min(MAX_HEARTBEAT_PERIOD))
    }

    /// The pool's cached pods, except those that are being deleted.
    fn list_pods(&self) -> impl Iterator<Item = HostPod> {
        let pods = self.pods.store.state().into_iter();
        pods.filter(|pod| pod.metadata.deletion_timestamp.is_none()).map(|pod| HostPod::from(&*pod))
    }

    fn publish_metrics(&self, pool: &PoolSpec) {
        let leases = self.lease_store.state().into_iter().map(|lease| RunLease(Arc::unwrap_or_clone(lease)));
        let bound_pod_uids: Vec<_> = leases.map(|lease| Some(lease.get_binding()?.pod_uid)).collect();
        PoolSnapshot::new(self.list_pods(), &bound_pod_uids).publish_metrics(pool);
    }

    async fn reap_periodically(&self) -> Infallible {
        let mut last_heartbeat = Instant::now();
        loop {
            let period = self.get_heartbeat_period();
            if let Ok(pool) = self.spec.get_latest() {
                self.publish_metrics(&pool);
            }
            let reap = async {
                self.write_heartbeat().await?;
                // After a failed or slow heartbeat, or a pause of this process, holders may have been unable to renew.
                if std::mem::replace(&mut last_heartbeat, Instant::now()).elapsed() > period * 2 {
                    self.lease_timers.lock().restart_all();
                }
                self.delete_expired_leases().await?;
                self.delete_failed_pods().await
            };
            if let Err(error) = reap.await {
                tracing::warn!(pool = self.spec.pool_name, %error, "cannot reap; every Lease's TTL restarts");
                self.lease_timers.lock().restart_all();
            }
            tokio::time::sleep(period).await;
        }
    }

    /// Writes a Lease, as holders do. An idle watch or a successful read would not show that they can renew.
    async fn write_heartbeat(&self) -> Result<(), Error> {
        let pool = self.spec.get_latest()?;
        let (name, leases) = (pool.get_heartbeat_name(), self.cluster.namespaced_api::<Lease>());
        let patch = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "ownerReferences": [pool.owner]},
            "spec": {"renewTime": MicroTime(Timestamp::now())},
        }));
        let params = PatchParams::apply("turnbridge-manager").force();
        api::send_with_retry("write the manager's heartbeat", || leases.patch(&name, &params, &patch)).await.map(drop)
    }

    async fn delete_expired_leases(&self) -> Result<(), Error> {
        let (leases, pool_name) = (&self.cluster.namespaced_api::<Lease>(), &self.spec.pool_name);
        let delete_lease = |lease: TrackedLease| async move {
            let params = api::create_delete_params(&lease.uid, Some(&lease.resource_version));
            let response = api::send_with_retry("delete an expired Lease", || leases.delete(&lease.name, &params));
            if response.await?.ok().is_some() {
                tracing::info!(pool = pool_name, run_id = lease.run_id, "reaped a run whose Lease expired");
                telemetry::metrics::POOL_REAPED_RUNS.add([pool_name.clone().into()], 1);
            }
            Ok(())
        };
        let expired_leases = self.lease_timers.lock().list_expired();
        stream::iter(expired_leases).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_DELETES, delete_lease).await
    }

    async fn delete_failed_pods(&self) -> Result<(), Error> {
        let pods = &self.cluster.namespaced_api::<Pod>();
        let delete_pod = |pod: HostPod| async move {
            tracing::info!(pool = self.spec.pool_name, pod = pod.name, "deleting a failed pod");
            pod.delete_pod(pods).await
        };
        let failed_pods: Vec<_> = self.list_pods().filter(|pod| pod.phase == PodPhase::Terminated).collect();
        stream::iter(failed_pods).map(Ok).try_for_each_concurrent(MAX_CONCURRENT_DELETES, delete_pod).await
    }

    async fn scale_periodically(&self) -> Infallible {
        let (mut scaler, mut spec_changes) = (Scaler::default(), self.spec.subscribe());
        loop {
            let delay = match self.update_replicas(&mut scaler).await {
                Ok(true) => self.get_heartbeat_period(),
                Ok(false) => DEMAND_DEBOUNCE,
                Err(error) => {
                    tracing::warn!(pool = self.spec.pool_name, %error, "cannot scale");
                    self.get_heartbeat_period()
                }
            };
            tokio::select! {
                () = self.demand_changed.notified() => tokio::time::sleep(DEMAND_DEBOUNCE).await,
                Ok(()) = spec_changes.changed() => {}
                () = tokio::time::sleep(delay) => {}
            }
        }
    }

    /// Sets `replicas`, which the chart omits. Returns `false` after a conflict with another write.
    async fn update_replicas(&self, scaler: &mut Scaler) -> Result<bool, Error> {
        let pool = self.spec.get_latest()?;
        let resource = match pool.backend {
            PoolBackend::Deployment => ApiResource::erase::<Deployment>(&()),
            PoolBackend::AgentSandbox => api::get_sandbox_resource("SandboxWarmPool"),
        };
        let target = self.cluster.dynamic_api(&resource);
        let Some(scale) = api::send_with_retry("read the pool's size", || target.get_scale(&pool.name)).await?.ok()
        else {
            return Err(Error::retryable(
                ErrorCode::PoolNotFound,
                format!("there is no {} {}", resource.kind, pool.name),
            ));
        };
        let current_replicas = scale.spec.and_then(|spec| spec.replicas).unwrap_or_default().unsigned_abs();
        let waiting = self.lease_timers.lock().count_waiting(DEMAND_DEBOUNCE);
        let desired_replicas = scaler.compute_replicas(&pool, current_replicas, waiting);
        if desired_replicas == current_replicas {
            return Ok(true);
        }
        tracing::info!(pool = pool.name, from = current_replicas, to = desired_replicas, waiting, "scaling");
        let patch = json!({
            "metadata": {"resourceVersion": scale.metadata.resource_version},
            "spec": {"replicas": desired_replicas},
        });
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        let response = api::send_with_retry("scale the pool", || target.patch_scale(&pool.name, &params, &patch));
        Ok(response.await?.ok().is_some())
    }
}
