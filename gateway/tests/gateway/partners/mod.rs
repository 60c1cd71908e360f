//! Calls to partners, and their receipts.

mod broker;
mod cancellation;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{
    Json, Router,
    routing::{get, post},
};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::model::Reply;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

const PARTNER_TOKEN: &str = "our-credential-at-the-partner-0123456789";
const CALLER_SCOPES: &str = "runs:submit runs:approve network.access";

/// A partner's agent. It echoes the message with the `Authorization` header, unless the text selects another response.
pub struct MockPartner {
    address: SocketAddr,
    pub calls: Arc<Mutex<Vec<Value>>>,
    card_request_count: Arc<AtomicUsize>,
    cancellation_count: Arc<AtomicUsize>,
    /// While this mutex is held, `CancelTask` requests are counted but get no response.
    cancel_lock: Arc<tokio::sync::Mutex<()>>,
    /// Cancelling this token unblocks the calls whose text starts with "wait", and completes the tasks of "work".
    unblock_token: CancellationToken,
}

impl MockPartner {
    pub async fn start() -> Self {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let received_calls = calls.clone();
        let (card_request_count, unblock_token) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let (send_unblock_token, task_unblock_token) = (unblock_token.clone(), unblock_token.clone());
        let get_task = async move || {
            let state = if task_unblock_token.is_cancelled() { "TASK_STATE_COMPLETED" } else { "TASK_STATE_WORKING" };
            Json(json!({"id": "remote", "contextId": "there", "status": {"state": state}}))
        };
        let cancellation_count = Arc::new(AtomicUsize::new(0));
        let cancel_lock = Arc::new(tokio::sync::Mutex::new(()));
        let (cancellation_counter, lock) = (cancellation_count.clone(), cancel_lock.clone());
        let handle_cancel = async move || {
            cancellation_counter.fetch_add(1, Ordering::SeqCst);
            drop(lock.lock().await);
            Json(json!({"id": "remote", "contextId": "there", "status": {"state": "TASK_STATE_CANCELED"}}))
        };
        let handle_send = async move |headers: HeaderMap, Json(mut request): Json<Value>| {
            let text = request["message"]["parts"][0]["text"].as_str().unwrap().to_owned();
            received_calls.lock().push(request["message"].take());
            let artifacts =
                json!([{"artifactId": "a", "parts": [{"text": format!("{text} by {:?}", headers["authorization"])}]}]);
            let build_task_response = |state: &str| {
                Json(
                    json!({"task": {"id": "remote", "contextId": "there", "status": {"state": state}, "artifacts": artifacts}}),
                )
            };
            if text.starts_with("wait") {
                send_unblock_token.cancelled().await;
            }
            match text.as_str() {
                "work" => (StatusCode::OK, build_task_response("TASK_STATE_WORKING")),
                "sign in" => (StatusCode::OK, build_task_response("TASK_STATE_AUTH_REQUIRED")),
                "hang" => std::future::pending().await,
                "break down" => (StatusCode::BAD_GATEWAY, Json(Value::Null)),
                "refuse" => (StatusCode::FORBIDDEN, Json(json!({"error": {"message": "not today"}}))),
                "ask back" | "wait, then ask back" => {
                    (StatusCode::OK, build_task_response("TASK_STATE_INPUT_REQUIRED"))
                }
                _ => (StatusCode::OK, build_task_response("TASK_STATE_COMPLETED")),
            }
        };
        let address = spawn_server(|address| {
            let build_card_route = |url: String| {
                let card_request_counter = card_request_count.clone();
                get(async move || {
                    card_request_counter.fetch_add(1, Ordering::SeqCst);
                    Json(
                        json!({"supportedInterfaces": [{"url": url, "protocolBinding": "HTTP+JSON", "protocolVersion": "1.0"}]}),
                    )
                })
            };
            let cross_origin_card = build_card_route(format!("http://localhost:{}/a2a", address.port()));
            let router = Router::new()
                .route("/card", build_card_route(format!("http://{address}/a2a")))
                .route("/cross-origin-card", cross_origin_card);
            let router = router.without_v07_checks().route("/a2a/message:send", post(handle_send));
            router.route("/a2a/tasks/remote:cancel", post(handle_cancel)).route("/a2a/tasks/remote", get(get_task))
        });
        Self { address: address.await, calls, card_request_count, cancellation_count, cancel_lock, unblock_token }
    }

    pub fn configure_connection(&self, deployment: &mut Deployment, overrides: Value) -> &'static str {
        configure_connection(deployment, &format!("http://{}/card", self.address), overrides)
    }
}

/// Gives `acme/helper` the connection `globex`, with `overrides` applied to its settings, and returns the flag for it.
pub fn configure_connection(deployment: &mut Deployment, card_url: &str, overrides: Value) -> &'static str {
    let mut outbound = json!({"description": "Knows prices.", "cardUrl": card_url, "tokenEnv": "GLOBEX_TOKEN"});
    outbound.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    let connections = json!({"globex": {"outbound": outbound}, "unlisted": {"outbound": outbound}});
    deployment.write_file(
        "policy.yaml",
        json!({"maxCallDepth": 2, "tenants": {"acme": {"connections": connections}}}).to_string(),
    );
    deployment.write_file("releases/helper.yaml", deployment.render_release("helper") + "connections: [globex]\n");
    deployment.env.push(("GLOBEX_TOKEN", PARTNER_TOKEN.into()));
    "--policy policy.yaml"
}

pub fn build_partner_call(message: &str) -> Reply {
    Reply::from_tool_call("call_globex", json!({"message": message}))
}

