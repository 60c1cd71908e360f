//! Reasoning and signatures, which must be sent back unchanged.

use super::*;
use crate::fixture::{ANTHROPIC_BACKEND, CHAT_BACKEND, RESPONSES_BACKEND, assert_contains};

#[tokio::test]
async fn a_signed_call_with_finish_reason_stop_runs_and_keeps_its_signature() {
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let function = json!({"name": "read_file", "arguments": READ_FILE_A_ARGUMENTS});
    let call = json!({"id": "x", "extra_content": signature, "function": function});
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[
            build_chat_reply(&[build_delta_chunk(json!({"tool_calls": [call]})), build_finish_chunk("stop")]),
            build_done_reply(),
        ],
        |result, request| {
            assert_contains(result.get_tool_results()[0], "alpha");
            assert_eq!(request.body()["messages"][2]["tool_calls"][0]["extra_content"], signature);
        },
    )
    .await;
}

#[tokio::test]
async fn thinking_blocks_are_sent_back_unchanged() {
    let build_block_start =
        |index, block| json!({"type": "content_block_start", "index": index, "content_block": block});
    let build_block_delta = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
    let stream = build_sse_reply(&[
        build_block_start(0, json!({"type": "thinking", "thinking": "", "signature": ""})),
        build_block_delta(0, json!({"type": "thinking_delta", "thinking": "Let me "})),
        build_block_delta(0, json!({"type": "thinking_delta", "thinking": "look."})),
        build_block_delta(0, json!({"type": "signature_delta", "signature": "s1"})),
        build_block_start(1, json!({"type": "redacted_thinking", "data": "opaque"})),
        build_block_start(2, json!({"type": "text", "text": "\n"})),
        build_block_start(3, json!({"type": "thinking", "thinking": ""})),
        build_block_delta(3, json!({"type": "signature_delta", "signature": "s2"})),
        build_block_start(4, json!({"type": "tool_use", "id": "x", "name": "read_file"})),
        build_block_delta(4, json!({"type": "input_json_delta", "partial_json": READ_FILE_A_ARGUMENTS})),
        json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}),
    ]);
    let expected = json!([
        {"type": "thinking", "thinking": "Let me look.", "signature": "s1"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "", "signature": "s2"},
        {"type": "tool_use", "id": "x", "name": "read_file", "input": {"path": "a.txt"}},
    ]);
    assert_turn_with_chunkings(ANTHROPIC_BACKEND, &[stream, build_done_reply()], |_, request| {
        assert_eq!(request.body()["messages"][1]["content"], expected)
    })
    .await;
}

#[tokio::test]
async fn chat_reasoning_is_sent_back_and_not_emitted() {
    let detail = json!({"type": "reasoning.encrypted", "data": "opaque"});
    let stream = build_chat_reply(&[
        build_delta_chunk(json!({"reasoning_content": "Let me "})),
        build_delta_chunk(json!({"reasoning_content": "look.", "reasoning_details": [detail]})),
        build_call_chunk(Some(0), Some("x"), Some("read_file"), READ_FILE_A_ARGUMENTS),
    ]);
    assert_turn_with_chunkings(CHAT_BACKEND, &[stream, build_done_reply()], |result, request| {
        let reply = &request.body()["messages"][2];
        assert_eq!(
            (&reply["reasoning_content"], &reply["reasoning_details"]),
            (&json!("Let me look."), &json!([detail]))
        );
        assert_eq!(result.get_text(), "Done");
    })
    .await;
}

#[tokio::test]
async fn encrypted_reasoning_and_phases_are_sent_back() {
    let reasoning = json!({"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"});
    let unencrypted_reasoning = json!({"type": "reasoning", "id": "rs_2", "summary": []});
    let commentary_message =
        json!({"type": "message", "id": "msg_1", "phase": "commentary", "content": [{"text": "Looking"}]});
    let call =
        json!({"type": "function_call", "call_id": "x", "name": "read_file", "arguments": READ_FILE_A_ARGUMENTS});
    let items = [reasoning.clone(), unencrypted_reasoning, commentary_message, call.clone()];
    let mut incremental_events: Vec<_> =
        items.iter().map(|item| json!({"type": "response.output_item.done", "item": item})).collect();
    incremental_events.push(json!({"type": "response.completed", "response": {}}));
    let completion_only_events = [json!({"type": "response.completed", "response": {"output": items}})];
    let commentary_message =
        json!({"type": "message", "role": "assistant", "phase": "commentary", "content": "Looking"});
    for stream in [build_sse_reply(&incremental_events), build_sse_reply(&completion_only_events)] {
        assert_turn_with_chunkings(RESPONSES_BACKEND, &[stream, build_done_reply()], |_, request| {
            assert_eq!(
                request.body()["input"].as_array().unwrap()[1..4],
                [reasoning.clone(), commentary_message.clone(), call.clone()]
            );
        })
        .await;
    }
}

