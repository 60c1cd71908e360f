//! The requests that are sent to each provider.

use codec::Secret;
use serde_json::{Value, json};
use testkit::model::{API_KEY, ModelRequest, Reply, ScriptedModel};
use worker_proxy::TurnRequest;

use crate::fixture::{
    ANTHROPIC_BACKEND, CHAT_BACKEND, ProviderBackend, ProviderFixture, RESPONSES_BACKEND, WIRE_FORMAT_BACKENDS,
    build_read_file_call,
};

/// Returns a turn's second request, and its body with only the `read_file` tool and placeholders for long text.
async fn capture_second_request(backend: ProviderBackend) -> (ModelRequest, Value) {
    let fixture = ProviderFixture::start(backend, &["--max-output-tokens=900"]).await;
    fixture
        .run_turn("Task", [Reply::from_text("Looking").then(build_read_file_call("a.txt")), Reply::from_text("Done")])
        .await
        .get_answer();
    let request = fixture.model.get_last_request();
    let mut body = request.body().to_string();
    for (text, placeholder) in
        [(request.get_system_prompt(), "SYSTEM"), (request.get_tool_results().remove(0), "RESULT")]
    {
        body = body.replace(&json!(text).to_string(), &json!(placeholder).to_string());
    }
    let mut body: Value = serde_json::from_str(&body).unwrap();
    let tool_index = request.get_tool_names().iter().position(|name| name == "read_file").unwrap();
    let mut tool = body["tools"][tool_index].take();
    let spec = if tool["function"].is_object() { &mut tool["function"] } else { &mut tool };
    for (name, value) in spec.as_object_mut().unwrap() {
        if name == "description" || value["properties"]["path"].is_object() {
            *value = "...".into();
        }
    }
    body["tools"] = json!([tool]);
    (request, body)
}

