//! Delays between retries: exponential, capped, and randomized so that clients do not retry simultaneously.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// A delay that doubles with each retry. Each value is jittered to between half of its nominal length and all of it.
#[derive(Clone, Copy, Debug)]
pub struct Backoff(ExponentialBuilder);

impl Backoff {
    /// The nominal delay starts at `first_delay` and doubles up to `max_delay`.
    pub const fn new(first_delay: Duration, max_delay: Duration) -> Self {
        // `backon` adds up to 100% as jitter, so it is given half of each nominal delay.
        let builder = ExponentialBuilder::new()
            .with_min_delay(halve_duration(first_delay))
            .with_max_delay(halve_duration(max_delay));
        Self(builder.with_jitter().without_max_times())
    }

    /// The delay before the retry that follows `retry_count` earlier retries.
    pub fn get_delay(self, retry_count: u32) -> Duration {
        // After 64 doublings any delay has reached `max_delay`.
        self.0.build().take(retry_count.min(64) as usize + 1).last().unwrap_or_default()
    }

    /// The argument for [`backon::Retryable::retry`], which stops after `max_retries` retries.
    pub const fn with_max_retries(self, max_retries: usize) -> ExponentialBuilder {
        self.0.with_max_times(max_retries)
    }
}

/// A random duration between half of `period` and all of it, for polling at a constant rate.
pub fn add_jitter(period: Duration) -> Duration {
    Backoff::new(period, period).get_delay(0)
}

const fn halve_duration(duration: Duration) -> Duration {
    Duration::from_nanos_u128(duration.as_nanos() / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

    #[test]
    fn delays_double_up_to_the_maximum() {
        for (retry_count, nominal_ms) in [(0, 500), (1, 1000), (4, 8000), (6, 30_000), (u32::MAX, 30_000)] {
            let delay_ms = BACKOFF.get_delay(retry_count).as_millis();
            assert!((nominal_ms / 2..=nominal_ms).contains(&delay_ms), "{retry_count}: {delay_ms}");
        }
        assert_eq!(BACKOFF.with_max_retries(5).build().count(), 5);
    }

    #[test]
    fn jitter_varies_within_its_range() {
        let period = Duration::from_secs(2);
        let delays: Vec<_> = (0..100).map(|_| add_jitter(period)).collect();
        assert!(delays.iter().all(|delay| (period / 2..=period).contains(delay)));
        assert!(delays.iter().any(|delay| *delay != delays[0]));
    }
}
