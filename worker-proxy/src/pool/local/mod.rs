//! Warm hosts on this machine.

mod certificates;
mod process;
mod settings;

pub use certificates::Certificates;
pub use settings::LocalSettings;

use super::interface::{Pool, instrument_claim};
use crate::client::{HostAddress, HostClient};
use crate::error::Error;
use crate::run::{Claim, Run};
use async_trait::async_trait;
use codec::{ErrorCode, RunConfig, RunId, Secret};
use net::tls::{ClientTls, TlsFiles};
use parking_lot::Mutex;
use process::{HOST_ARGUMENT, HostProcess};
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

static CAN_BECOME_HOST: AtomicBool = AtomicBool::new(false);

/// Host processes on loopback, with ephemeral mutual TLS. They exit when this process does, even if it is killed.
#[derive(Clone)]
pub struct LocalPool(Arc<LocalPoolState>);

type StartingHost = AbortOnDropHandle<Result<HostProcess, Error>>;

struct LocalPoolState {
    settings: Arc<LocalSettings>,
    host_tls: Arc<TlsFiles>,
    worker_tls: ClientTls,
    standby_hosts: Mutex<VecDeque<StartingHost>>,
    runs: Mutex<HashMap<RunId, Arc<OnceCell<Run>>>>,
}

impl LocalPool {
    /// Call this first in `main`, before any runtime or thread starts. In a process that a pool started as a host,
    /// it runs the host and never returns.
    pub fn become_host_if_asked() {
        if std::env::args_os().nth(1).is_some_and(|argument| argument == HOST_ARGUMENT) {
            std::process::exit(agent_host::main(std::env::args_os().skip(1)).into());
        }
        CAN_BECOME_HOST.store(true, Relaxed);
    }

    /// Starts the standby hosts in the background. It must be called within a Tokio runtime.
    pub fn start(settings: LocalSettings) -> Result<Self, Error> {
        if settings.program.is_none() && !CAN_BECOME_HOST.load(Relaxed) {
            let advice = "call LocalPool::become_host_if_asked() first in main, or set LocalSettings::program";
            return Err(Error::permanent(ErrorCode::AgentHostUnavailable, advice));
        }
        let Certificates { host, worker } = Certificates::generate()?;
        let worker_tls = ClientTls::from_pem(worker)
            .map_err(|error| Error::permanent(ErrorCode::CertificateFailed, error.to_string()))?;
        let (standby_hosts, runs) = Default::default();
        let pool = Self(Arc::new(LocalPoolState {
            settings: settings.into(),
            host_tls: host.into(),
            worker_tls,
            standby_hosts,
            runs,
        }));
        pool.refill_standby_hosts();
        Ok(pool)
    }

    fn start_host(&self) -> StartingHost {
        let (settings, tls) = (self.0.settings.clone(), self.0.host_tls.clone());
        AbortOnDropHandle::new(tokio::spawn(async move { HostProcess::start(&settings, &tls).await }))
    }

    fn refill_standby_hosts(&self) {
        self.0.standby_hosts.lock().resize_with(self.0.settings.warm, || self.start_host());
    }

    async fn take_standby_host(&self) -> Result<HostProcess, Error> {
        loop {
            let standby_host = self.0.standby_hosts.lock().pop_front();
            let was_standby = standby_host.is_some();
            match standby_host.unwrap_or_else(|| self.start_host()).await.map_err(Error::host_gone)? {
                Ok(host) if was_standby && !host.is_running() => {}
                result => return result,
            }
        }
    }

    async fn start_run(&self, config: &RunConfig) -> Result<Run, Error> {
        let process = self.take_standby_host().await?;
        let (tls, pod_uid) = (Some(self.0.worker_tls.clone()), Some(process.uid.clone()));
        let host = HostClient::new(HostAddress { url: process.url.clone(), tls, pod_uid }, Secret::random())?;
        host.configure(config).await?;
        let claim = LocalClaim { process, run_id: config.run_id.clone(), pool: Arc::downgrade(&self.0) };
        Ok(Run::new(config.run_id.clone(), host, claim))
    }

    /// The cell that holds the run of `run_id`. It is replaced with an empty one if that run's host has exited.
    fn get_run_cell(&self, run_id: &RunId) -> Arc<OnceCell<Run>> {
        let mut runs = self.0.runs.lock();
        let entry = runs.entry(run_id.clone()).or_default();
        if entry.get().is_some_and(has_host_exited) {
            *entry = Arc::default();
        }
        entry.clone()
    }
}

fn has_host_exited(run: &Run) -> bool {
    futures::FutureExt::now_or_never(tokio::task::unconstrained(run.wait_until_lost())).is_some()
}

#[async_trait]
impl Pool for LocalPool {
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error> {
        config.validate()?;
        let run = self
            .get_run_cell(&config.run_id)
            .get_or_try_init(|| instrument_claim(&config.run_id, self.start_run(&config)))
            .await
            .cloned();
        if run.is_err() {
            self.0.runs.lock().retain(|_, entry| entry.initialized() || Arc::strong_count(entry) > 1);
        }
        // After `/configure`, so that starting the next host does not compete with it for the CPU.
        self.refill_standby_hosts();
        run
    }

    async fn attach(&self, run_id: &RunId) -> Result<Run, Error> {
        let run = self.0.runs.lock().get(run_id).and_then(|entry| entry.get().cloned());
        run.filter(|run| !has_host_exited(run)).ok_or_else(|| Error::run_not_found(run_id))
    }
}

struct LocalClaim {
    process: HostProcess,
    run_id: RunId,
    pool: Weak<LocalPoolState>,
}

#[async_trait]
impl Claim for LocalClaim {
    async fn release(&self) -> Result<(), Error> {
        if let Some(pool) = self.pool.upgrade() {
            let mut runs = pool.runs.lock();
            if runs.get(&self.run_id).and_then(|entry| entry.get()).is_some_and(|run| run.pod_uid() == self.process.uid)
            {
                runs.remove(&self.run_id);
            }
        }
        self.process.stop_process().await;
        Ok(())
    }

    async fn wait_until_lost(&self) -> Error {
        Error::host_gone(format_args!("its process ended ({})", self.process.wait_for_exit().await))
    }
}
