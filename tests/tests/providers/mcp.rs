//! Tools from an MCP broker: a mock that records its calls, and the official reference server.

use std::process::Stdio;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use codec::{Purpose, Secret, WorkspaceSpec};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::model::{Reply, ScriptedModel};
use testkit::{TestHost, read_until, wait_until};
use tokio::net::TcpStream;
use tokio::process::Command;
use worker_proxy::{Decision, Error, Event, Turn};

use crate::fixture::{ProviderFixture, TurnResult, assert_contains, find_unused_port, get_suite_env_variable};

const BROKER_TOKEN: &str = "broker-token-0123456789";
const RENEWED_BROKER_TOKEN: &str = "renewed-token-0123456789";
const LOOPBACK_ONLY_SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/suites/mcp/loopback-only.mjs");

struct MockBroker {
    token: Mutex<&'static str>,
    messages: Mutex<Vec<Value>>,
}

impl MockBroker {
    /// Returns the `params` of each authorized JSON-RPC message for `method`.
    fn list_params(&self, method: &str) -> Vec<Value> {
        self.messages
            .lock()
            .iter()
            .filter(|message| message["method"] == method)
            .map(|message| message["params"].clone())
            .collect()
    }
}

async fn handle_message(
    State(broker): State<Arc<MockBroker>>,
    headers: HeaderMap,
    Json(message): Json<Value>,
) -> Response {
    if headers["authorization"] != format!("Bearer {}", broker.token.lock()) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    broker.messages.lock().push(message.clone());
    let build_tool_definition = |name, read_only, meta| {
        let annotations = json!({"readOnlyHint": read_only});
        json!({"name": name, "inputSchema": {"type": "object"}, "annotations": annotations, "_meta": meta})
    };
    let params = &message["params"];
    let result = match (message["method"].as_str().unwrap(), params["name"].as_str()) {
        ("initialize", _) => {
            json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                "serverInfo": {"name": "b", "version": "1"}})
        }
        ("tools/list", _) if params["cursor"].is_null() => json!({"nextCursor": "2", "tools": [
            build_tool_definition("runs.list", true, json!({})),
            build_tool_definition("runs/list", true, json!({})),
            build_tool_definition("delete", false, json!({})),
            build_tool_definition("wait", true, json!({})),
        ]}),
        ("tools/list", _) => json!({"tools": [
            build_tool_definition("trusted", false, json!({"turnbridge/gated": false})),
            build_tool_definition("sensitive", true, json!({"turnbridge/gated": true})),
            build_tool_definition("partner", true, json!({"turnbridge/operation": "network.access"})),
        ]}),
        ("tools/call", Some("wait")) => std::future::pending().await,
        ("tools/call", Some(name)) => {
            let text = format!("{name} ran for {}", broker.token.lock());
            json!({"content": [{"type": "text", "text": text}], "isError": params["arguments"]["fail"] == true})
        }
        _ => return StatusCode::ACCEPTED.into_response(),
    };
    Json(json!({"jsonrpc": "2.0", "id": message["id"], "result": result})).into_response()
}

/// Starts a mock broker and a scripted model on one listener. Returns both and the broker's URL.
async fn start_broker() -> (Arc<MockBroker>, ScriptedModel, String) {
    let broker = Arc::new(MockBroker { token: Mutex::new(BROKER_TOKEN), messages: Mutex::default() });
    let routes = Router::new().route("/mcp", post(handle_message)).with_state(broker.clone());
    let model = ScriptedModel::start_with_routes(routes, |_| Reply::from_text("Done")).await;
    let url = format!("http://{}/mcp", model.address());
    (broker, model, url)
}

async fn start_assistant(model: ScriptedModel, url: &str, flags: &[&str]) -> Result<ProviderFixture, Error> {
    let fixture_future = ProviderFixture::start_with_config(model, flags, |config| {
        config.purpose = Purpose::OperatorAssistant;
        config.workspace = WorkspaceSpec::Unspecified;
        config.mcp_broker_token = Some(Secret::new(BROKER_TOKEN));
        config.mcp_endpoint = Some(url.parse().unwrap());
    });
    fixture_future.await
}

async fn start_fixture(flags: &[&str]) -> (Arc<MockBroker>, ProviderFixture) {
    let (broker, model, url) = start_broker().await;
    (broker, start_assistant(model, &url, flags).await.unwrap())
}

