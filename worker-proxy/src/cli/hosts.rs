//! Selects the pool from the flags: local processes, `--host` addresses, or a Kubernetes `--pool`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use url::Url;
use worker_proxy::kubernetes::{KubernetesPool, KubernetesSettings};
use worker_proxy::{ClientTls, FixedPool, LocalPool, LocalSettings, Pool, TokenKey, TurnLimits};

use crate::exit::create_usage_error;

const COMMAND_WRITABLE_ENV_VAR: &str = "AGENT_HOST_COMMAND_WRITABLE";
/// Added to the host's turn timeout to get the worker's, so that the host times out first.
const TURN_TIMEOUT_MARGIN: Duration = Duration::from_secs(10 * 60);

#[derive(clap::Args)]
#[command(next_help_heading = "Host")]
pub struct HostArgs {
    /// Use the standby host at this address, which ends with the run. A workflow needs one more for each build
    #[arg(long, value_name = "URL")]
    host: Vec<Url>,

    /// The worker's tls.crt, tls.key and ca.crt, for an https:// host
    #[arg(long, value_name = "DIR", requires = "host")]
    tls_dir: Option<PathBuf>,

    #[command(flatten)]
    kubernetes: KubernetesSettings,
}

/// Where the host runs, which determines the local files that it can access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostLocation {
    /// A child process, which can access every local directory.
    Local,
    /// A `--host` that the user started, which can access only its `--workspace-root`.
    Fixed,
    /// A Kubernetes pod, which can access local files only through a shared volume.
    Cluster,
}

impl HostArgs {
    pub fn get_location(&self) -> HostLocation {
        match (self.host.is_empty(), &self.kubernetes.pool) {
            (false, _) => HostLocation::Fixed,
            (true, Some(_)) => HostLocation::Cluster,
            (true, None) => HostLocation::Local,
        }
    }

    /// The number of `--host` flags, or `None` if hosts come from a pool.
    pub fn count_fixed_hosts(&self) -> Option<usize> {
        Some(self.host.len()).filter(|count| *count > 0)
    }

    /// Creates the pool that the flags select. `git_ca_file` and `writable_directory` apply only to local hosts.
    pub async fn create_pool(
        &self,
        git_ca_file: Option<&Path>,
        writable_directory: Option<&Path>,
    ) -> Result<Box<dyn Pool>> {
        Ok(match self.get_location() {
            HostLocation::Cluster => Box::new(KubernetesPool::connect(self.kubernetes.clone()).await?),
            HostLocation::Local => {
                let mut settings = get_local_settings();
                settings.environment.extend(git_ca_file.map(|file| ("AGENT_HOST_GIT_CA_FILE".into(), file.into())));
                if let Some(directory) = writable_directory {
                    let user_directories = std::env::var_os(COMMAND_WRITABLE_ENV_VAR).filter(|value| !value.is_empty());
                    let directories: Vec<_> = user_directories.into_iter().chain([directory.into()]).collect();
                    settings.environment.push((COMMAND_WRITABLE_ENV_VAR.into(), directories.join(":".as_ref())));
                }
                Box::new(LocalPool::start(settings)?)
            }
            HostLocation::Fixed => {
                let tls = self.tls_dir.as_deref().map(ClientTls::load).transpose();
                let tls = tls.map_err(|error| create_usage_error(error.to_string()))?;
                let pool = FixedPool::new(self.host.clone(), tls, TokenKey::random());
                Box::new(pool.map_err(|error| create_usage_error(error.message))?)
            }
        })
    }
}

/// Returns the settings for local hosts, with `warm: 0` because the CLI uses each host as soon as it starts.
pub fn get_local_settings() -> LocalSettings {
    LocalSettings { warm: 0, ..LocalSettings::from_env() }
}

/// The worker's limits, with a turn timeout above `AGENT_HOST_TURN_SECONDS`. The host validates that variable.
pub fn get_turn_limits() -> TurnLimits {
    let seconds = std::env::var("AGENT_HOST_TURN_SECONDS").ok().and_then(|value| value.parse().ok());
    let host_timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or_default();
    let limits = TurnLimits::default();
    TurnLimits { total_time: limits.total_time.max(host_timeout.saturating_add(TURN_TIMEOUT_MARGIN)), ..limits }
}
