//! Each cause of early termination of a turn gives one `run.failed` or a typed error.

use crate::raw_client::{self, assert_rejected, build_message, get_health, post_turn};
use rustix::process::Signal;
use serde_json::json;
use std::time::Duration;
use testkit::model::{Gate, ModelMessage, Reply, ScriptedModel};
use testkit::{TestHost, collect_turn, read_until, wait_until};
use worker_proxy::{Error, ErrorKind, History, RemoteAgentProxy, Turn, TurnLimits, TurnRequest, WorkflowAgent};

const DELTA_EVENT: &str = "agent.message.delta";

async fn start_hanging_turn(flags: &[&str]) -> (ScriptedModel, TestHost, RemoteAgentProxy, Turn) {
    let model = ScriptedModel::start([Reply::from_text("so far").then(Reply::wait_for_disconnect())]).await;
    let (host, run) = TestHost::start_configured(&model, flags).await;
    let agent = RemoteAgentProxy::new(&run);
    let turn = agent.turn("first").await.unwrap();
    (model, host, agent, turn)
}

/// Returns the turn's error, and asserts that its only `run.failed` event is the last event.
async fn read_failure(turn: Turn) -> Error {
    let (events, result) = collect_turn(turn).await;
    let failure_indexes: Vec<_> =
        (0..events.len()).filter(|index| events[*index].event.kind() == "run.failed").collect();
    assert_eq!(failure_indexes, [events.len() - 1]);
    result.unwrap_err()
}

#[tokio::test]
async fn cancel_stops_the_model_request_and_the_conversation_continues() {
    let (model, _host, agent, mut turn) = start_hanging_turn(&[]).await;
    read_until(&mut turn, DELTA_EVENT).await;
    turn.cancel().await.unwrap();
    model.push([Reply::from_text("second answer")]);
    let next_turn = agent.turn(TurnRequest::revision("second")).await.unwrap();
    model.wait_for_disconnects(1).await;
    let error = read_failure(turn).await;
    assert_eq!((error.kind, error.retryable), (ErrorKind::Cancelled, false));
    assert_eq!(next_turn.finish().await.unwrap().answer, "second answer");
    assert_eq!(model.get_last_request().get_user_texts(), ["first", "second"]);
}

#[tokio::test]
async fn the_hosts_timeouts_end_a_turn_despite_heartbeats() {
    let cases = [
        ("--idle-seconds", "turn_idle_timeout", "AGENT_HOST_IDLE_SECONDS"),
        ("--turn-seconds", "turn_timeout", "AGENT_HOST_TURN_SECONDS"),
    ];
    for (flag, code, variable) in cases {
        let (_model, _host, _agent, turn) = start_hanging_turn(&[flag, "0.3", "--heartbeat-seconds", "0.05"]).await;
        let error = read_failure(turn).await;
        assert_eq!((error.kind, error.code.as_str(), error.retryable), (ErrorKind::TurnFailed, code, true));
        assert!(error.message.contains(variable), "{error}");
    }
}

#[tokio::test]
async fn the_workers_own_timeouts_cancel_the_turn() {
    let model = ScriptedModel::start_with_script(|_| Reply::wait_for_disconnect()).await;
    let (_host, run) = TestHost::start_configured(&model, &["--heartbeat-seconds", "0.05"]).await;
    let (short_timeout, default_limits) = (Duration::from_millis(300), TurnLimits::default());
    let cases = [
        (TurnLimits { total_time: short_timeout, ..default_limits }, "a2a_turn_timeout"),
        (TurnLimits { stall_time: Some(short_timeout), ..default_limits }, "a2a_stream_idle_timeout"),
    ];
    for (limits, code) in cases {
        let agent = RemoteAgentProxy::new(&run).with_context(code);
        let turn = agent.clone().with_limits(limits).turn("x").await.unwrap();
        let handle = turn.handle().clone();
        assert_eq!(turn.finish().await.unwrap_err().code, code);
        assert_eq!(read_failure(agent.resume(&handle, 0).await.unwrap()).await.kind, ErrorKind::Cancelled);
    }
}

#[tokio::test]
async fn a_turn_without_a_reader_is_cancelled() {
    let (model, _host, agent, mut turn) =
        start_hanging_turn(&["--unattended-seconds", "0.2", "--heartbeat-seconds", "0.1"]).await;
    read_until(&mut turn, DELTA_EVENT).await;
    for _ in 0..4 {
        read_until(&mut turn, "agent.heartbeat").await;
    }
    let handle = turn.handle().clone();
    drop(turn);
    model.wait_for_disconnects(1).await;
    let error = read_failure(agent.resume(&handle, 0).await.unwrap()).await;
    assert!(
        error.kind == ErrorKind::Cancelled
            && error.message.contains("no reader")
            && error.message.contains("AGENT_HOST_UNATTENDED_SECONDS"),
        "{error:?}"
    );
}