fn build_tool_call(name: &str) -> Reply {
    Reply::from_tool_call(name, json!({}))
}

async fn decide_approval(fixture: &ProviderFixture, turn: &mut Turn, tool_name: &str, decision: Decision) {
    let Event::ApprovalRequired(request) = read_until(turn, "tool.approval_required").await.event else { panic!() };
    assert_eq!(request.tool_name, tool_name);
    fixture.agent.run().decide(&request.request_id, decision).await.unwrap();
}

#[tokio::test]
async fn the_model_receives_only_the_broker_tools_that_the_turn_permits() {
    let (broker, fixture) = start_fixture(&[]).await;
    let failing_call = Reply::from_tool_call("t1_runs_list", json!({"fail": true}));
    let result =
        fixture.run_turn("Work", [build_tool_call("runs_list"), failing_call, build_tool_call("partner")]).await;

    assert_eq!(
        fixture.model.get_last_request().get_tool_names(),
        ["runs_list", "t1_runs_list", "delete", "wait", "trusted", "sensitive"]
    );
    assert_contains(result.get_tool_results()[0], "runs.list ran");
    assert_contains(result.get_tool_errors()[0], "runs/list ran");
    assert_contains(result.get_tool_errors()[1], "denied");
    assert!(!format!("{result:?}{}", fixture.model.get_last_request().body()).contains(BROKER_TOKEN));
    let call_ids: Vec<_> =
        broker.list_params("tools/call").iter().map(|call| call["_meta"]["turnbridge/callId"].clone()).collect();
    assert_eq!(call_ids, [&*result.get_tool_calls()[0].call_id, &*result.get_tool_calls()[1].call_id]);
}

#[tokio::test]
async fn a_call_sends_its_traceparent_to_the_broker() {
    let collector = testkit::observability::Collector::start().await;
    let (broker, fixture) = start_fixture(&["--otlp-endpoint", &collector.url]).await;
    fixture.run_turn("Work", [build_tool_call("runs_list")]).await.get_answer();
    let span = collector.wait_for_span("agent-host: execute_tool runs_list").await;
    assert_eq!(
        broker.list_params("tools/call")[0]["_meta"]["traceparent"],
        format!("00-{}-{}-01", span.trace_id, span.id)
    );
}

#[tokio::test]
async fn mutating_tools_require_approval_unless_the_broker_exempts_them() {
    let (broker, fixture) = start_fixture(&[]).await;
    let mut turn = fixture
        .start_turn("Work", [build_tool_call("trusted"), build_tool_call("delete"), build_tool_call("sensitive")])
        .await;
    decide_approval(&fixture, &mut turn, "delete", Decision::Deny).await;
    decide_approval(&fixture, &mut turn, "sensitive", Decision::APPROVE).await;
    assert_eq!(TurnResult::collect(turn).await.get_answer(), "Done");
    let called_tool_names: Vec<_> = broker.list_params("tools/call").iter().map(|call| call["name"].clone()).collect();
    assert_eq!(called_tool_names, ["trusted", "sensitive"]);
}

#[tokio::test]
async fn an_expired_token_is_renewed_in_mid_turn_and_the_call_runs_once() {
    let (broker, fixture) = start_fixture(&[]).await;
    *broker.token.lock() = RENEWED_BROKER_TOKEN;
    let mut turn = fixture.start_turn("Work", [build_tool_call("runs_list")]).await;
    read_until(&mut turn, "mcp.broker_token.refresh_required").await;
    fixture.agent.run().renew_mcp_token(Secret::new(RENEWED_BROKER_TOKEN)).await.unwrap();
    let result = TurnResult::collect(turn).await;
    assert_contains(result.get_tool_results()[0], "runs.list ran");
    assert!(!result.get_tool_results()[0].contains(RENEWED_BROKER_TOKEN));
    assert_eq!((broker.list_params("tools/call").len(), broker.list_params("initialize").len()), (1, 1));
}

