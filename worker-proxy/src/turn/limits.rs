//! The worker's time and size limits for one turn.

use std::time::Duration;

/// The worker's own limits. The host has its limits too, but the worker does not rely on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TurnLimits {
    /// The time for the whole turn, after which it is cancelled. 70 minutes: a little more than a host allows.
    pub total_time: Duration,
    /// If set, the turn is cancelled after this long with no event but `agent.heartbeat`.
    pub stall_time: Option<Duration>,
    /// The size of the whole stream, above which the turn is cancelled. 1 GiB.
    pub total_bytes: u64,
    /// A connection that is silent for this long is replaced. 6 seconds: a host sends something every 2.
    pub silence: Duration,
    /// How long to keep reconnecting to a host that does not answer. 2 minutes.
    pub outage: Duration,
}

impl Default for TurnLimits {
    fn default() -> Self {
        Self {
            total_time: Duration::from_secs(70 * 60),
            stall_time: None,
            total_bytes: 1 << 30,
            silence: Duration::from_secs(6),
            outage: Duration::from_secs(2 * 60),
        }
    }
}