#[tokio::test]
async fn a_chat_completions_request_has_the_documented_fields() {
    let (request, body) = capture_second_request(CHAT_BACKEND).await;
    assert_eq!(request.uri, "/v1/chat/completions");
    assert_eq!(request.get_header("authorization"), Some(&*format!("Bearer {API_KEY}")));
    let function = json!({"name": "read_file", "arguments": r#"{"path":"a.txt"}"#});
    let expected = json!({
        "model": "scripted", "stream": true, "stream_options": {"include_usage": true}, "max_tokens": 900,
        "tools": [{"type": "function", "function": {"name": "read_file", "description": "...", "parameters": "..."}}],
        "messages": [
            {"role": "system", "content": "SYSTEM"},
            {"role": "user", "content": "Task"},
            {"role": "assistant", "content": "Looking",
                "tool_calls": [{"id": "call_0_0", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "call_0_0", "content": "RESULT"},
        ],
    });
    assert_eq!(body, expected);
}

#[tokio::test]
async fn a_responses_request_has_the_documented_fields() {
    let (request, body) = capture_second_request(RESPONSES_BACKEND).await;
    assert_eq!(request.uri, "/v1/responses");
    let expected = json!({
        "model": "scripted", "stream": true, "store": false, "include": ["reasoning.encrypted_content"],
        "instructions": "SYSTEM", "max_output_tokens": 900,
        "tools": [{"type": "function", "name": "read_file", "description": "...", "parameters": "...",
            "strict": false}],
        "input": [
            {"type": "message", "role": "user", "content": "Task"},
            {"type": "message", "role": "assistant", "content": "Looking"},
            {"type": "function_call", "call_id": "call_0_0", "name": "read_file", "arguments": r#"{"path":"a.txt"}"#},
            {"type": "function_call_output", "call_id": "call_0_0", "output": "RESULT"},
        ],
    });
    assert_eq!(body, expected);
}

#[tokio::test]
async fn a_messages_request_has_the_documented_fields() {
    let (request, body) = capture_second_request(ANTHROPIC_BACKEND).await;
    assert_eq!(request.uri, "/v1/messages");
    let headers = ["x-api-key", "anthropic-version", "authorization"].map(|name| request.get_header(name));
    assert_eq!(headers, [Some(API_KEY), Some("2023-06-01"), None]);
    let cache_control = json!({"type": "ephemeral"});
    let expected = json!({
        "model": "scripted", "stream": true, "max_tokens": 900,
        "system": [{"type": "text", "text": "SYSTEM", "cache_control": cache_control}],
        "tools": [{"name": "read_file", "description": "...", "input_schema": "..."}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Task"}]},
            {"role": "assistant", "content": [
                {"type": "text", "text": "Looking"},
                {"type": "tool_use", "id": "call_0_0", "name": "read_file", "input": {"path": "a.txt"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "call_0_0", "content": "RESULT", "is_error": false,
                    "cache_control": cache_control},
            ]},
        ],
    });
    assert_eq!(body, expected);
}

#[tokio::test]
async fn azure_requests_use_its_urls_and_key_header() {
    for (backend, uri) in [
        (ProviderBackend::AzureV1, "/openai/v1/chat/completions"),
        (ProviderBackend::AzureDeployment, "/openai/deployments/scripted/chat/completions?api-version=2024-10-21"),
    ] {
        let (request, _) = capture_second_request(backend).await;
        assert_eq!(request.uri, uri);
        assert_eq!((request.get_header("api-key"), request.get_header("authorization")), (Some(API_KEY), None));
    }
}

#[tokio::test]
async fn each_request_has_the_previous_request_as_a_prefix() {
    for backend in WIRE_FORMAT_BACKENDS {
        let fixture = ProviderFixture::start(backend, &[]).await;
        fixture
            .run_turn("One", [build_read_file_call("a.txt"), build_read_file_call("b.txt"), Reply::from_text("Done")])
            .await
            .get_answer();
        fixture.run_turn(TurnRequest::revision("Two"), [Reply::from_text("Done")]).await.get_answer();
        let strip_cache_breakpoints = |request: &ModelRequest| {
            let breakpoint = r#""cache_control":{"type":"ephemeral"}"#;
            String::from_utf8_lossy(&request.bytes)
                .replace(&format!("{breakpoint},"), "")
                .replace(&format!(",{breakpoint}"), "")
        };
        for request_pair in fixture.model.get_requests().windows(2) {
            assert!(
                strip_cache_breakpoints(&request_pair[1])
                    .starts_with(strip_cache_breakpoints(&request_pair[0]).strip_suffix("]}").unwrap()),
                "{backend:?}"
            );
        }
    }
}

#[tokio::test]
async fn configured_headers_are_sent_and_replace_the_defaults() {
    let headers = [("X-Team", "blue"), ("Authorization", "Basic dXNlcjpwYXNz")];
    let fixture = ProviderFixture::start_with_provider(ScriptedModel::start([]).await, CHAT_BACKEND, &[], |provider| {
        provider.headers = headers.map(|(name, value)| (name.into(), Secret::new(value))).into();
    });
    let fixture = fixture.await;
    fixture.run_turn("Work", [Reply::from_text("Done")]).await.get_answer();
    for (name, value) in headers {
        assert_eq!(fixture.model.get_last_request().headers.get_all(name).iter().collect::<Vec<_>>(), [value]);
    }
}

#[tokio::test]
async fn an_optional_field_that_a_server_rejects_is_omitted() {
    for (backend, field, error_message) in [
        (CHAT_BACKEND, "stream_options", "Unrecognized request argument supplied: stream_options"),
        (RESPONSES_BACKEND, "include", "Encrypted content is not supported with this model."),
    ] {
        let fixture = ProviderFixture::start(backend, &[]).await;
        assert_eq!(
            fixture
                .run_turn("One", [Reply::from_error(400, error_message), Reply::from_text("Done")])
                .await
                .get_answer(),
            "Done"
        );
        fixture.run_turn("Two", [Reply::from_text("Done")]).await.get_answer();
        let has_field_per_request: Vec<_> =
            fixture.model.get_requests().iter().map(|request| request.body().get(field).is_some()).collect();
        assert_eq!(has_field_per_request, [true, false, false]);
    }
}
