//! The metrics port, and the registry behind it.
//!
//! `metrics-exporter-prometheus` calibrates a clock at start and needs a timer for its histograms. This has neither.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};
use net::server::ServerLimits;
use prometheus::core::{MetricVec, MetricVecBuilder};
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::metrics::{BUILD_INFO, COMMON, Metric, MetricGroup, MetricKind};

/// Histogram bucket bounds, which span a warm claim to a long turn.
const BUCKET_SECONDS: [f64; 17] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0];
const MAX_CONNECTIONS: usize = 16;

pub(super) async fn start_server(
    address: SocketAddr,
    program: &str,
    groups: &[MetricGroup],
) -> anyhow::Result<AbortOnDropHandle<()>> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot serve metrics on {address}"))?;
    let (registry, mut recorder) = (Registry::new(), PrometheusRecorder::default());
    for metric in groups.iter().copied().flatten().chain(COMMON) {
        recorder.register_metric(metric, &registry)?;
    }
    metrics::set_global_recorder(recorder)?;
    BUILD_INFO.set([program, env!("CARGO_PKG_VERSION")], 1);
    tracing::info!(address = %listener.local_addr()?, "serving metrics");

    let render_metrics = async move || match TextEncoder.encode_to_string(&registry.gather()) {
        Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    let routes = Router::new().route("/metrics", get(render_metrics));
    let limits = ServerLimits { max_connections: MAX_CONNECTIONS, ..ServerLimits::default() };
    let server_future = net::server::serve(listener, None, limits, routes, std::future::pending::<()>());
    Ok(AbortOnDropHandle::new(tokio::spawn(server_future)))
}

type Families<T> = HashMap<&'static str, T>;

/// Records the declared metrics, and no others.
#[derive(Default)]
struct PrometheusRecorder {
    counters: Families<IntCounterVec>,
    gauges: Families<GaugeVec>,
    histograms: Families<HistogramVec>,
}

impl PrometheusRecorder {
    fn register_metric(&mut self, metric: &Metric, registry: &Registry) -> prometheus::Result<()> {
        let options = Opts::new(metric.name, metric.help);
        match metric.kind {
            MetricKind::Counter => {
                register_family(&mut self.counters, IntCounterVec::new(options, metric.labels)?, metric, registry)
            }
            MetricKind::Gauge => {
                register_family(&mut self.gauges, GaugeVec::new(options, metric.labels)?, metric, registry)
            }
            MetricKind::Histogram => {
                let options = HistogramOpts::from(options).buckets(BUCKET_SECONDS.into());
                register_family(&mut self.histograms, HistogramVec::new(options, metric.labels)?, metric, registry)
            }
        }
    }
}

fn register_family<T: MetricVecBuilder + 'static>(
    families: &mut Families<MetricVec<T>>,
    family: MetricVec<T>,
    metric: &Metric,
    registry: &Registry,
) -> prometheus::Result<()> {
    if metric.labels.is_empty() {
        family.get_metric_with_label_values::<&str>(&[])?;
    }
    for value in metric.label_values {
        family.get_metric_with_label_values(&[value])?;
    }
    families.insert(metric.name, family.clone());
    registry.register(Box::new(family))
}

fn find_series<T: MetricVecBuilder>(families: &Families<MetricVec<T>>, key: &Key) -> Option<Arc<Series<T::M>>> {
    let values: Vec<_> = key.labels().map(|label| label.value()).collect();
    Some(Arc::new(Series(families.get(key.name())?.get_metric_with_label_values(&values).ok()?)))
}

impl metrics::Recorder for PrometheusRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        find_series(&self.counters, key).map_or_else(Counter::noop, |series| Counter::from_arc(series))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
        find_series(&self.gauges, key).map_or_else(Gauge::noop, |series| Gauge::from_arc(series))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        find_series(&self.histograms, key).map_or_else(Histogram::noop, |series| Histogram::from_arc(series))
    }
}

struct Series<T>(T);

impl CounterFn for Series<prometheus::IntCounter> {
    fn increment(&self, value: u64) {
        self.0.inc_by(value);
    }

    fn absolute(&self, value: u64) {
        self.0.inc_by(value.saturating_sub(self.0.get()));
    }
}

impl GaugeFn for Series<prometheus::Gauge> {
    fn increment(&self, value: f64) {
        self.0.add(value);
    }

    fn decrement(&self, value: f64) {
        self.0.sub(value);
    }

    fn set(&self, value: f64) {
        self.0.set(value);
    }
}

impl HistogramFn for Series<prometheus::Histogram> {
    fn record(&self, value: f64) {
        self.0.observe(value);
    }
}
