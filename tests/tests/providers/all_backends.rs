//! Test cases that run on every wire format and on the real Copilot runtime.

use codec::{HistoryEntry, HistoryToolCall};
use serde_json::json;
use testkit::model::{API_KEY, ModelMessage, ModelRequest, Reply};
use testkit::{join_deltas, read_until};
use worker_proxy::{Decision, Event, TurnRequest};

use crate::fixture::{self, ProviderBackend, ProviderFixture, TurnResult, assert_contains, build_read_file_call};

macro_rules! define_backend_tests {
    ($($(#[$attribute:meta])* $name:ident: $backend:expr;)+) => {$(
        mod $name {
            use super::*;
            define_backend_tests!(@cases [$(#[$attribute])*] $backend; streams_text runs_tool_loop reports_denial
                continues_with_revision imports_history cancels_during_reply cancels_during_call reports_provider_error
                continues_after_output_limit);
        }
    )+};
    (@cases $attributes:tt $backend:expr; $($case:ident)+) => {
        $(define_backend_tests!(@case $attributes $backend; $case);)+
    };
    (@case [$(#[$attribute:meta])*] $backend:expr; $case:ident) => {
        #[tokio::test]
        $(#[$attribute])*
        async fn $case() {
            super::$case(ProviderFixture::start($backend, &[]).await).await;
        }
    };
}

define_backend_tests! {
    chat: fixture::CHAT_BACKEND;
    responses: fixture::RESPONSES_BACKEND;
    anthropic: fixture::ANTHROPIC_BACKEND;
    azure_v1: ProviderBackend::AzureV1;
    azure_deployment: ProviderBackend::AzureDeployment;
    #[ignore = "run by tests/e2e copilot"]
    copilot: ProviderBackend::Copilot;
}

async fn streams_text(fixture: ProviderFixture) {
    let reply = Reply::from_deltas(["Gr", "üß ", "\"dich\"\n", "🦀"]).with_usage(120, 7).with_cached_tokens(100);
    fixture.model.push([reply]);
    let agent = fixture.agent.clone().with_prompt_context("Speak German.");
    let result = TurnResult::collect(agent.turn("Greet me").await.unwrap()).await;

    assert_eq!(result.get_answer(), "Grüß \"dich\"\n🦀");
    assert_eq!(join_deltas(&result.events), result.get_answer());
    let usage = &result.get_outcome().usage;
    assert_eq!(
        (usage.input_tokens, usage.cached_input_tokens, usage.output_tokens, usage.total_tokens),
        (120, 100, 7, 127)
    );
    assert!(usage.model_id.is_some() && usage.time_to_first_token_ms.is_some(), "{usage:?}");
    let request = fixture.model.get_last_request();
    assert_contains(&request.get_last_user_text(), "Greet me");
    assert_contains(&request.get_system_prompt(), "Speak German.");
}

async fn runs_tool_loop(fixture: ProviderFixture) {
    let write_call = Reply::from_tool_call("write_file", json!({"path": "c.txt", "content": "gamma"}));
    let replies = [
        Reply::from_text("Looking. ").then(build_read_file_call("a.txt")).then(build_read_file_call("b.txt")),
        write_call,
        Reply::from_text("Done."),
    ];
    let result = fixture.run_turn("Work", replies).await;

    assert_eq!((result.get_answer(), &*result.get_text()), ("Done.", "Looking. Done."));
    assert_eq!(result.get_outcome().usage.total_tokens, 45);
    assert_eq!(result.events[1].event.kind(), "agent.message.delta");
    assert_eq!(result.count_events("tool.result"), 3);
    assert_eq!(std::fs::read_to_string(fixture.host.get_workspace_path().join("c.txt")).unwrap(), "gamma");
    let request = fixture.model.get_last_request();
    assert_each_call_has_a_result(&request);
    assert_contains(&request.get_tool_results()[0], "alpha");
    assert_contains(&request.get_tool_results()[1], "beta");
}

async fn reports_denial(fixture: ProviderFixture) {
    let directory = fixture.host.get_workspace_path().join("kept");
    std::fs::create_dir(&directory).unwrap();
    let mut turn =
        fixture.start_turn("Clean up", [build_destructive_command_call(), Reply::from_text("Left it.")]).await;
    let Event::ApprovalRequired(request) = read_until(&mut turn, "tool.approval_required").await.event else {
        panic!()
    };
    fixture.agent.run().decide(&request.request_id, Decision::Deny).await.unwrap();
    let result = TurnResult::collect(turn).await;

    assert_eq!(result.get_answer(), "Left it.");
    assert_eq!((result.count_events("tool.error"), result.count_events("run.degraded")), (1, 1));
    assert_contains(&fixture.model.get_last_request().get_tool_results()[0], "denied");
    assert!(directory.exists());
}

async fn continues_with_revision(fixture: ProviderFixture) {
    fixture
        .run_turn("First task", [build_read_file_call("a.txt"), Reply::from_text("First answer")])
        .await
        .get_answer();
    assert_eq!(
        fixture.run_turn(TurnRequest::revision("Revise it"), [Reply::from_text("Revised")]).await.get_answer(),
        "Revised"
    );
    let request = fixture.model.get_last_request();
    assert_each_call_has_a_result(&request);
    assert_eq!(request.get_user_texts().len(), 2);
    assert!(request.get_messages().contains(&ModelMessage::Assistant("First answer".into())));

    fixture.run_turn("Another task", [Reply::from_text("Fresh")]).await.get_answer();
    assert_eq!(fixture.model.get_last_request().get_messages().len(), 1);
}

async fn imports_history(fixture: ProviderFixture) {
    let build_tool_call =
        |id: &str| HistoryToolCall { call_id: id.into(), tool_name: "read_file".into(), arguments: "{\"pa".into() };
    let build_tool_result =
        |id: &str, content: &str| HistoryEntry::Tool { call_id: id.into(), content: content.into(), is_error: false };
    let history = vec![
        build_tool_result("stray", "belongs to no call"),
        HistoryEntry::User { text: "The old task".into() },
        HistoryEntry::Assistant {
            text: "The old reply".into(),
            tool_calls: vec![build_tool_call("c:1"), build_tool_call("unanswered")],
        },
        build_tool_result("c:1", "The old result"),
    ];
    let request = TurnRequest::revision("Go on").with_history(history);
    assert_eq!(fixture.run_turn(request, [Reply::from_text("Going")]).await.get_answer(), "Going");

    let request = fixture.model.get_last_request();
    assert_each_call_has_a_result(&request);
    let body = request.body().to_string();
    for expected_text in ["The old task", "The old reply", "The old result", "interrupted", "Go on"] {
        assert_contains(&body, expected_text);
    }
    assert!(!body.contains("belongs to no call"));
}

async fn cancels_during_reply(fixture: ProviderFixture) {
    let mut turn = fixture.start_turn("Talk", [Reply::from_text("Well").then(Reply::wait_for_disconnect())]).await;
    read_until(&mut turn, "agent.message.delta").await;
    turn.cancel().await.unwrap();
    TurnResult::collect(turn).await.assert_failure("turn_cancelled");
    fixture.model.wait_for_disconnects(1).await;

    assert_eq!(fixture.run_turn(TurnRequest::revision("Again"), [Reply::from_text("Yes")]).await.get_answer(), "Yes");
    assert_contains(&fixture.model.get_last_request().get_user_texts()[0], "Talk");
    assert_eq!(fixture.model.request_count(), 2);
}

async fn cancels_during_call(fixture: ProviderFixture) {
    let mut turn = fixture.start_turn("Clean up", [build_destructive_command_call()]).await;
    read_until(&mut turn, "tool.approval_required").await;
    turn.cancel().await.unwrap();
    TurnResult::collect(turn).await.assert_failure("turn_cancelled");

    let result = fixture.run_turn(TurnRequest::revision("Never mind"), [Reply::from_text("Fine")]).await;
    assert_eq!((result.get_answer(), result.get_tool_calls().len()), ("Fine", 0));
    assert_each_call_has_a_result(&fixture.model.get_last_request());
    assert_eq!(fixture.model.request_count(), 2);
}

async fn reports_provider_error(fixture: ProviderFixture) {
    let result = fixture.run_turn("Work", [Reply::from_error(400, &format!("No good, {API_KEY}"))]).await;
    let failure = result.assert_failure("model_request_rejected");
    assert_contains(&failure.message, "No good");
    assert!(!failure.retryable && !failure.message.contains(API_KEY), "{failure}");

    assert_eq!(fixture.run_turn(TurnRequest::revision("Work"), [Reply::from_text("Good")]).await.get_answer(), "Good");
}

async fn continues_after_output_limit(fixture: ProviderFixture) {
    let result =
        fixture.run_turn("Count", [Reply::from_text("One, tw").with_truncation(), Reply::from_text("o.")]).await;
    assert_eq!((result.get_answer(), &*join_deltas(&result.events)), ("One, two.", "One, two."));

    let truncated_call = Reply::from_raw_tool_call("list_directory", "").with_truncation();
    let result = fixture.run_turn("List", [truncated_call, Reply::from_text("Done")]).await;
    assert_eq!((result.get_answer(), result.get_tool_results().len()), ("Done", 0));
}

fn build_destructive_command_call() -> Reply {
    Reply::from_tool_call("run_command", json!({"command": "rm -rf kept"}))
}

/// Every provider requires one result for each call, before the next message.
#[track_caller]
pub fn assert_each_call_has_a_result(request: &ModelRequest) {
    let mut pending_ids = Vec::new();
    for message in request.get_messages() {
        match message {
            ModelMessage::ToolCall { id, name, arguments } => {
                assert!(!id.is_empty() && !name.is_empty() && arguments.is_object() && !pending_ids.contains(&id));
                pending_ids.push(id);
            }
            ModelMessage::ToolResult { id, .. } => assert_eq!(id, pending_ids.remove(0)),
            ModelMessage::User(_) | ModelMessage::Assistant(_) => assert_eq!(pending_ids, [""; 0]),
        }
    }
    assert_eq!(pending_ids, [""; 0]);
}
