//! Unmodified A2A clients, each in its own language, against the real host.

use codec::{RunEvent, RunEventDataPartCodec};
use serde_json::{Value, json};
use testkit::TestHost;
use testkit::model::{Reply, ScriptedModel};

const ANSWER: &str = "It says \"hé\".\n";

fn get_required_env(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is set by tests/e2e interop"))
}

fn build_python_command(script: &str) -> [String; 2] {
    [get_required_env("INTEROP_PYTHON"), format!("{}/suites/interop/{script}", env!("CARGO_MANIFEST_DIR"))]
}

/// Runs a client against a new host, and returns its standard output as JSON, with the model.
async fn run_client(client_command: &[String]) -> (Value, ScriptedModel) {
    let model = ScriptedModel::start_with_script(|request| match request.get_tool_results().is_empty() {
        true => Reply::from_tool_call("read_file", json!({"path": "note"})),
        false => Reply::from_deltas(ANSWER.split_inclusive(' ')),
    })
    .await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    std::fs::write(host.get_workspace_path().join("note"), "hé").unwrap();
    let mut command = tokio::process::Command::new(&client_command[0]);
    command
        .args(&client_command[1..])
        .args([host.url.join("/a2a/agent").unwrap().as_str(), host.get_turn_token().expose()]);
    let output = command.env_clear().env("PATH", get_required_env("PATH")).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (serde_json::from_slice(&output.stdout).unwrap(), model)
}

async fn assert_client_streams_a_turn(client_command: &[String]) {
    let (report, model) = run_client(client_command).await;
    assert_eq!((&report["card"], &report["state"]), (&json!("Turnbridge agent host"), &json!("TASK_STATE_COMPLETED")));
    let (answer, parts) = report["parts"].as_array().unwrap().split_last().unwrap();
    let decode_event = |part: &Value| RunEventDataPartCodec::decode(part.to_string().as_bytes()).unwrap().unwrap();
    let events: Vec<RunEvent> = parts.iter().map(decode_event).collect();
    assert!(events.iter().zip(1..).all(|(event, sequence)| event.sequence == sequence));
    assert!(events.iter().any(|event| event.event.kind() == "tool.result"));
    assert_eq!(events.last().unwrap().event.kind(), "agent.turn.end");
    assert_eq!((testkit::join_deltas(&events).as_str(), &answer["text"]), (ANSWER, &json!(ANSWER)));
    assert_eq!(model.get_last_request().get_model(), "from-setup");
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn official_python_sdk() {
    assert_client_streams_a_turn(&build_python_command("host_client.py")).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn official_javascript_sdk() {
    assert_client_streams_a_turn(&["node".into(), get_required_env("INTEROP_NODE_DIR") + "/host_client.mjs"]).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn official_rust_sdk() {
    assert_client_streams_a_turn(&[get_required_env("INTEROP_RUST_TARGET") + "/debug/host-client"]).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn microsoft_agent_framework() {
    let (turns, model) = run_client(&build_python_command("host_agent_framework.py")).await;
    for turn in turns.as_array().unwrap() {
        let texts: Vec<_> = turn.as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
        assert_eq!(texts.iter().filter(|text| **text == ANSWER).count(), 1, "{texts:?}");
        assert!(texts.iter().any(|text| text.contains("agent.turn.end")), "{texts:?}");
    }
    assert_eq!(model.get_last_request().get_user_texts(), ["Read the note", "Again"]);
}
