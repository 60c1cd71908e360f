//! A command turn runs one shell command in place of the model, and has a typed result.

use crate::raw_client::{self, assert_rejected, build_message_with_setup, post_turn};
use codec::{Binding, CommandResult, CommandStatus, Operation, Policy};
use serde_json::json;
use std::time::Duration;
use testkit::model::{API_KEY, Reply, ScriptedModel};
use testkit::{TEST_TIMEOUT, TestHost, collect_turn, wait_until};
use worker_proxy::{ErrorKind, Event, RemoteAgentProxy, TurnRequest, WorkflowAgent};

async fn start_agent(flags: &[&str]) -> (ScriptedModel, TestHost, RemoteAgentProxy) {
    let model = ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await;
    let (host, run) = TestHost::start_configured(&model, flags).await;
    (model, host, RemoteAgentProxy::new(&run))
}

async fn run_command(agent: &RemoteAgentProxy, script: &str, timeout: Duration) -> CommandResult {
    let turn = agent.turn(TurnRequest::command(script, timeout)).await.unwrap();
    turn.finish().await.unwrap().command.unwrap()
}

#[tokio::test]
async fn the_result_has_the_exit_code_or_signal_and_the_output() {
    let (model, _host, agent) = start_agent(&["--command-env", "GREETING=hello"]).await;
    let cases = [
        ("echo $GREETING", CommandStatus::Exited { code: 0 }, "hello\n"),
        ("echo out; echo err >&2; exit 3", CommandStatus::Exited { code: 3 }, "out\nerr\n"),
        ("echo '[exit code 0]'; false", CommandStatus::Exited { code: 1 }, "[exit code 0]\n"),
        ("kill -KILL $$", CommandStatus::Signaled { signal: 9 }, ""),
        ("rm -rf absent && echo no approval", CommandStatus::Exited { code: 0 }, "no approval\n"),
    ];
    for (script, status, output) in cases {
        let result = run_command(&agent, script, Duration::MAX).await;
        assert_eq!(result, CommandResult { status, output: output.into() }, "{script}");
    }
    assert_eq!(model.request_count(), 0);
}

#[tokio::test]
async fn a_timeout_is_reported_in_the_result_and_capped_by_the_host() {
    let (_model, _host, agent) = start_agent(&["--command-seconds", "0.4"]).await;
    for (timeout, timeout_ms) in [(Duration::from_millis(200), 200), (Duration::MAX, 400)] {
        assert_eq!(run_command(&agent, "sleep 600", timeout).await.status, CommandStatus::TimedOut { timeout_ms });
    }
}

#[tokio::test]
async fn a_silent_command_does_not_reach_the_idle_timeout() {
    let (_model, _host, agent) = start_agent(&["--idle-seconds", "0.3", "--heartbeat-seconds", "0.05"]).await;
    assert!(run_command(&agent, "sleep 1.5", TEST_TIMEOUT).await.is_success());
}

#[tokio::test]
async fn the_command_is_sandboxed_and_its_output_is_bounded_and_redacted() {
    let (_model, host, agent) = start_agent(&["--max-tool-output", "2000"]).await;
    let outside_file = host.directory().join("state/file");
    let result = run_command(&agent, &format!("touch {}", outside_file.display()), TEST_TIMEOUT).await;
    assert!(!result.is_success() && !outside_file.exists(), "{result:?}");

    std::fs::write(host.get_workspace_path().join("key"), API_KEY).unwrap();
    let output = run_command(&agent, "seq 100000; cat key", TEST_TIMEOUT).await.output;
    assert!(output.len() <= 2000 && output.starts_with("1\n2\n") && output.ends_with("100000\n[REDACTED]"), "{output}");
}

