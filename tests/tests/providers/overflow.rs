//! Context window overflow: each provider's error format must trigger compaction.

use serde_json::{Value, json};
use testkit::model::Reply;
use worker_proxy::TurnRequest;

use crate::fixture::{
    ANTHROPIC_BACKEND, CHAT_BACKEND, ProviderFixture, TurnResult, WIRE_FORMAT_BACKENDS, assert_contains,
    build_read_file_call,
};

/// Runs a turn whose first step reads a file of 15 kB, and whose later requests get `replies`.
async fn run_after_large_result(fixture: &ProviderFixture, replies: impl IntoIterator<Item = Reply>) -> TurnResult {
    std::fs::write(fixture.host.get_workspace_path().join("big.txt"), "a line of text\n".repeat(1000)).unwrap();
    fixture.run_turn("Work", [build_read_file_call("big.txt")].into_iter().chain(replies)).await
}

async fn assert_compacts_and_retries(fixture: &ProviderFixture, overflow_reply: Reply) {
    let result = run_after_large_result(fixture, [overflow_reply, Reply::from_text("Done")]).await;
    assert_eq!((result.get_answer(), &*result.get_text()), ("Done", "Done"));
    assert_eq!(result.count_events("agent.context.compacted"), 1);
    assert_contains(&fixture.model.get_last_request().get_tool_results()[0], "bytes omitted");
}

fn list_overflow_errors() -> [Value; 8] {
    [
        json!({"code": "model_max_prompt_tokens_exceeded", "message": "No."}),
        json!({"type": "exceed_context_size_error", "message": "No.", "n_prompt_tokens": 9000, "n_ctx": 8192}),
        json!({"code": "1261", "message": "No."}),
        json!({"message": "Your request exceeded model token limit: 262144 (requested: 265424)"}),
        json!({"message": "Range of input length should be [1, 129024]"}),
        json!({"message": "Please reduce the length of the messages or completion."}),
        json!({"message": "A new wording: 140,000 tokens where 131,072 fit."}),
        json!({"message": "Provider returned error",
            "metadata": {"raw": r#"{"error":{"code":"context_length_exceeded"}}"#}}),
    ]
}

#[tokio::test]
async fn overflow_errors_are_recognized_by_code_token_counts_or_documented_message() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    for error in list_overflow_errors() {
        let overflow_reply = Reply::from_json(400, &json!({"error": error}));
        assert_compacts_and_retries(&fixture, overflow_reply.clone()).await;
        fixture
            .run_turn("A task that cannot be compacted", [overflow_reply])
            .await
            .assert_failure("model_context_exceeded");
    }
}

#[tokio::test]
async fn an_unrecognized_rejection_of_the_largest_request_triggers_compaction() {
    assert_compacts_and_retries(&ProviderFixture::start(CHAT_BACKEND, &[]).await, Reply::from_error(400, "Too much."))
        .await;
}

#[tokio::test]
async fn a_non_overflow_rejection_fails_the_turn_and_keeps_the_conversation() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let parameter_error_reply = Reply::from_json(400, &json!({"error": {"message": "Bad schema", "param": "tools"}}));
    for error_replies in [vec![parameter_error_reply], vec![Reply::from_error(400, "Bad schema"); 2]] {
        let result = run_after_large_result(&fixture, error_replies).await;
        assert_contains(&result.assert_failure("model_request_rejected").message, "Bad schema");
        fixture.run_turn(TurnRequest::revision("Continue"), [Reply::from_text("Done")]).await.get_answer();
        assert!(!fixture.model.get_last_request().body().to_string().contains("bytes omitted"));
    }
}

#[tokio::test]
async fn a_context_window_finish_reason_triggers_compaction() {
    let anthropic_event = json!({"type": "message_delta", "delta": {"stop_reason": "model_context_window_exceeded"}});
    let build_chat_chunk = |reason| json!({"choices": [{"delta": {"content": "Partial"}, "finish_reason": reason}]});
    for (backend, event) in [
        (ANTHROPIC_BACKEND, anthropic_event),
        (CHAT_BACKEND, build_chat_chunk("model_context_window_exceeded")),
        (CHAT_BACKEND, build_chat_chunk("model_length")),
    ] {
        let fixture = ProviderFixture::start(backend, &[]).await;
        assert_compacts_and_retries(&fixture, Reply::from_raw_bytes(format!("data: {event}\n\n"))).await;
    }
}

#[tokio::test]
async fn truncation_below_the_output_limit_triggers_compaction() {
    let truncated_reply = Reply::from_text("Partial").with_truncation();
    for backend in WIRE_FORMAT_BACKENDS {
        assert_compacts_and_retries(
            &ProviderFixture::start(backend, &[]).await,
            truncated_reply.clone().with_usage(4000, 96),
        )
        .await;
    }
    for flag in ["--max-output-tokens=8000", "--context-window=32768"] {
        let fixture = ProviderFixture::start(CHAT_BACKEND, &[flag]).await;
        assert_compacts_and_retries(&fixture, truncated_reply.clone().with_usage(30_000, 2768)).await;
    }
}

#[tokio::test]
async fn a_continuation_that_adds_no_tokens_triggers_compaction() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let build_truncated_reply = |text| Reply::from_text(text).with_truncation().with_usage(6000, 2192);
    let replies = [build_truncated_reply("One, "), build_truncated_reply("lost"), Reply::from_text("two.")];
    let result = run_after_large_result(&fixture, replies).await;
    assert_eq!((result.get_answer(), result.count_events("agent.context.compacted")), ("One, two.", 1));
}

#[tokio::test]
async fn a_reply_that_reaches_the_output_limit_is_continued_without_compaction() {
    for flags in [&[][..], &["--max-output-tokens=4096"], &["--context-window=100000"]] {
        let fixture = ProviderFixture::start(CHAT_BACKEND, flags).await;
        let replies = [Reply::from_text("One, ").with_truncation().with_usage(5000, 4096), Reply::from_text("two.")];
        let result = run_after_large_result(&fixture, replies).await;
        assert_eq!((result.get_answer(), result.count_events("agent.context.compacted")), ("One, two.", 0));
    }
}
