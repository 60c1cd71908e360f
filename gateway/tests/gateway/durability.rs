//! Gateways that are killed, suspended or stopped, with hosts that outlive them.

use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::{
    TestHost,
    model::{Gate, Reply},
};

use crate::{harness::*, partners};

/// Starts `host_count` standby hosts. Returns them with the flags that make them a gateway's pool.
async fn start_external_hosts(deployment: &Deployment, host_count: usize) -> (Vec<TestHost>, String) {
    let hosts = futures::future::join_all((0..host_count).map(|_| TestHost::start())).await;
    let urls: Vec<_> = hosts.iter().map(|host| host.url.to_string()).collect();
    (hosts, deployment.configure_fixed_pool(&urls.join(",")))
}

/// Scripts a long answer that blocks halfway until the gate opens. Returns the gate and the full text.
fn script_long_answer(deployment: &Deployment) -> (Gate, String) {
    let (gate, format_word) = (Gate::new(), |index| format!("{index} "));
    let second_half = Reply::from_generator(2000, format_word);
    deployment.model.push([Reply::from_generator(2000, format_word)
        .then(Reply::from_text("half "))
        .then(Reply::wait_for_gate(&gate))
        .then(second_half)]);
    let half_text: String = (0..2000).map(format_word).collect();
    (gate, format!("{half_text}half {half_text}"))
}

/// Starts a long answer and kills `gateway` while text is streaming. Returns the stream and the full text.
async fn kill_during_turn(deployment: &Deployment, gateway: Gateway, token: &str) -> (TaskStream, String) {
    let (gate, full_text) = script_long_answer(deployment);
    let mut stream = gateway.build_client("acme/helper", token).send_streaming(build_message("Go")).await;
    stream.read_until_text("0 ").await;
    gateway.kill().await;
    gate.open();
    stream.read_until_disconnect().await;
    (stream, full_text)
}

async fn assert_resumed_text_is_complete(
    deployment: &Deployment,
    client: &Client,
    interrupted_stream: &TaskStream,
    full_text: &str,
) {
    let resumed_stream =
        client.resume_stream(&interrupted_stream.task, &interrupted_stream.last_event_id).await.read_to_end().await;
    assert_eq!(resumed_stream.get_last_state(), "COMPLETED");
    assert_eq!(format!("{}{}", interrupted_stream.text, resumed_stream.text), full_text);
    assert_eq!(
        (get_answer(&client.get_task(&interrupted_stream.task).await), deployment.model.request_count()),
        (full_text, 1)
    );
}

fn build_question_call() -> Reply {
    Reply::from_tool_call("ask_question", json!({"question": "Which?"}))
}

#[tokio::test]
async fn a_restart_resumes_the_turn() {
    let deployment = Deployment::new().await;
    let ((_hosts, pool_flags), token) =
        (start_external_hosts(&deployment, 1).await, deployment.issue_token("acme", "ann", ALL_SCOPES).await);
    let (interrupted_stream, full_text) =
        kill_during_turn(&deployment, deployment.start_dev(&pool_flags).await, &token).await;
    // On SQLite, the takeover does not wait for `--owner-timeout`.
    let gateway = deployment.start_dev(&format!("{pool_flags} --owner-timeout 1h")).await;
    assert_resumed_text_is_complete(
        &deployment,
        &gateway.build_client("acme/helper", &token),
        &interrupted_stream,
        &full_text,
    )
    .await;
    assert_eq!(deployment.read_run_record(&interrupted_stream.task).await["epoch"], 2);
}

#[tokio::test]
async fn a_turn_resumes_after_its_api_key_variable_is_removed() {
    let mut deployment = Deployment::new().await;
    let ((_hosts, pool_flags), token) =
        (start_external_hosts(&deployment, 1).await, deployment.issue_token("acme", "ann", ALL_SCOPES).await);
    let (interrupted_stream, full_text) =
        kill_during_turn(&deployment, deployment.start_dev(&pool_flags).await, &token).await;
    deployment.env.iter_mut().filter(|(name, _)| *name == "MODEL_KEY").for_each(|(name, _)| *name = "NEW_KEY");
    deployment.write_file(
        "releases/helper.yaml",
        deployment.render_release("helper").replace("MODEL_KEY", "NEW_KEY").replace("1.0.0", "2.0.0"),
    );
    let gateway = deployment.start_dev(&pool_flags).await;
    assert_resumed_text_is_complete(
        &deployment,
        &gateway.build_client("acme/helper", &token),
        &interrupted_stream,
        &full_text,
    )
    .await;
}

