//! Decides which Leases have expired, with no I/O. It uses only this process's clock, because the times in a Lease are
//! from a worker's.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::pool::kubernetes::lease::RunLease;

#[derive(Clone, Debug)]
pub(super) struct TrackedLease {
    pub name: String,
    pub uid: String,
    pub run_id: String,
    pub resource_version: String,
    ttl: Duration,
    unchanged_since: Instant,
    waiting_since: Option<Instant>,
}

/// A pool's Leases, by UID.
#[derive(Default)]
pub(super) struct LeaseTimers(HashMap<String, TrackedLease>);

impl LeaseTimers {
    /// Records the new state of a Lease, `None` once it is deleted. Returns whether it is or was waiting for a pod.
    pub fn update_lease(&mut self, uid: &str, lease: Option<&RunLease>) -> bool {
        let (previous_lease, now) = (self.0.remove(uid), Instant::now());
        let waiting_since = previous_lease.as_ref().and_then(|previous_lease| previous_lease.waiting_since);
        let Some(lease) = lease else { return waiting_since.is_some() };
        let is_waiting = lease.get_binding().is_none();
        let unchanged_lease =
            previous_lease.filter(|previous_lease| previous_lease.resource_version == lease.resource_version());
        let tracked_lease = TrackedLease {
            name: lease.name().into(),
            uid: uid.into(),
            run_id: lease.run_id().into(),
            resource_version: lease.resource_version().into(),
            ttl: lease.get_ttl(),
            unchanged_since: unchanged_lease.map_or(now, |previous_lease| previous_lease.unchanged_since),
            waiting_since: is_waiting.then(|| waiting_since.unwrap_or(now)),
        };
        self.0.insert(uid.into(), tracked_lease);
        is_waiting || waiting_since.is_some()
    }

    /// Gives every Lease a full TTL from now, for use after a period in which holders may have been unable to renew.
    pub fn restart_all(&mut self) {
        let now = Instant::now();
        self.0.values_mut().for_each(|lease| lease.unchanged_since = now);
    }

    pub fn list_expired(&self) -> Vec<TrackedLease> {
        self.0.values().filter(|lease| lease.unchanged_since.elapsed() >= lease.ttl).cloned().collect()
    }

    /// The number of claims that have waited for at least `min_wait`.
    pub fn count_waiting(&self, min_wait: Duration) -> usize {
        self.0.values().filter(|lease| lease.waiting_since.is_some_and(|since| since.elapsed() >= min_wait)).count()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn create_lease(resource_version: &str) -> RunLease {
        let spec = json!({"leaseDurationSeconds": 60, "renewTime": "1999-01-01T00:00:00.000000Z"});
        let lease = json!({"metadata": {"resourceVersion": resource_version}, "spec": spec});
        RunLease(serde_json::from_value(lease).unwrap())
    }

    async fn has_expired_after(timers: &LeaseTimers, seconds: u64) -> bool {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        !timers.list_expired().is_empty()
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_expires_one_ttl_after_its_last_change_regardless_of_its_renew_time() {
        let mut timers = LeaseTimers::default();
        timers.update_lease("a", Some(&create_lease("1")));
        assert!(!has_expired_after(&timers, 59).await);
        timers.update_lease("a", Some(&create_lease("2")));
        assert!(!has_expired_after(&timers, 59).await);
        timers.update_lease("a", Some(&create_lease("2")));
        assert!(has_expired_after(&timers, 1).await);
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_gives_every_holder_a_new_ttl() {
        let mut timers = LeaseTimers::default();
        timers.update_lease("a", Some(&create_lease("1")));
        assert!(has_expired_after(&timers, 600).await);
        timers.restart_all();
        assert!(!has_expired_after(&timers, 59).await);
        assert!(has_expired_after(&timers, 1).await);
    }
}
