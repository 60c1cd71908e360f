//! A pool's pods and claims, for `worker-proxy status`.

use std::{collections::HashMap, fmt::Debug};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{coordination::v1::Lease, core::v1::Pod},
    jiff::Timestamp,
};
use kube::{Resource, api::ListParams};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    api::{self, Cluster},
    lease::RunLease,
    pod::{HostPod, PodPhase, StateLabel},
    settings::ClusterSettings,
    source::diagnose_deployment,
    spec::{self, POOL_LABEL, PoolBackend, PoolSpec, SpecWatch},
};
use crate::error::Error;

/// The heartbeat age above which `managed` is false. Six heartbeat periods, to allow for clock skew.
const MAX_HEARTBEAT_AGE_SECONDS: u64 = 60;
const LIST_PAGE_SIZE: u32 = 500;

/// A snapshot of one pool.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    /// The value that workers pass as `--pool`.
    pub name: String,
    /// The number of standby pods while no claim waits.
    pub min_warm: u32,
    /// The maximum number of standby pods while claims wait.
    pub max_warm: u32,
    /// Whether a manager wrote its heartbeat in the last minute.
    pub managed: bool,
    /// Why missing standby pods are not being created, such as a quota.
    pub problem: Option<String>,
    /// The pool's pods and claims, sorted by state and then oldest first.
    pub entries: Vec<PoolEntry>,
}

impl PoolStatus {
    /// The number of entries in `state`.
    pub fn count_entries(&self, state: EntryState) -> usize {
        self.entries.iter().filter(|entry| entry.state == state).count()
    }
}

/// A pod, a claim that waits for a pod, or a claim with its pod.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolEntry {
    /// The state of the pod or the claim.
    pub state: EntryState,
    /// The pod's name.
    pub pod: Option<String>,
    /// The id of the run that made the claim.
    pub run_id: Option<String>,
    /// The worker that holds the claim.
    pub holder: Option<String>,
    /// The age of the claim, or of the pod if it is unclaimed.
    pub age_seconds: u64,
    /// Why the pod is not ready, such as an image pull failure.
    pub problem: Option<String>,
}

/// The state of a [`PoolEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EntryState {
    /// A pod that can be claimed.
    Warm,
    /// A standby pod that is not ready.
    Starting,
    /// A run and its pod.
    Claimed,
    /// A run without a pod yet.
    Waiting,
    /// A run whose pod no longer exists.
    Lost,
    /// A pod that is being deleted, or has terminated.
    Stopping,
}

/// Reads the status of each pool in `pool_names`, or if that is empty, of all pools in the namespace.
pub async fn get_pool_statuses(settings: &ClusterSettings, pool_names: &[String]) -> Result<Vec<PoolStatus>, Error> {
    let cluster = Cluster::connect(settings).await?;
    let pool_names = spec::resolve_pool_names(&cluster, pool_names).await?;
    let read_status = async |name: &String| {
        let spec = SpecWatch::start(&cluster, name).await?.get_latest()?;
        read_pool_status(&cluster, &spec).await
    };
    futures::future::try_join_all(pool_names.iter().map(read_status)).await
}

pub(super) async fn read_pool_status(cluster: &Cluster, pool: &PoolSpec) -> Result<PoolStatus, Error> {
    let name = &pool.name;
    let (lease_api, heartbeat_name) = (cluster.namespaced_api::<Lease>(), pool.get_heartbeat_name());
    let (leases, pods, heartbeat) = tokio::try_join!(
        list_objects::<Lease>(cluster, "list the pool's Leases", RunLease::format_selector(name)),
        list_objects::<Pod>(cluster, "list the pool's pods", format!("{POOL_LABEL}={name}")),
        api::send_with_retry("read the manager's heartbeat", || lease_api.get(&heartbeat_name)),
    )?;

    let mut entries_by_pod_uid: HashMap<_, _> = pods.iter().map(create_pod_entry).collect();
    let mut entries = Vec::new();
    for lease in leases.into_iter().map(RunLease) {
        let (binding, key) = (lease.get_binding(), lease.get_claim_key());
        let pod_entry = binding.as_ref().and_then(|binding| entries_by_pod_uid.remove(&binding.pod_uid));
        entries.push(PoolEntry {
            state: match (&binding, &pod_entry) {
                (None, _) => EntryState::Waiting,
                (_, None) => EntryState::Lost,
                (_, Some(entry)) => entry.state.max(EntryState::Claimed),
            },
            pod: binding.map(|binding| binding.pod_name),
            run_id: Some(lease.run_id().into()),
            holder: Some(key.holder),
            age_seconds: get_age_seconds(key.started_at),
            problem: pod_entry.and_then(|entry| entry.problem),
        });
    }
    // A claimed pod without a Lease is reported as `Stopping`, because the garbage collector will delete it.
    entries.extend(entries_by_pod_uid.into_values().map(|entry| match entry.state {
        EntryState::Claimed => PoolEntry { state: EntryState::Stopping, ..entry },
        _ => entry,
    }));
    entries.sort_by_key(|entry| (entry.state, std::cmp::Reverse(entry.age_seconds), entry.pod.clone()));

    let heartbeat_time = heartbeat.ok().and_then(|lease| lease.spec?.renew_time);
    let managed = heartbeat_time.is_some_and(|time| get_age_seconds(time.0) <= MAX_HEARTBEAT_AGE_SECONDS);
    let is_standby = |entry: &&PoolEntry| matches!(entry.state, EntryState::Warm | EntryState::Starting);
    let is_below_minimum = entries.iter().filter(is_standby).count() < pool.min_warm as usize;
    let problem = match pool.backend == PoolBackend::Deployment && is_below_minimum {
        true => diagnose_deployment(&cluster.namespaced_api(), name).await?.map(|error| error.message),
        false => None,
    };
    Ok(PoolStatus { name: name.clone(), min_warm: pool.min_warm, max_warm: pool.max_warm, managed, problem, entries })
}

fn get_age_seconds(time: Timestamp) -> u64 {
    Timestamp::now().duration_since(time).as_secs().try_into().unwrap_or_default()
}

/// Returns the pod's UID and its entry.
fn create_pod_entry(pod: &Pod) -> (String, PoolEntry) {
    let age_seconds = pod.metadata.creation_timestamp.as_ref().map_or(0, |time| get_age_seconds(time.0));
    let HostPod { name, uid, phase, state_label, .. } = pod.into();
    let (state, problem) = match phase {
        PodPhase::Ready => (EntryState::Warm, None),
        PodPhase::Unready(error) => (EntryState::Starting, error.map(|error| error.message)),
        PodPhase::Terminating | PodPhase::Terminated => (EntryState::Stopping, None),
    };
    let state = if state_label == Some(StateLabel::Claimed) { state.max(EntryState::Claimed) } else { state };
    (uid, PoolEntry { state, pod: Some(name), run_id: None, holder: None, age_seconds, problem })
}

async fn list_objects<K>(cluster: &Cluster, action: &str, selector: String) -> Result<Vec<K>, Error>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    let (api, mut objects) = (cluster.namespaced_api::<K>(), Vec::new());
    let mut params = ListParams::default().labels(&selector).limit(LIST_PAGE_SIZE);
    while let Some(page) = api::send_with_retry(action, || api.list(&params)).await?.ok() {
        objects.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break;
        }
    }
    Ok(objects)
}
