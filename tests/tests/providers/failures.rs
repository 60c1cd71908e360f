//! Provider failures: retries of transient errors, and the codes and messages of permanent errors.

use serde_json::json;
use testkit::join_deltas;
use testkit::model::{API_KEY, Reply, ScriptedModel};
use worker_proxy::TurnRequest;

use crate::fixture::{
    ANTHROPIC_BACKEND, CHAT_BACKEND, ProviderFixture, WIRE_FORMAT_BACKENDS, assert_contains, build_read_file_call,
};

fn build_busy_reply(status: u16) -> Reply {
    Reply::from_error(status, "Busy").with_header("retry-after-ms", "7")
}

#[tokio::test]
async fn transient_errors_are_retried_with_an_event_and_without_repeating_tool_calls() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let result = fixture
        .run_turn(
            "Work",
            [
                build_busy_reply(429),
                build_read_file_call("a.txt"),
                build_busy_reply(500),
                build_busy_reply(529),
                Reply::from_text("Done"),
            ],
        )
        .await;
    assert_eq!((result.get_answer(), result.get_tool_calls().len()), ("Done", 1));
    let retries: Vec<_> = result.get_retries().iter().map(|retry| (retry.attempt, retry.delay_ms)).collect();
    assert_eq!(retries, [(1, 7), (1, 7), (2, 7)]);
    let requests = fixture.model.get_requests();
    assert_eq!(requests[2].bytes, requests[4].bytes);
}

#[tokio::test]
async fn exhausted_retries_give_a_retryable_failure() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &["--provider-retries=2"]).await;
    assert!(
        fixture
            .run_turn("Work", vec![build_busy_reply(503); 3])
            .await
            .assert_failure("model_provider_unavailable")
            .retryable
    );
    let result =
        fixture.run_turn("Work", [Reply::from_error(429, "Slow down").with_header("retry-after", "3600")]).await;
    assert_contains(&result.assert_failure("model_rate_limited").message, "3600 s");
    assert_eq!(fixture.model.request_count(), 4);
}

#[tokio::test]
async fn a_dropped_stream_duplicates_no_text_and_its_tool_calls_do_not_run() {
    let cases = WIRE_FORMAT_BACKENDS.map(async |backend| {
        let fixture = ProviderFixture::start(backend, &[]).await;
        let disconnecting_reply =
            Reply::from_deltas(["One ", "tw"]).then(build_read_file_call("a.txt")).then(Reply::abort_connection());
        let result =
            fixture.run_turn("Count", [disconnecting_reply, Reply::from_deltas(["On", "e two", " three"])]).await;
        assert_eq!((result.get_answer(), &*join_deltas(&result.events)), ("One two three", "One two three"));
        assert_eq!((result.get_retries().len(), result.get_tool_calls().len()), (1, 0));
    });
    futures::future::join_all(cases).await;
}

#[tokio::test]
async fn a_retry_with_different_text_discards_the_old_text() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    for (retry_deltas, expected) in [(["One ", "more"], "One more"), (["On", "e"], "One")] {
        let first_attempt_reply = Reply::from_text(format!("One {API_KEY} é.")).then(Reply::abort_connection());
        let result = fixture
            .run_turn(
                "Count",
                [
                    Reply::from_text("Kept. ").then(build_read_file_call("a.txt")),
                    first_attempt_reply,
                    Reply::from_deltas(retry_deltas),
                ],
            )
            .await;
        assert_eq!((result.get_answer(), result.get_text()), (expected, format!("Kept. {expected}")));
    }
}

#[tokio::test]
async fn each_permanent_failure_has_an_error_code_and_a_hint() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let build_error_reply =
        |status, code| Reply::from_json(status, &json!({"error": {"code": code, "message": format!("Key {API_KEY}")}}));
    let content_filter_reply =
        Reply::from_raw_bytes("data: {\"choices\":[{\"finish_reason\":\"content_filter\"}]}\n\n");
    let error_event_reply = Reply::from_raw_bytes(
        "data: {\"choices\":[{\"delta\":{\"content\":\"Half\"}}]}\n\n\
         event: error\ndata: {\"message\":\"Invalid request\"}\n\ndata: [DONE]\n\n",
    );
    let too_many_tools_message =
        "Invalid 'tools': array too long. Expected an array with maximum length 128, but got 130.";
    for (reply, code, expected_hint) in [
        (Reply::from_error(400, too_many_tools_message), "model_too_many_tools", "list fewer"),
        (build_error_reply(401, "invalid_api_key"), "model_auth_rejected", "Check that the key"),
        (build_error_reply(404, "model_not_found"), "model_not_found", "\"scripted\""),
        (build_error_reply(429, "insufficient_quota"), "model_quota_exhausted", "billing"),
        (build_error_reply(400, "context_length_exceeded"), "model_context_exceeded", "Shorten"),
        (build_error_reply(200, "invalid_api_key"), "model_auth_rejected", "Check that the key"),
        (error_event_reply, "model_request_rejected", "Invalid request"),
        (Reply::from_json(200, &json!({"error": null, "output": []})), "model_endpoint_not_found", "sent a document"),
        (content_filter_reply, "model_content_filtered", "Reword"),
        (Reply::from_error(404, "Not Found"), "model_endpoint_not_found", "/v1/chat/completions"),
        (
            Reply::from_raw_bytes("<!doctype html>\u{1b}[2J<title>Sign in</title>"),
            "model_endpoint_not_found",
            "base URL",
        ),
    ] {
        let result = fixture.run_turn(TurnRequest::revision("Work"), [reply]).await;
        let failure = result.assert_failure(code);
        assert_contains(&failure.message, expected_hint);
        assert!(!failure.retryable && !failure.message.contains(API_KEY) && !failure.message.contains('\u{1b}'));
    }
    assert!(!fixture.host.read_log().contains(API_KEY));
    fixture.run_turn(TurnRequest::revision("Last"), [Reply::from_text("Done")]).await.get_answer();
    assert_eq!(fixture.model.get_last_request().get_user_texts(), ["Last"]);
}

