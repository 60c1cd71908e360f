//! Tool calls that arrive in irregular fragments, or incomplete.

use worker_proxy::TurnRequest;

use super::*;
use crate::fixture::{CHAT_BACKEND, RESPONSES_BACKEND, WIRE_FORMAT_BACKENDS, assert_contains, build_read_file_call};

const READ_FILE_B_ARGUMENTS: &str = r#"{"path":"b.txt"}"#;

async fn assert_reads_both_files(backend: ProviderBackend, reply: Reply) {
    assert_turn_with_chunkings(backend, &[reply, build_done_reply()], |result, request| {
        assert_eq!(result.get_tool_arguments(), [json!({"path": "a.txt"}), json!({"path": "b.txt"})]);
        assert_contains(&request.get_tool_results()[0], "alpha");
        assert_contains(&request.get_tool_results()[1], "beta");
    })
    .await;
}

/// Builds two tool calls of two fragments each. A call's first fragment has its index and id, the second its index.
fn build_two_call_reply(indexes: [Option<i64>; 2], ids: [Option<&str>; 2]) -> Reply {
    let build_call_fragments = |call_index: usize, arguments: &str| {
        [
            build_call_chunk(indexes[call_index], ids[call_index], Some("read_file"), &arguments[..5]),
            build_call_chunk(indexes[call_index], None, None, &arguments[5..]),
        ]
    };
    build_chat_reply(
        &[
            &build_call_fragments(0, READ_FILE_A_ARGUMENTS)[..],
            &build_call_fragments(1, READ_FILE_B_ARGUMENTS),
            &[build_finish_chunk("tool_calls")],
        ]
        .concat(),
    )
}

#[tokio::test]
async fn calls_without_an_index_are_parsed() {
    assert_reads_both_files(CHAT_BACKEND, build_two_call_reply([None, None], [Some("x"), Some("y")])).await;
}

#[tokio::test]
async fn calls_that_share_an_index_or_an_id_are_parsed() {
    assert_reads_both_files(CHAT_BACKEND, build_two_call_reply([Some(0), Some(0)], [Some("x"), Some("y")])).await;
    assert_reads_both_files(CHAT_BACKEND, build_two_call_reply([Some(0), Some(1)], [Some("x"), Some("x")])).await;
}

#[tokio::test]
async fn indexes_that_are_not_array_positions_are_parsed() {
    for indexes in [[1, 2], [-1, -1], [i64::MAX, 7]] {
        assert_reads_both_files(CHAT_BACKEND, build_two_call_reply(indexes.map(Some), [Some("x"), Some("y")])).await;
    }
}

#[tokio::test]
async fn calls_with_missing_or_blank_ids_are_parsed() {
    assert_reads_both_files(CHAT_BACKEND, build_two_call_reply([Some(0), Some(0)], [None, Some(" ")])).await;
    assert_reads_both_files(CHAT_BACKEND, build_two_call_reply([None, None], [Some(""), None])).await;
}

#[tokio::test]
async fn calls_that_interleave_and_repeat_their_id_and_name_are_parsed() {
    let build_fragment = |index, id, arguments| build_call_chunk(Some(index), Some(id), Some("read_file"), arguments);
    let fragments = [
        build_fragment(0, "x", &READ_FILE_A_ARGUMENTS[..5]),
        build_fragment(1, "y", &READ_FILE_B_ARGUMENTS[..5]),
        build_fragment(0, "x", &READ_FILE_A_ARGUMENTS[5..]),
        build_fragment(1, "y", &READ_FILE_B_ARGUMENTS[5..]),
        build_fragment(1, "", ""),
    ];
    assert_reads_both_files(CHAT_BACKEND, build_chat_reply(&fragments)).await;
}

#[tokio::test]
async fn arguments_as_an_object_or_encoded_twice_are_parsed() {
    let object_arguments_chunk = build_delta_chunk(
        json!({"tool_calls": [{"id": "x", "function": {"name": "read_file", "arguments": {"path": "a.txt"}}}]}),
    );
    assert_reads_both_files(
        CHAT_BACKEND,
        build_chat_reply(&[
            object_arguments_chunk,
            build_call_chunk(None, Some("y"), Some("read_file"), &json!(READ_FILE_B_ARGUMENTS).to_string()),
        ]),
    )
    .await;
}

