//! Finish reasons: a reply succeeds only with a reason that is known to mean normal completion.

use super::*;
use crate::fixture::{ANTHROPIC_BACKEND, CHAT_BACKEND, RESPONSES_BACKEND, assert_contains};

#[tokio::test]
async fn every_known_normal_finish_reason_succeeds() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    for reason in ["stop", "STOP", "end", "end_turn", "eos", "eos_token", "stop_sequence", "COMPLETE", "tool_calls"] {
        let reply = build_chat_reply(&[build_finish_chunk("null"), build_text_chunk("Hi"), build_finish_chunk(reason)]);
        assert_eq!(fixture.run_turn("Work", [reply]).await.get_answer(), "Hi", "{reason}");
    }
}

#[tokio::test]
async fn an_abnormal_finish_reason_fails_the_turn_and_is_reported() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    for (reason, code) in [
        ("content_filter: SAFETY", "model_content_filtered"),
        ("RECITATION", "model_content_filtered"),
        ("sensitive", "model_content_filtered"),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "model_tool_calls_invalid"),
        ("a_future_reason", "model_finish_reason_unknown"),
    ] {
        let call_chunk = build_call_chunk(Some(0), Some("x"), Some("read_file"), READ_FILE_A_ARGUMENTS);
        let usage_chunk = json!({"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 2}});
        let reply = build_chat_reply(&[
            build_text_chunk("Partial"),
            call_chunk,
            build_finish_chunk(reason),
            build_finish_chunk("stop"),
            usage_chunk,
        ]);
        let result = fixture.run_turn("Work", [reply]).await;
        assert_contains(&result.assert_failure(code).message, reason);
        assert_eq!((result.get_tool_calls().len(), &result.get_usage_json()["totalTokens"]), (0, &json!(32)));
    }
}

#[tokio::test]
async fn an_unknown_finish_reason_fails_on_the_other_formats_too() {
    let anthropic_events = [
        json!({"type": "content_block_delta", "delta": {"text": "Partial"}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "a_future_reason"}}),
    ];
    let build_responses_events = |response| {
        let text_event = json!({"type": "response.output_text.delta", "delta": "Partial"});
        [text_event, json!({"type": "response.completed", "response": response})]
    };
    for (backend, events) in [
        (ANTHROPIC_BACKEND, anthropic_events),
        (
            RESPONSES_BACKEND,
            build_responses_events(
                json!({"status": "incomplete", "incomplete_details": {"reason": "a_future_reason"}}),
            ),
        ),
        (RESPONSES_BACKEND, build_responses_events(json!({"status": "a_future_reason"}))),
    ] {
        assert_turn_with_chunkings(backend, &[build_sse_reply(&events)], |result, _| {
            assert_contains(&result.assert_failure("model_finish_reason_unknown").message, "a_future_reason");
        })
        .await;
    }
}