#[tokio::test]
async fn the_tokens_of_a_failed_reply_are_counted() {
    let fixture = ProviderFixture::start(ANTHROPIC_BACKEND, &[]).await;
    for (reason, code) in
        [("refusal", "model_content_filtered"), ("model_context_window_exceeded", "model_context_exceeded")]
    {
        let usage = json!({"input_tokens": 70, "output_tokens": 5});
        let final_event = json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage});
        let result = fixture.run_turn("Work", [Reply::from_raw_bytes(format!("data: {final_event}\n\n"))]).await;
        result.assert_failure(code);
        assert_eq!(result.get_usage_json()["totalTokens"], 75);
    }
}

#[tokio::test]
async fn an_unreachable_provider_error_includes_the_url_without_its_query() {
    // The socket reserves the port but does not listen, so connections are refused.
    let bound_socket = tokio::net::TcpSocket::new_v4().unwrap();
    bound_socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}/v1", bound_socket.local_addr().unwrap());
    let url_with_key = format!("{url}?key=in-the-query").parse().unwrap();
    let fixture = ProviderFixture::start_with_provider(ScriptedModel::start([]).await, CHAT_BACKEND, &[], |provider| {
        provider.base_url = url_with_key
    })
    .await;
    let result = fixture.run_turn("Work", []).await;
    let failure = result.assert_failure("model_provider_unreachable");
    assert_contains(&failure.message, &url);
    assert!(failure.retryable && !failure.message.contains("in-the-query"));
}

#[tokio::test]
async fn a_reply_with_too_many_calls_is_rejected() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let tool_calls_reply = (0..1100).fold(build_read_file_call("a.txt"), |tool_calls_reply, _| {
        tool_calls_reply.then(build_read_file_call("a.txt"))
    });
    let result = fixture.run_turn("Work", [tool_calls_reply]).await;
    result.assert_failure("model_output_limit");
    assert_eq!(result.get_tool_calls().len(), 0);
}

#[tokio::test]
async fn a_secret_split_across_a_retry_is_redacted() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let disconnecting_reply = Reply::from_text(format!("Key {}", &API_KEY[..12])).then(Reply::abort_connection());
    let result = fixture.run_turn("Tell", [disconnecting_reply, Reply::from_text(format!("Key {API_KEY}."))]).await;
    assert_eq!(join_deltas(&result.events), "Key [REDACTED].");
}

#[tokio::test]
async fn a_retry_delay_in_the_error_body_is_honoured() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let build_quota_error_reply = |delay| {
        let details = json!([{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]);
        let message = "You exceeded your current quota, please check your plan and billing details.";
        Reply::from_json(429, &json!([{"error": {"code": 429, "message": message, "details": details}}]))
    };
    let result = fixture.run_turn("Work", [build_quota_error_reply("0.125s"), Reply::from_text("Done")]).await;
    assert_eq!((result.get_answer(), result.get_retries()[0].delay_ms), ("Done", 125));
    let result = fixture.run_turn("Work", [build_quota_error_reply("3600s")]).await;
    assert_contains(&result.assert_failure("model_rate_limited").message, "3600 s");
}

#[tokio::test]
async fn the_upstream_error_that_a_router_wraps_is_reported() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let upstream_error = json!({"error": {"message": format!("The schema is invalid, {API_KEY}")}});
    for raw_error in [json!(upstream_error.to_string()), upstream_error, json!("The schema is invalid")] {
        let error =
            json!({"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw_error}}});
        for reply in
            [Reply::from_json(400, &error), Reply::from_raw_bytes(format!("data: {}\n\n", json!({"choices": [error]})))]
        {
            let result = fixture.run_turn("Work", [reply]).await;
            let message = &result.assert_failure("model_request_rejected").message;
            assert_contains(message, "The schema is invalid");
            assert!(!message.contains(API_KEY), "{message}");
        }
    }
}

#[tokio::test]
async fn a_model_without_tool_calling_has_its_own_code() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    for (status, message) in [
        (400, "registry.ollama.ai/library/gemma3:4b does not support tools"),
        (404, "No endpoints found that support tool use."),
        (400, "`tool calling` is not supported with this model"),
        (400, "Tool calling is unsupported for this model"),
        (400, "Function calling is not enabled for models/gemma-3-27b-it"),
        (400, "\"auto\" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set"),
        (500, "tools param requires --jinja flag"),
    ] {
        let result = fixture.run_turn("Work", [Reply::from_error(status, message)]).await;
        assert_contains(&result.assert_failure("model_tools_unsupported").message, message);
    }
}