#[tokio::test]
async fn a_command_turn_runs_once_and_resumes_after_any_event() {
    let (_model, host, agent) = start_agent(&[]).await;
    let request = TurnRequest::command("echo run >>runs; exit 2", TEST_TIMEOUT);
    let (events, outcome) = collect_turn(agent.turn(request.clone()).await.unwrap()).await;
    let tool_events: Vec<_> = events
        .iter()
        .filter_map(|event| match &event.event {
            Event::ToolCall(call) => Some(call.tool_name.as_str()),
            Event::ToolResult(result) => Some(result.content.as_str()),
            _ => None,
        })
        .collect();
    assert_eq!(tool_events, ["run_command", "[exit code 2]"]);
    for stored_count in 0..=events.len() {
        let resumed_turn = agent.resume(&agent.handle(&request), stored_count as u64).await.unwrap();
        assert_eq!(collect_turn(resumed_turn).await, (events[stored_count..].to_vec(), outcome.clone()));
    }
    let other_command = TurnRequest::command("true", TEST_TIMEOUT).with_message_id(request.message_id());
    assert_eq!(agent.turn(other_command).await.unwrap_err().code, "message_id_reused");
    assert_eq!(agent.turn(request).await.unwrap().finish().await, outcome);
    assert_eq!(std::fs::read_to_string(host.get_workspace_path().join("runs")).unwrap(), "run\n");
}

#[tokio::test]
async fn a_running_command_does_not_affect_the_conversation_and_cancel_kills_it() {
    let (model, host, agent) = start_agent(&[]).await;
    agent.turn("one").await.unwrap().finish().await.unwrap();
    let script = "echo $$ >pid.new; mv pid.new pid; exec sleep 600";
    let command_turn = agent.turn(TurnRequest::command(script, Duration::MAX)).await.unwrap();
    let pid_file = host.get_workspace_path().join("pid");
    wait_until("the command runs", async || pid_file.exists()).await;
    agent.turn(TurnRequest::revision("two")).await.unwrap().finish().await.unwrap();

    command_turn.cancel().await.unwrap();
    assert_eq!(command_turn.finish().await.unwrap_err().kind, ErrorKind::Cancelled);
    let pid = std::fs::read_to_string(pid_file).unwrap();
    assert!(!std::path::Path::new("/proc").join(pid.trim()).exists());
    agent.turn(TurnRequest::revision("three")).await.unwrap().finish().await.unwrap();
    assert_eq!(model.get_last_request().get_user_texts(), ["one", "two", "three"]);
}

#[tokio::test]
async fn a_command_turn_needs_the_shell_permission() {
    let (_model, host, agent) = start_agent(&[]).await;
    let ceiling = Binding::new(agent.run().id(), [Operation::WorkspaceWrite], Policy::default());
    let turn = agent.with_ceiling(ceiling).turn(TurnRequest::command("touch file", TEST_TIMEOUT)).await.unwrap();
    assert_eq!(turn.finish().await.unwrap_err().code, "command_not_permitted");
    assert!(!host.get_workspace_path().join("file").exists());
}

#[tokio::test]
async fn an_invalid_command_is_rejected_with_its_cause() {
    let (_model, host, _agent) = start_agent(&[]).await;
    let cases = [
        ("", json!({"script": " ", "timeoutMs": 1}), "command.script"),
        ("", json!({"script": "true", "timeoutMs": 0}), "command.timeoutMs"),
        ("", json!({"script": "true"}), "timeoutMs"),
        ("a prompt", json!({"script": "true", "timeoutMs": 1}), "no text"),
    ];
    for (text, command, cause) in cases {
        assert_rejected(
            post_turn(&host, &build_message_with_setup("m", text, json!({"command": command}))),
            400,
            cause,
        )
        .await;
    }
    let valid_message = build_message_with_setup("m", "", json!({"command": {"script": "true", "timeoutMs": 60000.0}}));
    assert_eq!(
        raw_client::get_final_state(&raw_client::fetch_items(post_turn(&host, &valid_message)).await),
        "TASK_STATE_COMPLETED"
    );
}

#[tokio::test]
async fn a_host_without_the_skill_is_sent_no_command() {
    let card = json!({"skills": [{"id": "turn"}]});
    let router = axum::Router::new().route("/a2a/agent/card", axum::routing::get(axum::Json(card)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    let run = testkit::host::connect_run(url, "r".parse().unwrap(), codec::Secret::random());
    let error = RemoteAgentProxy::new(&run).turn(TurnRequest::command("true", TEST_TIMEOUT)).await.unwrap_err();
    assert_eq!((error.kind, error.code.as_str()), (ErrorKind::Refused, "command_turn_unsupported"));
}
