//! The host's limits on requests and connections.

use crate::raw_client::{self, STREAM_PATH, assert_rejected, build_message, get_health, post_turn};
use reqwest::Method;
use testkit::model::{Reply, ScriptedModel};
use testkit::{TEST_TIMEOUT, TestHost, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use worker_proxy::RemoteAgentProxy;

/// Sends exactly `request`, and returns everything received until the host closes the connection.
async fn send_raw_request(host: &TestHost, request: String) -> String {
    let (mut socket, mut reply) = (TcpStream::connect(host.url.authority()).await.unwrap(), String::new());
    socket.write_all(request.as_bytes()).await.unwrap();
    tokio::time::timeout(TEST_TIMEOUT, socket.read_to_string(&mut reply))
        .await
        .expect("the host did not close the connection")
        .unwrap();
    reply
}

fn build_request_head(host: &TestHost, content_length: usize) -> String {
    let token = host.get_turn_token();
    format!(
        "POST {STREAM_PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\
         Content-Length: {content_length}\r\n\r\n",
        token.expose()
    )
}

#[tokio::test]
async fn large_deep_and_slow_requests_are_rejected_and_the_host_stays_usable() {
    let model = ScriptedModel::start([Reply::from_text("ok")]).await;
    let (host, run) = TestHost::start_configured(&model, &["--request-seconds", "2"]).await;
    let (oversized_response, partial_head_response, partial_body_response) = tokio::join!(
        send_raw_request(&host, build_request_head(&host, (8 << 20) + 1)),
        send_raw_request(&host, "GET /healthz HT".into()),
        send_raw_request(&host, build_request_head(&host, 10))
    );
    assert!(
        oversized_response.starts_with("HTTP/1.1 413") && oversized_response.contains("8388608"),
        "{oversized_response}"
    );
    assert!(
        partial_head_response.is_empty() && partial_body_response.starts_with("HTTP/1.1 408"),
        "{partial_body_response}"
    );
    assert_eq!(RemoteAgentProxy::new(&run).turn("x".repeat(8 << 20)).await.unwrap_err().code, "request_too_large");

    let nested_json = format!(r#"{{"message": {{"parts": [{{"data": {}}}]}}}}"#, "[".repeat(100_000));
    assert_rejected(
        testkit::host::build_http_client().post(host.url.join("/configure").unwrap()).body(nested_json.clone()),
        400,
        "recursion limit",
    )
    .await;
    assert_rejected(host.build_request(Method::POST, STREAM_PATH).body(nested_json), 400, "recursion limit").await;
    assert_eq!(
        raw_client::get_final_state(&raw_client::fetch_items(post_turn(&host, &build_message("m", "hi"))).await),
        "TASK_STATE_COMPLETED"
    );
}

#[tokio::test]
async fn a_connection_beyond_the_limit_gets_503() {
    let host = TestHost::start_with(&["--request-seconds", "600"]).await;
    let mut connections = Vec::new();
    for _ in 0..256 {
        connections.push(TcpStream::connect(host.url.authority()).await.unwrap());
    }
    assert_rejected(host.build_anonymous_request(Method::GET, "/healthz"), 503, "256 connections").await;
    drop(connections);
    wait_until("the host accepts connections again", async || {
        host.build_anonymous_request(Method::GET, "/healthz").send().await.unwrap().status() == 200
    })
    .await;
    assert_eq!(get_health(&host).await.0, 200);
}
