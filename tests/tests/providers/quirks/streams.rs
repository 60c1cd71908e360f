//! Streams that are irregularly framed, empty, padded with unknown events, or interrupted.

use std::time::Duration;

use super::*;
use crate::fixture::{
    ANTHROPIC_BACKEND, CHAT_BACKEND, RESPONSES_BACKEND, WIRE_FORMAT_BACKENDS, assert_contains, build_read_file_call,
};

#[tokio::test]
async fn chunks_without_choices_or_deltas_are_ignored() {
    let chunks = [
        json!({"choices": [], "model": "", "prompt_filter_results": []}),
        json!({"choices": null, "usage": null, "error": null}),
        build_text_chunk("Hi"),
        json!({"choices": [{"content_filter_results": {}, "finish_reason": null}]}),
        build_delta_chunk(json!({"content": [{"type": "text", "text": "!"}], "tool_calls": null})),
        build_finish_chunk("stop"),
    ];
    assert_answers(CHAT_BACKEND, build_chat_reply(&chunks), "Hi!").await;
}

#[tokio::test]
async fn the_last_usage_chunk_is_used_even_after_the_finish_reason() {
    let build_usage_chunk =
        |output| json!({"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": output}});
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[build_chat_reply(&[
            build_text_chunk("Hi"),
            build_usage_chunk(1),
            build_finish_chunk("stop"),
            build_usage_chunk(9),
        ])],
        |result, _| {
            assert_eq!((result.get_outcome().usage.input_tokens, result.get_outcome().usage.output_tokens), (30, 9));
        },
    )
    .await;
}

#[tokio::test]
async fn an_error_event_after_status_200_is_retried() {
    let overloaded_error = json!({"type": "overloaded_error", "message": "Overloaded"});
    let text = json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Perhaps"}});
    let streams = [
        (ANTHROPIC_BACKEND, build_sse_reply(&[text, json!({"type": "error", "error": overloaded_error})])),
        (CHAT_BACKEND, build_sse_reply(&[json!({"error": {"code": 502, "message": "Overloaded"}})])),
        (
            RESPONSES_BACKEND,
            build_sse_reply(&[json!({"type": "response.failed", "response": {"error": overloaded_error}})]),
        ),
    ];
    let cases = streams.map(|(backend, stream)| async move {
        assert_turn_with_chunkings(backend, &[stream, build_done_reply()], |result, _| {
            assert_contains(&result.get_retries()[0].reason, "Overloaded");
            assert_eq!((result.get_answer(), &*result.get_text()), ("Done", "Done"));
        })
        .await;
    });
    futures::future::join_all(cases).await;
}

#[tokio::test]
async fn characters_split_across_reads_are_decoded() {
    let text = "日本語 🦀 ñ".repeat(20);
    for backend in WIRE_FORMAT_BACKENDS {
        assert_answers(backend, Reply::from_text(&text), &text).await;
    }
}

#[tokio::test]
async fn every_sse_framing_variant_is_parsed() {
    let body = format!(
        "\u{feff}data:{}\r\n\r\n: note\rdata: {{\"choices\":\ndata: []}}\n\ndata:{}",
        build_text_chunk("Hi"),
        build_finish_chunk("stop")
    );
    assert_answers(CHAT_BACKEND, Reply::from_raw_bytes(body).with_header("content-type", "application/json"), "Hi")
        .await;
}

#[tokio::test]
async fn the_finish_reason_determines_whether_a_stream_is_complete() {
    assert_answers(CHAT_BACKEND, build_sse_reply(&[build_text_chunk("Hi"), build_finish_chunk("stop")]), "Hi").await;
    assert_answers(
        CHAT_BACKEND,
        build_chat_reply(&[build_text_chunk("Hi"), build_finish_chunk("stop")]).then(Reply::wait_for_disconnect()),
        "Hi",
    )
    .await;
    let unfinished_reply = build_sse_reply(&[build_text_chunk("Hi")]);
    assert_turn_with_chunkings(CHAT_BACKEND, &[unfinished_reply.clone(), unfinished_reply], |result, _| {
        assert!(result.assert_failure("model_stream_dropped").retryable)
    })
    .await;
}

#[tokio::test]
async fn events_of_unknown_types_are_ignored() {
    let build_unknown_events = || {
        Reply::from_raw_bytes(
            "event: keepalive\ndata: {\"type\":\"keepalive\",\"delta\":{}}\n\ndata: ping\n\ndata:\n\n",
        )
    };
    let responses_events =
        [json!({"type": "response.output_text.delta", "delta": "Hi"}), json!({"type": "response.completed"})];
    let anthropic_events =
        [json!({"type": "content_block_delta", "delta": {"text": "Hi"}}), json!({"type": "message_stop"})];
    for (backend, stream) in [
        (CHAT_BACKEND, [build_text_chunk("Hi"), build_finish_chunk("stop")]),
        (RESPONSES_BACKEND, responses_events),
        (ANTHROPIC_BACKEND, anthropic_events),
    ] {
        assert_answers(backend, build_unknown_events().then(build_sse_reply(&stream)), "Hi").await;
    }
}

