//! Pods from a Deployment of standby hosts. One conditional patch takes a pod out of its ReplicaSet.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use codec::ErrorCode;
use k8s_openapi::api::{apps::v1::Deployment, coordination::v1::Lease, core::v1::Pod};
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::{
        reflector::{Store, store::Writer},
        watcher,
    },
};
use serde_json::json;
use tokio::{sync::Mutex, time::Instant};

use super::{
    interface::PodSource,
    reservation::{CandidatePod, SharedQueue},
};
use crate::{
    error::Error,
    pool::kubernetes::{
        api::{self, Cluster},
        lease::{ClaimKey, PodBinding, RunLease},
        pod::{HostPod, PodPhase, StateLabel, convert_creation_failure},
        pod_watch::PodWatch,
        spec::{POOL_LABEL, STATE_LABEL},
        watch::{self, WatchTask},
    },
};

/// A diagnosis is cached for this long, so that its cost does not grow with the number of waiting claims.
const DIAGNOSIS_TTL: Duration = Duration::from_secs(1);

pub(in crate::pool::kubernetes) struct DeploymentSource {
    pool_name: String,
    pods: Api<Pod>,
    deployments: Api<Deployment>,
    pod_store: Store<Pod>,
    queue: SharedQueue,
    cached_diagnosis: Mutex<Option<(Instant, Option<Error>)>>,
    _remote_claim_watch: WatchTask,
}

impl DeploymentSource {
    /// `worker_id` is the prefix of this worker's holder identities.
    pub async fn start(cluster: &Cluster, pool_name: &str, worker_id: &str) -> Result<(Self, PodWatch), Error> {
        let queue = SharedQueue::default();
        let pod_queue = queue.clone();
        let (pod_watch, _remote_claim_watch) = tokio::try_join!(
            PodWatch::start(cluster, pool_name, move |uid, pod| {
                pod_queue.update_and_dispatch(|queue| queue.update_pod(uid, pod));
            }),
            watch_remote_claims(cluster, pool_name, worker_id.to_owned(), queue.clone()),
        )?;
        let source = Self {
            pool_name: pool_name.into(),
            pods: cluster.namespaced_api(),
            deployments: cluster.namespaced_api(),
            pod_store: pod_watch.store.clone(),
            queue,
            cached_diagnosis: Mutex::default(),
            _remote_claim_watch,
        };
        Ok((source, pod_watch))
    }

    /// Relabels `pod` and makes `lease` its owner. Returns `false` if the pod has changed since it was read.
    async fn patch_pod(&self, lease: &RunLease, pod: &HostPod) -> Result<bool, Error> {
        let patch = Patch::Merge(json!({"metadata": {
            "resourceVersion": pod.resource_version,
            "labels": {STATE_LABEL: "claimed"},
            "ownerReferences": [lease.to_owner_reference()],
            "annotations": {
                "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
                "karpenter.sh/do-not-disrupt": "true",
            },
        }}));
        let params = PatchParams::default();
        let response = api::send_with_retry("claim a pod", || self.pods.patch_metadata(&pod.name, &params, &patch));
        Ok(response.await?.ok().is_some())
    }

    /// Only standby pods count: the failure of a claimed pod delays no other claim.
    fn find_standby_error(&self) -> Option<Error> {
        self.pod_store.state().iter().find_map(|pod| match HostPod::from(&**pod) {
            HostPod { phase: PodPhase::Unready(error), state_label: Some(StateLabel::Standby), .. } => error,
            _ => None,
        })
    }
}

/// Keeps `queue` informed of the waiting claims of other workers.
async fn watch_remote_claims(
    cluster: &Cluster,
    pool_name: &str,
    worker_id: String,
    queue: SharedQueue,
) -> Result<WatchTask, Error> {
    let config = watcher::Config::default().labels(&format!("{POOL_LABEL}={pool_name},{STATE_LABEL}=waiting"));
    let mut keys_by_lease_uid = HashMap::<String, ClaimKey>::new();
    let handle_change = move |uid: &str, lease: Option<&Lease>| {
        let key = lease.map(|lease| RunLease(lease.clone()).get_claim_key());
        // No pod is dispatched here: a remote claim stops waiting just before it patches a pod that still looks free.
        let mut queue = queue.lock();
        if let Some(previous_key) = keys_by_lease_uid.remove(uid) {
            queue.remove_remote_claim(&previous_key);
        }
        if let Some(key) = key.filter(|key| !key.holder.starts_with(&worker_id)) {
            keys_by_lease_uid.insert(uid.into(), key.clone());
            queue.add_remote_claim(key);
        }
    };
    let events = watch::stream_events(cluster.namespaced_api(), config);
    Ok(watch::start_reflector("watch the waiting claims", Writer::default(), events, handle_change).await?.1)
}

