//! The state that all claims of one pool share.

use std::time::Duration;

use codec::RunId;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use super::{
    api::Cluster,
    credentials::WorkerCredentials,
    lease::{PodBinding, RunLease},
    lease_holder::{LeaseClient, LeaseHolder},
    pod::{HostPod, create_pod_gone_error},
    pod_watch::PodWatch,
    settings::KubernetesSettings,
    source::{AgentSandboxSource, DeploymentSource, PodSource},
    spec::{PoolBackend, SpecWatch},
};
use crate::error::Error;

pub(super) struct PoolContext {
    pub spec: SpecWatch,
    pub leases: LeaseClient,
    pub pods: PodWatch,
    pub source: Box<dyn PodSource>,
    pub credentials: WorkerCredentials,
    /// The tasks that roll back incomplete claims.
    pub rollback_tasks: TaskTracker,
    /// Runs the rollbacks, because a claim may be dropped outside any runtime.
    pub runtime: Handle,
    /// The backend at the time of connection.
    pub backend: PoolBackend,
    pub claim_timeout: Duration,
    /// The prefix of this worker's holder identities.
    worker_id: String,
}

impl PoolContext {
    pub async fn connect(settings: &KubernetesSettings) -> Result<Self, Error> {
        let pool_name = settings.get_pool_name()?;
        let credentials = WorkerCredentials::from_directory(&settings.credentials_dir)?;
        let cluster = Cluster::connect(&settings.cluster).await?;
        let spec = SpecWatch::start(&cluster, pool_name).await?;
        let backend = spec.get_latest()?.backend;
        let hostname = std::env::var("HOSTNAME").unwrap_or_else(|_| "worker".into());
        let worker_id = format!("{hostname}/{:08x}", fastrand::u32(..));
        let (source, pods): (Box<dyn PodSource>, _) = match backend {
            PoolBackend::Deployment => {
                let (source, pods) = DeploymentSource::start(&cluster, pool_name, &worker_id).await?;
                (Box::new(source), pods)
            }
            PoolBackend::AgentSandbox => {
                let pods = PodWatch::start(&cluster, pool_name, |_, _| ()).await?;
                (Box::new(AgentSandboxSource::new(&cluster, pool_name)), pods)
            }
        };
        let rollback_tasks = TaskTracker::new();
        // A closed tracker still accepts tasks, and its `wait` returns whenever it is empty.
        rollback_tasks.close();
        Ok(Self {
            spec,
            leases: LeaseClient::new(&cluster),
            pods,
            source,
            credentials,
            rollback_tasks,
            runtime: Handle::current(),
            backend,
            claim_timeout: Duration::from_secs(settings.claim_timeout_seconds.into()),
            worker_id,
        })
    }

    /// Finds the Lease and the pod of `run_id`, whichever worker holds them.
    pub async fn find_run(&self, run_id: &RunId) -> Result<(RunLease, PodBinding, HostPod), Error> {
        let lease = self.leases.read_lease(&RunLease::derive_name(&self.spec.pool_name, run_id.as_str())).await?;
        let Some((binding, lease)) = lease.and_then(|lease| Some((lease.get_binding()?, lease))) else {
            return Err(Error::run_not_found(run_id));
        };
        let pod = self.source.adopt_pod(&lease, &binding, None).await?;
        let pod = pod.ok_or_else(|| create_pod_gone_error(&binding.pod_name))?;
        Ok((lease, binding, pod))
    }

    /// A `holderIdentity` for one claim. Two claims of the same run must fence each other even within one worker.
    pub fn generate_holder_identity(&self) -> String {
        format!("{}/{:08x}", self.worker_id, fastrand::u32(..))
    }

    /// Deletes a run's Lease and then its pod. Does nothing if another worker has taken the run over.
    pub async fn release_run(&self, holder: &LeaseHolder, adopted_pod: Option<&HostPod>) -> Result<(), Error> {
        if let Some(lease) = holder.delete_lease().await?
            && let Err(error) = self.source.delete_pod(&lease, adopted_pod).await
        {
            tracing::warn!(run_id = lease.run_id(), %error, "left the run's pod to the garbage collector");
        }
        Ok(())
    }
}