#[tokio::test]
async fn heartbeats_do_not_reset_the_stall_timeout() {
    let heartbeat = Reply::from_raw_bytes(format!(": alive\n\ndata: {}\n\n", build_text_chunk("")));
    let heartbeats = (0..6000)
        .fold(heartbeat.clone().with_interval(Duration::from_millis(50)), |reply, _| reply.then(heartbeat.clone()));
    let fixture = ProviderFixture::start(CHAT_BACKEND, &["--provider-stall-seconds=1", "--provider-retries=0"]).await;
    for stream in [heartbeats.clone(), heartbeats.with_random_chunking(1)] {
        assert!(fixture.run_turn("Work", [stream]).await.assert_failure("model_stream_stalled").retryable);
    }
}

#[tokio::test]
async fn an_empty_reply_is_requested_again() {
    let (empty_reply, tool_call_reply) = (
        build_chat_reply(&[build_finish_chunk("stop")]),
        Reply::from_text("Looking").then(build_read_file_call("a.txt")),
    );
    assert_turn_with_chunkings(CHAT_BACKEND, &[empty_reply.clone(), build_done_reply()], |result, _| {
        assert_eq!(result.get_answer(), "Done")
    })
    .await;
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[tool_call_reply, empty_reply.clone(), empty_reply.clone()],
        |result, _| assert_eq!(result.get_answer(), ""),
    )
    .await;
    assert_turn_with_chunkings(CHAT_BACKEND, &[empty_reply.clone(), empty_reply], |result, _| {
        _ = result.assert_failure("model_response_invalid")
    })
    .await;
}

/// Builds a reply of `count` events of type `event_type`, 50 ms apart.
fn build_keep_alive_reply(event_type: &str, count: usize) -> Reply {
    let event = build_sse_reply(&[json!({"type": event_type})]);
    (1..count).fold(event.clone().with_interval(Duration::from_millis(50)), |reply, _| reply.then(event.clone()))
}

#[tokio::test]
async fn keep_alive_events_extend_the_stall_timeout_up_to_a_limit() {
    let anthropic_events =
        [json!({"type": "content_block_delta", "delta": {"text": "Hi"}}), json!({"type": "message_stop"})];
    let responses_events =
        [json!({"type": "response.output_text.delta", "delta": "Hi"}), json!({"type": "response.completed"})];
    let cases = [(ANTHROPIC_BACKEND, "ping", anthropic_events), (RESPONSES_BACKEND, "keepalive", responses_events)];
    let cases = cases.map(async |(backend, event_type, answer_events)| {
        let fixture = ProviderFixture::start(backend, &["--provider-stall-seconds=2", "--provider-retries=0"]).await;
        let delayed_reply = build_keep_alive_reply(event_type, 60).then(build_sse_reply(&answer_events));
        assert_eq!(fixture.run_turn("Work", [delayed_reply]).await.get_answer(), "Hi");
        let fixture = ProviderFixture::start(backend, &["--provider-stall-seconds=1", "--provider-retries=0"]).await;
        fixture
            .run_turn("Work", [build_keep_alive_reply(event_type, 6000)])
            .await
            .assert_failure("model_stream_stalled");
    });
    futures::future::join_all(cases).await;
}

#[tokio::test]
async fn usage_that_the_provider_did_not_report_is_unknown() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let reply_without_usage = build_chat_reply(&[build_text_chunk("Hi"), build_finish_chunk("stop")]);
    for (replies, expected_unknown, expected_total) in [
        (vec![reply_without_usage.clone()], json!(true), 0),
        (vec![build_done_reply().with_usage(0, 0)], json!(true), 0),
        (vec![build_read_file_call("a.txt"), reply_without_usage], json!(true), 15),
        (vec![build_done_reply()], Value::Null, 15),
    ] {
        let usage = fixture.run_turn("Work", replies).await.get_usage_json();
        assert_eq!((&usage["tokensUnknown"], &usage["totalTokens"]), (&expected_unknown, &json!(expected_total)));
    }
}

#[tokio::test]
async fn reasoning_tokens_that_only_the_total_includes_count_as_output() {
    let usage = json!({"usage": {"prompt_tokens": 30, "completion_tokens": 2, "total_tokens": 100}});
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[build_chat_reply(&[build_text_chunk("Hi"), build_finish_chunk("stop"), usage])],
        |result, _| {
            assert_eq!(result.get_outcome().usage.output_tokens, 70);
        },
    )
    .await;
}
