//! Calls the turn route with a plain HTTP client and a third-party SSE parser.

use eventsource_stream::Eventsource;
use futures::TryStreamExt;
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use testkit::TestHost;

pub const STREAM_PATH: &str = "/a2a/agent/v1/message:stream";

pub fn build_message(id: &str, text: &str) -> Value {
    json!({"message": {"messageId": id, "contextId": "c", "role": "ROLE_USER", "parts": [{"text": text}]}})
}

pub fn build_message_with_setup(id: &str, text: &str, setup: Value) -> Value {
    let mut body = build_message(id, text);
    let part = json!({"data": setup, "mediaType": codec::TurnSetup::MEDIA_TYPE});
    body["message"]["parts"].as_array_mut().unwrap().insert(0, part);
    body
}

pub fn post_turn(host: &TestHost, body: &Value) -> RequestBuilder {
    host.build_request(Method::POST, STREAM_PATH).json(body)
}

pub fn resume_turn(host: &TestHost, id: &str, cursor: u64) -> RequestBuilder {
    post_turn(host, &json!({"message": {"messageId": id}})).header("Last-Event-ID", cursor)
}

/// Returns the id and data of each SSE frame of `response`.
pub async fn read_frames(response: Response) -> Vec<(u64, Value)> {
    assert_eq!(response.status(), 200, "{}", response.text().await.unwrap());
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let frames = response.bytes_stream().eventsource();
    frames.map_ok(|frame| (frame.id.parse().unwrap(), frame.data.parse().unwrap())).try_collect().await.unwrap()
}

/// Sends `request` and returns the stream's items: each part of an `artifactUpdate`, and each other frame.
pub async fn fetch_items(request: RequestBuilder) -> Vec<Value> {
    read_items(request.send().await.unwrap()).await
}

pub async fn read_items(response: Response) -> Vec<Value> {
    let split_frame = |(_, frame): (u64, Value)| match frame["artifactUpdate"]["artifact"]["parts"].as_array() {
        Some(parts) => parts.clone(),
        None => vec![frame],
    };
    read_frames(response).await.into_iter().flat_map(split_frame).collect()
}

pub fn get_final_state(items: &[Value]) -> &str {
    items.last().unwrap()["statusUpdate"]["status"]["state"].as_str().unwrap()
}

/// Asserts that `request` gets `expected_status`, with a body that contains `expected_text`.
pub async fn assert_rejected(request: RequestBuilder, expected_status: u16, expected_text: &str) {
    let response = request.send().await.unwrap();
    let (actual_status, body) = (response.status().as_u16(), response.text().await.unwrap());
    assert!(
        actual_status == expected_status && body.contains(expected_text),
        "expected {expected_status} with {expected_text:?}, got {actual_status}: {body}"
    );
}

pub async fn get_health(host: &TestHost) -> (u16, Value) {
    let response = host.build_anonymous_request(Method::GET, "/healthz").send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}
