//! Gets a configured pod for a run id. Each step starts from the state of the Lease, so any worker can continue from
//! where another stopped.

use std::{convert::Infallible, sync::Arc, time::Duration};

use codec::{ErrorCode, RunConfig, RunId};
use futures::future::BoxFuture;
use k8s_openapi::jiff::Timestamp;
use net::backoff::add_jitter;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    api,
    claim_guard::{CLEANUP_TIMEOUT, ClaimGuard},
    context::PoolContext,
    lease::{ClaimKey, PodBinding, RunLease},
    lease_holder::LeaseHolder,
    pod::{HostPod, PodPhase, create_pod_gone_error},
    pod_claim::{PodClaim, ProbedHost, require_own_run},
    source::CandidatePod,
};
use crate::{
    client::{HostClient, HostState},
    error::{Error, ErrorKind},
    run::Run,
};

/// Pods to try per claim: enough to skip one that a rollout is replacing, too few for a faulty worker to drain a pool.
const MAX_POD_ATTEMPTS: u32 = 3;
const API_RETRY_DELAY: Duration = Duration::from_secs(2);
const CONFIGURE_POLL_INTERVAL: Duration = Duration::from_millis(100);
const FIRST_PROGRESS_DELAY: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The state of a claim that has no pod yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClaimProgress {
    /// The time since the claim started.
    pub waited: Duration,
    /// The number of claims before it in the queue, up to 1,000.
    pub ahead: usize,
    /// Why it has no pod.
    pub reason: String,
}

/// Builds a run's configuration. It is called only once the run has a pod.
pub(super) type ConfigFactory<'a> = Box<dyn FnMut() -> BoxFuture<'a, Result<RunConfig, Error>> + Send + 'a>;
pub(super) type ProgressCallback<'a> = Box<dyn Fn(ClaimProgress) + Send + Sync + 'a>;

/// One claim in progress.
pub(super) struct Acquisition<'a> {
    pool: &'a Arc<PoolContext>,
    run_id: &'a RunId,
    key: ClaimKey,
    started_at: Instant,
    on_progress: &'a ProgressCallback<'a>,
    guard: ClaimGuard,
    candidate: Option<CandidatePod>,
    pending_connection: Option<PendingConnection>,
    /// The error to report if the claim times out now.
    last_error: Option<Error>,
    /// A pod's UID, and the configuration that was built for it before a takeover.
    prepared_config: Option<(String, RunConfig)>,
}

enum ClaimResult {
    /// This claim holds the Lease, which owns the pod. The pod has yet to be configured.
    PodAdopted(LeaseHolder, PodBinding, Box<HostPod>),
    /// Another claim holds the pod with this UID. Building the configuration may fail, so it precedes the takeover.
    ConfigRequired(String),
    /// A configured run was taken over from another claim.
    TakenOver(Run),
}

/// A connection to a candidate pod, opened in parallel with the API requests. Nothing but a probe is sent on it until
/// the Lease owns the pod.
struct PendingConnection {
    binding: PodBinding,
    client: HostClient,
    _probe_task: AbortOnDropHandle<Result<HostState, Error>>,
}

impl<'a> Acquisition<'a> {
    pub fn new(pool: &'a Arc<PoolContext>, run_id: &'a RunId, on_progress: &'a ProgressCallback<'a>) -> Self {
        Self {
            pool,
            run_id,
            key: ClaimKey { started_at: Timestamp::now(), holder: pool.generate_holder_identity() },
            started_at: Instant::now(),
            on_progress,
            guard: ClaimGuard::new(pool),
            candidate: None,
            pending_connection: None,
            last_error: None,
            prepared_config: None,
        }
    }

    /// Waits up to `claim_timeout` for a pod and configures it. Rolls the claim back on failure.
    pub async fn acquire_run(mut self, claim_timeout: Duration, build_config: ConfigFactory<'_>) -> Result<Run, Error> {
        let result = self.try_pods(claim_timeout, build_config).await;
        self.candidate = None;
        match result {
            Ok(_) => self.guard.commit(),
            Err(_) => self.guard.roll_back().await,
        }
        result
    }

