//! The MCP broker, with the test acting as the host.

use tokio::sync::mpsc;

use super::*;

/// Starts a host that passes each `/configure` body to the test and never responds, so that the test can call the
/// broker as the host. The accompanying token is cancelled when the gateway disconnects.
async fn start_stalling_host(deployment: &Deployment) -> (String, mpsc::UnboundedReceiver<(Value, CancellationToken)>) {
    let (sender, configurations) = mpsc::unbounded_channel();
    let handle_configure = async move |Json(configuration): Json<Value>| {
        let disconnect_token = CancellationToken::new();
        sender.send((configuration, disconnect_token.clone())).unwrap();
        let _guard = disconnect_token.drop_guard();
        std::future::pending::<()>().await;
    };
    let not_configured_error = codec::a2a::Error::custom(503, "NOT_CONFIGURED", "standby").to_status_json();
    let standby_router = Router::new().fallback((StatusCode::SERVICE_UNAVAILABLE, Json(not_configured_error)));
    let host = spawn_server(|_| standby_router.route("/configure", post(handle_configure))).await;
    (deployment.configure_fixed_pool(&format!("http://{host}")), configurations)
}

async fn call_broker(url: &str, token: &str, method: &str, params: Value) -> String {
    let request = HTTP_CLIENT
        .with(|http| http.post(url))
        .bearer_auth(token)
        .header("accept", "application/json, text/event-stream");
    let response =
        request.json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).send().await.unwrap();
    format!("{} {}", response.status(), response.text().await.unwrap())
}

/// A run that may call its partner without approval, with the test as its host.
struct BrokeredRun {
    deployment: Deployment,
    partner: MockPartner,
    flags: String,
    task: Value,
    configurations: mpsc::UnboundedReceiver<(Value, CancellationToken)>,
    configuration: Value,
}

impl BrokeredRun {
    async fn start() -> (Self, Gateway) {
        let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
        let (pool_flags, mut configurations) = start_stalling_host(&deployment).await;
        let flags =
            format!("{pool_flags} {}", partner.configure_connection(&mut deployment, json!({"approval": "never"})));
        let gateway = deployment.start_dev(&flags).await;
        let task =
            deployment.create_client(&gateway, "ann", CALLER_SCOPES).await.start_task(build_message("Ask")).await;
        let configuration = with_timeout(configurations.recv()).await.unwrap().0;
        (Self { deployment, partner, flags, task, configurations, configuration }, gateway)
    }

    fn call_partner_tool(&self, call_id: &str, arguments: Value) -> tokio::task::JoinHandle<String> {
        let [url, token] =
            ["mcpEndpoint", "mcpBrokerToken"].map(|field| self.configuration[field].as_str().unwrap().to_owned());
        let params = json!({"name": "call_globex", "arguments": arguments, "_meta": {"turnbridge/callId": call_id}});
        tokio::spawn(async move { call_broker(&url, &token, "tools/call", params).await })
    }

    async fn wait_for_calls(&self, count: usize) {
        wait_until(async || (self.partner.calls.lock().len() == count).then_some(())).await;
    }
}

#[tokio::test]
async fn an_in_flight_message_is_not_resent_with_equivalent_arguments() {
    let (run, _gateway) = BrokeredRun::start().await;
    let first_call = run.call_partner_tool("1", json!({"message": "wait"}));
    run.wait_for_calls(1).await;
    let repeated_call = run.call_partner_tool("1", json!({"message": "wait"}));
    for equivalent_arguments in [json!({"message": "wait", "taskId": ""}), json!({"message": "wait", "attempt": 2})] {
        assert!(
            run.call_partner_tool("2", equivalent_arguments).await.unwrap().contains("the same call was made before")
        );
    }
    run.partner.unblock_token.cancel();
    for call in [first_call, repeated_call] {
        assert!(call.await.unwrap().contains("is complete"));
    }
    assert_eq!((run.partner.calls.lock().len(), run.partner.card_request_count.load(Ordering::SeqCst)), (1, 1));
}

