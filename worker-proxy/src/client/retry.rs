//! Decides when to retry a failed request to a host, and when to give up.

use super::request_error::HostRequestError;
use crate::error::{Error, ErrorKind};
use codec::ErrorCode;
use net::backoff::Backoff;
use std::time::Duration;
use tokio::time::Instant;

/// A refused connection means that the machine is up and the host is not. This allows for a sidecar or proxy restart.
const CONNECTION_REFUSED_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));

/// Tracks consecutive failed requests.
#[derive(Debug)]
pub(crate) struct RetryState {
    retry_timeout: Duration,
    failure_count: u32,
    failing_since: Option<Instant>,
    refused_since: Option<Instant>,
}

impl RetryState {
    /// Retries stop once requests have been failing for `retry_timeout`.
    pub(crate) fn new(retry_timeout: Duration) -> Self {
        Self { retry_timeout, failure_count: 0, failing_since: None, refused_since: None }
    }

    /// Clears the failure count and timers, after the host has responded.
    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.retry_timeout);
    }

    /// The response timeout for the next request. It grows from `base_timeout`, in case the network is only slow.
    pub(crate) fn scale_timeout(&self, base_timeout: Duration) -> Duration {
        base_timeout.saturating_mul(1 + self.failure_count / 2)
    }

    /// Waits for the backoff delay after `error`, or fails if the request must not be retried.
    pub(crate) async fn wait_before_retry(&mut self, error: HostRequestError) -> Result<(), Error> {
        let now = Instant::now();
        let cause = match error {
            HostRequestError::Fatal(error) => return Err(error),
            HostRequestError::ConnectionRefused => {
                if now - *self.refused_since.get_or_insert(now) >= CONNECTION_REFUSED_TIMEOUT.min(self.retry_timeout) {
                    return Err(Error::host_gone("nothing listens at its address"));
                }
                "the connection was refused".into()
            }
            HostRequestError::Interrupted(cause) => {
                self.refused_since = None;
                cause
            }
        };
        // Refusals are retried for their own timeout, because `HostGone` tells the caller more than `Unreachable`.
        if now - *self.failing_since.get_or_insert(now) >= self.retry_timeout && self.refused_since.is_none() {
            let message = format!("no answer from the agent host for {:?}: {cause}", self.retry_timeout);
            return Err(Error::retryable(ErrorCode::A2aTransportFailure, message).with_kind(ErrorKind::Unreachable));
        }
        tracing::debug!(cause, failures = self.failure_count, "reconnecting to the agent host");
        // A single failure is usually one stale connection, so the first retry is immediate.
        if let Some(retry_count) = self.failure_count.checked_sub(1) {
            tokio::time::sleep(RETRY_BACKOFF.get_delay(retry_count)).await;
        }
        self.failure_count += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_host_that_resets_a_connection_and_then_refuses_new_ones_is_gone() {
        let mut retry = RetryState::new(Duration::from_secs(2));
        retry.wait_before_retry(HostRequestError::Interrupted("reset".into())).await.unwrap();
        tokio::time::advance(Duration::from_millis(1500)).await;
        let error = loop {
            if let Err(error) = retry.wait_before_retry(HostRequestError::ConnectionRefused).await {
                break error;
            }
        };
        assert_eq!(error.kind, ErrorKind::HostGone);
    }
}
