//! The host's lifecycle: standby, configuring, ready and draining, or spent (permanently unusable).
//! A host serves at most one run.

use crate::redact::Redactor;
use crate::run::{ConfiguredRun, RunSettings};
use crate::runtime::Runtime;
use crate::value_parsers::parse_seconds;
use anyhow::Context;
use codec::configure::ConfigureRequest;
use codec::{ErrorCode, Failure};
use futures::FutureExt;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// Created in the state directory before set-up begins, so that a restarted host does not return to standby.
const MARKER_FILE: &str = "configured";

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct LifecycleSettings {
    /// A directory that outlives the process. A host that finds it used refuses to serve another run
    #[arg(long, env = "AGENT_HOST_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// How long running turns may continue after SIGTERM
    #[arg(long = "drain-seconds", env = "AGENT_HOST_DRAIN_SECONDS", value_name = "N", default_value = "25", value_parser = parse_seconds)]
    pub drain_timeout: Duration,
}

#[derive(Clone)]
pub(crate) enum HostPhase {
    Standby,
    Configuring(Arc<ConfigureRequest>),
    Ready(Arc<ConfiguredRun>),
    /// Starts no turn, but still serves replay, decisions and cancel.
    Draining(Arc<ConfiguredRun>),
    Spent(Arc<SpentReason>),
}

/// Why a host can no longer serve a run.
pub(crate) enum SpentReason {
    SetupFailed(Arc<ConfigureRequest>, Failure),
    Restarted,
    Stopping,
}

impl SpentReason {
    pub(crate) fn get_message(&self) -> &'static str {
        match self {
            Self::SetupFailed(..) => "this host is spent: its set-up failed",
            Self::Restarted => "this host is spent: it restarted after it was configured, and its turns are lost",
            Self::Stopping => "this host is spent: it is shutting down",
        }
    }
}

pub(crate) enum ConfigureError {
    /// The configuration is invalid or the host's settings forbid it. The host stays in standby.
    Rejected(Failure),
    AlreadyConfigured,
    /// Set-up failed, and the host is spent.
    Failed(Failure),
    Spent(Arc<SpentReason>),
}

impl ConfigureError {
    pub(crate) fn get_code(&self) -> ErrorCode {
        match self {
            Self::Rejected(failure) | Self::Failed(failure) => failure.code.clone(),
            Self::AlreadyConfigured => ErrorCode::AlreadyConfigured,
            Self::Spent(_) => ErrorCode::HostSpent,
        }
    }
}

pub(crate) struct Host {
    settings: LifecycleSettings,
    run_settings: RunSettings,
    redactor: Redactor,
    /// Used in place of the runtime that the configuration names.
    custom_runtime: Option<Arc<dyn Runtime>>,
    /// Cancelled when the worker has released the run, and the process is to exit.
    pub release_token: CancellationToken,
    phase: watch::Sender<HostPhase>,
}

impl Host {
    pub(crate) fn new(
        settings: LifecycleSettings,
        run_settings: RunSettings,
        redactor: Redactor,
        custom_runtime: Option<Arc<dyn Runtime>>,
    ) -> anyhow::Result<Arc<Self>> {
        let mut phase = HostPhase::Standby;
        if let Some(directory) = &settings.state_dir {
            let has_marker = std::fs::create_dir_all(directory).and_then(|()| directory.join(MARKER_FILE).try_exists());
            if has_marker.with_context(|| format!("could not use the state directory {}", directory.display()))? {
                tracing::warn!("{}", SpentReason::Restarted.get_message());
                phase = HostPhase::Spent(SpentReason::Restarted.into());
            }
        }
        Ok(Arc::new(Self {
            settings,
            run_settings,
            redactor,
            custom_runtime,
            release_token: CancellationToken::new(),
            phase: watch::Sender::new(phase),
        }))
    }

    pub(crate) fn get_phase(&self) -> HostPhase {
        self.phase.borrow().clone()
    }

