//! The request parameters that differ between providers. Each mock rejects what its provider rejects.

use codec::configure::WireApi;
use codec::{ByokProvider, HistoryEntry};
use serde_json::{Value, json};
use testkit::model::{ModelRequest, Reply, ScriptedModel, WireFormatKind};
use worker_proxy::TurnRequest;

use crate::fixture::{
    ANTHROPIC_BACKEND, CHAT_BACKEND, ProviderBackend, ProviderFixture, assert_contains, build_read_file_call,
};

const GPT_MODEL: &str = "gpt-6.2-sol";

/// Starts a server that returns the error from `validate_request`, if any, or else one tool call and then an answer.
async fn start_server(
    validate_request: impl Fn(&ModelRequest) -> Option<Reply> + Send + Sync + 'static,
) -> ScriptedModel {
    ScriptedModel::start_with_script(move |request| match validate_request(request) {
        Some(error) => error,
        None if request.get_tool_results().is_empty() => build_read_file_call("a.txt"),
        None => Reply::from_text("Done"),
    })
    .await
}

async fn start_fixture(
    server: ScriptedModel,
    backend: ProviderBackend,
    model: &str,
    flags: &[&str],
) -> ProviderFixture {
    ProviderFixture::start_with_provider(server, backend, flags, |provider| provider.model = model.into()).await
}

fn reject_tools_on_chat_completions(request: &ModelRequest) -> Option<Reply> {
    let message = "Function tools with reasoning_effort are not supported for gpt-6.2-sol in /v1/chat/completions. \
        To use function tools, use /v1/responses or set reasoning_effort to 'none'.";
    let error = json!({"message": message, "type": "invalid_request_error", "param": "reasoning_effort", "code": null});
    (request.get_wire_format() == WireFormatKind::Chat).then(|| Reply::from_json(400, &json!({"error": error})))
}

fn list_uris(fixture: &ProviderFixture) -> Vec<String> {
    fixture.model.get_requests().iter().map(|request| request.uri.to_string()).collect()
}

#[tokio::test]
async fn current_gpt_models_use_responses_by_default() {
    for (backend, expected_uri) in [
        (CHAT_BACKEND, "/v1/responses"),
        (ProviderBackend::AzureV1, "/openai/v1/responses"),
        (ProviderBackend::AzureDeployment, "/openai/v1/responses"),
    ] {
        let fixture =
            start_fixture(start_server(reject_tools_on_chat_completions).await, backend, GPT_MODEL, &[]).await;
        assert_eq!(fixture.run_turn("Work", []).await.get_answer(), "Done");
        assert_eq!(list_uris(&fixture), [expected_uri; 2]);
    }
}

#[tokio::test]
async fn a_gpt_deployment_with_another_name_switches_to_responses_once() {
    let server = start_server(reject_tools_on_chat_completions).await;
    let set_deployment_url = |provider: &mut ByokProvider| provider.base_url.set_path("/openai/deployments/production");
    let fixture = ProviderFixture::start_with_provider(server, ProviderBackend::AzureV1, &[], set_deployment_url).await;
    for task in ["One", "Two"] {
        assert_eq!(fixture.run_turn(task, []).await.get_answer(), "Done");
    }
    assert_eq!(list_uris(&fixture)[1..], ["/openai/v1/responses"; 4]);
    assert_eq!(fixture.model.get_last_request().get_model(), "production");
}

#[tokio::test]
async fn a_configured_wire_api_is_never_changed() {
    let server = start_server(reject_tools_on_chat_completions).await;
    let select_chat_completions = |provider: &mut ByokProvider| {
        (provider.model, provider.wire_api) = (GPT_MODEL.into(), Some(WireApi::Completions));
    };
    let fixture = ProviderFixture::start_with_provider(server, CHAT_BACKEND, &[], select_chat_completions).await;
    let result = fixture.run_turn("Work", []).await;
    assert_contains(&result.assert_failure("model_request_rejected").message, "use /v1/responses");
    assert_eq!(list_uris(&fixture), ["/v1/chat/completions"]);
}

#[tokio::test]
async fn a_gateway_without_responses_serves_gpt_models_on_chat_completions() {
    let server = start_server(|request| {
        (request.get_wire_format() != WireFormatKind::Chat).then(|| Reply::from_error(404, "Not Found"))
    });
    let fixture = start_fixture(server.await, CHAT_BACKEND, GPT_MODEL, &[]).await;
    assert_eq!(fixture.run_turn("Work", []).await.get_answer(), "Done");
    assert_eq!(list_uris(&fixture), ["/v1/responses", "/v1/chat/completions", "/v1/chat/completions"]);
}

