//! The trait that each pool backend implements to supply pods.

use async_trait::async_trait;

use super::reservation::CandidatePod;
use crate::{
    error::Error,
    pool::kubernetes::{
        lease::{ClaimKey, PodBinding, RunLease},
        pod::HostPod,
    },
};

#[async_trait]
pub(in crate::pool::kubernetes) trait PodSource: Send + Sync {
    /// Reserves a pod if one is free now, so that the Lease can be created with a binding.
    fn try_reserve_pod(&self, key: &ClaimKey) -> Option<CandidatePod>;

    /// Waits for a pod for `lease`, which has no binding.
    async fn wait_for_pod(&self, lease: &RunLease, key: &ClaimKey) -> Result<CandidatePod, Error>;

    /// Makes `lease` the owner of the pod of `binding`. Returns `None` if that pod has terminated or has another owner.
    /// It is idempotent. `candidate` is the same pod, if this worker chose it.
    async fn adopt_pod(
        &self,
        lease: &RunLease,
        binding: &PodBinding,
        candidate: Option<CandidatePod>,
    ) -> Result<Option<HostPod>, Error>;

    /// Deletes what `lease` owned, sooner than the garbage collector would.
    async fn delete_pod(&self, lease: &RunLease, adopted_pod: Option<&HostPod>) -> Result<(), Error>;

    /// The number of waiting claims that will be served before `key`.
    fn count_claims_ahead(&self, key: &ClaimKey) -> usize;

    /// Finds out why no pod becomes ready for `lease`. Returns `None` if pods are only starting.
    async fn diagnose_shortage(&self, lease: &RunLease) -> Result<Option<Error>, Error>;
}