    /// Sets up the run of the first valid `request`. A repeat of that request gets the same result.
    pub(crate) async fn configure(
        self: &Arc<Self>,
        request: ConfigureRequest,
    ) -> Result<Arc<ConfiguredRun>, ConfigureError> {
        ConfiguredRun::validate_config(&self.run_settings, &request.config).map_err(ConfigureError::Rejected)?;
        let request = Arc::new(request);
        if self
            .update_phase(|phase| matches!(phase, HostPhase::Standby).then(|| HostPhase::Configuring(request.clone())))
        {
            // A separate task, so that set-up completes even if the worker disconnects.
            tokio::spawn(self.clone().set_up_run(request.clone()));
        }
        let mut phase_receiver = self.phase.subscribe();
        loop {
            let phase = phase_receiver.borrow_and_update().clone();
            match phase {
                HostPhase::Configuring(accepted_request) if accepted_request == request => {
                    drop(phase_receiver.changed().await)
                }
                HostPhase::Ready(run) if run.request == request => return Ok(run),
                HostPhase::Draining(run) if run.request == request => {
                    return Err(ConfigureError::Spent(SpentReason::Stopping.into()));
                }
                HostPhase::Standby | HostPhase::Configuring(_) | HostPhase::Ready(_) | HostPhase::Draining(_) => {
                    return Err(ConfigureError::AlreadyConfigured);
                }
                HostPhase::Spent(reason) => {
                    return Err(match &*reason {
                        SpentReason::SetupFailed(accepted_request, failure) if *accepted_request == request => {
                            ConfigureError::Failed(failure.clone())
                        }
                        _ => ConfigureError::Spent(reason),
                    });
                }
            }
        }
    }

    fn update_phase(&self, get_next_phase: impl FnOnce(&HostPhase) -> Option<HostPhase>) -> bool {
        self.phase.send_if_modified(|phase| get_next_phase(phase).map(|next_phase| *phase = next_phase).is_some())
    }

    async fn set_up_run(self: Arc<Self>, request: Arc<ConfigureRequest>) {
        request.config.list_secrets().chain([&request.turn_token]).for_each(|secret| self.redactor.add_secret(secret));
        let run_id = request.config.run_id.as_str();
        let setup_future = async {
            self.create_marker_file()?;
            ConfiguredRun::set_up(
                &self.run_settings,
                request.clone(),
                &self.redactor,
                self.custom_runtime.as_ref(),
                &self.release_token,
            )
            .await
        };
        let result = AssertUnwindSafe(setup_future).catch_unwind().await;
        let next_phase = match result.unwrap_or_else(|_| {
            Err(Failure::retryable(ErrorCode::AgenthostConfigureUnexpectedException, "the host's set-up panicked"))
        }) {
            Ok(run) => {
                tracing::info!(run_id, "configured");
                HostPhase::Ready(run.into())
            }
            Err(failure) => {
                let failure = self.redactor.redact_failure(failure);
                tracing::warn!(run_id, code = %failure.code, cause = failure.message, "set-up failed");
                HostPhase::Spent(SpentReason::SetupFailed(request.clone(), failure).into())
            }
        };
        self.update_phase(|phase| matches!(phase, HostPhase::Configuring(_)).then_some(next_phase));
    }

    fn create_marker_file(&self) -> Result<(), Failure> {
        let Some(marker_path) = self.settings.state_dir.as_ref().map(|directory| directory.join(MARKER_FILE)) else {
            return Ok(());
        };
        match std::fs::File::create_new(&marker_path) {
            Ok(_) => Ok(()),
            Err(error) => Err(Failure::retryable(
                ErrorCode::AgenthostConfigureUnexpectedException,
                format!("could not create {}: {error}", marker_path.display()),
            )),
        }
    }

    /// Rejects new turns, gives running turns `grace_period` to finish, and fails the rest as retryable.
    pub(crate) async fn drain(&self, grace_period: Duration) {
        self.update_phase(|phase| match phase {
            HostPhase::Ready(run) => Some(HostPhase::Draining(run.clone())),
            HostPhase::Standby | HostPhase::Configuring(_) => Some(HostPhase::Spent(SpentReason::Stopping.into())),
            HostPhase::Draining(_) | HostPhase::Spent(_) => None,
        });
        if let HostPhase::Draining(run) = self.get_phase() {
            tracing::info!(?grace_period, "draining");
            run.shut_down(grace_period).await;
        }
    }
}
