//! Successful turns, and the rejection of invalid messages.

use crate::raw_client::{self, STREAM_PATH, assert_rejected, build_message, build_message_with_setup, post_turn};
use codec::a2a::{AgentCard, StreamResponse};
use codec::sse::SseReader;
use codec::{Binding, Operation, Policy};
use eventsource_stream::Eventsource;
use futures::{TryStreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};
use testkit::model::{API_KEY, Gate, Reply, ScriptedModel};
use testkit::{TestHost, collect_turn, join_deltas};
use worker_proxy::{RemoteAgentProxy, TurnRequest};

#[tokio::test]
async fn a_turn_calls_a_tool_and_ends_in_the_standard_order() {
    let script =
        [Reply::from_tool_call("read_file", json!({"path": "note.txt"})), Reply::from_deltas(["It says ", "\"hé\"\n"])];
    let model = ScriptedModel::start(script).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    std::fs::write(host.get_workspace_path().join("note.txt"), "the note").unwrap();

    let mut body = post_turn(&host, &build_message("m", "Read it")).send().await.unwrap().bytes().await.unwrap();
    let reference_frames =
        stream::iter([Ok::<_, ()>(body.clone())]).eventsource().map_ok(|frame| (frame.id, frame.data));
    let reference_frames: Vec<_> = reference_frames.try_collect().await.unwrap();
    let mut reader = SseReader::new(1 << 20);
    let decoded_frames = std::iter::from_fn(|| reader.read_message(&mut body).unwrap())
        .map(|message| (message.last_event_id.unwrap().to_string(), message.data));
    assert_eq!(decoded_frames.collect::<Vec<_>>(), reference_frames);
    for (_, data) in &reference_frames {
        codec::from_json::<StreamResponse>(data.as_bytes()).unwrap();
    }

    let items = raw_client::fetch_items(post_turn(&host, &build_message("m", "Read it"))).await;
    let [task, events @ .., answer, _status] = &items[..] else { panic!("{items:?}") };
    assert_eq!(
        (&task["task"]["id"], &task["task"]["contextId"]),
        (&json!(codec::TaskId::from_message_id("m").to_string()), &json!("c"))
    );
    let event_types = events.iter().map(|part| part["data"]["type"].as_str().unwrap());
    let event_types: Vec<_> =
        event_types.filter(|kind| !matches!(*kind, "sandbox.warning" | "agent.heartbeat")).collect();
    let delta_type = "agent.message.delta";
    assert_eq!(
        event_types,
        ["sandbox.selected", "tool.call", "tool.result", delta_type, delta_type, "agent.turn.usage", "agent.turn.end"]
    );
    assert!(events.iter().zip(1..).all(|(part, sequence)| part["data"]["sequence"] == sequence));
    assert_eq!(
        (answer, raw_client::get_final_state(&items)),
        (&json!({"text": "It says \"hé\"\n"}), "TASK_STATE_COMPLETED")
    );
    assert!(model.get_last_request().get_tool_results()[0].contains("the note"));
}

#[tokio::test]
async fn the_setups_model_prompt_context_and_revision_flag_reach_the_provider() {
    let model = ScriptedModel::start_with_script(|_| Reply::from_text("ok").with_usage(7, 3)).await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let agent = RemoteAgentProxy::new(&run).with_prompt_context("You review poems.");
    let run_turn = async |request| agent.turn(request).await.unwrap().finish().await.unwrap();

    let usage = run_turn(TurnRequest::new("one").with_model("special")).await.usage;
    assert_eq!((usage.input_tokens, usage.output_tokens, usage.total_tokens), (7, 3, 10));
    assert_eq!(model.get_last_request().get_model(), "special");
    assert!(model.get_last_request().get_system_prompt().contains("You review poems."));
    run_turn(TurnRequest::revision("two")).await;
    assert_eq!(
        (model.get_last_request().get_model(), model.get_last_request().get_user_texts()),
        ("scripted", vec!["one".into(), "two".into()])
    );
    run_turn(TurnRequest::new("three")).await;
    assert_eq!(model.get_last_request().get_user_texts(), ["three"]);
}

#[tokio::test]
async fn a_message_without_setup_continues_its_context_or_gets_a_new_one() {
    let model = ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let build_context_message = |id: &str, context: &Value| {
        let parts = json!([{"text": id}]);
        json!({"message": {"message_id": id, "context_id": context, "role": 1, "parts": parts}})
    };
    let first_items = raw_client::fetch_items(post_turn(&host, &build_context_message("one", &Value::Null))).await;
    raw_client::fetch_items(post_turn(&host, &build_context_message("other", &Value::Null))).await;
    raw_client::fetch_items(post_turn(&host, &build_context_message("two", &first_items[0]["task"]["contextId"])))
        .await;
    assert_eq!(model.get_last_request().get_user_texts(), ["one", "two"]);
}

#[tokio::test]
async fn contexts_run_concurrently_but_each_takes_one_turn_at_a_time() {
    let gate = Gate::new();
    let model = ScriptedModel::start((0..2).map(|_| Reply::wait_for_gate(&gate).then(Reply::from_text("ok")))).await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let (first_agent, second_agent) =
        (RemoteAgentProxy::new(&run).with_context("a"), RemoteAgentProxy::new(&run).with_context("b"));
    let turns = [first_agent.turn("x").await.unwrap(), second_agent.turn("y").await.unwrap()];
    model.wait_for_requests(2).await;
    let busy_error = first_agent.turn("z").await.unwrap_err();
    assert_eq!((busy_error.code.as_str(), busy_error.retryable), ("context_busy", true));
    gate.open();
    for turn in turns {
        assert_eq!(turn.finish().await.unwrap().answer, "ok");
    }
}

