//! The memory limits of journals.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(super) const MIB: usize = 1 << 20;
/// An upper bound on the bytes that are sent but not yet received: the buffers of both sockets and HTTP libraries.
pub(crate) const MAX_IN_FLIGHT_BYTES: usize = 4 * MIB;

/// The limits of one journal.
#[derive(Clone, Copy, Debug)]
pub(super) struct JournalLimits {
    /// Bytes retained after they were sent, for a reader that resumes. At least [`MAX_IN_FLIGHT_BYTES`].
    pub max_sent_bytes: usize,
    /// Bytes retained in total. Beyond this the producer waits.
    pub max_total_bytes: usize,
}

/// The memory that the journals of undelivered turns share.
#[derive(Debug)]
pub(crate) struct JournalBudget {
    pub(super) used_bytes: AtomicUsize,
    pub(super) soft_limit_bytes: usize,
    pub(super) normal_limits: JournalLimits,
    /// The limits of each journal while `used_bytes` exceeds `soft_limit_bytes`.
    pub(super) reduced_limits: JournalLimits,
}

impl Default for JournalBudget {
    fn default() -> Self {
        Self {
            used_bytes: AtomicUsize::new(0),
            soft_limit_bytes: 128 * MIB,
            normal_limits: JournalLimits { max_sent_bytes: 16 * MIB, max_total_bytes: 24 * MIB },
            reduced_limits: JournalLimits {
                max_sent_bytes: MAX_IN_FLIGHT_BYTES,
                max_total_bytes: MAX_IN_FLIGHT_BYTES + MIB / 2,
            },
        }
    }
}

impl JournalBudget {
    pub(super) fn get_limits(&self) -> JournalLimits {
        if self.used_bytes.load(Relaxed) > self.soft_limit_bytes { self.reduced_limits } else { self.normal_limits }
    }

    /// Whether the journals use more than twice `soft_limit_bytes`. No new turn may start then.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.used_bytes.load(Relaxed) > 2 * self.soft_limit_bytes
    }
}