#[tokio::test]
async fn calls_without_a_name_leave_the_conversation_valid() {
    assert_answers(
        CHAT_BACKEND,
        build_chat_reply(&[
            build_text_chunk("Hi"),
            build_call_chunk(Some(0), Some(""), Some(""), ""),
            build_finish_chunk("stop"),
        ]),
        "Hi",
    )
    .await;
    let call_chunks = [
        build_call_chunk(Some(0), Some(""), Some(""), READ_FILE_A_ARGUMENTS),
        build_call_chunk(Some(1), Some("y"), Some("multi_tool_use.parallel"), READ_FILE_A_ARGUMENTS),
    ];
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[build_chat_reply(&call_chunks), build_done_reply()],
        |result, request| {
            assert_contains(result.get_tool_errors()[0], "names no tool");
            assert_contains(result.get_tool_errors()[1], "There is no tool named");
            assert_eq!(request.body()["messages"][2]["tool_calls"][1]["function"]["name"], "multi_tool_use_parallel");
        },
    )
    .await;
}

#[tokio::test]
async fn a_call_truncated_by_the_token_limit_does_not_run() {
    let truncated_call = Reply::from_raw_tool_call("write_file", r#"{"path":"c.txt","content":"hal"#);
    let empty_call = Reply::from_raw_tool_call("list_directory", "").with_truncation();
    for backend in WIRE_FORMAT_BACKENDS {
        assert_turn_with_chunkings(
            backend,
            &[truncated_call.clone().with_truncation(), empty_call.clone(), truncated_call.clone(), build_done_reply()],
            |result, request| {
                assert_eq!(result.get_tool_results().len(), 0);
                for (tool_result, expected) in
                    request.get_tool_results().iter().zip(["cut off", "cut off", "not a JSON object"])
                {
                    assert_contains(tool_result, expected);
                }
            },
        )
        .await;
    }
    assert_turn_with_chunkings(CHAT_BACKEND, &vec![truncated_call; 4], |result, _| {
        _ = result.assert_failure("model_tool_calls_invalid")
    })
    .await;
}

#[tokio::test]
async fn a_call_that_violates_the_schema_does_not_run() {
    assert_turn_with_chunkings(
        CHAT_BACKEND,
        &[Reply::from_tool_call("read_file", json!({"file": 1})), build_done_reply()],
        |result, _| {
            assert_eq!((result.get_tool_results().len(), result.get_tool_errors().len()), (0, 1));
        },
    )
    .await;
}

#[tokio::test]
async fn a_call_without_arguments_streams_an_empty_string() {
    for backend in WIRE_FORMAT_BACKENDS {
        assert_turn_with_chunkings(
            backend,
            &[Reply::from_raw_tool_call("list_directory", ""), build_done_reply()],
            |result, _| {
                assert_eq!(result.get_tool_arguments(), [json!({})]);
                assert_contains(result.get_tool_results()[0], "a.txt");
            },
        )
        .await;
    }
}

#[tokio::test]
async fn responses_events_without_indexes_or_a_finished_item_are_parsed() {
    let build_call_fragments = |id, arguments| {
        let item = json!({"type": "function_call", "call_id": id, "name": "read_file", "arguments": ""});
        let delta = json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": arguments});
        [json!({"type": "response.output_item.added", "item": item}), delta]
    };
    let final_events = [json!({"type": "response.completed", "response": {"status": "completed"}})];
    assert_reads_both_files(
        RESPONSES_BACKEND,
        build_sse_reply(
            &[
                &build_call_fragments("x", READ_FILE_A_ARGUMENTS)[..],
                &build_call_fragments("y", READ_FILE_B_ARGUMENTS),
                &final_events,
            ]
            .concat(),
        ),
    )
    .await;
}

#[tokio::test]
async fn a_call_that_was_cancelled_gets_a_result() {
    for backend in WIRE_FORMAT_BACKENDS {
        let fixture = ProviderFixture::start(backend, &[]).await;
        let question_call = Reply::from_tool_call("ask_question", json!({"question": "Which?"}));
        let mut turn = fixture
            .start_turn(
                "Work",
                [Reply::from_tool_call("write_file", json!({"path": "c", "content": ""}))
                    .then(question_call)
                    .then(build_read_file_call("a.txt"))
                    .with_random_chunking(1)],
            )
            .await;
        testkit::read_until(&mut turn, "agent.question_asked").await;
        turn.cancel().await.unwrap();
        TurnResult::collect(turn).await.assert_failure("turn_cancelled");
        fixture.run_turn(TurnRequest::revision("Go on"), [build_done_reply()]).await.get_answer();
        assert_each_call_has_a_result(&fixture.model.get_last_request());
        assert_eq!(fixture.model.get_last_request().body().to_string().matches("was interrupted").count(), 2);
    }
}

#[tokio::test]
async fn blank_arguments_without_a_finish_reason_are_not_run() {
    let unfinished_reply = build_chat_reply(&[build_call_chunk(Some(0), Some("x"), Some("list_directory"), "")]);
    assert_turn_with_chunkings(CHAT_BACKEND, &[unfinished_reply, build_done_reply()], |result, _| {
        assert_contains(result.get_tool_errors()[0], "cut off")
    })
    .await;
}
