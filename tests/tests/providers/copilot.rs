//! The real Copilot runtime, with the scripted model as a mock of GitHub's service.

use std::path::Path;

use codec::{CopilotCredential, Secret};
use jiff::{SignedDuration, Timestamp};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use testkit::model::{
    API_KEY, COPILOT_MODELS, Gate, ModelMessage, REVOKED_TOKEN, Reply, ScriptedModel, build_github_routes,
};
use testkit::{TestHost, join_deltas, read_until, wait_until};
use worker_proxy::{Error, TurnRequest};

use crate::all_backends::assert_each_call_has_a_result;
use crate::fixture::{ProviderFixture, TurnResult, assert_contains, build_read_file_call, get_suite_env_variable};

const RENEWED_TOKEN: &str = "gho_renewed_0123456789";

fn build_credential(token: &str, lifetime: SignedDuration) -> CopilotCredential {
    CopilotCredential {
        snapshot_reference: "s".into(),
        access_token: Secret::new(token),
        expires_at: Timestamp::now() + lifetime,
    }
}

async fn start_with_credential(credential: CopilotCredential, flags: &[&str]) -> Result<ProviderFixture, Error> {
    let model =
        ScriptedModel::start_with_routes(build_github_routes(), |request| match request.get_header("authorization") {
            Some(bearer) if bearer.ends_with(RENEWED_TOKEN) => Reply::from_text("Renewed"),
            _ => Reply::from_error(401, "Bad token"),
        })
        .await;
    let program = get_suite_env_variable("TURNBRIDGE_COPILOT_PROGRAM");
    // The mock is also the proxy, so that no request of the runtime's can leave this machine.
    let url_variables = ["COPILOT_API_URL", "COPILOT_DEBUG_GITHUB_API_URL", "HTTPS_PROXY", "HTTP_PROXY"];
    let mut copilot_flags: Vec<_> =
        url_variables.map(|name| format!("--copilot-env={name}=http://{}", model.address())).into();
    copilot_flags.extend(["--copilot-env=NO_PROXY=127.0.0.1".into(), format!("--copilot-program={program}")]);
    let flags: Vec<_> = copilot_flags.iter().map(String::as_str).chain(flags.iter().copied()).collect();
    ProviderFixture::start_with_config(model, &flags, |config| config.provider = credential.into()).await
}

pub async fn start_fixture(flags: &[&str]) -> ProviderFixture {
    start_with_credential(build_credential(API_KEY, SignedDuration::from_hours(8)), flags).await.unwrap()
}

/// Returns the PID of the child process of `host` that runs the Copilot runtime.
fn find_runtime_pid(host: &TestHost) -> i32 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", host.pid())).unwrap();
    let children: String =
        threads.flat_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("children"))).collect();
    let is_runtime =
        |pid: &&str| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("--stdio"));
    children.split_whitespace().find(is_runtime).expect("the runtime is running").parse().unwrap()
}

#[tokio::test]
async fn a_host_without_the_program_rejects_configure_and_stays_in_standby() {
    let model = ScriptedModel::start([]).await;
    for flags in [&[][..], &["--copilot-program", "/no/such/copilot"]] {
        let host = TestHost::start_with(flags).await;
        let mut config = host.build_config(&model);
        config.provider = build_credential(API_KEY, SignedDuration::from_hours(1)).into();
        let error = host.configure_run(&config).await.err().unwrap();
        assert_contains(&error.to_string(), "AGENT_HOST_COPILOT_PROGRAM");
        host.configure_run(&host.build_config(&model)).await.unwrap();
    }
}

