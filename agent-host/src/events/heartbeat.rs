//! Periodic events during a long wait.

use std::time::Duration;

use codec::Event;
use tokio::time::Instant;

use super::sink::EventSink;

/// Runs `future`, and emits `build_heartbeat(elapsed)` after each `interval` until it completes.
pub(crate) async fn run_with_heartbeats<T, E: Into<Event>>(
    future: impl Future<Output = T>,
    events: &EventSink,
    interval: Duration,
    build_heartbeat: impl Fn(Duration) -> E,
) -> T {
    let started_at = Instant::now();
    let heartbeat_loop = async {
        loop {
            tokio::time::sleep(interval).await;
            events.emit(build_heartbeat(started_at.elapsed()).into()).await;
        }
    };
    tokio::select! {
        biased;
        output = future => output,
        never = heartbeat_loop => never,
    }
}
