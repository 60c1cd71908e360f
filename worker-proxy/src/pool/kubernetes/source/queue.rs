//! Assigns free pods to claims, with no I/O. It reduces conflicts; only the conditional pod patch is authoritative.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use indexmap::IndexMap;
use tokio::time::Instant;

use crate::pool::kubernetes::{lease::ClaimKey, pod::HostPod};

/// How long a free pod is left for an earlier claim of another worker. It is limited because that worker may be dead.
pub(super) const PRIORITY_PERIOD: Duration = Duration::from_secs(1);
/// Every waiting claim asks for its position, so counting without a limit would take quadratic time.
const MAX_COUNTED_CLAIMS: usize = 1000;

/// `W` is the handle that wakes a waiting claim.
pub(super) struct ClaimQueue<W> {
    /// The claimable pods by UID, each with the time at which it was last seen to be claimable.
    free_pods: IndexMap<String, (HostPod, Instant)>,
    /// The reserved pods by UID, each with its latest state if that is still claimable.
    reserved_pods: HashMap<String, Option<(HostPod, Instant)>>,
    /// This worker's waiting claims.
    local_claims: BTreeMap<ClaimKey, W>,
    /// Other workers' waiting claims.
    remote_claims: BTreeSet<ClaimKey>,
}

impl<W> Default for ClaimQueue<W> {
    fn default() -> Self {
        Self {
            free_pods: IndexMap::new(),
            reserved_pods: HashMap::new(),
            local_claims: BTreeMap::new(),
            remote_claims: BTreeSet::new(),
        }
    }
}

impl<W> ClaimQueue<W> {
    /// Records the new state of a pod, which is `None` once it is deleted.
    pub fn update_pod(&mut self, uid: &str, pod: Option<&HostPod>) {
        let claimable_entry = pod.filter(|pod| pod.is_claimable()).map(|pod| (pod.clone(), Instant::now()));
        match (self.reserved_pods.get_mut(uid), claimable_entry) {
            (Some(latest_entry), claimable_entry) => *latest_entry = claimable_entry,
            (None, Some(claimable_entry)) => drop(self.free_pods.insert(uid.into(), claimable_entry)),
            (None, None) => drop(self.free_pods.swap_remove(uid)),
        }
    }

    pub fn add_remote_claim(&mut self, key: ClaimKey) {
        self.remote_claims.insert(key);
    }

    pub fn remove_remote_claim(&mut self, key: &ClaimKey) {
        self.remote_claims.remove(key);
    }

    pub fn add_waiter(&mut self, key: ClaimKey, waiter: W) {
        self.local_claims.insert(key, waiter);
    }

    pub fn remove_waiter(&mut self, key: &ClaimKey) {
        self.local_claims.remove(key);
    }

    /// The number of waiting claims of all workers before `key`.
    pub fn count_claims_ahead(&self, key: &ClaimKey) -> usize {
        let local_keys = self.local_claims.range(..key).map(|(key, _)| key);
        local_keys.chain(self.remote_claims.range(..key)).take(MAX_COUNTED_CLAIMS).count()
    }

    /// Reserves a pod, unless a claim before `key` has priority. The choice is random, so that workers rarely conflict.
    pub fn reserve_pod(&mut self, key: &ClaimKey) -> Option<HostPod> {
        if self.local_claims.range(..key).next().is_some() {
            return None;
        }
        let free_count = self.free_pods.len();
        let start_index = fastrand::choice(0..free_count)?;
        let has_spare_pod =
            self.remote_claims.len() < free_count || self.remote_claims.range(..key).nth(free_count - 1).is_none();
        let mut candidates = (start_index..free_count).chain(0..start_index).map(|index| &self.free_pods[index]);
        let pod =
            candidates.find(|(_, free_since)| has_spare_pod || free_since.elapsed() >= PRIORITY_PERIOD)?.0.clone();
        self.reserved_pods.insert(pod.uid.clone(), self.free_pods.swap_remove(&pod.uid));
        Some(pod)
    }

    /// Reserves a pod for this worker's first waiting claim, and removes that claim from the queue.
    pub fn assign_next_pod(&mut self) -> Option<(W, HostPod)> {
        let pod = self.reserve_pod(&self.local_claims.first_key_value()?.0.clone())?;
        Some((self.local_claims.pop_first()?.1, pod))
    }

    /// Ends a reservation. The watch lags, so if `was_claim_attempted`, the pod is free only after a change.
    pub fn release_reservation(&mut self, pod: &HostPod, was_claim_attempted: bool) {
        if let Some(latest_entry) = self.reserved_pods.remove(&pod.uid).flatten()
            && (!was_claim_attempted || latest_entry.0.resource_version != pod.resource_version)
        {
            self.free_pods.insert(pod.uid.clone(), latest_entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::pool::kubernetes::pod::PodPhase;

    fn create_key(second: i64) -> ClaimKey {
        ClaimKey { started_at: Timestamp::from_second(second).unwrap(), holder: String::new() }
    }

    fn create_queue(pod_uids: &[&str]) -> ClaimQueue<&'static str> {
        let mut queue = ClaimQueue::default();
        pod_uids.iter().for_each(|uid| queue.update_pod(uid, Some(&HostPod::create_example(uid))));
        queue
    }

    #[test]
    fn claims_are_served_in_order_of_start_time_and_a_new_claim_cannot_overtake() {
        let mut queue = create_queue(&[]);
        queue.add_waiter(create_key(2), "second");
        queue.add_waiter(create_key(1), "first");
        queue.update_pod("a", Some(&HostPod::create_example("a")));
        assert!(queue.reserve_pod(&create_key(3)).is_none());
        assert_eq!(queue.assign_next_pod().unwrap().0, "first");
        assert!(queue.assign_next_pod().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_is_left_for_another_workers_earlier_claim_only_for_the_priority_period() {
        let mut queue = create_queue(&["a", "b"]);
        queue.add_remote_claim(create_key(1));
        queue.add_remote_claim(create_key(9));
        assert!(queue.reserve_pod(&create_key(2)).is_some());
        assert!(queue.reserve_pod(&create_key(3)).is_none());
        tokio::time::advance(PRIORITY_PERIOD).await;
        assert!(queue.reserve_pod(&create_key(3)).is_some());
    }

    #[test]
    fn a_pod_is_not_reserved_twice_and_is_free_again_only_if_no_claim_was_attempted() {
        let mut queue = create_queue(&["a"]);
        let reserved_pod = queue.reserve_pod(&create_key(1)).unwrap();
        queue.update_pod("a", Some(&HostPod::create_example("a")));
        assert!(queue.reserve_pod(&create_key(2)).is_none());
        queue.release_reservation(&reserved_pod, false);
        let reserved_pod = queue.reserve_pod(&create_key(2)).unwrap();
        queue.release_reservation(&reserved_pod, true);
        assert!(queue.reserve_pod(&create_key(3)).is_none());
    }

    #[test]
    fn a_terminating_pod_is_not_reserved() {
        let mut queue = create_queue(&["a"]);
        queue.update_pod("a", Some(&HostPod { phase: PodPhase::Terminating, ..HostPod::create_example("a") }));
        assert!(queue.reserve_pod(&create_key(1)).is_none());
    }

    #[test]
    fn reservations_are_spread_over_the_free_pods() {
        fastrand::seed(1);
        let pod_uids = ["a", "b", "c", "d"];
        let reserve_pod = |_| create_queue(&pod_uids).reserve_pod(&create_key(1)).unwrap().uid;
        assert_eq!((0..64).map(reserve_pod).collect::<BTreeSet<_>>().len(), pod_uids.len());
    }
}