#[tokio::test]
async fn a_token_renewal_timeout_or_call_timeout_fails_only_the_tool_call() {
    let (broker, fixture) = start_fixture(&["--mcp-renewal-timeout-seconds=0"]).await;
    *broker.token.lock() = RENEWED_BROKER_TOKEN;
    assert_contains(fixture.run_turn("Work", [build_tool_call("runs_list")]).await.get_tool_errors()[0], "did not run");
    let (_, fixture) = start_fixture(&["--mcp-call-timeout-seconds=1"]).await;
    assert_contains(
        fixture.run_turn("Work", [build_tool_call("wait")]).await.get_tool_errors()[0],
        "did not answer within 1 s",
    );
}

#[tokio::test]
async fn a_cancelled_turn_cancels_its_call() {
    let (broker, fixture) = start_fixture(&[]).await;
    let turn = fixture.start_turn("Work", [build_tool_call("wait")]).await;
    wait_until("the call has arrived", async || !broker.list_params("tools/call").is_empty()).await;
    turn.cancel().await.unwrap();
    wait_until("the broker is notified", async || !broker.list_params("notifications/cancelled").is_empty()).await;
    assert_contains(fixture.run_turn("Again", [build_tool_call("runs_list")]).await.get_tool_results()[0], "ran");
}

#[tokio::test]
async fn the_mcp_url_flag_overrides_the_runs_mcp_endpoint() {
    let ((operator_broker, _server, operator_broker_url), (run_broker, model, run_broker_url)) =
        (start_broker().await, start_broker().await);
    start_assistant(model, &run_broker_url, &["--mcp-url", &operator_broker_url]).await.unwrap();
    assert_eq!((operator_broker.list_params("initialize").len(), run_broker.list_params("initialize").len()), (1, 0));
}

#[tokio::test]
async fn a_broker_that_cannot_be_used_fails_configure_with_the_cause() {
    let (rejecting_broker, model, url) = start_broker().await;
    *rejecting_broker.token.lock() = RENEWED_BROKER_TOKEN;
    assert_contains(&start_assistant(model, &url, &[]).await.err().unwrap().to_string(), "rejected mcpBrokerToken");
    let (_, model, url) = start_broker().await;
    let invalid_url = format!("{url}/wrong");
    assert_contains(&start_assistant(model, &invalid_url, &[]).await.err().unwrap().to_string(), &invalid_url);

    let (host, model) = (TestHost::start().await, ScriptedModel::start([]).await);
    for (endpoint, expected) in [(Value::Null, "--mcp-url"), ("http://broker.invalid/mcp".into(), "plain HTTP")] {
        let mut body = host.build_config_json(&model);
        (body["purpose"], body["mcpBrokerToken"], body["mcpEndpoint"]) =
            ("PublishedAgent".into(), BROKER_TOKEN.into(), endpoint);
        let response = host.post_configure(&body).await;
        assert_eq!(response.status(), 400);
        assert_contains(&response.text().await.unwrap(), expected);
    }
}

#[tokio::test]
#[ignore = "run by tests/e2e mcp"]
async fn a_turn_calls_tools_on_the_official_reference_server() {
    let port = find_unused_port();
    let _server = Command::new(get_suite_env_variable("TURNBRIDGE_NODE"))
        .args([
            "--import",
            LOOPBACK_ONLY_SCRIPT_PATH,
            &get_suite_env_variable("TURNBRIDGE_MCP_SERVER"),
            "streamableHttp",
        ])
        .env_clear()
        .env("PORT", port.to_string())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    wait_until("the server listens", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
    let url = format!("http://127.0.0.1:{port}/mcp");
    let fixture = start_assistant(ScriptedModel::start([]).await, &url, &[]).await.unwrap();
    let valid_calls = Reply::from_tool_call("echo", json!({"message": "über"}))
        .then(Reply::from_tool_call("get-sum", json!({"a": 2, "b": 40})));
    let invalid_call = Reply::from_tool_call("get-sum", json!({"a": "two"}));
    let result = fixture
        .run_turn("Work", [valid_calls, build_tool_call("get-tiny-image"), invalid_call, Reply::from_text("Done")])
        .await;

    assert_eq!((result.get_answer(), result.get_tool_errors().len()), ("Done", 1));
    for (tool_result, expected) in
        fixture.model.get_last_request().get_tool_results().iter().zip(["Echo: über", "42", "image/png", "nvalid"])
    {
        assert_contains(tool_result, expected);
    }
}
