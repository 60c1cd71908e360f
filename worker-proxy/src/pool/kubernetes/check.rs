//! Checks whether a worker could claim a pod, without claiming one.

use std::sync::Arc;

use codec::{ErrorCode, RunId};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;

use super::{
    api::{self, Cluster},
    certificate_expiry::{check_host_expiry, check_worker_expiry},
    credentials::WorkerCredentials,
    pod::HostPod,
    settings::KubernetesSettings,
    spec::{PoolBackend, PoolSpec, SpecWatch},
    status::{EntryState, PoolStatus, read_pool_status},
};
use crate::error::{Error, ErrorKind};

/// Each rule is an API group, a resource and its verbs.
type RbacRules = &'static [(&'static str, &'static str, &'static [&'static str])];

const COMMON_RULES: RbacRules = &[
    ("coordination.k8s.io", "leases", &["get", "list", "watch", "create", "update", "delete"]),
    ("", "pods", &["get", "list", "watch"]),
];
const DEPLOYMENT_RULES: RbacRules = &[("", "pods", &["patch", "delete"]), ("apps", "deployments", &["get"])];
const AGENT_SANDBOX_RULES: RbacRules = &[
    ("extensions.agents.x-k8s.io", "sandboxclaims", &["get", "list", "watch", "create", "delete"]),
    ("agents.x-k8s.io", "sandboxes", &["get"]),
];

/// The result of checking one requirement of a worker.
#[derive(Clone, Debug)]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// What was found, or what is wrong.
    pub outcome: Result<String, String>,
    /// Whether claims already fail for this reason.
    pub blocks_claims: bool,
}

#[derive(Default)]
struct CheckReport(Vec<Check>);

impl CheckReport {
    /// Records a check that claims depend on. `result` holds a value, which is returned, and its description.
    fn record_required<T>(&mut self, name: &str, result: Result<(T, String), Error>) -> Option<T> {
        let (value, outcome) = match result {
            Ok((value, description)) => (Some(value), Ok(description)),
            Err(error) => (None, Err(error.message)),
        };
        self.0.push(Check { name: name.into(), outcome, blocks_claims: value.is_none() });
        value
    }

    /// Records a check whose failure does not block claims yet.
    fn record_advisory(&mut self, name: &str, outcome: Result<String, String>) {
        self.0.push(Check { name: name.into(), outcome, blocks_claims: false });
    }

    /// Stops at the first failure on which all remaining checks depend.
    async fn record_all(&mut self, settings: &KubernetesSettings) -> Option<()> {
        let directory = &settings.credentials_dir;
        let description = format!("a certificate and a token key in {}", directory.display());
        let credentials = WorkerCredentials::from_directory(directory).map(|credentials| (credentials, description));
        let credentials = self.record_required("worker credentials", credentials);
        if credentials.is_some() {
            self.record_advisory("worker certificate", check_worker_expiry(directory));
        }
        let cluster = self.record_required("cluster", connect_to_cluster(settings).await)?;
        let pool = self.record_required("pool", find_pool(&cluster, settings).await)?;
        self.record_required("permissions", check_permissions(&cluster, &pool).await)?;
        let status = match read_pool_status(&cluster, &pool).await {
            Ok(status) => status,
            Err(error) => return self.record_required("pods", Err(error)),
        };
        let (outcome, warm_entry) =
            (check_pods(&status), status.entries.iter().find(|entry| entry.state == EntryState::Warm));
        let blocks_claims = outcome.is_err() && warm_entry.is_none();
        self.0.push(Check { name: "pods".into(), outcome, blocks_claims });
        self.record_advisory("manager", check_manager(&status));

        let credentials = credentials.filter(|_| !blocks_claims)?;
        match warm_entry.and_then(|entry| entry.pod.as_ref()) {
            Some(pod_name) => {
                let pod = self.record_required("standby host", probe_pod(&cluster, &credentials, pod_name).await)?;
                self.0.push(check_host_certificate(Ok(pod), &credentials).await);
            }
            None => self.record_advisory("standby host", Ok("not checked, since this pool keeps none warm".into())),
        }
        Some(())
    }
}

/// Checks the worker's credentials and permissions, the pool, the connection to a standby host, and both certificates.
pub async fn run_checks(settings: &KubernetesSettings) -> Vec<Check> {
    let mut report = CheckReport::default();
    report.record_all(settings).await;
    report.0
}

