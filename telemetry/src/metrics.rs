//! Metric definitions. Label values have low cardinality, and never come from a caller, a model or a pod.

use std::time::Duration;

use metrics::{Label, SharedString};

/// A Prometheus metric type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    /// A value that only increases.
    Counter,
    /// A value that increases and decreases.
    Gauge,
    /// Durations, in buckets.
    Histogram,
}

/// A metric's definition.
#[derive(Debug)]
pub struct Metric {
    /// The Prometheus metric name.
    pub name: &'static str,
    /// The Prometheus metric type.
    pub kind: MetricKind,
    /// The text of the `# HELP` line.
    pub help: &'static str,
    /// The label names.
    pub labels: &'static [&'static str],
    /// For a single-label metric, the values whose series start at 0, so that `rate()` sees the first increment.
    pub label_values: &'static [&'static str],
}

impl Metric {
    fn build_labels<V: Into<SharedString>>(&self, values: impl IntoIterator<Item = V>) -> Vec<Label> {
        self.labels.iter().zip(values).map(|(name, value)| Label::new(*name, value)).collect()
    }
}

/// The metrics of one part of the system.
pub type MetricGroup = &'static [&'static Metric];

/// A counter with `N` labels.
pub struct Counter<const N: usize>(Metric);
/// A gauge with `N` labels.
pub struct Gauge<const N: usize>(Metric);
/// A histogram of durations.
pub struct Histogram(Metric);

impl<const N: usize> Counter<N> {
    /// Adds `amount` to the series with the label values `labels`.
    pub fn add(&self, labels: [SharedString; N], amount: u64) {
        metrics::counter!(self.0.name, self.0.build_labels(labels)).increment(amount);
    }
}

impl Counter<1> {
    /// Adds 1 to the series with the label value `label`.
    pub fn increment(&self, label: &'static str) {
        self.add([label.into()], 1);
    }
}

impl<const N: usize> Gauge<N> {
    /// Sets the series with the label values `labels` to `value`.
    pub fn set(&self, labels: [&str; N], value: usize) {
        metrics::gauge!(self.0.name, self.0.build_labels(labels.map(str::to_owned))).set(value as f64);
    }
}

impl Gauge<0> {
    /// Adds `change`, which may be negative.
    pub fn add(&self, change: i32) {
        metrics::gauge!(self.0.name).increment(change);
    }
}

impl Histogram {
    /// Records `duration` as one observation.
    pub fn record(&self, duration: Duration) {
        metrics::histogram!(self.0.name).record(duration);
    }
}

/// Defines a group of metrics. Each metric's doc comment is also its `# HELP` text.
macro_rules! define_metrics {
    ($(#[$group_attribute:meta])* $group:ident { $(
        #[doc = $help:literal]
        $static_name:ident: $kind:ident$(<$label_count:literal>)? = $name:literal $(by [$($label:literal),*])? $(of $values:expr)?;
    )* }) => {
        $(#[$group_attribute])*
        pub static $group: MetricGroup = &[$(&$static_name.0),*];
        $(
            #[doc = $help]
            pub static $static_name: $kind$(<$label_count>)? = $kind(Metric {
                name: concat!("turnbridge_", $name),
                kind: MetricKind::$kind,
                help: $help.trim_ascii(),
                labels: &[$($($label),*)?],
                label_values: [$(&$values as &[&str],)? &[]][0],
            });
        )*
    };
}

define_metrics! {
    /// The metrics of every program.
    COMMON {
        /// Always 1. Its labels name the program and its version.
        BUILD_INFO: Gauge<2> = "build_info" by ["program", "version"];
        /// Spans that did not reach the collector.
        SPANS_LOST: Counter<0> = "spans_lost_total";
    }
}

define_metrics! {
    /// The metrics of a worker or gateway. Unlike host metrics, they are not lost when a host exits before a scrape.
    WORKER {
        /// Attempts to acquire a configured host.
        CLAIMS: Counter<1> = "claims_total" by ["outcome"] of ["ok", "error"];
        /// The time to acquire a configured host, with any wait for a pod and any checkout.
        CLAIM_DURATION: Histogram = "claim_duration_seconds";
        /// Turns that this worker has stopped reading.
        TURNS: Counter<1> = "turns_total" by ["outcome"] of [
            "completed", "failed", "cancelled", "host_gone", "unreachable", "refused", "misbehaved",
            "events_lost", "detached"
        ];
        /// Turns that this worker is reading.
        OPEN_TURNS: Gauge<0> = "open_turns";
        /// The duration of completed turns.
        TURN_DURATION: Histogram = "turn_duration_seconds";
        /// The time from a completed turn's start on its host to the model's first output.
        FIRST_TOKEN_DURATION: Histogram = "time_to_first_token_seconds";
        /// Tokens of completed turns. Cached ones are also counted as input.
        TOKENS: Counter<1> = "tokens_total" by ["type"] of ["input", "cached", "output"];
        /// Tool calls that have ended.
        TOOL_CALLS: Counter<1> = "tool_calls_total" by ["outcome"] of ["ok", "error"];
        /// Attempts to reach a host again for a turn's stream.
        RECONNECTS: Counter<0> = "reconnects_total";
    }
}

define_metrics! {
    /// The metrics of the pool manager.
    MANAGER {
        /// A pool's pods that are warm, starting or claimed.
        POOL_PODS: Gauge<2> = "pool_pods" by ["pool", "state"];
        /// The standby pods that a pool should have when idle.
        POOL_MIN_WARM_PODS: Gauge<1> = "pool_min_warm_pods" by ["pool"];
        /// Claims that have no pod yet.
        POOL_WAITING_CLAIMS: Gauge<1> = "pool_waiting_claims" by ["pool"];
        /// Runs that were ended because their worker stopped renewing the Lease.
        POOL_REAPED_RUNS: Counter<1> = "pool_reaped_runs_total" by ["pool"];
    }
}

define_metrics! {
    /// The metrics of a host.
    HOST {
        /// Turns that have ended on this host.
        HOST_TURNS: Counter<1> = "host_turns_total" by ["outcome"] of ["completed", "failed", "cancelled"];
        /// Requests to the model that have ended. A retry is a request of its own.
        MODEL_REQUESTS: Counter<1> = "host_model_requests_total" by ["outcome"] of ["ok", "error"];
        /// The duration of requests that the model answered.
        MODEL_REQUEST_DURATION: Histogram = "host_model_request_duration_seconds";
    }
}

define_metrics! {
    /// The metrics of the gateway.
    GATEWAY {
        /// Calls to agents, by the class of their HTTP+JSON status, on either binding.
        GATEWAY_CALLS: Counter<1> = "gateway_calls_total" by ["outcome"] of [
            "ok", "invalid", "denied", "over_limit", "error"
        ];
        /// Runs that have ended.
        GATEWAY_RUNS: Counter<1> = "gateway_runs_total" by ["outcome"] of ["completed", "failed", "cancelled"];
    }
}