#[tokio::test]
async fn concurrent_calls_of_a_run_are_limited() {
    let (run, _gateway) = BrokeredRun::start().await;
    let calls: Vec<_> = (0..16)
        .map(|index| run.call_partner_tool(&index.to_string(), json!({"message": format!("wait {index}")})))
        .collect();
    run.wait_for_calls(16).await;
    let start_extra_call = || run.call_partner_tool("more", json!({"message": "hello"}));
    assert!(start_extra_call().await.unwrap().contains("already has 16 calls in flight"));
    run.partner.unblock_token.cancel();
    futures::future::try_join_all(calls).await.unwrap();
    assert!(start_extra_call().await.unwrap().contains("is complete"));
}

#[tokio::test]
async fn a_repeated_call_after_a_restart_polls_the_existing_partner_task() {
    for call_id in ["first", "a new id"] {
        let (mut run, gateway) = BrokeredRun::start().await;
        let interrupted_call = run.call_partner_tool("first", json!({"message": "work"}));
        wait_until(async || {
            run.deployment.read_run_record(&run.task).await["receipts"][0]["remoteTask"].is_string().then_some(())
        })
        .await;
        interrupted_call.abort();
        gateway.kill().await;
        run.partner.unblock_token.cancel();

        let _gateway = run.deployment.start_dev(&run.flags).await;
        run.configuration = with_timeout(run.configurations.recv()).await.unwrap().0;
        assert!(run.call_partner_tool(call_id, json!({"message": "work"})).await.unwrap().contains("is complete"));
        let receipts = run.deployment.read_run_record(&run.task).await["receipts"].take();
        assert_eq!((&receipts[0]["outcome"], &receipts[1]), (&json!("completed"), &Value::Null));
        assert_eq!(run.partner.calls.lock().len(), 1);
    }
}

#[tokio::test]
async fn a_cancelled_run_stops_waiting_for_its_host() {
    let deployment = Deployment::new().await;
    let (pool_flags, mut configurations) = start_stalling_host(&deployment).await;
    let gateway = deployment.start_dev(&pool_flags).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    let task = ann.start_task(build_message("Ask")).await;
    let (_, disconnect_token) = with_timeout(configurations.recv()).await.unwrap();
    assert_eq!(get_state(&ann.call_method("CancelTask", build_task_params(&task)).await.unwrap()), "CANCELED");
    with_timeout(disconnect_token.cancelled()).await;
    gateway.wait_for_log("run ended").await;
    assert!(configurations.is_empty(), "the claim was tried again");
}

#[tokio::test]
async fn the_broker_does_not_trust_its_host() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({}));
    let (pool_flags, mut configurations) = start_stalling_host(&deployment).await;
    let gateway = deployment.start_dev(&format!("{flags} {pool_flags}")).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    let task = ann.start_task(build_message("Ask")).await;
    let configuration = with_timeout(configurations.recv()).await.unwrap().0;
    assert!(!configuration.to_string().contains(PARTNER_TOKEN), "the pod never holds the partner's credential");

    let [url, token] = ["mcpEndpoint", "mcpBrokerToken"].map(|field| configuration[field].as_str().unwrap());
    let request_broker = async |token: &str, method: &str, tool: &str| {
        let params = json!({"name": tool, "arguments": {"message": "hi"}, "_meta": {"turnbridge/callId": "c"}});
        call_broker(url, token, method, params).await
    };
    assert!(request_broker(token, "tools/list", "").await.contains(r#""turnbridge/sideEffect":"external""#));
    assert!(request_broker(token, "tools/call", "call_globex").await.contains("nobody has approved it"));
    assert!(request_broker(token, "tools/call", "call_unlisted").await.contains("no such tool"));
    assert_eq!(partner.card_request_count.load(Ordering::SeqCst), 0);
    for invalid_token in [&ann.token, &format!("{}.guess", get_task_id(&task))] {
        assert!(request_broker(invalid_token, "tools/list", "").await.starts_with("401"));
    }
    assert_eq!(
        gateway.build_client("acme/helper", token).expect_error_reason("ListTasks", json!({})).await,
        "UNAUTHENTICATED"
    );
    // A run that still waits for its host is cancelled at once.
    assert_eq!(get_state(&ann.call_method("CancelTask", build_task_params(&task)).await.unwrap()), "CANCELED");
    assert!(request_broker(token, "tools/list", "").await.starts_with("401") && partner.calls.lock().is_empty());
}