    async fn try_pods(&mut self, claim_timeout: Duration, mut build_config: ConfigFactory<'_>) -> Result<Run, Error> {
        let mut attempt_count = 0;
        loop {
            let Ok(result) = timeout_at(self.started_at + claim_timeout, self.claim_pod()).await else {
                let (Error { code, message, .. }, pool_name) = (self.diagnose_wait().await, &self.pool.spec.pool_name);
                let message = format!("the pool {pool_name} gave no pod in {claim_timeout:?}: {message}");
                return Err(Error::retryable(code, message));
            };
            let (holder, binding, pod) = match result? {
                ClaimResult::PodAdopted(holder, binding, pod) => (holder, binding, *pod),
                ClaimResult::ConfigRequired(pod_uid) => {
                    self.prepared_config = Some((pod_uid, build_config().await?));
                    continue;
                }
                ClaimResult::TakenOver(run) => return Ok(run),
            };
            let pod_terminated = self.pool.pods.get_termination_token(&pod.uid);
            let is_inherited = holder.get_lease().await.has_inherited_pod();
            let client = match &self.pending_connection {
                Some(connection) if connection.binding == binding => connection.client.clone(),
                _ => self.pool.credentials.create_client(self.run_id, &binding, &pod)?,
            };
            let config = match self.prepared_config.take() {
                Some((pod_uid, config)) if pod_uid == pod.uid => config,
                _ => build_config().await?,
            };
            let result = pod_terminated.run_until_cancelled(configure_host(&client, &config, is_inherited)).await;
            let Err(error) = result.unwrap_or_else(|| Err(create_pod_gone_error(&pod.name))) else {
                let claim = PodClaim { pool: self.pool.clone(), holder, pod, pod_terminated };
                return Ok(Run::new(self.run_id.clone(), client, claim));
            };

            attempt_count += 1;
            // A Ready pod that only this worker cannot reach may be running turns, so it is not replaced.
            let may_be_in_use = is_inherited && pod.phase == PodPhase::Ready && error.kind == ErrorKind::Unreachable;
            let is_last_attempt = attempt_count == MAX_POD_ATTEMPTS || self.started_at.elapsed() >= claim_timeout;
            if may_be_in_use || is_last_attempt || !error.retryable {
                return Err(error);
            }
            tracing::warn!(run_id = %self.run_id, pod = pod.name, %error, "a pod failed to configure; trying another");
            self.replace_pod(&holder).await?;
        }
    }

