//! How a program finds its cluster and its pool. With the `clap` feature these are also its flags.

use std::path::PathBuf;

use crate::error::Error;
use codec::ErrorCode;

const DEFAULT_CREDENTIALS_DIR: &str = "/var/run/turnbridge";
const DEFAULT_CLAIM_TIMEOUT_SECONDS: u32 = 300;

/// Which cluster and namespace to use. The default is what `kubectl` would use, or else the pod's own.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct ClusterSettings {
    /// The pool's namespace [default: that of the context, or of this pod].
    #[cfg_attr(feature = "clap", arg(long, env = "TURNBRIDGE_NAMESPACE", help_heading = "Kubernetes"))]
    pub namespace: Option<String>,

    /// The kubeconfig context to use, instead of the current one.
    #[cfg_attr(feature = "clap", arg(long, env = "TURNBRIDGE_KUBE_CONTEXT", help_heading = "Kubernetes"))]
    pub kube_context: Option<String>,
}

/// What a worker needs to claim pods.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct KubernetesSettings {
    /// The Kubernetes pool to claim pods from, as `worker-proxy status` names it.
    #[cfg_attr(feature = "clap", arg(long, env = "TURNBRIDGE_POOL", help_heading = "Kubernetes"))]
    pub pool: Option<String>,

    /// Where the pool is.
    #[cfg_attr(feature = "clap", command(flatten))]
    pub cluster: ClusterSettings,

    /// The directory with the worker's tls.crt, tls.key, ca.crt and token-key.
    #[cfg_attr(feature = "clap", arg(long, env = "TURNBRIDGE_CREDENTIALS_DIR", help_heading = "Kubernetes"))]
    #[cfg_attr(feature = "clap", arg(value_name = "DIR", default_value = DEFAULT_CREDENTIALS_DIR))]
    pub credentials_dir: PathBuf,

    /// How long a claim waits for a pod.
    #[cfg_attr(feature = "clap", arg(long, env = "TURNBRIDGE_CLAIM_TIMEOUT_SECONDS", help_heading = "Kubernetes"))]
    #[cfg_attr(feature = "clap", arg(value_name = "SECONDS", default_value_t = DEFAULT_CLAIM_TIMEOUT_SECONDS))]
    #[cfg_attr(feature = "clap", arg(value_parser = clap::value_parser!(u32).range(1..)))]
    pub claim_timeout_seconds: u32,
}

impl KubernetesSettings {
    /// The settings of a worker pod that runs in the namespace of `pool` and mounts the chart's credentials.
    pub fn new(pool: impl Into<String>) -> Self {
        Self {
            pool: Some(pool.into()),
            cluster: ClusterSettings::default(),
            credentials_dir: DEFAULT_CREDENTIALS_DIR.into(),
            claim_timeout_seconds: DEFAULT_CLAIM_TIMEOUT_SECONDS,
        }
    }

    pub(super) fn get_pool_name(&self) -> Result<&str, Error> {
        let create_error =
            || Error::permanent(ErrorCode::KubernetesNotConfigured, "name a pool with --pool or TURNBRIDGE_POOL");
        self.pool.as_deref().ok_or_else(create_error)
    }
}
