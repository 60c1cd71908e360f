//! The pool for kubernetes-sigs/agent-sandbox.

use std::ops::Deref;

use async_trait::async_trait;
use codec::{RunConfig, RunId};

use super::interface::Pool;
use super::kubernetes::{KubernetesPool, KubernetesSettings};
use crate::{error::Error, run::Run};

/// A [`KubernetesPool`] that takes its pods only from kubernetes-sigs/agent-sandbox.
#[derive(Clone)]
pub struct SandboxClaimPool(KubernetesPool);

impl SandboxClaimPool {
    /// Like [`KubernetesPool::connect`], but fails with `pool_invalid` if the pool has another backend.
    pub async fn connect(settings: KubernetesSettings) -> Result<Self, Error> {
        let pool = KubernetesPool::connect(settings).await?;
        pool.require_agent_sandbox()?;
        Ok(Self(pool))
    }
}

impl Deref for SandboxClaimPool {
    type Target = KubernetesPool;

    fn deref(&self) -> &KubernetesPool {
        &self.0
    }
}

#[async_trait]
impl Pool for SandboxClaimPool {
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error> {
        self.0.acquire(config).await
    }

    async fn attach(&self, run_id: &RunId) -> Result<Run, Error> {
        self.0.attach(run_id).await
    }

    async fn settle(&self) {
        self.0.settle().await;
    }
}
