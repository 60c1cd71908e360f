//! Converts method results and errors to HTTP responses.

use std::time::Duration;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::stream::{StreamFrame, TaskStream};
use crate::error::ApiError;

const JSON_MEDIA_TYPE: &str = "application/json";
pub(super) const A2A_JSON_MEDIA_TYPE: &str = "application/a2a+json";
/// Well below the idle limits of common proxies.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// What a method returns.
pub(super) enum MethodOutput {
    Json(Vec<u8>),
    Stream(Box<TaskStream>),
}

impl MethodOutput {
    pub(super) fn from_value(value: &impl Serialize) -> Result<Self, ApiError> {
        Ok(Self::Json(serde_json::to_vec(value).map_err(worker_proxy::engine::sql::StoreError::from)?))
    }
}

/// The binding-specific wrapper around a result or an error.
pub(super) enum ResponseEnvelope {
    Rest {
        media_type: &'static str,
    },
    /// Holds the request's id.
    Rpc(Value),
}

impl Default for ResponseEnvelope {
    fn default() -> Self {
        Self::Rest { media_type: JSON_MEDIA_TYPE }
    }
}

impl ResponseEnvelope {
    /// Responds with the media type that the request uses: A2A 1.0.0 and 1.0.1 specify different ones.
    pub(super) fn for_rest(headers: &HeaderMap) -> Self {
        let mentions_a2a_json = |name| {
            headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .is_some_and(|value| value.contains(A2A_JSON_MEDIA_TYPE))
        };
        Self::Rest {
            media_type: if mentions_a2a_json(header::CONTENT_TYPE) || mentions_a2a_json(header::ACCEPT) {
                A2A_JSON_MEDIA_TYPE
            } else {
                JSON_MEDIA_TYPE
            },
        }
    }

    /// The text before and after a result.
    fn get_delimiters(&self) -> (String, &'static str) {
        match self {
            Self::Rest { .. } => (String::new(), ""),
            Self::Rpc(id) => (format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"#), "}"),
        }
    }

    fn build_json_response(&self, status: StatusCode, body: impl IntoResponse) -> Response {
        let media_type = if let Self::Rest { media_type } = self { media_type } else { JSON_MEDIA_TYPE };
        (status, [(header::CONTENT_TYPE, media_type), (header::CACHE_CONTROL, "no-store")], body).into_response()
    }

    pub(super) fn build_response(&self, output: MethodOutput, shutdown: CancellationToken) -> Response {
        let (prefix, suffix) = self.get_delimiters();
        match output {
            MethodOutput::Json(mut result) => {
                // Wrapped in place, since a result can be large.
                result.reserve_exact(prefix.len() + suffix.len());
                result.splice(..0, prefix.bytes());
                result.extend(suffix.bytes());
                self.build_json_response(StatusCode::OK, result)
            }
            MethodOutput::Stream(stream) => {
                let writer = EventWriter { stream, prefix, suffix, shutdown, last_write: Instant::now() };
                let headers =
                    [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")];
                (headers, Body::from_stream(futures::stream::try_unfold(writer, EventWriter::read_chunk).boxed()))
                    .into_response()
            }
        }
    }

    pub(super) fn build_error_response(&self, error: &ApiError) -> Response {
        if let ApiError::Store(cause) = error {
            tracing::error!(%cause, "a request failed");
        }
        let wire_error = error.to_wire();
        let status = StatusCode::from_u16(wire_error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = match self {
            Self::Rest { .. } => self.build_json_response(status, wire_error.to_status_json().to_string()),
            Self::Rpc(id) => {
                let body = match error {
                    ApiError::JsonRpc { code, message } => json!({"code": code, "message": message}),
                    _ => {
                        json!({"code": wire_error.get_json_rpc_code(), "message": wire_error.message, "data": wire_error.build_details()})
                    }
                };
                // A2A's own errors have status 200. Others keep their HTTP status, which proxies and clients act on.
                let status = if wire_error.kind.is_some() { StatusCode::OK } else { status };
                self.build_json_response(status, json!({"jsonrpc": "2.0", "id": id, "error": body}).to_string())
            }
        };
        let extra_header = match error {
            ApiError::LimitExceeded { retry_after, .. } => {
                Some((header::RETRY_AFTER, (retry_after.as_secs() + 1).to_string()))
            }
            ApiError::MissingScope(scope) => {
                Some((header::WWW_AUTHENTICATE, format!(r#"Bearer error="insufficient_scope", scope="{scope}""#)))
            }
            _ if status == StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer".into())),
            _ => None,
        };
        response
            .headers_mut()
            .extend(extra_header.and_then(|(name, value)| Some((name, HeaderValue::try_from(value).ok()?))));
        response
    }
}

/// Writes a task's stream as server-sent events.
struct EventWriter {
    stream: Box<TaskStream>,
    prefix: String,
    suffix: &'static str,
    shutdown: CancellationToken,
    last_write: Instant,
}

impl EventWriter {
    /// An error aborts the connection, so that a client cannot mistake a truncated stream for a complete one.
    async fn read_chunk(mut self) -> anyhow::Result<Option<(Vec<u8>, Self)>> {
        let mut chunk = Vec::new();
        while chunk.is_empty() {
            let Some(frames) = self.shutdown.run_until_cancelled(self.stream.read_frames()).await else {
                anyhow::bail!("the gateway is stopping");
            };
            let Some(frames) = frames? else { return Ok(None) };
            for StreamFrame { id, event } in frames {
                chunk.extend(format!("id: {id}\ndata: {}", self.prefix).bytes());
                serde_json::to_writer(&mut chunk, &event)?;
                chunk.extend(self.suffix.bytes().chain(*b"\n\n"));
            }
            if chunk.is_empty() && self.last_write.elapsed() >= KEEP_ALIVE_INTERVAL {
                chunk.extend(b": keep-alive\n\n");
            }
        }
        self.last_write = Instant::now();
        Ok(Some((chunk, self)))
    }
}