/// Finds out why a pool's Deployment creates no pods. Returns `None` if nothing prevents it.
pub(in crate::pool::kubernetes) async fn diagnose_deployment(
    deployments: &Api<Deployment>,
    pool_name: &str,
) -> Result<Option<Error>, Error> {
    let response = api::send_with_retry("read the pool's Deployment", || deployments.get(pool_name)).await?;
    let Some(deployment) = response.ok() else {
        return Ok(Some(Error::retryable(ErrorCode::PoolNotFound, "its Deployment is missing")));
    };
    if deployment.spec.is_some_and(|spec| spec.replicas == Some(0)) {
        return Ok(Some(Error::retryable(
            ErrorCode::PoolExhausted,
            "it is scaled to zero; is the pool manager running?",
        )));
    }
    let mut conditions = deployment.status.and_then(|status| status.conditions).into_iter().flatten();
    let failure = conditions.find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
    Ok(failure.map(|failure| convert_creation_failure(&failure.message.unwrap_or_default())))
}

#[async_trait]
impl PodSource for DeploymentSource {
    fn try_reserve_pod(&self, key: &ClaimKey) -> Option<CandidatePod> {
        self.queue.try_reserve_pod(key)
    }

    async fn wait_for_pod(&self, _: &RunLease, key: &ClaimKey) -> Result<CandidatePod, Error> {
        Ok(self.queue.wait_for_pod(key).await)
    }

    async fn adopt_pod(
        &self,
        lease: &RunLease,
        binding: &PodBinding,
        candidate: Option<CandidatePod>,
    ) -> Result<Option<HostPod>, Error> {
        let (mut cached_pod, mut reservation) =
            candidate.map_or((None, None), |candidate| (Some(candidate.pod), candidate.reservation));
        let adopted_pod = loop {
            let pod = match cached_pod.take() {
                None => HostPod::read_pod(&self.pods, &binding.pod_name).await?,
                pod => pod,
            };
            match pod.filter(|pod| pod.uid == binding.pod_uid && pod.phase != PodPhase::Terminated) {
                Some(pod) if pod.owner_uid.as_deref() == Some(lease.uid()) => break Some(pod),
                Some(pod) if pod.is_claimable() => {
                    if self.patch_pod(lease, &pod).await? {
                        break Some(pod);
                    }
                }
                _ => break None,
            }
        };
        if let Some(reservation) = &mut reservation {
            reservation.was_claim_attempted = true;
        }
        Ok(adopted_pod)
    }

    async fn delete_pod(&self, _: &RunLease, adopted_pod: Option<&HostPod>) -> Result<(), Error> {
        match adopted_pod {
            Some(pod) => pod.delete_pod(&self.pods).await,
            None => Ok(()),
        }
    }

    fn count_claims_ahead(&self, key: &ClaimKey) -> usize {
        self.queue.lock().count_claims_ahead(key)
    }

    async fn diagnose_shortage(&self, _: &RunLease) -> Result<Option<Error>, Error> {
        let mut cache_entry = self.cached_diagnosis.lock().await;
        if let Some((_, diagnosis)) = cache_entry.as_ref().filter(|(time, _)| time.elapsed() < DIAGNOSIS_TTL) {
            return Ok(diagnosis.clone());
        }
        let deployment_error = diagnose_deployment(&self.deployments, &self.pool_name).await?;
        let diagnosis = self.find_standby_error().or(deployment_error);
        *cache_entry = Some((Instant::now(), diagnosis.clone()));
        Ok(diagnosis)
    }
}
