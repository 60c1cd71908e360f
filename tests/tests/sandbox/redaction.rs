//! Secrets stay out of events and logs, and the `[REDACTED]` placeholder is not written to files unconfirmed.

use codec::{HistoryEntry, Provider, Secret};
use serde_json::json;
use testkit::collect_turn;
use testkit::model::{API_KEY, Reply};
use worker_proxy::TurnRequest;

use crate::fixture::*;

const DUMMY_API_KEY: &str = "not-needed";

async fn start_agent(flags: &[&str], api_key: &str, headers: &[(&str, &str)]) -> TestAgent {
    TestAgent::start_with(flags, |config| {
        let Provider::Byok(provider) = &mut config.provider else { unreachable!() };
        provider.api_key = Secret::new(api_key);
        provider.headers = headers.iter().map(|&(name, value)| (name.into(), Secret::new(value))).collect();
    })
    .await
}

#[tokio::test]
async fn text_that_the_model_reads_and_writes_back_is_unchanged() {
    for secret in [DUMMY_API_KEY, API_KEY] {
        let agent = start_agent(&["--log", "debug"], secret, &[]).await;
        let line = format!("key = {secret}, mark = [REDACTED]");
        agent.write_file("source", format!("{line}\n"));
        for (tool, arguments) in [
            ("grep_search", json!({"pattern": "key"})),
            ("run_command", json!({"command": "cat source"})),
            ("read_file", json!({"path": "source"})),
        ] {
            assert_contains(agent.call_tool(tool, arguments).await.unwrap(), "key = [REDACTED], mark = [REDACTED]");
            assert_contains(agent.get_model_tool_result(), &line);
        }
        let text = agent.get_model_tool_result();
        let calls = [
            ("write_file", json!({"path": "written", "content": text})),
            ("apply_patch", json!({"patch": format!("*** Add File: patched\n+{text}")})),
            ("run_command", json!({"command": format!("cat >redirected <<'END'\n{text}END")})),
            ("str_replace_editor", json!({"path": "source", "old_str": text, "new_str": text.repeat(2)})),
        ];
        let (events, _) = finish_turn(agent.start_turn(&calls).await).await;
        for (name, count) in [("written", 1), ("patched", 1), ("redirected", 1), ("source", 2)] {
            assert_eq!(agent.read_file(name), format!("{line}\n").repeat(count), "{name}");
        }
        assert!(!format!("{events:?}{}", agent.host.read_log()).contains(secret));
    }
}

#[tokio::test]
async fn a_redaction_placeholder_from_the_worker_is_written_only_after_confirmation() {
    let redacted_prompt = "Keep key = [REDACTED]";
    let history = vec![HistoryEntry::User { text: redacted_prompt.into() }];
    for request in [TurnRequest::new(redacted_prompt), TurnRequest::new("Go on.").with_history(history)] {
        let agent = start_agent(&[], DUMMY_API_KEY, &[]).await;
        agent.write_file("source", DUMMY_API_KEY);
        let write_arguments = json!({"path": "f", "content": "key = [REDACTED]"});
        agent.model.push([Reply::from_tool_call("read_file", json!({"path": "source"}))
            .then(Reply::from_tool_call("write_file", write_arguments.clone()))
            .then(Reply::from_tool_call("run_command", json!({"command": "echo '[REDACTED]' >f"})))]);
        let (_, results) = finish_turn(agent.proxy.turn(request).await.unwrap()).await;
        assert!(!agent.resolve_path("f").exists());
        for result in &results[1..] {
            assert_contains(result.as_ref().unwrap_err(), "repeat this call unchanged");
        }
        agent.call_tool("write_file", write_arguments).await.unwrap();
        assert_eq!(agent.read_file("f"), "key = [REDACTED]");
    }
}

#[tokio::test]
async fn a_revision_that_quotes_the_output_of_another_host_needs_confirmation() {
    let agent = TestAgent::start().await;
    agent.model.push([Reply::from_tool_call("write_file", json!({"path": "f", "content": "[REDACTED]"}))]);
    finish_turn(agent.proxy.turn(TurnRequest::revision("The test expected [REDACTED].")).await.unwrap()).await;
    assert!(!agent.resolve_path("f").exists());
}

#[tokio::test]
async fn a_task_about_the_literal_placeholder_needs_no_confirmation() {
    let agent = TestAgent::start().await;
    agent.model.push([Reply::from_tool_call("write_file", json!({"path": "f", "content": "[REDACTED]"}))]);
    finish_turn(agent.proxy.turn("Write [REDACTED] to f.").await.unwrap()).await;
    assert_eq!(agent.read_file("f"), "[REDACTED]");
}

#[tokio::test]
async fn truncation_leaves_no_part_of_a_secret_in_an_event() {
    let secret = "ABCDEFGHIJKLMNOPQRSTUVWXYZ_";
    let agent = start_agent(&["--max-tool-output", "1024"], secret, &[]).await;
    agent.write_file("f", secret.repeat(100));
    for (tool, arguments) in [
        ("read_file", json!({"path": "f"})),
        ("grep_search", json!({"pattern": "ABC"})),
        ("run_command", json!({"command": "cat f"})),
    ] {
        let result = agent.call_tool(tool, arguments).await.unwrap();
        assert_contains(&result, "[REDACTED]");
        assert!(!result.replace("[REDACTED]", "").contains(char::is_uppercase), "{result}");
    }
}

#[tokio::test]
async fn every_provider_header_is_redacted_whatever_its_name() {
    let credentials = ["jwt-0123456789", "session-0123456789", "first-0123456789"];
    let headers =
        [("X-JWT", credentials[0]), ("X-Session", "Custom session-0123456789"), ("X-Ids", "a=first-0123456789; b=2")];
    let agent = start_agent(&["--log", "debug"], API_KEY, &headers).await;
    agent.model.push([Reply::from_error(400, &format!("rejected {}", credentials.join(" ")))]);
    let (events, outcome) = collect_turn(agent.proxy.turn("Go on.").await.unwrap()).await;
    let output = format!("{events:?}{outcome:?}{}", agent.host.read_log());
    assert!(credentials.iter().all(|credential| !output.contains(credential)), "{output}");
    assert_contains(output, "rejected [REDACTED] [REDACTED] [REDACTED]");
}