#[tokio::test]
async fn a_question_survives_a_restart() {
    let deployment = Deployment::new().await;
    let (_hosts, pool_flags) = start_external_hosts(&deployment, 1).await;
    let gateway = deployment.start_dev(&pool_flags).await;
    deployment.model.push([build_question_call()]);
    let (ann, message) = (deployment.create_client(&gateway, "ann", ALL_SCOPES).await, build_message("Go"));
    let task = ann.send_and_wait(message.clone()).await;
    let mut subscription = ann.subscribe_to_task(&task).await;
    gateway.stop().await;
    subscription.read_until_disconnect().await;

    let gateway = deployment.start_dev(&pool_flags).await;
    let ann = gateway.build_client("acme/helper", &ann.token);
    assert_eq!(ann.send_and_wait(message).await, task);
    assert!(get_answer(&ann.send_and_wait(build_reply(&task, "the teal one")).await).contains("the teal one"));
    assert_eq!(deployment.model.request_count(), 2);
}

#[tokio::test]
async fn message_separators_survive_a_restart_and_a_model_retry() {
    let deployment = Deployment::new().await;
    let (_hosts, pool_flags) = start_external_hosts(&deployment, 1).await;
    let (gateway, gate) = (deployment.start_dev(&pool_flags).await, Gate::new());
    deployment.model.push([
        Reply::from_text("Let me ask.").then(build_question_call()),
        Reply::from_text("a false st\u{e4}rt").then(Reply::wait_for_gate(&gate)).then(Reply::abort_connection()),
        Reply::from_deltas(["Do", "ne."]),
    ]);
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    let task = ann.send_and_wait(build_message("Go")).await;
    assert_eq!(get_answer(&task), "Let me ask.");
    gateway.kill().await;

    let gateway = deployment.start_dev(&pool_flags).await;
    let ann = gateway.build_client("acme/helper", &ann.token);
    let mut stream = ann.send_streaming(build_reply(&task, "this")).await;
    stream.read_until_text("Let me ask.\n\na false").await;
    gate.open();
    let full_text = "Let me ask.\n\nDone.";
    assert_eq!(
        (stream.read_to_end().await.text.as_str(), get_answer(&ann.get_task(&task).await)),
        (full_text, full_text)
    );
}

#[tokio::test]
async fn a_run_whose_host_terminated_fails_and_is_not_executed_again() {
    let deployment = Deployment::new().await;
    let token = deployment.issue_token("acme", "ann", ALL_SCOPES).await;
    let (interrupted_stream, _) = kill_during_turn(&deployment, deployment.start_dev("").await, &token).await;
    let gateway = deployment.start_dev("").await;
    let failed_task =
        gateway.build_client("acme/helper", &token).wait_for_state(&interrupted_stream.task, "FAILED").await;
    assert_eq!(failed_task["status"]["message"]["parts"][1]["data"]["retryable"], true);
    assert!(get_answer(&failed_task).starts_with(&interrupted_stream.text), "the streamed text is stored");
    assert_eq!(deployment.model.request_count(), 1);
}

#[tokio::test]
async fn a_crash_during_a_partner_call_records_an_unknown_outcome_and_does_not_repeat_the_call() {
    let (mut deployment, partner) = (Deployment::new().await, partners::MockPartner::start().await);
    let (_hosts, pool_flags) = start_external_hosts(&deployment, 1).await;
    let flags = format!("{pool_flags} {}", partner.configure_connection(&mut deployment, json!({"approval": "never"})));
    let gateway = deployment.start_dev(&flags).await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    deployment.model.push([partners::build_partner_call("hang")]);
    let task = ann.start_task(build_message("Ask")).await;
    wait_until(async || partner.calls.lock().first().cloned()).await;
    gateway.kill().await;

    let gateway = deployment.start_dev(&flags).await;
    gateway.build_client("acme/helper", &ann.token).wait_for_state(&task, "COMPLETED").await;
    let receipts = deployment.read_run_record(&task).await["receipts"].take();
    assert_eq!(
        (&receipts[0]["outcome"], &receipts[0]["finishedAt"], &receipts[1]),
        (&json!("unknown"), &Value::Null, &Value::Null)
    );
    assert_eq!(partner.calls.lock().len(), 1);
}

#[tokio::test]
async fn ended_runs_expire() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("--retention 2s").await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    deployment.model.push([build_question_call()]);
    let (waiting_task, ended_task) = (
        ann.send_and_wait(build_message("older, but live")).await,
        ann.start_task(build_message("a passing secret")).await,
    );
    wait_until(async || ann.call_method("GetTask", build_task_params(&ended_task)).await.err()).await;
    assert_eq!(ann.list_task_ids(json!({})).await, [get_task_id(&waiting_task)]);

    gateway.wait_for_log("old runs expired").await;
    let files =
        ["gateway.db", "gateway.db-wal"].map(|name| std::fs::read(deployment.resolve_path("data").join(name)).unwrap());
    let database_text = String::from_utf8_lossy(&files.concat()).into_owned();
    assert_eq!(["older, but live", "a passing secret"].map(|prompt| database_text.contains(prompt)), [true, false]);
}

