//! A running turn's heartbeats and timeouts.

use super::journal::Journal;
use super::sink::EventSink;
use crate::value_parsers::parse_seconds;
use codec::event::Heartbeat;
use codec::{ErrorCode, Failure};
use std::time::Duration;
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct TurnSettings {
    /// The timeout of a whole turn
    #[arg(long = "turn-seconds", env = "AGENT_HOST_TURN_SECONDS", value_name = "N", default_value = "3600", value_parser = parse_seconds)]
    pub turn_timeout: Duration,

    /// The timeout of a turn that makes no progress. Waiting for a user, a command or a reader does not count
    #[arg(long = "idle-seconds", env = "AGENT_HOST_IDLE_SECONDS", value_name = "N", default_value = "900", value_parser = parse_seconds)]
    pub idle_timeout: Duration,

    /// A turn that has had no reader for this long is cancelled
    #[arg(long = "unattended-seconds", env = "AGENT_HOST_UNATTENDED_SECONDS", value_name = "N", default_value = "300", value_parser = parse_seconds)]
    pub unattended_timeout: Duration,

    /// A turn that has sent no event for this long sends agent.heartbeat
    #[arg(long = "heartbeat-seconds", env = "AGENT_HOST_HEARTBEAT_SECONDS", value_name = "N", default_value = "15", value_parser = parse_seconds)]
    pub heartbeat_interval: Duration,
}

/// Tracks when a polled value last changed.
struct ChangeTracker<T> {
    value: T,
    changed_at: Instant,
}

impl<T: PartialEq> ChangeTracker<T> {
    fn new(value: T) -> Self {
        Self { value, changed_at: Instant::now() }
    }

    /// Records the current `value`, and returns the time since it last changed.
    fn measure_age(&mut self, value: T) -> Duration {
        if value != self.value {
            *self = Self::new(value);
        }
        self.changed_at.elapsed()
    }
}

impl TurnSettings {
    /// The interval at which timeouts are checked. Polling avoids a clock read and a timer reset for each event.
    fn get_poll_interval(&self) -> Duration {
        (self.heartbeat_interval / 2).clamp(Duration::from_millis(10), Duration::from_secs(1))
    }

    /// Sends heartbeats until a timeout expires, and returns its failure.
    pub(crate) async fn enforce_timeouts(&self, journal: &Journal, events: &EventSink) -> Failure {
        let started_at = Instant::now();
        let (mut last_progress_at, mut sequence_tracker, mut reader_epoch) =
            (started_at, ChangeTracker::new(0), ChangeTracker::new(None));
        loop {
            sleep(self.get_poll_interval()).await;
            if !events.take_idle_flag() {
                last_progress_at = Instant::now();
            }
            if started_at.elapsed() >= self.turn_timeout {
                let message =
                    format!("the turn exceeded its timeout of {:?} (AGENT_HOST_TURN_SECONDS)", self.turn_timeout);
                return Failure::retryable(ErrorCode::TurnTimeout, message);
            }
            if last_progress_at.elapsed() >= self.idle_timeout {
                let message =
                    format!("the turn made no progress for {:?} (AGENT_HOST_IDLE_SECONDS)", self.idle_timeout);
                return Failure::retryable(ErrorCode::TurnIdleTimeout, message);
            }
            if self.has_reader_timeout_expired(journal, &mut reader_epoch) {
                let message =
                    format!("the turn had no reader for {:?} (AGENT_HOST_UNATTENDED_SECONDS)", self.unattended_timeout);
                return Failure::retryable(ErrorCode::TurnCancelled, message);
            }
            if sequence_tracker.measure_age(journal.get_last_sequence()) >= self.heartbeat_interval
                && journal.has_capacity()
            {
                events.append(Heartbeat { elapsed_seconds: started_at.elapsed().as_secs() }.into());
            }
        }
    }

    /// Waits until an ended turn has been read to its end, or has had no reader for `unattended_timeout`.
    pub(crate) async fn wait_for_delivery(&self, journal: &Journal) {
        let wait_for_reader_timeout = async {
            let mut reader_epoch = ChangeTracker::new(None);
            while !self.has_reader_timeout_expired(journal, &mut reader_epoch) {
                sleep(self.get_poll_interval()).await;
            }
        };
        tokio::select! {
            biased;
            () = journal.wait_until_delivered() => {}
            () = wait_for_reader_timeout => {}
        }
    }

    fn has_reader_timeout_expired(&self, journal: &Journal, reader_epoch: &mut ChangeTracker<Option<u64>>) -> bool {
        reader_epoch.measure_age(journal.get_readerless_epoch()) >= self.unattended_timeout
            && reader_epoch.value.is_some()
    }
}
