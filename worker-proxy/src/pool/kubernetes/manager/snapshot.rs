//! Counts a pool's pods and claims for the metrics, with no I/O.

use std::collections::HashSet;

use telemetry::metrics::{POOL_MIN_WARM_PODS, POOL_PODS, POOL_REAPED_RUNS, POOL_WAITING_CLAIMS};

use crate::pool::kubernetes::{
    pod::{HostPod, PodPhase},
    spec::PoolSpec,
};

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct PoolSnapshot {
    warm_pods: usize,
    starting_pods: usize,
    claimed_pods: usize,
    waiting_claims: usize,
}

impl PoolSnapshot {
    /// `bound_pod_uids` has one item for each Lease: its pod's UID, or `None` if it is waiting.
    pub fn new(pods: impl IntoIterator<Item = HostPod>, bound_pod_uids: &[Option<String>]) -> Self {
        let claimed_uids: HashSet<_> = bound_pod_uids.iter().flatten().collect();
        let waiting_claims = bound_pod_uids.iter().filter(|uid| uid.is_none()).count();
        let mut snapshot = Self { waiting_claims, ..Self::default() };
        for pod in pods {
            match pod.phase {
                PodPhase::Terminating | PodPhase::Terminated => {}
                _ if claimed_uids.contains(&pod.uid) => snapshot.claimed_pods += 1,
                PodPhase::Ready => snapshot.warm_pods += 1,
                PodPhase::Unready(_) => snapshot.starting_pods += 1,
            }
        }
        snapshot
    }

    pub fn publish_metrics(&self, pool: &PoolSpec) {
        POOL_PODS.set([&pool.name, "warm"], self.warm_pods);
        POOL_PODS.set([&pool.name, "starting"], self.starting_pods);
        POOL_PODS.set([&pool.name, "claimed"], self.claimed_pods);
        POOL_WAITING_CLAIMS.set([&pool.name], self.waiting_claims);
        POOL_MIN_WARM_PODS.set([&pool.name], pool.min_warm as usize);
        // Creates the counter at 0, so that `increase()` includes the first reaped run.
        POOL_REAPED_RUNS.add([pool.name.clone().into()], 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pod_and_claim_is_counted_once() {
        let mut pods = ["a", "b", "c", "d", "e"].map(HostPod::create_example);
        pods[3].phase = PodPhase::Terminating;
        pods[4].phase = PodPhase::Unready(None);
        let bound_pod_uids = [Some("a".into()), Some("d".into()), None];
        let expected = PoolSnapshot { warm_pods: 2, starting_pods: 1, claimed_pods: 1, waiting_claims: 1 };
        assert_eq!(PoolSnapshot::new(pods.clone(), &bound_pod_uids), expected);

        let expected = PoolSnapshot { claimed_pods: 0, waiting_claims: 0, ..expected };
        assert_eq!(PoolSnapshot::new(pods[1..].to_vec(), &bound_pod_uids[..2]), expected);
    }
}
