//! Limits and serializes each run's concurrent partner calls on this gateway.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use worker_proxy::engine::sql::RunUuid;

pub(super) const MAX_CALLS_IN_FLIGHT: usize = 16;

/// Shared by the requests that have the same call id.
struct CallLock {
    id: String,
    mutex: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct InFlightCalls(Mutex<HashMap<RunUuid, Vec<Arc<CallLock>>>>);

impl InFlightCalls {
    /// `None` if the run is at its limit.
    pub(super) fn acquire_permit(&self, run: RunUuid, call_id: &str) -> Option<CallPermit<'_>> {
        let mut runs = self.0.lock();
        let calls = runs.entry(run).or_default();
        if calls.len() >= MAX_CALLS_IN_FLIGHT {
            return None;
        }
        let existing_lock = calls.iter().find(|call| call.id == call_id).cloned();
        let call =
            existing_lock.unwrap_or_else(|| Arc::new(CallLock { id: call_id.to_owned(), mutex: Default::default() }));
        calls.push(call.clone());
        Some(CallPermit { in_flight: self, run, call })
    }
}

/// Counts against its run's `MAX_CALLS_IN_FLIGHT` until dropped.
pub(super) struct CallPermit<'a> {
    in_flight: &'a InFlightCalls,
    run: RunUuid,
    call: Arc<CallLock>,
}

impl CallPermit<'_> {
    /// Waits for earlier requests with the same call id, so that a repeated request finds their outcome.
    pub(super) async fn lock_call(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.call.mutex.lock().await
    }
}

impl Drop for CallPermit<'_> {
    fn drop(&mut self) {
        let mut runs = self.in_flight.0.lock();
        let calls = runs.entry(self.run).or_default();
        if let Some(index) = calls.iter().position(|call| Arc::ptr_eq(call, &self.call)) {
            calls.swap_remove(index);
        }
        if calls.is_empty() {
            runs.remove(&self.run);
        }
    }
}