#[tokio::test]
async fn an_approved_call_is_made_once_by_the_gateway_and_leaves_a_receipt() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({}));
    let gateway = deployment.start_dev(flags).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    deployment.model.push([build_partner_call("price?")]);
    let task = ann.send_and_wait(build_message("Ask")).await;
    assert_eq!((get_state(&task), partner.calls.lock().len()), ("INPUT_REQUIRED", 0));
    let offered_tools = deployment.model.get_last_request().get_tool_names();
    assert_eq!(offered_tools.iter().filter(|name| name.starts_with("call_")).collect::<Vec<_>>(), ["call_globex"]);

    let completed_task = ann.send_and_wait(build_reply(&task, "approve")).await;
    assert!(get_answer(&completed_task).starts_with("price? by \"Bearer [REDACTED]\""), "{completed_task}");
    assert_eq!(
        partner.calls.lock().iter().map(|call| &call["metadata"]).collect::<Vec<_>>(),
        [&json!({"turnbridge/callDepth": 1})]
    );
    let record = deployment.read_run_record(&task).await;
    let [receipt] = &record["receipts"].as_array().unwrap()[..] else { panic!("{record}") };
    let fields = ["run", "callId", "connection", "remoteTask", "outcome"].map(|name| &receipt[name]);
    assert_eq!(fields, [get_task_id(&task), "call_0_0", "globex", "remote", "completed"]);
    assert!(["cardHash", "requestHash", "responseHash"].iter().all(|name| receipt[name].as_str().unwrap().len() == 71));
    assert!(receipt["startedAt"].is_string() && receipt["finishedAt"].is_string());
    assert!(!format!("{record} {} {:?}", gateway.read_log(), deployment.model.get_requests()).contains(PARTNER_TOKEN));

    deployment.model.push([build_partner_call("denied")]);
    let task = ann.send_and_wait(build_reply(&ann.send_and_wait(build_message("Ask")).await, "deny")).await;
    assert_eq!((&deployment.read_run_record(&task).await["receipts"], partner.calls.lock().len()), (&json!([]), 1));
    deployment
        .create_client(&gateway, "ann", "runs:submit")
        .await
        .send_and_wait(build_message("Without the operation"))
        .await;
    assert_eq!(deployment.model.get_last_request().get_tool_names(), [""; 0]);
}

#[tokio::test]
async fn receipts_distinguish_failed_from_unknown_and_a_run_continues_only_its_own_tasks() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let gateway = deployment.start_dev(flags).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    let build_continuation_call =
        || Reply::from_tool_call("call_globex", json!({"message": "blue", "taskId": "remote"}));
    deployment.model.push([
        build_partner_call("refuse"),
        build_partner_call("break down"),
        build_partner_call("break down"),
        build_partner_call("ask back"),
        build_continuation_call(),
    ]);
    let task = ann.send_and_wait(build_message("Ask")).await;
    let record = deployment.read_run_record(&task).await;
    let outcomes: Vec<_> = record["receipts"].as_array().unwrap().iter().map(|receipt| &receipt["outcome"]).collect();
    assert_eq!(outcomes, ["failed", "unknown", "inputRequired", "completed"]);
    assert!(get_answer(&task).contains("not today") && get_answer(&task).contains("Do not send it again"), "{task}");
    assert!(get_answer(&task).contains("the same call was made before"), "{task}");
    let last_call = partner.calls.lock()[3].clone();
    assert_eq!([&last_call["taskId"], &last_call["contextId"]], ["remote", "there"]);

    deployment.model.push([build_continuation_call()]);
    assert!(
        get_answer(&ann.send_and_wait(build_message("Another run")).await)
            .contains("not from an earlier call of this run")
    );
    assert_eq!(partner.calls.lock().len(), 4);
}

#[tokio::test]
async fn call_depth_is_bounded() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let gateway = deployment.start_dev(flags).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    let build_message_at_depth =
        |depth: f64| with_message_field(build_message("Ask"), "metadata", json!({"turnbridge/callDepth": depth}));
    deployment.model.push([build_partner_call("deeper")]);
    ann.send_and_wait(build_message_at_depth(1.0)).await;
    deployment.model.push([build_partner_call("too deep")]);
    assert!(get_answer(&ann.send_and_wait(build_message_at_depth(2.0)).await).contains("too many agents"));
    assert_eq!(
        partner.calls.lock().iter().map(|call| &call["metadata"]["turnbridge/callDepth"]).collect::<Vec<_>>(),
        [2]
    );
    for depth in [3.0, -1.0] {
        assert_eq!(ann.expect_error_reason("SendMessage", build_message_at_depth(depth)).await, "INVALID_PARAMS");
    }
}

#[tokio::test]
async fn a_card_with_another_hash_or_a_cross_origin_endpoint_prevents_the_call() {
    let partner = MockPartner::start().await;
    let cross_origin_url = format!("http://{}/cross-origin-card", partner.address);
    for (overrides, cause) in [
        (json!({"approval": "never", "cardHash": "sha256:00"}), "not the pinned one"),
        (json!({"approval": "never", "cardUrl": cross_origin_url}), "has another origin than the card"),
    ] {
        let mut deployment = Deployment::new().await;
        let flags = partner.configure_connection(&mut deployment, overrides);
        let gateway = deployment.start_dev(flags).await;
        deployment.model.push([build_partner_call("hello")]);
        let task =
            deployment.create_client(&gateway, "ann", CALLER_SCOPES).await.send_and_wait(build_message("Ask")).await;
        assert!(get_answer(&task).contains("not made") && gateway.read_log().contains(cause), "{task}");
    }
    assert!(partner.calls.lock().is_empty());
}