mod postgres {
    use super::*;

    /// Starts two replicas of `serve` concurrently on an empty database. Returns them with a bearer token.
    async fn start_replicas(deployment: &mut Deployment, flags: &str) -> ([Gateway; 2], &'static str) {
        const TOKEN: &str = "a-token-that-both-replicas-know-0123456789";

        deployment.issue_token("acme", "makes-the-key", "runs:submit").await;
        deployment
            .env
            .extend([("A2A_GATEWAY_DATABASE", create_postgres_database().await), ("ANN_TOKEN", TOKEN.into())]);
        let connections = json!({"ann": {"inbound": {"tokenEnv": "ANN_TOKEN", "scope": ALL_SCOPES}}});
        let tenant_policy =
            json!({"apiKeyEnv": ["MODEL_KEY"], "limits": {"concurrentRuns": 1}, "connections": connections});
        deployment.write_file("policy.yaml", json!({"tenants": {"acme": tenant_policy}}).to_string());
        let serve_command = format!(
            "serve --public-url https://agents.test --policy policy.yaml --signing-key data/signing-key.pem {flags}"
        );
        (tokio::join!(deployment.start_gateway(&serve_command), deployment.start_gateway(&serve_command)).into(), TOKEN)
    }

    #[tokio::test]
    #[ignore = "run by tests/e2e postgres"]
    async fn a_peer_finishes_the_turn_of_a_killed_gateway() {
        let mut deployment = Deployment::new().await;
        let (_hosts, pool_flags) = start_external_hosts(&deployment, 2).await;
        let ([owner, peer], token) = start_replicas(&mut deployment, &format!("{pool_flags} --owner-timeout 2s")).await;
        let (interrupted_stream, full_text) = kill_during_turn(&deployment, owner, token).await;
        assert_resumed_text_is_complete(
            &deployment,
            &peer.build_client("acme/helper", token),
            &interrupted_stream,
            &full_text,
        )
        .await;
        assert!(
            deployment
                .run_command("runs")
                .await
                .contains(&format!("{}  Completed", get_task_id(&interrupted_stream.task)))
        );
    }

    #[tokio::test]
    #[ignore = "run by tests/e2e postgres"]
    async fn a_gateway_that_is_suspended_and_resumed_is_fenced() {
        let mut deployment = Deployment::new().await;
        let (_hosts, pool_flags) = start_external_hosts(&deployment, 1).await;
        let ([stalled_gateway, peer], token) =
            start_replicas(&mut deployment, &format!("{pool_flags} --owner-timeout 2s")).await;
        let (gate, full_text) = script_long_answer(&deployment);
        let mut stream = stalled_gateway.build_client("acme/helper", token).send_streaming(build_message("Go")).await;
        stream.read_until_text("half").await;
        stalled_gateway.send_signal(Signal::STOP);
        peer.wait_for_log("run adopted").await;
        stalled_gateway.send_signal(Signal::CONT);
        gate.open();

        stalled_gateway.wait_for_log("stopped driving the run").await;
        let stream = stream.read_to_end().await;
        assert_eq!(
            (stream.get_last_state(), &stream.text, deployment.model.request_count()),
            ("COMPLETED", &full_text, 1)
        );
    }

    #[tokio::test]
    #[ignore = "run by tests/e2e postgres"]
    async fn any_replica_serves_any_request_and_a_stopping_replica_releases_its_runs() {
        let mut deployment = Deployment::new().await;
        let (_hosts, pool_flags) = start_external_hosts(&deployment, 2).await;
        let ([owner, peer], token) = start_replicas(&mut deployment, &pool_flags).await;
        let (owner_client, peer_client) =
            (owner.build_client("acme/helper", token), peer.build_client("acme/helper", token));
        deployment.model.push([
            build_question_call(),
            Reply::from_text("so far").then(Reply::wait_for_disconnect()),
            build_question_call(),
        ]);
        let message = build_message("Go");
        let task = owner_client.send_and_wait(message.clone()).await;
        assert_eq!(peer_client.send_and_wait(message).await, task);
        assert_eq!(peer_client.expect_error_reason("SendMessage", build_message("one too many")).await, "TENANT_LIMIT");
        peer_client.send_streaming(build_reply(&task, "this")).await.read_until_text("so far").await;
        assert_eq!(
            get_state(&peer_client.call_method("CancelTask", build_task_params(&task)).await.unwrap()),
            "CANCELED"
        );
        deployment.model.wait_for_disconnects(1).await;

        let task = owner_client.send_and_wait(build_message("Again")).await;
        let timeout_count = peer.read_log().matches("went silent").count();
        owner.stop().await;
        assert!(get_answer(&peer_client.send_and_wait(build_reply(&task, "that one")).await).contains("that one"));
        assert_eq!(peer.read_log().matches("went silent").count(), timeout_count, "nobody had to time out");
    }
}
