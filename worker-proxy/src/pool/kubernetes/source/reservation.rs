//! Shares the claim queue between a worker's tasks, with guards that undo a reservation or a queue entry on drop.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::queue::{ClaimQueue, PRIORITY_PERIOD};
use crate::pool::kubernetes::{lease::ClaimKey, pod::HostPod};

/// A pod that a Lease may be bound to. The Lease does not own it yet.
pub(in crate::pool::kubernetes) struct CandidatePod {
    pub pod: HostPod,
    pub(super) reservation: Option<Reservation>,
}

/// Excludes `pod` from this worker's other claims until this guard is dropped.
pub(super) struct Reservation {
    queue: SharedQueue,
    pod: HostPod,
    /// Whether `adopt_pod` tried to claim the pod, after which `pod.resource_version` is stale.
    pub was_claim_attempted: bool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.update_and_dispatch(|queue| queue.release_reservation(&self.pod, self.was_claim_attempted));
    }
}

/// Removes a waiting claim from the queue on drop.
struct QueueTicket<'a> {
    queue: &'a SharedQueue,
    key: &'a ClaimKey,
}

impl Drop for QueueTicket<'_> {
    fn drop(&mut self) {
        self.queue.update_and_dispatch(|queue| queue.remove_waiter(self.key));
    }
}

type WaiterQueue = ClaimQueue<oneshot::Sender<CandidatePod>>;

#[derive(Clone, Default)]
pub(super) struct SharedQueue(Arc<Mutex<WaiterQueue>>);

impl SharedQueue {
    /// Locks the queue. Unlike [`Self::update_and_dispatch`], it assigns no pods to waiting claims.
    pub fn lock(&self) -> parking_lot::MutexGuard<'_, WaiterQueue> {
        self.0.lock()
    }

    /// Applies `update`, then sends a pod to each waiting claim that can now have one.
    pub fn update_and_dispatch(&self, update: impl FnOnce(&mut WaiterQueue)) {
        let assignments: Vec<_> = {
            let mut queue = self.lock();
            update(&mut queue);
            std::iter::from_fn(|| queue.assign_next_pod()).collect()
        };
        for (waiter, pod) in assignments {
            // If the receiver is closed, dropping the returned candidate releases the pod to the next claim.
            drop(waiter.send(self.create_candidate(pod)));
        }
    }

    pub fn try_reserve_pod(&self, key: &ClaimKey) -> Option<CandidatePod> {
        let pod = self.lock().reserve_pod(key)?;
        Some(self.create_candidate(pod))
    }

    pub async fn wait_for_pod(&self, key: &ClaimKey) -> CandidatePod {
        let (sender, mut receiver) = oneshot::channel();
        self.update_and_dispatch(|queue| queue.add_waiter(key.clone(), sender));
        let _ticket = QueueTicket { queue: self, key };
        loop {
            tokio::select! {
                Ok(candidate) = &mut receiver => return candidate,
                // Polls, because no event occurs when another worker's `PRIORITY_PERIOD` for a free pod expires.
                () = tokio::time::sleep(PRIORITY_PERIOD) => self.update_and_dispatch(|_| ()),
            }
        }
    }

    fn create_candidate(&self, pod: HostPod) -> CandidatePod {
        let reservation = Reservation { queue: self.clone(), pod: pod.clone(), was_claim_attempted: false };
        CandidatePod { pod, reservation: Some(reservation) }
    }
}