#[tokio::test]
async fn a_turns_binding_narrows_that_turn_alone_and_cannot_widen() {
    let model = ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let is_tool_offered = async |agent: RemoteAgentProxy, tool: &str| {
        agent.turn("x").await.unwrap().finish().await.unwrap();
        model.get_last_request().get_tool_names().iter().any(|name| name == tool)
    };
    let ceiling = Binding::new(run.id(), [Operation::WorkspaceRead, Operation::NetworkAccess], Policy::default());
    let narrowed_agent = RemoteAgentProxy::new(&run).with_ceiling(ceiling);
    assert!(is_tool_offered(narrowed_agent.clone(), "read_file").await);
    assert!(
        !is_tool_offered(narrowed_agent.clone(), "write_file").await
            && !is_tool_offered(narrowed_agent, "web_fetch").await
    );
    assert!(is_tool_offered(RemoteAgentProxy::new(&run), "write_file").await);
}

#[tokio::test]
async fn an_invalid_message_names_its_cause_and_the_host_stays_usable() {
    let model = ScriptedModel::start([Reply::from_text("ok")]).await;
    let (host, run) = TestHost::start_configured(&model, &[]).await;
    let build_message_with_field = |field: &str, value| {
        let mut body = build_message("m", "hi");
        body["message"][field] = value;
        body
    };
    let mut forged_binding = json!(Binding::new(run.id(), [Operation::Observe], Policy::default()));
    forged_binding["allowedOperations"] = json!(["shell.execute"]);
    let cases = [
        (json!({}), 400, "message is required"),
        (build_message_with_field("messageId", Value::Null), 400, "messageId"),
        (build_message_with_field("role", json!("ROLE_AGENT")), 400, "ROLE_USER"),
        (build_message_with_field("parts", json!([])), 400, "no text"),
        (build_message_with_field("parts", json!([{"text": 5}])), 400, "message.parts[0].text"),
        (
            build_message_with_field("parts", json!([{"url": "https://files.example/x"}])),
            400,
            "CONTENT_TYPE_NOT_SUPPORTED",
        ),
        (build_message_with_setup("m", "hi", json!({"isRevision": "yes"})), 400, "isRevision"),
        (build_message_with_setup("m", "hi", json!({"runId": "r12"})), 409, "another run"),
        (build_message_with_setup("m", "hi", json!({"effectivePermissionBinding": forged_binding})), 400, "version"),
    ];
    for (body, status, cause) in cases {
        assert_rejected(post_turn(&host, &body), status, cause).await;
    }
    assert_rejected(host.build_request(Method::POST, STREAM_PATH).body("{nope"), 400, "malformed JSON").await;
    assert_rejected(post_turn(&host, &build_message("m", "hi")).header("Last-Event-ID", "x"), 400, "Last-Event-ID")
        .await;
    assert_rejected(host.build_request(Method::POST, "/a2a/agent/message:send"), 400, "UNSUPPORTED_OPERATION").await;
    assert_rejected(host.build_request(Method::GET, "/a2a/agent/v1/tasks/x"), 400, "UNSUPPORTED_OPERATION").await;
    let build_unversioned_request = || {
        host.build_anonymous_request(Method::POST, STREAM_PATH)
            .bearer_auth(host.get_turn_token().expose())
            .json(&build_message("m", "hi"))
    };
    assert_rejected(build_unversioned_request(), 400, "VERSION_NOT_SUPPORTED").await;
    assert_rejected(build_unversioned_request().header("A2A-Version", "1.01"), 400, "VERSION_NOT_SUPPORTED").await;
    assert_eq!(
        raw_client::get_final_state(
            &raw_client::fetch_items(build_unversioned_request().query(&[("A2A-Version", "1.0.1")])).await
        ),
        "TASK_STATE_COMPLETED"
    );
}

#[tokio::test]
async fn the_cards_url_is_the_turn_route() {
    let model = ScriptedModel::start([Reply::from_text("ok")]).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let card: AgentCard =
        host.build_request(Method::GET, "/a2a/agent/v1/card").send().await.unwrap().json().await.unwrap();
    let url = format!("{}/message:stream", card.supported_interfaces[0].url);
    let items = raw_client::fetch_items(host.build_request(Method::POST, &url).json(&build_message("m", "hi"))).await;
    assert_eq!(raw_client::get_final_state(&items), "TASK_STATE_COMPLETED");
}

#[tokio::test]
async fn no_configured_secret_reaches_an_event_the_answer_an_error_or_the_log() {
    let model = ScriptedModel::start([]).await;
    let (host, run) = TestHost::start_configured(&model, &["--log", "trace"]).await;
    let token = host.get_turn_token();
    std::fs::write(host.get_workspace_path().join("leak"), token.expose()).unwrap();
    model.push([
        Reply::from_tool_call("read_file", json!({"path": "leak"}))
            .then(Reply::from_tool_call("read_file", json!({"path": API_KEY}))),
        Reply::from_deltas(["key ", &API_KEY[..9], &API_KEY[9..12], &API_KEY[12..], " ends"]),
        Reply::from_error(401, &format!("Incorrect API key: {API_KEY}")),
    ]);
    let agent = RemoteAgentProxy::new(&run);
    let (events, outcome) = collect_turn(agent.turn("x").await.unwrap()).await;
    assert_eq!(
        (join_deltas(&events), outcome.unwrap().answer),
        ("key [REDACTED] ends".into(), "key [REDACTED] ends".into())
    );
    let (failed_events, error) = collect_turn(agent.turn("y").await.unwrap()).await;
    let all_output = format!("{} {} {:?} {}", json!(events), json!(failed_events), error.unwrap_err(), host.read_log());
    assert!(!all_output.contains(API_KEY) && !all_output.contains(token.expose()), "{all_output}");
}
