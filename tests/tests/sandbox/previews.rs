//! Previews of a real HTTP server, started by the worker and by the agent.

use codec::preview::PROCESSES_PATH;
use codec::{Operation, Policy, Secret};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use testkit::TEST_TIMEOUT;
use testkit::host::build_http_client;

use crate::fixture::*;

async fn start_preview_agent() -> TestAgent {
    let agent = TestAgent::start_with(&[], allow_network_and_previews).await;
    agent.build_probe();
    agent
}

#[test]
fn the_worker_starts_fetches_and_stops_a_preview_and_nothing_is_left() {
    run_on_thread(become_unprivileged, async || {
        let agent = start_preview_agent().await;
        let preview = agent
            .run
            .start_preview(&format!("{SPAWN_DETACHED_PROCESSES}; ./probe serve & echo $! >>pids; wait"), None)
            .await
            .unwrap();
        let observation = preview.observe("/", TEST_TIMEOUT).await.unwrap();
        assert!(observation.healthy, "{observation:?}");
        let response = build_http_client().get(format!("http://127.0.0.1:{}/", observation.port)).send().await.unwrap();
        assert_eq!(response.text().await.unwrap(), "hello");

        let failed_health = preview.check_health(observation.port, "broken").await.unwrap();
        assert_eq!((failed_health.healthy, failed_health.status_code), (false, Some(500)));
        let foreign_port_health = preview.check_health(agent.host.url.port().unwrap(), "/healthz").await.unwrap();
        assert_eq!((foreign_port_health.healthy, foreign_port_health.status_code), (false, None));

        let processes = agent.wait_for_processes(4).await;
        preview.stop().await.unwrap();
        assert!(are_reaped(&processes));
        preview.stop().await.unwrap();
    });
}

#[tokio::test]
async fn the_agents_preview_outlives_its_turn_and_dies_with_the_run() {
    let mut agent = start_preview_agent().await;
    let call_json_tool =
        async |tool, arguments| agent.call_tool(tool, arguments).await.unwrap().parse::<Value>().unwrap();
    let start_arguments = json!({ "command": "echo $$ >>pids; exec ./probe serve" });
    let session_id = call_json_tool("start_preview_process", start_arguments.clone()).await["session_id"].clone();
    let port = call_json_tool("observe_bound_port", json!({ "session_id": session_id, "timeoutSeconds": 60.0 })).await
        ["port"]
        .clone();
    assert_eq!(
        call_json_tool("health_check", json!({ "session_id": session_id, "port": port.as_f64() })).await["status_code"],
        200
    );
    assert_eq!(call_json_tool("stop_preview_process", json!({ "session_id": session_id })).await["stopped"], true);
    assert!(are_reaped(&agent.wait_for_processes(1).await));

    call_json_tool("start_preview_process", start_arguments).await;
    let processes = agent.wait_for_processes(2).await;
    assert!(!are_reaped(&processes));
    agent.host.send_signal(Signal::INT);
    agent.host.wait_for_exit().await;
    assert!(are_reaped(&processes));
}

#[tokio::test]
async fn a_preview_that_fails_to_start_reports_the_reason() {
    let agent = start_preview_agent().await;
    let one_second = std::time::Duration::from_secs(1);
    let denied_observation =
        agent.run.start_preview("ls ..", None).await.unwrap().observe("/", TEST_TIMEOUT).await.unwrap();
    assert_eq!(denied_observation.reason.as_deref(), Some("process_exited"));
    assert_contains(denied_observation.evidence, "Permission denied");
    let no_port_observation =
        agent.run.start_preview("sleep 600", None).await.unwrap().observe("/", one_second).await.unwrap();
    assert_eq!((no_port_observation.reason.as_deref(), no_port_observation.port), (Some("no_listening_port"), 0));
    let server = agent.run.start_preview("./probe serve", None).await.unwrap();
    let port = server.observe("/", TEST_TIMEOUT).await.unwrap().port;
    let unhealthy_observation = server.observe("/broken", 4 * one_second).await.unwrap();
    assert_eq!(
        (unhealthy_observation.reason.as_deref(), unhealthy_observation.port),
        (Some("health_check_failed"), port)
    );
}

#[tokio::test]
async fn the_routes_take_the_preview_credential_and_refuse_bad_requests() {
    let credential = Secret::random();
    let agent = TestAgent::start_with(&[], |config| {
        allow_network_and_previews(config);
        config.preview_runner_credential = Some(credential.clone());
    })
    .await;
    agent.write_file("web/file", "");
    let send_request = async |method, path: &str, body: Value| {
        agent
            .host
            .build_anonymous_request(method, path)
            .bearer_auth(credential.expose())
            .json(&body)
            .send()
            .await
            .unwrap()
    };
    let start_arguments = json!({
        "command": "sleep 600", "cwd": agent.resolve_path("web"), "runId": "r1", "treeHash": null, "requestId": "a",
    });
    let start_response: Value =
        send_request(Method::POST, PROCESSES_PATH, start_arguments.clone()).await.json().await.unwrap();
    assert_eq!(start_response["working_directory"], json!(agent.resolve_path("web")));
    assert_eq!(agent.post_json(PROCESSES_PATH, start_arguments).await, (200, start_response.clone()));
    let session_path = format!("{PROCESSES_PATH}/{}", start_response["session_id"].as_str().unwrap());
    assert_eq!(send_request(Method::POST, &format!("{session_path}/retain"), json!(null)).await.status(), 200);
    assert_eq!(send_request(Method::POST, "/tool-approvals", json!({ "requestId": "a" })).await.status(), 401);

    for (body, status) in [
        (json!({}), 400),
        (json!({ "command": " " }), 400),
        (json!({ "command": "true", "cwd": ".." }), 400),
        (json!({ "command": "true", "runId": "r2" }), 409),
    ] {
        assert_eq!(agent.post_json(PROCESSES_PATH, body).await.0, status);
    }
    assert_eq!(agent.run.get_preview("unknown").unwrap().stop().await.unwrap_err().code, "preview_not_found");
    for _ in 1..8 {
        agent.run.start_preview("sleep 600", None).await.unwrap();
    }
    assert_eq!(agent.run.start_preview("true", None).await.unwrap_err().code, "too_many_previews");
    let stop_response: Value =
        send_request(Method::DELETE, &format!("{session_path}?reason=done"), json!(null)).await.json().await.unwrap();
    assert_eq!(stop_response, json!({ "session_id": start_response["session_id"], "stopped": true, "reason": "done" }));
    agent.run.start_preview("true", None).await.unwrap();
}

#[tokio::test]
async fn a_preview_needs_both_its_own_permission_and_the_network() {
    let (preview_operation, network_operation) = (Operation::PreviewManage, Operation::NetworkAccess);
    for (operations, network_enabled) in [
        (&[preview_operation][..], true),
        (&[network_operation], true),
        (&[preview_operation, network_operation], false),
    ] {
        let binding = build_binding(operations, Policy { network_enabled, ..Policy::default() });
        let agent = TestAgent::start_with(&[], |config| config.binding = Some(binding)).await;
        assert_eq!(agent.run.start_preview("true", None).await.unwrap_err().code, "preview_not_allowed");
        assert_contains(
            agent.call_tool("start_preview_process", json!({ "command": "true" })).await.unwrap_err(),
            "denied",
        );
    }
}