pub(super) async fn check_host_certificate(pod: Result<HostPod, Error>, credentials: &WorkerCredentials) -> Check {
    let outcome = match pod {
        Ok(HostPod { address: Some(address), .. }) => check_host_expiry(address, &credentials.tls).await,
        Ok(pod) => Err(format!("cannot read it: {} has no address", pod.name)),
        Err(error) => Err(format!("cannot read it: {error}")),
    };
    Check { name: "host certificate".into(), outcome, blocks_claims: false }
}

fn create_check_error(message: String) -> Error {
    Error::permanent(ErrorCode::CheckFailed, message)
}

async fn connect_to_cluster(settings: &KubernetesSettings) -> Result<(Cluster, String), Error> {
    let cluster = Cluster::connect(&settings.cluster).await?;
    let advice = "check whether `kubectl version` works here, with the same context";
    let version = cluster.get_version().await.map_err(|error| create_check_error(format!("{error}: {advice}")))?;
    Ok((cluster, format!("Kubernetes {version}")))
}

async fn find_pool(cluster: &Cluster, settings: &KubernetesSettings) -> Result<(Arc<PoolSpec>, String), Error> {
    let name = settings.get_pool_name()?;
    let spec = SpecWatch::start(cluster, name).await?.get_latest()?;
    Ok((spec, format!("{name} in the namespace {}", cluster.namespace())))
}

async fn check_permissions(cluster: &Cluster, pool: &PoolSpec) -> Result<((), String), Error> {
    let (reviews, params) = (cluster.cluster_scoped_api::<SelfSubjectAccessReview>(), PostParams::default());
    let backend_rules = if pool.backend == PoolBackend::Deployment { DEPLOYMENT_RULES } else { AGENT_SANDBOX_RULES };
    let mut denied_permissions = Vec::new();
    for &(group, resource, verbs) in COMMON_RULES.iter().chain(backend_rules) {
        for &verb in verbs {
            let resource_attributes = Some(ResourceAttributes {
                namespace: Some(cluster.namespace().into()),
                group: Some(group.into()),
                resource: Some(resource.into()),
                name: (resource == "deployments").then(|| pool.name.clone()),
                verb: Some(verb.into()),
                ..Default::default()
            });
            let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
            let review = SelfSubjectAccessReview { spec, ..Default::default() };
            let response = api::send_with_retry("review a permission", || reviews.create(&params, &review)).await?;
            if !response.ok().and_then(|review| review.status).is_some_and(|status| status.allowed) {
                denied_permissions.push(format!("{verb} {resource}"));
            }
        }
    }
    if !denied_permissions.is_empty() {
        let advice = "use the chart's worker service account, or name this one in workers.extraSubjects";
        return Err(create_check_error(format!("may not {}: {advice}", denied_permissions.join(", "))));
    }
    Ok(((), "all that a worker needs".into()))
}

fn check_pods(status: &PoolStatus) -> Result<String, String> {
    let [warm_count, starting_count, claimed_count] =
        [EntryState::Warm, EntryState::Starting, EntryState::Claimed].map(|state| status.count_entries(state));
    let mut starting_entries = status.entries.iter().filter(|entry| entry.state == EntryState::Starting);
    match status.problem.as_ref().or(starting_entries.find_map(|entry| entry.problem.as_ref())) {
        Some(problem) => Err(format!("{warm_count} warm, and others do not start: {problem}")),
        None if warm_count == 0 && status.min_warm > 0 => {
            Err(format!("none is warm, and {starting_count} are starting: if that persists, raise warm.min"))
        }
        None => Ok(format!("{warm_count} warm, {claimed_count} claimed")),
    }
}

fn check_manager(status: &PoolStatus) -> Result<String, String> {
    match status.managed {
        true => Ok("running".into()),
        false => Err("none is running, so the pool is neither scaled nor reaped: see the manager's Deployment".into()),
    }
}

async fn probe_pod(cluster: &Cluster, credentials: &WorkerCredentials, name: &str) -> Result<(HostPod, String), Error> {
    let pod = HostPod::read_pod(&cluster.namespaced_api(), name).await?;
    let pod = pod.ok_or_else(|| create_check_error(format!("{name} was just deleted")))?;
    let client = credentials.create_client(&RunId::random(), &credentials.create_binding(&pod)?, &pod)?;
    client.probe().await.map_err(|error| {
        let advice = match error.kind {
            ErrorKind::Refused => {
                "Mount the Secrets of the release that the pool belongs to, and check that none has expired"
            }
            _ => "Run this in a pod with the label turnbridge/worker: NetworkPolicy admits no other",
        };
        create_check_error(format!("{name}: {error}. {advice}"))
    })?;
    Ok((pod, format!("{name} accepts this worker's certificate")))
}
