//! The A2A routes: the card, a turn's stream, and cancel.

use super::error::ErrorResponse;
use crate::events::JournalReader;
use crate::run::ConfiguredRun;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, Method, header, request::Parts};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use bytes::Bytes;
use codec::a2a::{self, AgentCard, Error, ErrorKind, Task, TaskState};
use codec::{Purpose, RunEventDataPartCodec, TurnCommand, TurnMessage, TurnSetup, frame, route};
use futures::{Stream, StreamExt, stream};
use net::server::Peer;
use serde_json::json;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use telemetry::TraceParent;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

/// A stream that is silent for one whole interval gets an SSE comment, so it is never silent for two intervals.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

type RunExtractor = State<Arc<ConfiguredRun>>;

pub(super) fn build_router() -> Router<Arc<ConfiguredRun>> {
    let mut router = Router::new().route("/.well-known/agent-card.json", get(get_card));
    for prefix in [route::A2A.into(), format!("{}/v1", route::A2A)] {
        router = router
            .route(&format!("{prefix}/card"), get(get_card))
            .route(&format!("{prefix}/.well-known/agent-card.json"), get(get_card))
            .route(&format!("{prefix}/tasks/{{action}}"), post(cancel_task).fallback(reject_unsupported));
        for path in ["message:send", "message:stream", "tasks", "tasks/{action}/{*rest}", "extendedAgentCard"] {
            router = router.route(&format!("{prefix}/{path}"), any(reject_unsupported));
        }
    }
    router
}

fn check_version(request_parts: &Parts) -> Result<(), Error> {
    if let Some(version) = request_parts.headers.get(a2a::VERSION_HEADER) {
        return a2a::check_version(version.to_str().ok());
    }
    let mut query = url::form_urlencoded::parse(request_parts.uri.query().unwrap_or_default().as_bytes());
    a2a::check_version(
        query.find(|(name, _)| name.eq_ignore_ascii_case(a2a::VERSION_HEADER)).map(|(_, version)| version).as_deref(),
    )
}

pub(super) fn is_turn_request(request: &Request<Bytes>) -> bool {
    let action = request.uri().path().strip_prefix(route::A2A);
    request.method() == Method::POST && matches!(action, Some("/message:stream" | "/v1/message:stream"))
}

pub(super) async fn stream_turn(run: &ConfiguredRun, request: Request<Bytes>) -> Result<Response, ErrorResponse> {
    let reader = open_turn(run, request)?;
    // Lets the turn run before the response head is written, so that its first events share that write.
    tokio::task::yield_now().await;
    let headers = [
        (header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ];
    Ok((headers, Body::from_stream(add_keep_alives(reader).map(Ok::<_, Infallible>))).into_response())
}

fn open_turn(run: &ConfiguredRun, request: Request<Bytes>) -> Result<JournalReader, Error> {
    let (request_parts, body) = request.into_parts();
    check_version(&request_parts)?;
    match request_parts.headers.get(route::LAST_EVENT_ID_HEADER) {
        Some(cursor) => {
            let cursor = cursor.to_str().ok().and_then(|cursor| cursor.parse().ok());
            let cursor = cursor.ok_or_else(|| Error::invalid("Last-Event-ID must be the id of a frame, or 0"))?;
            run.bridge.resume_turn(&TurnMessage::parse_message_id(&body)?, cursor)
        }
        None => {
            let mut message = TurnMessage::from_json(&body)?;
            if run.request.config.purpose == Purpose::OperatorAssistant {
                message.unpack_operator_envelope();
            }
            TraceParent::from_headers(&request_parts.headers).in_scope(|| run.bridge.stream_turn(message))
        }
    }
}

fn add_keep_alives(mut reader: JournalReader) -> impl Stream<Item = Bytes> {
    let (mut keep_alive_timer, mut was_silent) = (None, false);
    stream::poll_fn(move |context| {
        if let Poll::Ready(frames) = reader.poll_next_unpin(context) {
            was_silent = false;
            return Poll::Ready(frames);
        }
        let keep_alive_timer = keep_alive_timer.get_or_insert_with(|| {
            let mut keep_alive_timer = interval_at(Instant::now() + KEEP_ALIVE_INTERVAL, KEEP_ALIVE_INTERVAL);
            keep_alive_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            keep_alive_timer
        });
        while keep_alive_timer.poll_tick(context).is_ready() {
            if std::mem::replace(&mut was_silent, true) {
                return Poll::Ready(Some(Bytes::from_static(frame::KEEP_ALIVE_COMMENT)));
            }
        }
        Poll::Pending
    })
}

async fn cancel_task(
    run: RunExtractor,
    Path(action): Path<String>,
    request_parts: Parts,
) -> Result<Json<Task>, ErrorResponse> {
    let Some(id) = action.strip_suffix(":cancel") else { return Err(reject_unsupported().await) };
    check_version(&request_parts)?;
    let task_id = id.parse().map_err(|_| Error::new(ErrorKind::TaskNotFound, "a task id here is 32 hex digits"))?;
    run.bridge.cancel_turn(task_id).await?;
    Ok(Json(Task { id: id.into(), status: TaskState::Canceled.into(), ..Task::default() }))
}

async fn reject_unsupported() -> ErrorResponse {
    let message = "an agent host serves POST message:stream, cancel and its card; the gateway serves all of A2A";
    Error::new(ErrorKind::UnsupportedOperation, message).into()
}

async fn get_card(request: Request) -> Result<Json<AgentCard>, ErrorResponse> {
    let is_tls = request.extensions().get::<Peer>().is_some_and(|peer| peer.has_certificate);
    let authority = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or("localhost");
    let url = format!("{}://{authority}{}", if is_tls { "https" } else { "http" }, route::A2A);
    let card = json!({
        "name": "Turnbridge agent host",
        "description": "Runs one run's agent turns and streams their events.",
        "version": env!("CARGO_PKG_VERSION"),
        "supportedInterfaces": [{"url": url, "protocolBinding": "HTTP+JSON", "protocolVersion": a2a::VERSION}],
        "capabilities": {"streaming": true, "pushNotifications": false},
        "securitySchemes": {"turnToken": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"turnToken": {}}}],
        "defaultInputModes": ["text/plain", TurnSetup::MEDIA_TYPE],
        "defaultOutputModes": ["text/plain", RunEventDataPartCodec::MEDIA_TYPE],
        "skills": [
            {"id": "turn", "name": "Agent turn", "tags": ["code"],
             "description": "Works on a task in the run's workspace."},
            {"id": TurnCommand::SKILL_ID, "name": "Command turn", "tags": ["shell"],
             "description": "Runs the setup's command in place of the model."},
        ],
    });
    Ok(Json(serde_json::from_value(card).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?))
}
