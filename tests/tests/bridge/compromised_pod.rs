//! An invalid, unbounded or truncated stream is never a success, and cannot exhaust the worker's memory.

use axum::body::Body;
use axum::http::StatusCode;
use codec::{RunEventDataPartCodec, Secret};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use std::convert::Infallible;
use std::time::Duration;
use worker_proxy::{Error, ErrorKind, RemoteAgentProxy, TurnLimits};

/// Returns the error of a turn on a mock pod that answers every request with `status` and `generate_chunks()`.
async fn get_turn_error<I>(
    status: u16,
    total_bytes: u64,
    generate_chunks: impl Fn() -> I + Clone + Send + Sync + 'static,
) -> Error
where
    I: Iterator<Item = String> + Send + 'static,
{
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let handle_request = async move || {
        (
            StatusCode::from_u16(status).unwrap(),
            Body::from_stream(stream::iter(generate_chunks()).map(Ok::<_, Infallible>)),
        )
    };
    let server_task = tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handle_request)).into_future());
    let limits = TurnLimits { total_bytes, outage: Duration::from_millis(500), ..TurnLimits::default() };
    let agent = RemoteAgentProxy::new(&testkit::host::connect_run(url, "r".parse().unwrap(), Secret::random()))
        .with_limits(limits);
    let error = async { agent.turn("x").await?.finish().await }.await.unwrap_err();
    server_task.abort();
    error
}

fn build_frame(id: u64, data: Value) -> String {
    format!("id: {id}\ndata: {data}\n\n")
}

fn build_parts_frame(id: u64, parts: Value) -> String {
    build_frame(id, json!({"artifactUpdate": {"artifact": {"parts": parts}}}))
}

fn build_event_frame(id: u64, sequence: u64, kind: &str, payload: Value) -> String {
    let data = json!({"sequence": sequence, "type": kind, "payload": payload});
    build_parts_frame(id, json!([{"mediaType": RunEventDataPartCodec::MEDIA_TYPE, "data": data}]))
}

fn build_delta_frame(id: u64, sequence: u64) -> String {
    build_event_frame(id, sequence, "agent.message.delta", json!({"delta": "x"}))
}

fn build_task_frame() -> String {
    build_frame(1, json!({"task": {"id": "t"}}))
}

fn build_status_frame(id: u64, state: &str) -> String {
    build_frame(id, json!({"statusUpdate": {"status": {"state": state}}}))
}

#[tokio::test]
async fn a_protocol_violation_is_an_error_that_names_the_violation() {
    let build_end_frame = |id| build_event_frame(id, id - 1, "agent.turn.end", json!({"turnId": "0"}));
    let cases = [
        (vec![build_delta_frame(2, 1), build_delta_frame(3, 3)], "event 3 came in place of 2"),
        (vec![build_delta_frame(2, 1), build_delta_frame(3, 1)], "event 1 came in place of 2"),
        (vec![build_delta_frame(3, 1)], "another id"),
        (vec!["id: 2\ndata: [DONE]\n\n".into()], "protocol"),
        (vec![build_frame(2, json!({"error": "An exception occurred."}))], "exactly one of"),
        (vec![build_event_frame(2, 1, "tool.call", json!({"callId": 5}))], "protocol"),
        (vec![build_parts_frame(2, json!(vec![json!({}); 20_000]))], "16384 parts"),
        (vec![build_end_frame(2), build_delta_frame(3, 2)], "after the turn's last"),
        (vec![build_end_frame(2), build_parts_frame(4, json!([{"text": "a"}, {"text": "b"}]))], "two answers"),
        (vec![build_delta_frame(2, 1), build_status_frame(3, "TASK_STATE_COMPLETED")], "without the event"),
        (vec![build_end_frame(2), build_status_frame(3, "TASK_STATE_FAILED")], "without the event"),
    ];
    for (frames, cause) in cases {
        let error = get_turn_error(200, u64::MAX, move || [build_task_frame()].into_iter().chain(frames.clone())).await;
        assert!(error.kind == ErrorKind::Misbehaved && error.message.contains(cause), "{cause}: {error:?}");
    }
}

#[tokio::test]
async fn a_stream_without_a_terminal_status_is_never_a_success() {
    let first_reply = std::sync::Arc::new(std::sync::Mutex::new(vec![
        build_task_frame(),
        build_event_frame(2, 1, "agent.turn.end", json!({"turnId": "0"})),
    ]));
    let error =
        get_turn_error(200, u64::MAX, move || std::mem::take(&mut *first_reply.lock().unwrap()).into_iter()).await;
    assert!(error.retryable && error.message.contains("ended before the turn did"), "{error:?}");
}

#[tokio::test]
async fn unbounded_output_reaches_a_limit() {
    let repeat_forever = |prefix: &'static str, filler: &'static str| {
        move || [prefix.to_owned()].into_iter().chain(std::iter::repeat(filler.repeat(1 << 16)))
    };
    assert!(
        get_turn_error(200, u64::MAX, repeat_forever("data: ", "x")).await.message.contains("larger than the limit")
    );
    assert!(get_turn_error(500, u64::MAX, repeat_forever("", "x")).await.message.contains("too large"));
    assert_eq!(get_turn_error(200, 1 << 20, repeat_forever("", "junk\0")).await.code, "turn_too_large");
    let generate_event_frames =
        || [build_task_frame()].into_iter().chain((1..).map(|sequence| build_delta_frame(sequence + 1, sequence)));
    assert_eq!(get_turn_error(200, 1 << 20, generate_event_frames).await.code, "turn_too_large");
}

#[tokio::test]
async fn a_pod_that_disconnects_after_each_keep_alive_or_empty_frame_is_unreachable() {
    for reply in [": keep-alive\n\n".to_owned(), build_parts_frame(0, json!([]))] {
        assert_eq!(
            get_turn_error(200, u64::MAX, move || [reply.clone()].into_iter()).await.kind,
            ErrorKind::Unreachable
        );
    }
}