#[tokio::test]
async fn on_sigterm_a_running_turn_finishes_and_no_new_one_starts() {
    let gate = Gate::new();
    let model = ScriptedModel::start([Reply::wait_for_gate(&gate).then(Reply::from_text("finished"))]).await;
    let (mut host, _run) = TestHost::start_configured(&model, &["--drain-seconds", "600"]).await;
    drop(post_turn(&host, &build_message("m", "go")).send().await.unwrap());
    host.send_signal(Signal::TERM);
    wait_until("the host drains", async || get_health(&host).await == (503, json!("draining"))).await;
    assert_rejected(post_turn(&host, &build_message("new", "go")), 503, "HOST_DRAINING").await;
    gate.open();
    // The second reader simulates a worker whose first connection broke before the last frames arrived.
    for _ in 0..2 {
        assert!(
            raw_client::fetch_items(post_turn(&host, &build_message("m", "go")))
                .await
                .contains(&json!({"text": "finished"}))
        );
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    assert!(host.wait_for_exit().await.success());
}

#[tokio::test]
async fn after_the_grace_period_a_turn_fails_as_retryable() {
    let (_model, mut host, _agent, turn) = start_hanging_turn(&["--drain-seconds", "0.2"]).await;
    host.send_signal(Signal::TERM);
    let error = read_failure(turn).await;
    assert_eq!((error.code.as_str(), error.retryable), ("agent_host_shutting_down", true));
    assert!(host.wait_for_exit().await.success());
}

#[tokio::test]
async fn a_host_that_restarts_during_a_turn_ends_reconnection_and_runs_nothing() {
    let (model, mut host, _agent, mut turn) = start_hanging_turn(&[]).await;
    read_until(&mut turn, DELTA_EVENT).await;
    host.restart().await;
    let error = turn.finish().await.unwrap_err();
    assert_eq!((error.kind, error.code.as_str(), error.retryable), (ErrorKind::HostGone, "host_spent", true));
    assert_eq!(model.request_count(), 1);
}

#[tokio::test]
async fn a_killed_host_is_a_retryable_error_and_the_caller_continues_on_another_host_from_its_events() {
    let script = [
        Reply::from_tool_call("read_file", json!({"path": "f"})),
        Reply::from_text("so far").then(Reply::wait_for_disconnect()),
        Reply::from_text("done"),
    ];
    let model = ScriptedModel::start(script).await;
    let (host, run) = TestHost::start_configured(&model, &[]).await;
    std::fs::write(host.get_workspace_path().join("f"), "contents").unwrap();
    let (mut turn, mut history) = (RemoteAgentProxy::new(&run).turn("task").await.unwrap(), History::default());
    history.push_prompt("task");
    let error = loop {
        let event = match turn.next().await.unwrap() {
            Ok(event) => event.event,
            Err(error) => break error,
        };
        history.push_event(&event);
        if event.kind() == DELTA_EVENT {
            host.send_signal(Signal::KILL);
        }
    };
    assert_eq!((error.kind, error.retryable, model.request_count()), (ErrorKind::HostGone, true, 2));

    let (_new_host, run) = TestHost::start_configured(&model, &[]).await;
    let agent = RemoteAgentProxy::new(&run);
    assert_eq!(agent.resume(turn.handle(), 0).await.unwrap_err().kind, ErrorKind::HostGone);
    let request = TurnRequest::revision("go on").with_history(history.into_entries());
    assert_eq!(agent.turn(request).await.unwrap().finish().await.unwrap().answer, "done");
    let (original_messages, restored_messages) =
        (model.get_requests()[1].get_messages(), model.get_last_request().get_messages());
    assert_eq!(restored_messages[..original_messages.len()], original_messages);
    assert_eq!(
        restored_messages[original_messages.len()..],
        [ModelMessage::Assistant("so far".into()), ModelMessage::User("go on".into())]
    );
}

#[tokio::test]
async fn a_failed_turn_reports_its_usage() {
    let model = ScriptedModel::start([
        Reply::from_tool_call("list_directory", json!({})).with_usage(7, 3),
        Reply::from_error(400, "no"),
    ])
    .await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let mut turn = RemoteAgentProxy::new(&run).turn("x").await.unwrap();
    assert_eq!(json!(read_until(&mut turn, "agent.turn.usage").await.event)["totalTokens"], 10);
    assert_eq!(read_failure(turn).await.kind, ErrorKind::TurnFailed);
}

#[tokio::test]
async fn a_callers_own_pause_is_not_a_stall() {
    let gate = Gate::new();
    let model =
        ScriptedModel::start([Reply::from_text("a").then(Reply::wait_for_gate(&gate)).then(Reply::from_text("b"))])
            .await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let stall_timeout = Duration::from_secs(3);
    let agent = RemoteAgentProxy::new(&run)
        .with_limits(TurnLimits { stall_time: Some(stall_timeout), ..TurnLimits::default() });
    let mut turn = agent.turn("x").await.unwrap();
    read_until(&mut turn, DELTA_EVENT).await;
    gate.open();
    tokio::time::sleep(stall_timeout.mul_f32(1.1)).await;
    assert_eq!(turn.finish().await.unwrap().answer, "ab");
}