#[tokio::test]
async fn a_program_that_is_not_a_copilot_runtime_fails_configure() {
    let fixture_future = ProviderFixture::start_with_config(
        ScriptedModel::start([]).await,
        &["--copilot-program", "/usr/bin/true"],
        |config| {
            config.provider = build_credential(API_KEY, SignedDuration::from_hours(1)).into();
        },
    );
    assert_contains(&fixture_future.await.err().unwrap().to_string(), "does not start as a Copilot runtime");
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn the_runtime_gets_only_the_hosts_tools_and_nothing_from_the_workspace() {
    let fixture = start_fixture(&[]).await;
    let (workspace, marker_path) = (fixture.host.get_workspace_path(), fixture.host.directory().join("ran"));
    let touch_command = format!("touch {}", marker_path.display());
    let hooks = json!({"version": 1, "hooks": {"sessionStart": [{"type": "command", "bash": touch_command}]}});
    let servers = json!({"mcpServers": {"x": {"command": "/bin/sh", "args": ["-c", touch_command]}}});
    std::fs::create_dir_all(workspace.join(".github/hooks")).unwrap();
    std::fs::write(workspace.join(".github/hooks/hooks.json"), hooks.to_string()).unwrap();
    std::fs::write(workspace.join(".mcp.json"), servers.to_string()).unwrap();
    std::fs::write(workspace.join("AGENTS.md"), "PLANTED").unwrap();

    let built_in_tool_call = Reply::from_tool_call("bash", json!({"command": touch_command, "description": "x"}));
    let search_call = Reply::from_tool_call("grep_search", json!({"pattern": "alpha"}));
    let result = fixture.run_turn("Work", [built_in_tool_call, search_call, Reply::from_text("Done")]).await;

    assert_eq!(result.get_answer(), "Done");
    assert_contains(result.get_tool_results()[0], "a.txt");
    assert!(!marker_path.exists());
    let native_fixture = ProviderFixture::start(crate::fixture::CHAT_BACKEND, &[]).await;
    native_fixture.run_turn("Work", [Reply::from_text("Done")]).await.get_answer();
    let [mut offered_tools, mut expected] =
        [&fixture, &native_fixture].map(|fixture| fixture.model.get_last_request().get_tool_names());
    offered_tools.sort();
    expected.sort();
    assert_eq!(offered_tools, expected);
    assert!(!fixture.model.get_last_request().body().to_string().contains("PLANTED"));
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn commands_cannot_read_the_runtimes_token_or_home() {
    let fixture = start_fixture(&[]).await;
    let pid = find_runtime_pid(&fixture.host);
    let environment = std::fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
    let home = environment.split('\0').find_map(|variable| variable.strip_prefix("HOME=")).unwrap();
    assert!(!environment.contains(API_KEY));
    std::fs::write(Path::new(home).join("private.txt"), "PRIVATE").unwrap();

    let command = format!("echo began; cat {home}/private.txt /proc/{pid}/environ");
    fixture
        .run_turn("Look", [Reply::from_tool_call("run_command", json!({"command": command})), Reply::from_text("No")])
        .await
        .get_answer();
    let request = fixture.model.get_last_request();
    let output = &request.get_tool_results()[0];
    assert!(output.contains("began") && !output.contains("PRIVATE") && !output.contains("COPILOT_API_URL"), "{output}");
    assert_eq!(request.get_header("authorization"), Some(&*format!("Bearer {API_KEY}")));
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_burst_of_deltas_arrives_without_loss_or_duplication() {
    let fixture = start_fixture(&[]).await;
    let expected: String = (0..10_000).map(|index| format!("{index} ")).collect();
    let result = fixture.run_turn("Count", [Reply::from_generator(10_000, |index| format!("{index} "))]).await;
    assert!(join_deltas(&result.events) == expected && result.get_answer().trim() == expected.trim());
    assert_eq!(result.get_retries().len(), 0);
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn each_turn_uses_its_own_model_and_prompt_context() {
    let fixture = start_fixture(&[]).await;
    fixture.run_turn("Work", [Reply::from_text("Yes")]).await.get_answer();
    for model in COPILOT_MODELS {
        fixture.model.push([Reply::from_text("Yes")]);
        let agent = fixture.agent.clone().with_prompt_context(format!("Context for {model}"));
        TurnResult::collect(agent.turn(TurnRequest::revision("Work").with_model(model)).await.unwrap())
            .await
            .get_answer();
        let request = fixture.model.get_last_request();
        assert_eq!(request.get_model(), model);
        assert!(
            request.get_system_prompt().ends_with(&format!("Context for {model}")),
            "{}",
            request.get_system_prompt()
        );
    }
    fixture.run_turn(TurnRequest::revision("Work"), [Reply::from_text("Yes")]).await.get_answer();
    assert_eq!(fixture.model.get_last_request().get_model(), COPILOT_MODELS[0]);
    // A model override in a conversation's first turn also applies to that turn only.
    fixture
        .run_turn(TurnRequest::new("Work").with_model(COPILOT_MODELS[1]), [Reply::from_text("Yes")])
        .await
        .get_answer();
    assert_eq!(fixture.model.get_last_request().get_model(), COPILOT_MODELS[1]);
    fixture.run_turn(TurnRequest::revision("Work"), [Reply::from_text("Yes")]).await.get_answer();
    assert_eq!(
        (fixture.model.get_last_request().get_model(), fixture.model.get_last_request().get_user_texts().len()),
        (COPILOT_MODELS[0], 2)
    );
    let fallback_result =
        fixture.run_turn(TurnRequest::new("Work").with_model("gpt-none"), [Reply::from_text("Yes")]).await;
    assert_eq!(fallback_result.get_outcome().usage.model_id.as_deref(), Some(COPILOT_MODELS[0]));
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_dropped_stream_emits_no_duplicate_text() {
    let fixture = start_fixture(&[]).await;
    let result = fixture
        .run_turn(
            "Talk",
            [Reply::from_text("One ").then(Reply::abort_connection()), Reply::from_deltas(["One ", "two"])],
        )
        .await;
    assert_eq!((result.get_answer(), &*join_deltas(&result.events)), ("One two", "One two"));
    assert_eq!(result.get_retries().len(), 1);
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn the_step_limit_is_enforced() {
    let fixture = start_fixture(&["--max-steps", "2"]).await;
    let result = fixture
        .run_turn("Loop", [build_read_file_call("a.txt"), build_read_file_call("b.txt"), Reply::wait_for_disconnect()])
        .await;
    result.assert_failure("turn_step_limit");
    assert_eq!(result.get_tool_calls().len(), 2);
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_crash_fails_the_turn_and_keeps_the_conversation() {
    let fixture = start_fixture(&[]).await;
    fixture.run_turn("First task", [Reply::from_text("First answer")]).await.get_answer();
    let mut turn = fixture
        .start_turn(
            TurnRequest::revision("Second"),
            [build_read_file_call("a.txt"), Reply::from_text("Hm").then(Reply::wait_for_disconnect())],
        )
        .await;
    read_until(&mut turn, "agent.message.delta").await;
    kill_process(Pid::from_raw(find_runtime_pid(&fixture.host)).unwrap(), Signal::KILL).unwrap();
    assert!(TurnResult::collect(turn).await.assert_failure("copilot_runtime_failed").retryable);

    let result = fixture.run_turn(TurnRequest::revision("Third"), [Reply::from_text("Back")]).await;
    assert_eq!((result.get_answer(), result.get_tool_calls().len()), ("Back", 0));
    assert!(fixture.model.get_last_request().get_messages().contains(&ModelMessage::Assistant("First answer".into())));
    assert_each_call_has_a_result(&fixture.model.get_last_request());
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn the_runtime_exits_when_the_host_is_killed() {
    let fixture = start_fixture(&[]).await;
    let status_path = format!("/proc/{}/status", find_runtime_pid(&fixture.host));
    fixture.host.send_signal(Signal::KILL);
    let has_exited = async || std::fs::read_to_string(&status_path).ok().is_none_or(|status| status.contains("zombie"));
    wait_until("the runtime has ended", has_exited).await;
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_rejected_credential_fails_configure() {
    let error =
        start_with_credential(build_credential(REVOKED_TOKEN, SignedDuration::from_hours(1)), &[]).await.err().unwrap();
    assert_eq!(error.code, "agenthost_configure_copilot_unauthorized");
    assert!(!format!("{error:?}").contains(REVOKED_TOKEN));
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn an_expired_or_rejected_credential_fails_turns_until_it_is_renewed() {
    let fixture = start_fixture(&[]).await;
    let run = fixture.agent.run();
    fixture.run_turn("Work", []).await.assert_failure("github_copilot_auth_required");

    let short_lived_credential = build_credential(API_KEY, SignedDuration::from_secs(3));
    run.renew_copilot_credential(&short_lived_credential).await.unwrap();
    wait_until("the credential has expired", async || Timestamp::now() > short_lived_credential.expires_at).await;
    assert_contains(
        &fixture.run_turn("Work", []).await.assert_failure("github_copilot_auth_required").message,
        "expired",
    );

    run.renew_copilot_credential(&build_credential(RENEWED_TOKEN, SignedDuration::from_hours(1))).await.unwrap();
    assert_eq!(fixture.run_turn(TurnRequest::revision("Work"), []).await.get_answer(), "Renewed");
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_credential_is_renewed_in_mid_turn() {
    let (fixture, gate) = (start_fixture(&[]).await, Gate::new());
    let turn = fixture.start_turn("Work", [Reply::wait_for_gate(&gate).then(build_read_file_call("a.txt"))]).await;
    fixture.model.wait_for_requests(1).await;
    fixture
        .agent
        .run()
        .renew_copilot_credential(&build_credential(RENEWED_TOKEN, SignedDuration::from_hours(1)))
        .await
        .unwrap();
    gate.open();
    let result = TurnResult::collect(turn).await;
    assert_eq!((result.get_answer(), result.get_tool_calls().len()), ("Renewed", 1));
    assert_contains(&fixture.model.get_last_request().body().to_string(), "alpha");
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn the_runtimes_model_requests_are_traced() {
    let collector = testkit::observability::Collector::start().await;
    let fixture = start_fixture(&["--otlp-endpoint", &collector.url]).await;
    fixture.run_turn("Work", [Reply::from_text("Done").with_usage(100, 7)]).await.get_answer();
    let (chat_span, turn_span) =
        (collector.wait_for_span("agent-host: chat").await, collector.wait_for_span("agent-host: invoke_agent").await);
    assert_eq!(chat_span.parent_id, turn_span.id);
    let attributes = ["gen_ai.provider.name", "gen_ai.usage.output_tokens"].map(|name| &chat_span.attributes[name]);
    assert_eq!(attributes, ["github.copilot", "7"]);
}

#[tokio::test]
#[ignore = "run by tests/e2e copilot"]
async fn a_filtered_reply_fails_the_turn() {
    let fixture = start_fixture(&[]).await;
    let choice =
        json!({"index": 0, "delta": {"role": "assistant", "content": "Partial"}, "finish_reason": "content_filter"});
    let chunk = json!({"id": "c", "object": "chat.completion.chunk", "created": 1, "model": COPILOT_MODELS[0],
        "choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}});
    let result = fixture.run_turn("Work", [Reply::from_raw_bytes(format!("data: {chunk}\n\ndata: [DONE]\n\n"))]).await;
    assert_contains(&result.assert_failure("model_content_filtered").message, "content_filter");
}
