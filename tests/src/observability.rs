//! Observes the programs: a trace collector on loopback, and readers of their metrics and JSON logs.

use crate::host::build_http_client;
use crate::wait_until;
use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use parking_lot::Mutex;
use prost::Message;
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// The trace id and the span id in [`TRACEPARENT`].
pub const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
pub const CALLER_SPAN_ID: &str = "b7ad6b7169203331";
pub const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[derive(Clone, Debug)]
pub struct Span {
    /// `SERVICE_NAME: SPAN_NAME`.
    pub name: String,
    pub trace_id: String,
    pub id: String,
    pub parent_id: String,
    /// The attributes of the span and of its resource.
    pub attributes: BTreeMap<String, String>,
    pub time_range_nanos: std::ops::Range<u64>,
    pub has_failed: bool,
}

/// Receives OTLP traces over HTTP.
pub struct Collector {
    pub url: String,
    bodies: Arc<Mutex<Vec<Bytes>>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Collector {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, bodies) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let received_bodies = bodies.clone();
        let routes =
            Router::new().route("/v1/traces", post(async move |body: Bytes| received_bodies.lock().push(body)));
        Self { url, bodies, _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())) }
    }

    /// All received request bodies, as lossy UTF-8.
    pub fn get_raw_text(&self) -> String {
        String::from_utf8_lossy(&self.bodies.lock().concat()).into_owned()
    }

    /// The received spans, ordered by start time.
    pub fn get_spans(&self) -> Vec<Span> {
        let requests = self.bodies.lock().clone().into_iter().map(ExportTraceServiceRequest::decode);
        let mut spans = Vec::new();
        for resource_spans in requests.flat_map(|request| request.unwrap().resource_spans) {
            let resource = resource_spans.resource.unwrap().attributes;
            for span in resource_spans.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let attributes: BTreeMap<_, _> =
                    resource.iter().chain(&span.attributes).map(convert_attribute).collect();
                spans.push(Span {
                    name: format!("{}: {}", attributes["service.name"], span.name),
                    trace_id: hex::encode(span.trace_id),
                    id: hex::encode(span.span_id),
                    parent_id: hex::encode(span.parent_span_id),
                    attributes,
                    time_range_nanos: span.start_time_unix_nano..span.end_time_unix_nano,
                    has_failed: span.status.is_some_and(|status| status.code == 2),
                });
            }
        }
        spans.sort_by_key(|span| span.time_range_nanos.start);
        spans
    }

    /// Waits for the first span called `name`.
    pub async fn wait_for_span(&self, name: &str) -> Span {
        let find_span = || self.get_spans().into_iter().find(|span| span.name == name);
        wait_until(&format!("the collector has {name}"), async || find_span().is_some()).await;
        find_span().unwrap()
    }

    /// The names of the spans of [`TRACE_ID`] under the span `root_span_id`, each indented below its parent.
    pub fn format_span_tree(&self, root_span_id: &str) -> Vec<String> {
        let children =
            self.get_spans().into_iter().filter(|span| span.trace_id == TRACE_ID && span.parent_id == root_span_id);
        let format_subtree =
            |span: Span| [span.name].into_iter().chain(self.format_span_tree(&span.id).into_iter().map(indent_line));
        children.flat_map(format_subtree).collect()
    }
}

fn indent_line(line: String) -> String {
    format!("  {line}")
}

fn convert_attribute(pair: &KeyValue) -> (String, String) {
    let value = match pair.value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        Some(any_value::Value::IntValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    };
    (pair.key.clone(), value)
}

/// The first line of a log that has `message`. Every line must be JSON.
pub fn find_log_line(log: &str, message: &str) -> Value {
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    lines.into_iter().find(|line| line["message"] == message).unwrap_or_else(|| panic!("no {message:?} in {log}"))
}

/// A program's metrics endpoint.
pub struct MetricsEndpoint {
    pub address: String,
}

impl MetricsEndpoint {
    /// The endpoint that the JSON `log` reports.
    pub fn from_log(log: &str) -> Self {
        Self { address: find_log_line(log, "serving metrics")["address"].as_str().unwrap().into() }
    }

    pub async fn scrape_metrics(&self) -> String {
        let response = build_http_client().get(format!("http://{}/metrics", self.address)).send().await.unwrap();
        response.error_for_status().unwrap().text().await.unwrap()
    }

    /// Waits until the metrics contain each of `lines`, which omit the prefix `turnbridge_`.
    pub async fn wait_for_metrics(&self, lines: &[&str]) {
        for line in lines {
            let line = format!("\nturnbridge_{line}\n");
            wait_until(&format!("the metrics have {line}"), async || self.scrape_metrics().await.contains(&line)).await;
        }
    }
}
