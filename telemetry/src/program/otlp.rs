//! Sends spans to a collector, as OTLP over HTTP.
//!
//! The SDK's own batcher has a thread that wakes every few seconds. This one sleeps until there is a span, so a
//! standby host stays idle.

use std::time::Duration;

use net::http_client::HttpClientSettings;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span, SpanData, SpanExporter as _, SpanProcessor};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;
use url::Url;

use crate::metrics::SPANS_LOST;

const MAX_QUEUED_SPANS: usize = 8192;
const MAX_BATCH_SPANS: usize = 512;
const BATCH_DELAY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const TRACES_PATH: &str = "/v1/traces";

pub(super) struct ExportTask {
    shutdown: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl ExportTask {
    pub(super) async fn flush_spans(self) {
        self.shutdown.cancel();
        if timeout(FLUSH_TIMEOUT, self.task).await.is_err() {
            tracing::warn!("the collector did not take the last spans in time");
        }
    }
}

pub(super) fn start_exporter<S>(
    collector: &Url,
    program: &'static str,
    pod_uid: Option<&str>,
) -> (impl Layer<S> + use<S>, ExportTask)
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let name = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
    let resource = Resource::builder()
        .with_service_name(name.unwrap_or_else(|| program.into()))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attributes(pod_uid.map(|uid| KeyValue::new("k8s.pod.uid", uid.to_owned())))
        .build();
    let ((queue, spans), shutdown) = (mpsc::channel(MAX_QUEUED_SPANS), CancellationToken::new());
    let task = tokio::spawn(export_spans(spans, build_traces_url(collector), resource, shutdown.clone()));
    let tracer = SdkTracerProvider::builder().with_span_processor(QueueProcessor(queue)).build().tracer("turnbridge");
    let layer = tracing_opentelemetry::layer().with_tracer(tracer);
    let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
    (layer, ExportTask { shutdown, task: AbortOnDropHandle::new(task) })
}

fn build_traces_url(collector: &Url) -> Url {
    let mut url = collector.clone();
    url.set_path(&format!("{}{TRACES_PATH}", collector.path().trim_end_matches('/').trim_end_matches(TRACES_PATH)));
    url
}

/// Never blocks: when the queue is full, the span is dropped and counted.
#[derive(Debug)]
struct QueueProcessor(mpsc::Sender<SpanData>);

impl SpanProcessor for QueueProcessor {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if span.span_context.is_sampled() && self.0.try_send(span).is_err() {
            SPANS_LOST.add([], 1);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

async fn export_spans(mut spans: mpsc::Receiver<SpanData>, url: Url, resource: Resource, shutdown: CancellationToken) {
    let (mut exporter, mut is_failing) = (None, false);
    loop {
        let first_span = tokio::select! {
            biased;
            Some(first_span) = spans.recv() => first_span,
            () = shutdown.cancelled() => return,
        };
        if spans.len() < MAX_BATCH_SPANS {
            shutdown.run_until_cancelled(sleep(BATCH_DELAY)).await;
        }
        let batch: Vec<_> = std::iter::once(first_span)
            .chain(std::iter::from_fn(|| spans.try_recv().ok()))
            .take(MAX_BATCH_SPANS)
            .collect();
        let count = batch.len() as u64;
        // Built on first use, since loading the system's roots takes longer than all the rest of a host's start.
        let result = match exporter.get_or_insert_with(|| build_exporter(&url, &resource)) {
            Ok(exporter) => exporter.export(batch).await.map_err(|error| error.to_string()),
            Err(error) => Err(format!("{error:#}")),
        };
        if let Err(error) = &result {
            SPANS_LOST.add([], count);
            if !is_failing {
                let collector = url.origin().ascii_serialization();
                tracing::warn!(collector, error, "cannot send traces; the collector must take OTLP over HTTP");
            }
        }
        is_failing = result.is_err();
    }
}

fn build_exporter(url: &Url, resource: &Resource) -> anyhow::Result<SpanExporter> {
    let mut settings = HttpClientSettings::for_url(url, None).with_timeout(REQUEST_TIMEOUT);
    // A plain HTTP collector is on the local network, which an internet proxy cannot reach.
    settings.bypass_proxy |= url.scheme() == "http";
    let client = settings.build_client()?;
    let mut exporter =
        SpanExporter::builder().with_http().with_http_client(client).with_endpoint(url.as_str()).build()?;
    exporter.set_resource(resource);
    Ok(exporter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collector_may_be_given_with_or_without_its_route() {
        for endpoint in ["http://c/otlp", "http://c/otlp/", "http://c/otlp/v1/traces", "http://c/otlp/v1/traces/"] {
            assert_eq!(build_traces_url(&endpoint.parse().unwrap()).as_str(), "http://c/otlp/v1/traces");
        }
    }
}
