//! A program's flags for its log, metrics and traces, and the exporters that they choose.

mod log;
mod otlp;
mod prometheus;

use std::borrow::Cow;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::OnceLock;

use anyhow::{Context, ensure};
use tokio_util::task::AbortOnDropHandle;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};
use url::Url;

use crate::metrics::MetricGroup;
use crate::trace::TRACE_TARGET;

const OTLP_ENDPOINT_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const HELP_HEADING: &str = "Logs, metrics and traces";

static COLLECTOR_URL: OnceLock<Url> = OnceLock::new();

/// The names and defaults that differ between programs.
pub trait Program {
    /// Its `service.name`.
    const NAME: &str;
    /// The prefix of its environment variables.
    const ENV_PREFIX: &str;
    /// The default of `--log`.
    const DEFAULT_LOG_FILTER: &str;

    /// The groups of metrics that it may emit.
    fn list_metric_groups() -> Vec<MetricGroup>;
}

// Flatten it into the program's own flags. No doc comment, which clap would show as that program's description.
#[allow(missing_docs)]
#[derive(Debug, clap::Args)]
pub struct TelemetryFlags<P: Program> {
    /// What to log on standard error: a level, or directives such as warn,worker_proxy=debug
    #[arg(long, global = true, help_heading = HELP_HEADING, env = format_env_name::<P>("LOG"), value_name = "FILTER")]
    #[arg(default_value = P::DEFAULT_LOG_FILTER, value_parser = log::parse_filter)]
    log: Targets,

    /// The form of log lines [default: text in a terminal, json elsewhere]
    #[arg(long, global = true, help_heading = HELP_HEADING, env = format_env_name::<P>("LOG_FORMAT"))]
    #[arg(value_name = "FORM", ignore_case = true)]
    log_format: Option<log::LogFormat>,

    /// Serve Prometheus metrics at /metrics on this address, such as 127.0.0.1:9464
    #[arg(long, global = true, help_heading = HELP_HEADING, env = format_env_name::<P>("METRICS_LISTEN"))]
    #[arg(value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,

    /// Send traces to this OTLP/HTTP collector, such as http://localhost:4318 [default: $OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, global = true, help_heading = HELP_HEADING, env = format_env_name::<P>("OTLP_ENDPOINT"))]
    #[arg(value_name = "URL", value_parser = parse_endpoint)]
    otlp_endpoint: Option<Url>,

    #[arg(skip)]
    program: PhantomData<P>,
}

fn format_env_name<P: Program>(flag: &str) -> &'static str {
    format!("{}_{flag}", P::ENV_PREFIX).leak()
}

fn parse_endpoint(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("write it like http://localhost:4318")?;
    ensure!(url.username().is_empty() && url.password().is_none(), "put credentials in OTEL_EXPORTER_OTLP_HEADERS");
    Ok(url)
}

impl<P: Program> TelemetryFlags<P> {
    /// Starts the log and the exporters, on the current Tokio runtime. A process can do so once.
    pub async fn start(&self) -> anyhow::Result<Exporters> {
        self.start_in_pod(None, |line| line.into()).await
    }

    /// As [`start`](Self::start), but adds `pod_uid` to logs and spans, and applies `redact` to each log line.
    pub async fn start_in_pod(
        &self,
        pod_uid: Option<&str>,
        redact: impl Fn(&str) -> Cow<str> + Send + Sync + 'static,
    ) -> anyhow::Result<Exporters> {
        let collector = self.resolve_collector_url()?.map(|url| COLLECTOR_URL.get_or_init(|| url));
        let (span_layer, span_export_task) = collector.map(|url| otlp::start_exporter(url, P::NAME, pod_uid)).unzip();
        build_subscriber(&self.log, log::build_layer(self.log_format, pod_uid, Box::new(redact)), span_layer)
            .try_init()?;
        let _metrics_server = match self.metrics_listen {
            Some(address) => Some(prometheus::start_server(address, P::NAME, &P::list_metric_groups()).await?),
            None => None,
        };
        Ok(Exporters { span_export_task, _metrics_server })
    }

    fn resolve_collector_url(&self) -> anyhow::Result<Option<Url>> {
        let is_disabled = std::env::var("OTEL_SDK_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
        let env_endpoint = std::env::var(OTLP_ENDPOINT_VARIABLE).ok().filter(|text| !text.trim().is_empty());
        match &self.otlp_endpoint {
            _ if is_disabled => Ok(None),
            Some(url) => Ok(Some(url.clone())),
            None => env_endpoint.as_deref().map(parse_endpoint).transpose().context(OTLP_ENDPOINT_VARIABLE),
        }
    }
}

fn build_subscriber(
    log: &Targets,
    log_layer: impl Layer<Registry> + Send + Sync,
    span_layer: Option<impl Layer<Registry> + Send + Sync>,
) -> impl tracing::Subscriber + Send + Sync {
    let span_level = if span_layer.is_some() { LevelFilter::INFO } else { LevelFilter::OFF };
    let log_layer = log_layer.with_filter(log.clone().with_target(TRACE_TARGET, LevelFilter::OFF));
    // Only our own spans: other libraries' spans and log lines may contain prompts or credentials.
    let span_layer = span_layer.with_filter(Targets::new().with_target(TRACE_TARGET, span_level));
    // A layer's filter only hides a span from that layer. The last filter prevents creating disabled spans.
    tracing_subscriber::registry()
        .with(log_layer.and_then(span_layer))
        .with(log.clone().with_target(TRACE_TARGET, span_level))
}

/// Returns the OTLP collector URL of this process, to pass to the hosts that it starts.
pub fn get_collector_url() -> Option<&'static Url> {
    COLLECTOR_URL.get()
}

/// The running exporters.
#[must_use = "dropping it stops them"]
pub struct Exporters {
    span_export_task: Option<otlp::ExportTask>,
    _metrics_server: Option<AbortOnDropHandle<()>>,
}

impl Exporters {
    /// Exports the queued spans and stops the exporters, with a timeout of 2 seconds.
    pub async fn flush_spans(self) {
        if let Some(span_export_task) = self.span_export_task {
            span_export_task.flush_spans().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tracing_subscriber::layer::Identity;

    #[test]
    fn a_span_is_created_only_if_there_is_a_collector() {
        for span_layer in [None, Some(Identity::new())] {
            let has_collector = span_layer.is_some();
            let _default = build_subscriber(&"trace".parse().unwrap(), Identity::new(), span_layer).set_default();
            assert_eq!(!tracing::info_span!(target: TRACE_TARGET, "span").is_disabled(), has_collector);
        }
    }
}