#[tokio::test]
async fn a_turn_on_another_api_omits_the_reasoning_of_the_previous_api() {
    let fixture = ProviderFixture::start(CHAT_BACKEND, &[]).await;
    let choice = json!({"delta": {"reasoning_content": "PRIVATE", "content": "One"}, "finish_reason": "stop"});
    fixture
        .run_turn("First", [Reply::from_raw_bytes(format!("data: {}\n\n", json!({"choices": [choice]})))])
        .await
        .get_answer();
    fixture
        .run_turn(TurnRequest::revision("Second").with_model(GPT_MODEL), [Reply::from_text("Two")])
        .await
        .get_answer();
    let request = fixture.model.get_last_request();
    assert_eq!((request.get_wire_format(), request.get_messages().len()), (WireFormatKind::Responses, 3));
    assert!(!request.body().to_string().contains("PRIVATE"));
}

#[tokio::test]
async fn thinking_models_get_reasoning_content_on_every_assistant_message() {
    type Validator = fn(&Value) -> bool;
    let cases: [(&str, Validator, usize); 5] = [
        ("deepseek-v4-pro", |reasoning| reasoning == "", 2),
        ("moonshotai/Kimi-K2.6", |reasoning| reasoning == "", 2),
        ("gateway-alias", |reasoning| reasoning == "", 3),
        ("kimi-for-coding", |reasoning| reasoning == " ", 3),
        ("mistral-medium-latest", Value::is_null, 2),
    ];
    for (model, is_valid, expected_request_count) in cases {
        let server = start_server(move |request| {
            let mut messages = request.body()["messages"].as_array().unwrap().iter();
            messages.any(|message| message["role"] == "assistant" && !is_valid(&message["reasoning_content"])).then(
                || {
                    Reply::from_error(
                        400,
                        "The `reasoning_content` in the thinking mode must be passed back to the API.",
                    )
                },
            )
        });
        let fixture = start_fixture(server.await, CHAT_BACKEND, model, &[]).await;
        let history = vec![HistoryEntry::Assistant { text: "An imported reply".into(), tool_calls: Vec::new() }];
        let result = fixture.run_turn(TurnRequest::revision("Work").with_history(history), []).await;
        assert_eq!((result.get_answer(), fixture.model.request_count()), ("Done", expected_request_count), "{model}");
    }
}

#[tokio::test]
async fn the_output_limit_has_the_name_that_the_server_accepts() {
    for (backend, model, accepted_field, rejected_field, expected_request_count) in [
        (CHAT_BACKEND, "mistral-medium-latest", "max_tokens", "max_completion_tokens", 2),
        (CHAT_BACKEND, "gpt-oss:20b", "max_tokens", "max_completion_tokens", 2),
        (CHAT_BACKEND, "o4-mini", "max_completion_tokens", "max_tokens", 2),
        (CHAT_BACKEND, "gateway-alias", "max_completion_tokens", "max_tokens", 3),
        (ProviderBackend::AzureV1, "mistral-deployment", "max_tokens", "max_completion_tokens", 3),
    ] {
        let server = start_server(move |request| {
            request.body().get(rejected_field).map(|_| match rejected_field {
                "max_tokens" => {
                    Reply::from_error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
                }
                _ => Reply::from_json(
                    422,
                    &json!({"message": {"detail": [{"type": "extra_forbidden", "loc": [rejected_field]}]}}),
                ),
            })
        });
        let fixture = start_fixture(server.await, backend, model, &["--max-output-tokens=900"]).await;
        assert_eq!(fixture.run_turn("Work", []).await.get_answer(), "Done");
        assert_eq!(fixture.model.get_last_request().body()[accepted_field], 900, "{model}");
        assert_eq!(fixture.model.request_count(), expected_request_count, "{model}");
    }
}

#[tokio::test]
async fn claude_models_get_their_full_output_limit() {
    for (model, server_limit) in
        [("claude-sonnet-5-5", 128_000), ("claude-haiku-4-5", 64_000), ("claude-mini-9", 64_000)]
    {
        let server = start_server(move |request| {
            let requested_tokens = request.body()["max_tokens"].as_u64().unwrap();
            let message =
                format!("max_tokens: {requested_tokens} > {server_limit}, the maximum number of output tokens");
            (requested_tokens > server_limit).then(|| Reply::from_error(400, &message))
        });
        let fixture = start_fixture(server.await, ANTHROPIC_BACKEND, model, &[]).await;
        assert_eq!(fixture.run_turn("Work", []).await.get_answer(), "Done");
        assert_eq!(fixture.model.get_last_request().body()["max_tokens"], server_limit, "{model}");
    }
}

#[tokio::test]
async fn a_default_output_limit_that_fills_the_context_window_is_lowered() {
    let server = start_server(|request| {
        let requested_tokens = request.body()["max_tokens"].as_u64().unwrap();
        let message =
            format!("'max_tokens' is too large: {requested_tokens}. The maximum context length is 32768 tokens");
        (requested_tokens > 30_000).then(|| Reply::from_error(400, &message))
    });
    let fixture = start_fixture(server.await, ANTHROPIC_BACKEND, "local-model", &[]).await;
    assert_eq!(fixture.run_turn("Work", []).await.get_answer(), "Done");
    assert_eq!(fixture.model.get_last_request().body()["max_tokens"], 16_000);
}
