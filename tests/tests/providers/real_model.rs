//! A small real model on llama.cpp, through `worker-proxy run`.

use std::process::Stdio;

use codec::{Event, RunEvent};
use testkit::host::build_http_client;
use testkit::{get_binary_path, join_deltas, wait_until};
use tokio::process::Command;

use crate::fixture::{assert_contains, find_unused_port, get_suite_env_variable};

const CHAT_TEMPLATE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/suites/model/chat-template.jinja");

#[tokio::test]
#[ignore = "run by tests/e2e model"]
async fn the_model_reads_a_file_and_answers_from_it_on_every_format() {
    let port = find_unused_port();
    let _server = Command::new(get_suite_env_variable("TURNBRIDGE_LLAMA_SERVER"))
        .args(["--model", &get_suite_env_variable("TURNBRIDGE_MODEL_FILE"), "--chat-template-file", CHAT_TEMPLATE_PATH])
        .args(["--host", "127.0.0.1", "--port", &port.to_string(), "--offline", "--no-ui", "--log-verbosity", "1"])
        .args(["--ctx-size", "4096", "--parallel", "1", "--threads", "1", "--temp", "0", "--predict", "128"])
        .env_clear()
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let url = format!("http://127.0.0.1:{port}");
    let is_healthy =
        async || build_http_client().get(format!("{url}/health")).send().await.is_ok_and(|reply| reply.status() == 200);
    wait_until("llama.cpp has loaded the model", is_healthy).await;

    let cases = [
        (&["--provider", "openai"][..], "elephant"),
        (&["--provider", "openai", "--wire-api", "responses"], "banana"),
        (&["--provider", "anthropic"], "violin"),
    ];
    for (provider_flags, password) in cases {
        let workspace = tempfile::tempdir().unwrap();
        std::fs::write(workspace.path().join("notes.txt"), format!("The password is {password}.")).unwrap();
        let output = Command::new(get_binary_path("worker-proxy"))
            .args(["run", "--json", "--base-url", &url, "--model", "smollm2", "--workspace"])
            .arg(workspace.path())
            .args(provider_flags)
            .arg("Read the file notes.txt")
            .env_clear()
            .env("AGENT_HOST_MAX_STEPS", "3")
            .env("ANTHROPIC_API_KEY", "not-a-real-key")
            .stderr(Stdio::inherit())
            .output();
        let output = output.await.unwrap();
        let lines = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success(), "{provider_flags:?}: {lines}");

        let events: Vec<RunEvent> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let has_read_file_call =
            events.iter().any(|event| matches!(&event.event, Event::ToolCall(call) if call.tool_name == "read_file"));
        let has_cached_tokens =
            events.iter().any(|event| matches!(&event.event, Event::Usage(usage) if usage.cached_input_tokens > 0));
        assert!(has_read_file_call && has_cached_tokens, "{provider_flags:?}: {lines}");
        assert_contains(&join_deltas(&events), password);
    }
}
