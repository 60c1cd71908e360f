//! Decides whether a failed model request is retried, and after what delay.

use std::time::Duration;

use http::HeaderMap;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use net::backoff::Backoff;

use super::error::{ProviderError, ProviderErrorKind};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// If the provider requests a longer delay, the turn fails as retryable, and the worker decides.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);
/// The retry limit for connection errors before any request has succeeded, when the base URL is probably wrong.
const MAX_INITIAL_CONNECT_RETRIES: u32 = 1;

/// The retry state of one model request.
pub(super) struct RetryPolicy {
    retry_count: u32,
    max_retries: u32,
    has_succeeded: bool,
}

impl RetryPolicy {
    /// `has_succeeded` tells whether any earlier request to the provider has succeeded.
    pub fn new(max_retries: u32, has_succeeded: bool) -> Self {
        Self { retry_count: 0, max_retries, has_succeeded }
    }

    /// Counts a retry and returns the delay before it, or `None` if `error` is final.
    pub fn get_next_delay(&mut self, error: &ProviderError) -> Option<Duration> {
        let max_retries = match error.kind {
            ProviderErrorKind::Unreachable if !self.has_succeeded => self.max_retries.min(MAX_INITIAL_CONNECT_RETRIES),
            kind if kind.is_transient() => self.max_retries,
            _ => 0,
        };
        if self.retry_count >= max_retries {
            return None;
        }
        let delay = error.retry_after.unwrap_or_else(|| RETRY_BACKOFF.get_delay(self.retry_count));
        self.retry_count += 1;
        (delay <= MAX_RETRY_AFTER).then_some(delay)
    }
}

/// The delay that `headers` request, in milliseconds, in seconds or as a date.
pub(super) fn parse_retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let get_header = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let parse_duration = |name, unit_seconds: f64| {
        Duration::try_from_secs_f64(get_header(name)?.parse::<f64>().ok()? * unit_seconds).ok()
    };
    parse_duration("retry-after-ms", 0.001).or_else(|| parse_duration("retry-after", 1.0)).or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(get_header("retry-after")?).ok()?;
        date.duration_since(now).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_parsed_in_each_of_its_forms() {
        let now = "2027-01-02T15:00:00Z".parse().unwrap();
        for (name, value, expected_ms) in [
            ("retry-after", "2", Some(2000)),
            ("retry-after", "0.5", Some(500)),
            ("retry-after-ms", "250", Some(250)),
            ("retry-after", "Sat, 02 Jan 2027 15:00:07 GMT", Some(7000)),
            ("retry-after", "Sat, 02 Jan 2027 14:00:00 GMT", None),
            ("retry-after", "-1", None),
            ("retry-after", "NaN", None),
            ("retry-after", "soon", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(parse_retry_after(&headers, now).map(|delay| delay.as_millis()), expected_ms, "{name}: {value}");
        }
    }

    #[test]
    fn delays_double_up_to_the_maximum() {
        let error = ProviderError::new(ProviderErrorKind::Unavailable, "");
        let mut policy = RetryPolicy::new(100, true);
        let delays: Vec<_> = std::iter::from_fn(|| policy.get_next_delay(&error)).collect();
        assert_eq!(delays.len(), 100);
        for (index, nominal_ms) in [(0, 500), (1, 1000), (4, 8000), (99, 30_000)] {
            let delay_ms = delays[index].as_millis();
            assert!((nominal_ms / 2..=nominal_ms).contains(&delay_ms), "{index}: {delay_ms}");
        }
    }
}
