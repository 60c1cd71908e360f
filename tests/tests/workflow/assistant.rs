//! The Operator Assistant, from the worker's side.

use std::sync::Arc;

use async_trait::async_trait;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::agents::create_run_config;
use testkit::model::{Reply, ScriptedModel};
use worker_proxy::{BrokerTokens, Decision, Error, OperatorAssistant, RunConfig, Secret};

use crate::fixture::start_pool;

/// An MCP server whose token expires with each call.
#[derive(Default)]
struct MockBroker {
    tool_call_names: Mutex<Vec<String>>,
}

#[async_trait]
impl BrokerTokens for MockBroker {
    async fn issue_token(&self) -> Result<Secret, Error> {
        Ok(Secret::new(format!("broker-token-after-{}-calls", self.tool_call_names.lock().len())))
    }
}

async fn handle_mcp_request(
    State(broker): State<Arc<MockBroker>>,
    headers: HeaderMap,
    Json(rpc_request): Json<Value>,
) -> Result<Json<Value>, StatusCode> {
    if headers["authorization"] != format!("Bearer {}", broker.issue_token().await.unwrap().expose()) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let tools = ["list_runs", "stop_run"]
        .map(|name| json!({"name": name, "inputSchema": {}, "annotations": {"readOnlyHint": name == "list_runs"}}));
    let result = match rpc_request["method"].as_str().unwrap() {
        "initialize" => json!({
            "protocolVersion": rpc_request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "runs", "version": "1"},
        }),
        "tools/list" => json!({"tools": tools}),
        "tools/call" => {
            broker.tool_call_names.lock().push(rpc_request["params"]["name"].as_str().unwrap().to_owned());
            json!({"content": [{"type": "text", "text": "r1 is stuck"}]})
        }
        _ => return Err(StatusCode::ACCEPTED),
    };
    Ok(Json(json!({"jsonrpc": "2.0", "id": rpc_request["id"], "result": result})))
}

#[tokio::test]
async fn a_chat_keeps_its_pod_renews_its_token_and_needs_approval_for_writes() {
    for (decision, expected_calls) in
        [(Decision::APPROVE, &["list_runs", "stop_run"][..]), (Decision::Deny, &["list_runs"])]
    {
        let (broker, pool) = (Arc::new(MockBroker::default()), start_pool(&[]));
        let routes = Router::new().route("/mcp", post(handle_mcp_request)).with_state(broker.clone());
        let model = ScriptedModel::start_with_routes(routes, |request| match request.get_tool_results().pop() {
            None => Reply::from_tool_call(&request.get_last_user_text(), json!({})),
            Some(result) => Reply::from_text(result),
        });
        let model = model.await;
        let mcp_endpoint = Some(format!("http://{}/mcp", model.address()).parse().unwrap());
        let config = RunConfig { mcp_endpoint, auto_approve_tools: true, ..create_run_config(&model) };
        let assistant = OperatorAssistant::start(&pool, config, broker.clone(), Arc::new(decision)).await.unwrap();

        assert_eq!(assistant.say("list_runs").await.unwrap().finish().await.unwrap().answer, "r1 is stuck");
        assistant.say("stop_run").await.unwrap().finish().await.unwrap();
        assert_eq!(*broker.tool_call_names.lock(), expected_calls);
        let request = model.get_last_request();
        assert_eq!(request.get_user_texts(), ["list_runs", "stop_run"]);
        assert_eq!(request.get_tool_names(), ["list_runs", "stop_run"]);
    }
}
