//! A message runs once, and its journal can be read again from any point.

use crate::raw_client::{self, assert_rejected, build_message, fetch_items, post_turn, read_items, resume_turn};
use futures::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use testkit::model::{Gate, Reply, ScriptedModel};
use testkit::{TestHost, read_until};
use worker_proxy::{Event, RemoteAgentProxy};

#[tokio::test]
async fn several_readers_follow_one_execution_and_can_resume_after_any_item() {
    let gate = Gate::new();
    let model = ScriptedModel::start([Reply::from_deltas(["a", "b"])
        .then(Reply::wait_for_gate(&gate))
        .then(Reply::from_deltas(["c", "d"]))])
    .await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let readers =
        join_all((0..8).map(async |_| post_turn(&host, &build_message("m", "go")).send().await.unwrap())).await;
    let late_reader = resume_turn(&host, "m", 1).send().await.unwrap();
    gate.open();

    let expected_items = fetch_items(post_turn(&host, &build_message("m", "go"))).await;
    assert_eq!(raw_client::get_final_state(&expected_items), "TASK_STATE_COMPLETED");
    for reader in readers {
        assert_eq!(read_items(reader).await, expected_items);
    }
    assert_eq!(read_items(late_reader).await, expected_items[1..]);
    for cursor in 0..=expected_items.len() {
        assert_eq!(fetch_items(resume_turn(&host, "m", cursor as u64)).await, expected_items[cursor..]);
    }
    let last_id = raw_client::read_frames(resume_turn(&host, "m", 2).send().await.unwrap()).await.pop().unwrap().0;
    assert_eq!(last_id, expected_items.len() as u64);
    assert_rejected(resume_turn(&host, "m", last_id + 1), 400, "beyond").await;
    assert_eq!(model.request_count(), 1);
}

#[tokio::test]
async fn a_reused_id_conflicts_and_a_cursor_never_starts_a_turn() {
    let model = ScriptedModel::start([Reply::from_text("ok")]).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let first_items = fetch_items(post_turn(&host, &build_message("m", "one"))).await;
    assert_rejected(post_turn(&host, &build_message("m", "two")), 409, "MESSAGE_ID_REUSED").await;
    assert_eq!(fetch_items(post_turn(&host, &build_message("m", "two")).header("Last-Event-ID", 0)).await, first_items);
    assert_rejected(post_turn(&host, &build_message("new", "one")).header("Last-Event-ID", 0), 404, "TASK_NOT_FOUND")
        .await;
    assert_eq!(model.request_count(), 1);
}

#[tokio::test]
async fn a_turn_continues_when_its_reader_disconnects() {
    let gate = Gate::new();
    let script = [
        Reply::wait_for_gate(&gate).then(Reply::from_tool_call("write_file", json!({"path": "f", "content": "x"}))),
        Reply::from_text("done"),
    ];
    let model = ScriptedModel::start(script).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    drop(post_turn(&host, &build_message("m", "go")).send().await.unwrap());
    gate.open();
    model.wait_for_requests(2).await;
    assert!(host.get_workspace_path().join("f").exists());
    assert!(fetch_items(resume_turn(&host, "m", 0)).await.contains(&json!({"text": "done"})));
}

#[tokio::test]
async fn cancelling_an_id_not_yet_received_prevents_its_start() {
    let model = ScriptedModel::start([Reply::from_text("ok")]).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let build_cancel_request = |id| {
        host.build_request(Method::POST, &format!("/a2a/agent/v1/tasks/{}:cancel", codec::TaskId::from_message_id(id)))
    };
    for _ in 0..2 {
        let task: Value = build_cancel_request("early").send().await.unwrap().json().await.unwrap();
        assert_eq!(task["status"]["state"], "TASK_STATE_CANCELED");
        let items = fetch_items(post_turn(&host, &build_message("early", "go"))).await;
        assert_eq!(
            (&items[1]["data"]["type"], raw_client::get_final_state(&items)),
            (&json!("run.failed"), "TASK_STATE_CANCELED")
        );
    }
    assert_eq!(model.request_count(), 0);
    fetch_items(post_turn(&host, &build_message("done", "go"))).await;
    assert_rejected(build_cancel_request("done"), 400, "TASK_NOT_CANCELABLE").await;
}

#[tokio::test]
async fn a_waiting_turn_sends_keep_alives_and_heartbeat_events() {
    let model = ScriptedModel::start_with_script(|_| Reply::wait_for_disconnect()).await;
    let (default_host, _run) = TestHost::start_configured(&model, &[]).await;
    let mut response = post_turn(&default_host, &build_message("m", "go")).send().await.unwrap();
    while !response.chunk().await.unwrap().unwrap().ends_with(b": keep-alive\n\n") {}

    let (_host, run) = TestHost::start_configured(&model, &["--heartbeat-seconds", "0.05"]).await;
    let mut turn = RemoteAgentProxy::new(&run).turn("go").await.unwrap();
    let first_heartbeat = read_until(&mut turn, "agent.heartbeat").await;
    let second_heartbeat = read_until(&mut turn, "agent.heartbeat").await;
    assert!(
        matches!(second_heartbeat.event, Event::Heartbeat(_)) && second_heartbeat.sequence > first_heartbeat.sequence
    );
}