    async fn claim_pod(&mut self) -> Result<ClaimResult, Error> {
        loop {
            match self.advance_claim().await {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => self.last_error = None,
                Err(error) if api::is_unavailable(&error) || error.code == ErrorCode::PoolQuotaExceeded => {
                    self.report_progress(&error);
                    self.last_error = Some(error);
                    sleep(add_jitter(API_RETRY_DELAY)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes the next of three steps: hold the Lease, bind a pod to it, adopt that pod. Returns `None` until the last.
    async fn advance_claim(&mut self) -> Result<Option<ClaimResult>, Error> {
        let Some(holder) = self.guard.holder.clone().filter(|holder| !holder.lease_lost().is_cancelled()) else {
            return self.acquire_lease().await;
        };
        let lease = holder.get_lease().await;
        let Some(binding) = lease.get_binding() else {
            let candidate = match self.candidate.take() {
                Some(candidate) => candidate,
                None => tokio::select! {
                    candidate = self.pool.source.wait_for_pod(&lease, &self.key) => candidate?,
                    () = holder.lease_lost().cancelled() => return Ok(None),
                    never = self.report_progress_periodically() => match never {},
                },
            };
            let (spec, binding) = (self.pool.spec.get_latest()?, self.set_candidate(Some(candidate))?);
            holder.update_lease(|lease| lease.set_binding(&spec, lease.get_binding().or(binding.clone()))).await?;
            return Ok(None);
        };
        let candidate = self.candidate.take().filter(|candidate| candidate.pod.uid == binding.pod_uid);
        let adopted_pod = self.pool.source.adopt_pod(&lease, &binding, candidate).await?;
        // A draining host still accepts its token, but starts no turn.
        self.guard.adopted_pod = adopted_pod.filter(|pod| pod.phase != PodPhase::Terminating);
        match self.guard.adopted_pod.clone() {
            Some(pod) => Ok(Some(ClaimResult::PodAdopted(holder, binding, pod.into()))),
            None => self.replace_pod(&holder).await.map(|()| None),
        }
    }

    /// Creates the Lease, or takes over an existing one. Leaves `guard.holder` unset if another worker writes first.
    async fn acquire_lease(&mut self) -> Result<Option<ClaimResult>, Error> {
        let spec = self.pool.spec.get_latest()?;
        let mut lease = RunLease::new(&spec, self.run_id.as_str(), &self.key);
        self.candidate = None;
        lease.set_binding(&spec, self.set_candidate(self.pool.source.try_reserve_pod(&self.key))?);
        let lease_name = lease.name().to_owned();
        self.guard.create_lease(lease).await?;
        if self.guard.holder.is_none()
            && let Some(existing_lease) = self.pool.leases.read_lease(&lease_name).await?
        {
            return self.take_over_lease(existing_lease).await;
        }
        Ok(None)
    }

    /// A Ready pod may be running another worker's turn, so every step that could fail the claim precedes the write.
    async fn take_over_lease(&mut self, existing_lease: RunLease) -> Result<Option<ClaimResult>, Error> {
        if existing_lease.holder() != self.key.holder
            && let Some(binding) = existing_lease.get_binding()
            && let Some(pod) = self.pool.source.adopt_pod(&existing_lease, &binding, None).await?
            && pod.phase == PodPhase::Ready
        {
            self.candidate = None;
            let message = format!("the run has the pod {} already, which does not respond", pod.name);
            self.last_error = Some(Error::retryable(ErrorCode::A2aTransportFailure, message));
            let host = ProbedHost::probe_host(self.pool, self.run_id, &binding, pod).await?;
            self.last_error = None;
            let has_config = self.prepared_config.as_ref().is_some_and(|(pod_uid, _)| *pod_uid == binding.pod_uid);
            match host.state {
                HostState::Unusable => {}
                _ if !has_config => return Ok(Some(ClaimResult::ConfigRequired(binding.pod_uid))),
                HostState::OwnRun => {
                    return Ok(host.take_over_run(existing_lease, &self.key.holder).await?.map(ClaimResult::TakenOver));
                }
                HostState::Standby => {}
            }
        }
        self.guard.take_over_lease(existing_lease, self.key.holder.clone()).await.map(|()| None)
    }

    /// Unbinds the Lease's pod and deletes it. The Lease is written first, so that only its holder deletes a pod.
    async fn replace_pod(&mut self, holder: &LeaseHolder) -> Result<(), Error> {
        let (old_lease, spec) = (holder.get_lease().await, self.pool.spec.get_latest()?);
        let old_pod = self.guard.adopted_pod.take();
        let new_binding = self.set_candidate(self.pool.source.try_reserve_pod(&self.key))?;
        if holder.update_lease(|lease| lease.set_binding(&spec, new_binding.clone())).await? {
            self.pool.source.delete_pod(&old_lease, old_pod.as_ref()).await?;
        }
        Ok(())
    }

    /// Stores `candidate` and starts connecting to its pod. Returns the binding to write to the Lease.
    fn set_candidate(&mut self, candidate: Option<CandidatePod>) -> Result<Option<PodBinding>, Error> {
        self.candidate = candidate;
        let Some(CandidatePod { pod, .. }) = &self.candidate else { return Ok(None) };
        let binding = self.pool.credentials.create_binding(pod)?;
        let client = self.pool.credentials.create_client(self.run_id, &binding, pod)?;
        let probe_client = client.clone();
        let _probe_task = AbortOnDropHandle::new(tokio::spawn(async move { probe_client.probe().await }));
        self.pending_connection = Some(PendingConnection { binding: binding.clone(), client, _probe_task });
        Ok(Some(binding))
    }

    async fn report_progress_periodically(&self) -> Infallible {
        sleep(FIRST_PROGRESS_DELAY).await;
        loop {
            self.report_progress(&self.diagnose_wait().await);
            sleep(PROGRESS_INTERVAL).await;
        }
    }

    fn report_progress(&self, cause: &Error) {
        let (waited, ahead) = (self.started_at.elapsed(), self.pool.source.count_claims_ahead(&self.key));
        (self.on_progress)(ClaimProgress { waited, ahead, reason: cause.message.clone() });
    }

    /// Finds out why this claim has no pod yet.
    async fn diagnose_wait(&self) -> Error {
        let diagnosis = async {
            if let Some(error) = &self.last_error {
                return Err(error.clone());
            }
            self.pool.spec.get_latest()?;
            let holder = self.guard.holder.as_ref().ok_or_else(|| api::create_timeout_error("create a run's Lease"))?;
            self.pool.source.diagnose_shortage(&holder.get_lease().await).await
        };
        match timeout(CLEANUP_TIMEOUT, diagnosis).await {
            Ok(Ok(Some(error)) | Err(error)) => error,
            Ok(Ok(None)) => {
                Error::retryable(ErrorCode::PoolExhausted, "no standby pod is ready; new ones are starting")
            }
            Err(_) => api::create_timeout_error("read the pool's state"),
        }
    }
}

/// Ensures that the host is configured for the run of `config`. If `is_inherited`, an earlier claim chose the pod and
/// may have configured it already, with other credentials.
async fn configure_host(client: &HostClient, config: &RunConfig, is_inherited: bool) -> Result<(), Error> {
    let mut state = if is_inherited { client.probe().await? } else { HostState::Standby };
    while state == HostState::Standby {
        match client.configure(config).await {
            // Another `/configure` came first. Once it has finished, the probe shows which run it was for.
            Err(error) if error.code == ErrorCode::AlreadyConfigured => sleep(CONFIGURE_POLL_INTERVAL).await,
            result => return result.map(drop),
        }
        state = client.probe().await?;
    }
    require_own_run(state, &config.run_id)
}
