//! Turns that exceed a limit or the model's context window.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;
use testkit::model::{ModelRequest, Reply, ScriptedModel};
use worker_proxy::TurnRequest;

use crate::all_backends::assert_each_call_has_a_result;
use crate::fixture::{
    CHAT_BACKEND, ProviderBackend, ProviderFixture, TurnResult, WIRE_FORMAT_BACKENDS, assert_contains,
    build_read_file_call,
};

const TASK_PROMPT: &str = "The task, word for word";
const CONTEXT_WINDOW_BYTES: usize = 40_000;

fn is_summary_request(request: &ModelRequest) -> bool {
    request.get_tool_names().is_empty()
}

/// Runs a turn on a model with a small context window. It sends `tool_call` `tool_call_count` times, then answers.
async fn run_with_small_context_window(
    backend: ProviderBackend,
    flags: &[&str],
    tool_call_count: usize,
    tool_call: Reply,
) -> (ProviderFixture, TurnResult) {
    let step_count = AtomicUsize::new(0);
    let model = ScriptedModel::start_with_script(move |request| {
        let reply = if request.bytes.len() > CONTEXT_WINDOW_BYTES {
            return Reply::from_error(400, "This model's maximum context length is 10000 tokens.");
        } else if is_summary_request(request) {
            Reply::from_text("NOTES")
        } else if step_count.fetch_add(1, Relaxed) < tool_call_count {
            tool_call.clone()
        } else {
            Reply::from_text("Done")
        };
        reply.with_usage(request.bytes.len() as u64 / 4, 5)
    });
    let fixture = ProviderFixture::start_with_provider(model.await, backend, flags, |_| {}).await;
    std::fs::write(fixture.host.get_workspace_path().join("big.txt"), "a line of text\n".repeat(400)).unwrap();
    std::fs::write(fixture.host.get_workspace_path().join("huge.txt"), format!("{}\n", "x".repeat(99)).repeat(1000))
        .unwrap();
    let result = fixture.run_turn(TASK_PROMPT, []).await;

    assert_eq!(
        (result.get_answer(), &*result.get_text(), result.get_tool_calls().len()),
        ("Done", "Done", tool_call_count)
    );
    assert!(result.count_events("agent.context.compacted") > 0);
    for request in fixture.model.get_requests().iter().filter(|request| !is_summary_request(request)) {
        assert_each_call_has_a_result(request);
        assert_eq!(request.get_last_user_text(), TASK_PROMPT);
    }
    (fixture, result)
}

fn build_large_write_call() -> Reply {
    Reply::from_tool_call("write_file", json!({"path": "c.txt", "content": "x".repeat(3000)}))
}

#[tokio::test]
async fn old_tool_results_are_truncated_first_without_a_summary_request() {
    let (fixture, _) = run_with_small_context_window(CHAT_BACKEND, &[], 8, build_read_file_call("big.txt")).await;
    assert!(!fixture.model.get_requests().iter().any(is_summary_request));
    assert_contains(&fixture.model.get_last_request().get_tool_results()[0], "bytes omitted");
}

#[tokio::test]
async fn one_result_larger_than_the_window_is_truncated() {
    run_with_small_context_window(CHAT_BACKEND, &[], 1, build_read_file_call("huge.txt")).await;
}

#[tokio::test]
async fn a_long_turn_is_summarised_when_the_window_overflows() {
    for backend in WIRE_FORMAT_BACKENDS {
        let (fixture, _) = run_with_small_context_window(backend, &[], 30, build_large_write_call()).await;
        assert_contains(&fixture.model.get_last_request().body().to_string(), "NOTES");
        let summary_requests: Vec<_> = fixture.model.get_requests().into_iter().filter(is_summary_request).collect();
        assert_contains(&summary_requests[1].get_last_user_text(), "NOTES");
    }
}

#[tokio::test]
async fn a_configured_context_window_never_overflows() {
    let (fixture, _) =
        run_with_small_context_window(CHAT_BACKEND, &["--context-window=10000"], 30, build_large_write_call()).await;
    assert!(fixture.model.get_requests().iter().all(|request| request.bytes.len() <= CONTEXT_WINDOW_BYTES));
}

#[tokio::test]
async fn a_task_larger_than_the_window_fails_and_leaves_the_conversation_unchanged() {
    let model = ScriptedModel::start_with_script(|request| match request.bytes.len() > CONTEXT_WINDOW_BYTES {
        true => Reply::from_error(400, "prompt is too long"),
        false => Reply::from_text("Done"),
    });
    let fixture = ProviderFixture::start_with_provider(model.await, CHAT_BACKEND, &[], |_| {}).await;
    fixture.run_turn("First", [Reply::from_text("long ".repeat(4000))]).await.get_answer();
    fixture
        .run_turn(TurnRequest::revision("x".repeat(CONTEXT_WINDOW_BYTES)), [])
        .await
        .assert_failure("model_context_exceeded");
    fixture.run_turn(TurnRequest::revision("Third"), []).await.get_answer();
    assert_eq!(fixture.model.get_last_request().get_user_texts(), ["First", "Third"]);
}

#[tokio::test]
async fn the_step_limit_ends_a_loop_that_a_revision_can_continue() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &["--max-steps=3"]).await;
    assert_contains(
        &fixture
            .run_turn("Loop", vec![build_read_file_call("a.txt"); 3])
            .await
            .assert_failure("turn_step_limit")
            .message,
        "AGENT_HOST_MAX_STEPS",
    );
    assert_eq!(fixture.run_turn(TurnRequest::revision("Go on"), [Reply::from_text("Done")]).await.get_answer(), "Done");
    assert_each_call_has_a_result(&fixture.model.get_last_request());
}

#[tokio::test]
async fn the_token_limit_excludes_cached_input() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &["--max-turn-tokens=1000"]).await;
    let replies = [
        build_read_file_call("a.txt").with_usage(5000, 10).with_cached_tokens(4900),
        build_read_file_call("a.txt").with_usage(900, 10),
    ];
    fixture.run_turn("Loop", replies).await.assert_failure("turn_token_limit");
    assert_eq!(fixture.model.request_count(), 2);
}

#[tokio::test]
async fn an_answer_that_the_output_limit_truncated_is_continued() {
    for backend in WIRE_FORMAT_BACKENDS {
        let fixture = ProviderFixture::start(backend, &[]).await;
        let truncated_reply = Reply::from_text("One, tw").with_truncation();
        assert_eq!(
            fixture.run_turn("Count", [truncated_reply.clone(), Reply::from_text("o.")]).await.get_answer(),
            "One, two."
        );
        fixture.run_turn("Count", vec![truncated_reply; 4]).await.assert_failure("model_output_limit");
    }
}

#[tokio::test]
async fn compaction_keeps_an_answer_that_is_being_continued() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let (truncated_reply, overflow_reply) =
        (Reply::from_text("One, tw").with_truncation(), Reply::from_error(400, "prompt is too long"));
    let result = fixture
        .run_turn(
            "Count",
            [
                build_large_write_call(),
                truncated_reply,
                overflow_reply,
                Reply::from_text("NOTES"),
                Reply::from_text("o."),
            ],
        )
        .await;
    assert_eq!((result.get_answer(), result.count_events("agent.context.compacted")), ("One, two.", 1));
    assert_contains(&fixture.model.get_last_request().body().to_string(), "One, tw");
}