#[tokio::test]
async fn reasoning_with_a_rejected_signature_is_dropped() {
    let build_block_start = |block| json!({"type": "content_block_start", "content_block": block});
    let thinking_reply = build_sse_reply(&[
        build_block_start(json!({"type": "thinking", "thinking": "Hm", "signature": "stale"})),
        build_block_start(json!({"type": "tool_use", "id": "x", "name": "read_file", "input": {"path": "a.txt"}})),
        json!({"type": "message_stop"}),
    ]);
    assert_turn_with_chunkings(
        ANTHROPIC_BACKEND,
        &[thinking_reply, Reply::from_error(400, "Invalid `signature` in `thinking` block"), build_done_reply()],
        |result, request| {
            assert_eq!(result.get_answer(), "Done");
            assert!(!request.body().to_string().contains("stale"));
        },
    )
    .await;
}

#[tokio::test]
async fn reasoning_details_are_merged_into_blocks() {
    let build_text_block =
        |index, text| json!({"type": "reasoning.text", "index": index, "text": text, "signature": null});
    let build_summary_block = |text| json!({"type": "reasoning.summary", "index": 2, "summary": text});
    let build_encrypted_block = |data| json!({"type": "reasoning.encrypted", "index": 2, "data": data});
    let signature = json!({"type": "reasoning.text", "index": 0, "signature": "s"});
    let fragments = [
        build_text_block(0, "Let "),
        build_text_block(1, "Other"),
        build_text_block(0, "me look."),
        signature,
        build_summary_block("In "),
        build_summary_block("short"),
        build_encrypted_block("a"),
        build_encrypted_block("b"),
    ];
    let mut chunks = fragments.map(|fragment| build_delta_chunk(json!({"reasoning_details": [fragment]}))).to_vec();
    chunks.push(build_call_chunk(Some(0), Some("x"), Some("read_file"), READ_FILE_A_ARGUMENTS));
    let signed_block = json!({"type": "reasoning.text", "index": 0, "text": "Let me look.", "signature": "s"});
    let expected = json!([
        signed_block,
        build_text_block(1, "Other"),
        build_summary_block("In short"),
        build_encrypted_block("a"),
        build_encrypted_block("b")
    ]);
    assert_turn_with_chunkings(CHAT_BACKEND, &[build_chat_reply(&chunks), build_done_reply()], |_, request| {
        assert_eq!(request.body()["messages"][2]["reasoning_details"], expected);
    })
    .await;
}

#[tokio::test]
async fn an_empty_reasoning_content_is_sent_back() {
    let call = build_call_chunk(Some(0), Some("x"), Some("read_file"), READ_FILE_A_ARGUMENTS);
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[build_chat_reply(&[build_delta_chunk(json!({"reasoning_content": ""})), call]), build_done_reply()],
        |_, request| {
            assert_eq!(request.body()["messages"][2]["reasoning_content"], "");
        },
    )
    .await;
}

#[tokio::test]
async fn thinking_chunks_are_sent_back_and_not_emitted() {
    let build_text_block = |text| json!({"type": "text", "text": text});
    let build_thinking_block = |thought| json!({"type": "thinking", "thinking": [build_text_block(thought)]});
    let stream = build_chat_reply(&[
        build_delta_chunk(json!({"content": [build_thinking_block("Let me ")]})),
        build_delta_chunk(json!({"content": [build_thinking_block("look."), build_text_block("Look")]})),
        build_text_chunk("ing. "),
        build_call_chunk(Some(0), Some("x"), Some("read_file"), READ_FILE_A_ARGUMENTS),
    ]);
    assert_turn_with_chunkings(CHAT_BACKEND, &[stream, build_done_reply()], |result, request| {
        assert_eq!(
            request.body()["messages"][2]["content"],
            json!([build_thinking_block("Let me look."), build_text_block("Looking. ")])
        );
        assert_eq!(result.get_text(), "Looking. Done");
    })
    .await;
}
