//! The pool from which a worker claims pods.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use codec::{ErrorCode, RunConfig, RunId};
use futures::FutureExt;

use super::{
    acquire::{Acquisition, ClaimProgress, ProgressCallback},
    check::{self, Check},
    claim_guard::CLEANUP_TIMEOUT,
    context::PoolContext,
    pod_claim::{ProbedHost, require_own_run},
    settings::KubernetesSettings,
    spec::PoolBackend,
};
use crate::{
    error::Error,
    pool::interface::{Pool, instrument_claim},
    run::Run,
};

/// Warm pods in a Kubernetes cluster, as the chart installs them. Clones share one set of watches.
///
/// It uses the `backend` that the pool has at [`connect`](Self::connect): a Deployment or agent-sandbox.
#[derive(Clone)]
pub struct KubernetesPool(Arc<PoolContext>);

impl KubernetesPool {
    /// Loads the credentials and starts watching the pool. Fails if the pool or a permission is missing.
    pub async fn connect(settings: KubernetesSettings) -> Result<Self, Error> {
        Ok(Self(Arc::new(PoolContext::connect(&settings).await?)))
    }

    /// Like [`Pool::acquire`], with progress reports, a custom timeout, or credentials fetched once there is a pod.
    ///
    /// ```no_run
    /// # use worker_proxy::{Error, kubernetes::KubernetesPool};
    /// # use codec::{CopilotCredential, RunConfig, RunId};
    /// # async fn fetch_credential() -> Result<CopilotCredential, Error> { std::future::pending().await }
    /// # async fn example(pool: KubernetesPool, id: RunId) -> Result<(), Error> {
    /// let run = pool
    ///     .claim(&id)
    ///     .on_progress(|progress| eprintln!("waiting: {}", progress.reason))
    ///     .configure(|| async { Ok(RunConfig::new(id.clone(), fetch_credential().await?)) })
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn claim<'a>(&'a self, run_id: &'a RunId) -> PendingClaim<'a> {
        let log_progress = move |ClaimProgress { waited, ahead, reason }| {
            tracing::info!(%run_id, ?waited, ahead, reason, "waiting for a pod");
        };
        PendingClaim { pool: &self.0, run_id, timeout: self.0.claim_timeout, on_progress: Box::new(log_progress) }
    }

    /// Checks the certificate of the host of `run`, for a pool that has no standby host for `run_checks` to use.
    pub async fn check_host(&self, run: &Run) -> Check {
        let pod = self.0.find_run(run.id()).await.map(|(.., pod)| pod);
        check::check_host_certificate(pod, &self.0.credentials).await
    }

    pub(in crate::pool) fn require_agent_sandbox(&self) -> Result<(), Error> {
        if self.0.backend == PoolBackend::AgentSandbox {
            return Ok(());
        }
        let message = format!("the pool {} is a Deployment: set its `backend` to agent-sandbox", self.0.spec.pool_name);
        Err(Error::permanent(ErrorCode::PoolInvalid, message))
    }
}

/// A builder for a claim, which [`Self::configure`] starts. See [`KubernetesPool::claim`].
#[must_use]
pub struct PendingClaim<'a> {
    pool: &'a Arc<PoolContext>,
    run_id: &'a RunId,
    timeout: Duration,
    on_progress: ProgressCallback<'a>,
}

impl<'a> PendingClaim<'a> {
    /// Sets how long to wait for a pod. After `timeout`, the claim fails with the cause of the shortage.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// Calls `callback`, instead of logging, after one second without a pod and then every five seconds.
    pub fn on_progress(self, callback: impl Fn(ClaimProgress) + Send + Sync + 'a) -> Self {
        Self { on_progress: Box::new(callback), ..self }
    }

    /// Claims a pod, then calls `build_config` and configures the pod. Each replacement of a failed pod repeats this.
    ///
    /// A claim that fails or is dropped deletes its Lease and its pod, unless the run had that pod before.
    pub async fn configure<F>(self, mut build_config: impl FnMut() -> F + Send) -> Result<Run, Error>
    where
        F: Future<Output = Result<RunConfig, Error>> + Send,
    {
        let run_id = self.run_id;
        let validate_config = move |config: Result<RunConfig, Error>| match config? {
            config if config.run_id == *run_id => config.validate().map(|()| config).map_err(Into::into),
            RunConfig { run_id: config_run_id, .. } => {
                let message = format!("the claim is for the run {run_id}, but the configuration for {config_run_id}");
                Err(Error::permanent(ErrorCode::InvalidConfiguration, message))
            }
        };
        let acquire_future = Acquisition::new(self.pool, run_id, &self.on_progress)
            .acquire_run(self.timeout, Box::new(move || build_config().map(validate_config).boxed()));
        instrument_claim(run_id, acquire_future).await
    }
}

#[async_trait]
impl Pool for KubernetesPool {
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error> {
        config.validate()?;
        self.claim(&config.run_id).configure(|| async { Ok(config.clone()) }).await
    }

    async fn attach(&self, run_id: &RunId) -> Result<Run, Error> {
        let pool = &self.0;
        loop {
            let (lease, binding, pod) = pool.find_run(run_id).await?;
            let host = ProbedHost::probe_host(pool, run_id, &binding, pod).await?;
            require_own_run(host.state, run_id)?;
            if let Some(run) = host.take_over_run(lease, &pool.generate_holder_identity()).await? {
                return Ok(run);
            }
        }
    }

    async fn settle(&self) {
        _ = tokio::time::timeout(CLEANUP_TIMEOUT, self.0.rollback_tasks.wait()).await;
    }
}
