//! The flags that say where runs execute.

use std::sync::Arc;

use anyhow::Context;
use url::Url;
use worker_proxy::{
    ClientTls, FixedPool, LocalPool, LocalSettings, Pool, TokenKey,
    kubernetes::{KubernetesPool, KubernetesSettings},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Hosts")]
pub(super) struct HostFlags {
    /// Run hosts as processes on this machine, as `dev` does by default. They end with the gateway
    #[arg(long, env = "A2A_GATEWAY_LOCAL_HOSTS", conflicts_with_all = ["host", "pool"])]
    local_hosts: bool,
    /// A standby host that is started separately; each takes one run. Uses --credentials-dir
    #[arg(long, value_name = "URL", env = "A2A_GATEWAY_HOST", value_delimiter = ',', conflicts_with = "pool")]
    host: Vec<Url>,
    #[command(flatten)]
    kubernetes: KubernetesSettings,
}

impl HostFlags {
    pub(super) fn has_host_source(&self) -> bool {
        self.local_hosts || !self.host.is_empty() || self.kubernetes.pool.is_some()
    }

    pub(super) async fn create_pool(self) -> anyhow::Result<Arc<dyn Pool>> {
        if self.kubernetes.pool.is_some() {
            return Ok(Arc::new(KubernetesPool::connect(self.kubernetes).await?));
        }
        if self.host.is_empty() {
            return Ok(Arc::new(LocalPool::start(LocalSettings::from_env())?));
        }
        let directory = &self.kubernetes.credentials_dir;
        let tls =
            self.host.iter().any(|url| url.scheme() == "https").then(|| ClientTls::load(directory)).transpose()?;
        let key_file = directory.join("token-key");
        let key = std::fs::read(&key_file).with_context(|| format!("cannot read {}", key_file.display()))?;
        Ok(Arc::new(FixedPool::new(self.host, tls, TokenKey::new(key)?)?))
    }
}
