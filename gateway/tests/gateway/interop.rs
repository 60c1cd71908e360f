//! The official SDKs as callers and as a partner. Their programs are in `tests/suites/interop`.

use std::process::Stdio;

use serde_json::{Value, json};
use testkit::model::Reply;
use tokio::process::{Child, Command};

use crate::{approvals::build_call_needing_approval, harness::*, partners};

const PROTOCOL_BINDINGS: [&str; 2] = ["HTTP+JSON", "JSONRPC"];

fn get_required_env(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is set by tests/suites/interop/install"))
}

fn build_command(path: &str, script: Option<String>) -> Command {
    let mut command = Command::new(path);
    command.args(script).env_clear().env("PATH", get_required_env("PATH")).kill_on_drop(true);
    command
}

fn build_python_command(script: &str) -> Command {
    build_command(
        &get_required_env("INTEROP_PYTHON"),
        Some(format!("{}/../tests/suites/interop/{script}", env!("CARGO_MANIFEST_DIR"))),
    )
}

/// Starts the agent that uses the Python SDK. Returns its process and URL.
pub async fn start_python_agent(binding: &str) -> (Child, String) {
    let mut process = build_python_command("gateway_partner.py").arg(binding).stdout(Stdio::piped()).spawn().unwrap();
    let url = read_first_line(&mut process).await.expect("the agent's URL");
    (process, url)
}

async fn run_client_scenario(build_client_command: impl Fn() -> Command) {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    for (subject, binding) in ["ann", "bob"].into_iter().zip(PROTOCOL_BINDINGS) {
        let caller = deployment.create_client(&gateway, subject, ALL_SCOPES).await;
        let paced_reply =
            Reply::from_deltas(["One, ", "two, ", "three."]).with_interval(std::time::Duration::from_millis(20));
        deployment.model.push([
            paced_reply,
            build_call_needing_approval(),
            Reply::from_text("Cleaned."),
            build_call_needing_approval(),
        ]);
        let output =
            with_timeout(build_client_command().args([&caller.base_url, binding]).env("TOKEN", &caller.token).output())
                .await
                .unwrap();
        let [completed_state, cancelled_state] = ["TASK_STATE_COMPLETED", "TASK_STATE_CANCELED"];
        let expected = json!({
            "card": "helper",
            "streamed": [completed_state, "One, two, three."],
            "waiting": "TASK_STATE_INPUT_REQUIRED",
            "approved": [completed_state, "Cleaned."],
            "cancelled": cancelled_state,
            "listed": [cancelled_state, completed_state, completed_state],
        });
        assert_eq!(serde_json::from_str::<Value>(&expect_success(output)).unwrap(), expected, "{binding}");
        assert!(deployment.model.take_requests()[2].get_tool_results()[0].contains("42"), "the approved command ran");
    }
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn python_client() {
    run_client_scenario(|| build_python_command("gateway_client.py")).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn javascript_client() {
    let script = format!("{}/gateway_client.mjs", get_required_env("INTEROP_NODE_DIR"));
    run_client_scenario(|| build_command("node", Some(script.clone()))).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn rust_client() {
    let client_path = format!("{}/debug/gateway-client", get_required_env("INTEROP_RUST_TARGET"));
    run_client_scenario(|| build_command(&client_path, None)).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e interop"]
async fn python_server_as_a_partner() {
    for binding in PROTOCOL_BINDINGS {
        let (mut deployment, (_agent, url)) = (Deployment::new().await, start_python_agent(binding).await);
        let flags =
            partners::configure_connection(&mut deployment, &format!("{url}/.well-known/agent-card.json"), json!({}));
        let gateway = deployment.start_dev(flags).await;
        let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
        deployment.model.push([partners::build_partner_call("What does it cost?")]);
        let task = ann.send_and_wait(build_reply(&ann.send_and_wait(build_message("Ask")).await, "approve")).await;
        assert!(get_answer(&task).starts_with("The partner heard: What does it cost?"), "{binding}: {task}");
        let receipt = deployment.read_run_record(&task).await["receipts"][0].take();
        assert!(
            receipt["outcome"] == "completed" && get_answer(&task).contains(receipt["remoteTask"].as_str().unwrap()),
            "{receipt}"
        );

        deployment.model.push([partners::build_partner_call("forever")]);
        let task = ann.start_task(build_reply(&ann.send_and_wait(build_message("Ask")).await, "approve")).await;
        wait_until(async || {
            deployment.read_run_record(&task).await["receipts"][0]["remoteTask"].is_string().then_some(())
        })
        .await;
        ann.call_method("CancelTask", build_task_params(&task)).await.unwrap();
        assert_eq!(deployment.read_run_record(&task).await["receipts"][0]["outcome"], "cancelled", "{binding}");
    }
}
