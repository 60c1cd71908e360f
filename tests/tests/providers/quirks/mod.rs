//! Irregular streams that real providers send. Each is sent whole, and also split at random byte offsets.

mod calls;
mod finish_reasons;
mod reasoning;
mod streams;

use serde_json::{Value, json};
use testkit::model::{ModelRequest, Reply};

use crate::all_backends::assert_each_call_has_a_result;
use crate::fixture::{ProviderBackend, ProviderFixture, TurnResult};

const READ_FILE_A_ARGUMENTS: &str = r#"{"path":"a.txt"}"#;

/// Runs a turn of `replies` with several chunk boundaries, and passes each result and last request to `assert_result`.
async fn assert_turn_with_chunkings(
    backend: ProviderBackend,
    replies: &[Reply],
    assert_result: impl Fn(&TurnResult, &ModelRequest),
) {
    let fixture = ProviderFixture::start(backend, &["--provider-retries=1"]).await;
    for seed in 0..4 {
        let replies = replies
            .iter()
            .map(|reply| if seed == 0 { reply.clone() } else { reply.clone().with_random_chunking(seed) });
        let initial_request_count = fixture.model.request_count();
        let result = fixture.run_turn("Work", replies.clone()).await;
        assert_eq!(fixture.model.request_count() - initial_request_count, replies.len(), "{result:?}");
        assert_each_call_has_a_result(&fixture.model.get_last_request());
        assert_result(&result, &fixture.model.get_last_request());
    }
}

fn encode_sse(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn build_sse_reply(events: &[Value]) -> Reply {
    Reply::from_raw_bytes(encode_sse(events))
}

fn build_chat_reply(chunks: &[Value]) -> Reply {
    Reply::from_raw_bytes(encode_sse(chunks) + "data: [DONE]\n\n")
}

fn build_delta_chunk(delta: Value) -> Value {
    json!({"choices": [{"delta": delta}]})
}

fn build_text_chunk(text: &str) -> Value {
    build_delta_chunk(json!({"content": text}))
}

fn build_finish_chunk(reason: &str) -> Value {
    json!({"choices": [{"delta": {}, "finish_reason": reason}]})
}

/// A fragment of a chat tool call. A `None` field is omitted.
fn build_call_chunk(index: Option<i64>, id: Option<&str>, name: Option<&str>, arguments: &str) -> Value {
    let mut fragment = json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    fragment.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    build_delta_chunk(json!({"content": null, "tool_calls": [fragment]}))
}

fn build_done_reply() -> Reply {
    Reply::from_text("Done")
}

async fn assert_answers(backend: ProviderBackend, reply: Reply, answer: &str) {
    assert_turn_with_chunkings(backend, &[reply], |result, _| {
        assert_eq!((result.get_answer(), &*result.get_text()), (answer, answer))
    })
    .await;
}
