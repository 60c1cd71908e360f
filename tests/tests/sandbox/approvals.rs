//! Permissions, approvals with their scopes, and questions.

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use codec::{Event, Operation, Policy, RunConfig};
use reqwest::Method;
use serde_json::{Value, json};
use testkit::model::API_KEY;
use testkit::{collect_turn, read_until};
use worker_proxy::{Decision, RemoteAgentProxy, Turn, WorkflowAgent};

use crate::fixture::*;

const APPROVE_PATH: &str = "/tool-approvals";
const DENY_PATH: &str = "/tool-denials";

/// Starts a turn that calls `tool`, and reads up to its approval request or question. Returns the turn and request id.
async fn wait_for_request(agent: &TestAgent, tool: &str, arguments: Value) -> (Turn, String) {
    let mut turn = agent.start_turn(&[(tool, arguments)]).await;
    let event_kind = if tool == "ask_question" { "agent.question_asked" } else { "tool.approval_required" };
    let request_id = json!(read_until(&mut turn, event_kind).await.event)["requestId"].as_str().unwrap().to_owned();
    (turn, request_id)
}

async fn request_rm_command_approval(agent: &TestAgent) -> (Turn, String) {
    agent.write_file("build/file", "");
    wait_for_request(agent, "run_command", json!({ "command": "RM=1  rm  -RF build", "description": "Clean up" })).await
}

#[tokio::test]
async fn a_forbidden_tool_is_not_offered_and_is_denied_and_a_ceiling_adds_no_permission() {
    let run_binding = build_binding(&[Operation::WorkspaceRead, Operation::Observe], Policy::default());
    let mut agent = TestAgent::start_with(&[], |config| config.binding = Some(run_binding)).await;
    let ceiling = build_binding(&[Operation::WorkspaceRead, Operation::WorkspaceWrite], Policy::default());
    agent.proxy = agent.proxy.with_ceiling(ceiling.clone());
    let calls = [("write_file", json!({"path": "f", "content": ""})), ("report_intent", json!({"intent": "a"}))];
    let (events, results) = finish_turn(agent.start_turn(&calls).await).await;
    assert_eq!(agent.model.get_last_request().get_tool_names(), ["read_file", "list_directory"]);
    results.into_iter().for_each(|result| assert_contains(result.unwrap_err(), "Do not retry"));
    assert!(!agent.resolve_path("f").exists());
    let [degraded_payload] = &get_payloads(&events, "run.degraded")[..] else { panic!("{events:?}") };
    assert_eq!(
        (&degraded_payload["toolName"], &degraded_payload["permissionBindingId"]),
        (&json!("write_file"), &json!(ceiling.binding_id))
    );
}

#[tokio::test]
async fn the_first_decision_applies_and_repeats_are_idempotent() {
    let agent = TestAgent::start_with(&[], |config| config.auto_approve_tools = true).await;
    for (first_route, second_route, expected_state) in
        [(DENY_PATH, APPROVE_PATH, "denied"), (APPROVE_PATH, DENY_PATH, "approved")]
    {
        agent.write_file("build/file", "");
        let (turn, request_id) = wait_for_request(&agent, "run_command", json!({ "command": "rm  -rf build" })).await;
        let (status, approval_status) =
            agent.send_json(Method::GET, &format!("{APPROVE_PATH}/{request_id}"), json!(null)).await;
        assert_eq!(
            (status, &approval_status["state"], &approval_status["toolName"]),
            (200, &json!("pending"), &json!("run_command"))
        );
        assert!(agent.resolve_path("build").exists());
        for (route, expected_applied) in [(first_route, true), (first_route, false), (second_route, false)] {
            let (status, reply) =
                agent.post_json(route, json!({ "runId": "r1-rai", "requestId": request_id, "scope": "odd" })).await;
            assert_eq!(
                (status, &reply["state"], &reply["applied"]),
                (200, &json!(expected_state), &json!(expected_applied))
            );
        }
        let (events, results) = finish_turn(turn).await;
        let is_approved = first_route == APPROVE_PATH;
        assert_eq!(
            get_payloads(&events, "tool.approval_resolved"),
            [json!({"requestId": request_id, "runId": "r1", "approved": is_approved})]
        );
        assert_eq!((results[0].is_ok(), agent.resolve_path("build").exists()), (is_approved, !is_approved));
    }
}

#[tokio::test]
async fn a_bad_decision_is_refused_and_the_request_stays_open() {
    let agent = TestAgent::start().await;
    let (_turn, request_id) = request_rm_command_approval(&agent).await;
    for (route, body, status, field, value) in [
        (APPROVE_PATH, json!({}), 400, "message", "requestId"),
        (DENY_PATH, json!({"requestId": " "}), 400, "message", "requestId"),
        (APPROVE_PATH, json!({"requestId": request_id, "scopeExpiresAt": "soon"}), 400, "message", "scopeExpiresAt"),
        (APPROVE_PATH, json!({"requestId": "nope"}), 404, "state", "unknown"),
        (APPROVE_PATH, json!({"requestId": request_id, "runId": "r2"}), 409, "state", "run_mismatch"),
        ("/question-answers", json!({"requestId": request_id, "answer": "yes"}), 404, "state", "unknown"),
    ] {
        let reply = agent.post_json(route, body).await;
        assert_eq!(reply.0, status, "{reply:?}");
        assert_contains(reply.1[field].as_str().unwrap(), value);
    }
    assert_eq!(agent.post_json(DENY_PATH, json!({ "requestId": request_id })).await.1["applied"], true);
}

#[tokio::test]
async fn a_pending_approval_sends_heartbeats_and_expires_after_its_timeout() {
    let agent = TestAgent::start_with(&["--approval-seconds", "14"], |_| {}).await;
    let (turn, request_id) = request_rm_command_approval(&agent).await;
    let (events, results) = finish_turn(turn).await;
    assert_eq!(get_payloads(&events, "tool.approval_pending")[0]["requestId"], request_id);
    assert_contains(results[0].as_ref().unwrap_err(), "nobody approved it in time. Do not retry");
    assert_contains(agent.get_model_tool_result(), "the approval request expired");
    assert_eq!(
        get_payloads(&events, "tool.approval_resolved"),
        [json!({"requestId": request_id, "runId": "r1", "approved": false, "expired": true})]
    );
    assert_eq!(agent.post_json(APPROVE_PATH, json!({ "requestId": request_id })).await.1["state"], "expired");
    assert!(agent.resolve_path("build").exists());
}

#[tokio::test]
async fn another_worker_finds_a_pending_request_and_a_cancel_expires_it() {
    let agent = TestAgent::start().await;
    let (turn, request_id) =
        wait_for_request(&agent, "run_command", json!({ "command": format!("echo rm -rf {API_KEY}") })).await;
    let handle = turn.handle().clone();
    drop(turn);
    let run = agent.host.connect_run(agent.host.url.clone(), agent.run.id().clone());
    let pending_requests = run.get_pending_requests(&handle.message_id).await.unwrap();
    assert_eq!(pending_requests.approvals[0].request_id, request_id);
    assert!(!format!("{pending_requests:?}").contains(API_KEY));
    assert_eq!(run.get_pending_requests("another turn").await.unwrap(), Default::default());
    run.decide(&request_id, Decision::Approve(Default::default())).await.unwrap();
    assert!(finish_turn(RemoteAgentProxy::new(&run).resume(&handle, 0).await.unwrap()).await.1[0].is_ok());

    let (turn, request_id) = request_rm_command_approval(&agent).await;
    turn.cancel().await.unwrap();
    assert!(collect_turn(turn).await.1.is_err());
    assert_eq!(agent.post_json(APPROVE_PATH, json!({ "requestId": request_id })).await.1["state"], "expired");
}

/// Starts a loopback HTTP server and an agent that may fetch from it. Returns the agent and the server's URL.
async fn start_fetch_agent(configure: impl FnOnce(&mut RunConfig)) -> (TestAgent, String) {
    let port = start_server(Router::new().fallback(async || "page")).await;
    let configure = |config: &mut _| {
        allow_network_and_previews(config);
        configure(config);
    };
    (TestAgent::start_with(&["--fetch-allow", "127.0.0.1"], configure).await, format!("http://127.0.0.1:{port}/"))
}

/// Fetches `url`, and returns whether the call ran without an approval request.
async fn is_preapproved(agent: &TestAgent, url: &str) -> bool {
    let mut turn = agent.start_turn(&[("web_fetch", json!({ "url": url }))]).await;
    let is_preapproved = loop {
        match turn.next().await.unwrap().unwrap().event {
            Event::AutoApproved(_) => break true,
            Event::ApprovalRequired(request) => {
                break agent.run.decide(&request.request_id, Decision::Deny).await.is_err();
            }
            _ => {}
        }
    };
    assert_eq!(finish_turn(turn).await.1[0].is_ok(), is_preapproved);
    is_preapproved
}

#[tokio::test]
async fn the_approval_scope_determines_which_urls_are_preapproved() {
    for (scope, covers_same_url, covers_other_url) in
        [("once", false, false), ("Run", true, false), ("tool", true, true), ("always", true, true)]
    {
        let (agent, url) = start_fetch_agent(|_| {}).await;
        let (turn, request_id) = wait_for_request(&agent, "web_fetch", json!({ "url": url })).await;
        assert_eq!(
            agent.post_json(APPROVE_PATH, json!({ "requestId": request_id, "scope": scope })).await.1["url"],
            url
        );
        assert_eq!(finish_turn(turn).await.1, [Ok("page".into())]);
        assert_eq!(
            (is_preapproved(&agent, &url).await, is_preapproved(&agent, &format!("{url}other")).await),
            (covers_same_url, covers_other_url),
            "{scope}"
        );
    }
}

#[tokio::test]
async fn a_provisional_scope_is_finalized_rolled_back_or_expires() {
    let (agent, url) = start_fetch_agent(|_| {}).await;
    let approve_with_scope = async |expires_at: jiff::Timestamp| {
        let (turn, request_id) = wait_for_request(&agent, "web_fetch", json!({ "url": url })).await;
        let decision =
            json!({ "requestId": request_id, "scope": "tool", "scopeGrantId": "g", "scopeExpiresAt": expires_at });
        let reply = agent.post_json(APPROVE_PATH, decision).await.1;
        finish_turn(turn).await;
        (request_id, reply)
    };
    let set_grant_state = async |request_id: &str, action: &str, grant: &str| {
        let (status, reply) =
            agent.post_json(&format!("{APPROVE_PATH}/{request_id}/{action}"), json!({ "scopeGrantId": grant })).await;
        format!("{status} {} {} {}", reply["state"], reply["finalized"], reply["rolledBack"])
    };
    let get_time_after_seconds = |seconds| jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds);
    const SCOPE_NOT_FOUND_SUMMARY: &str = r#"409 "scope_not_found" false false"#;
    assert_eq!(approve_with_scope(get_time_after_seconds(-1)).await.1["state"], "denied");

    let (request_id, reply) = approve_with_scope(get_time_after_seconds(3600)).await;
    assert_eq!(reply["scopeGrantId"], "g");
    assert!(is_preapproved(&agent, &url).await);
    assert_eq!(set_grant_state(&request_id, "rollback", "other").await, SCOPE_NOT_FOUND_SUMMARY);
    assert_eq!(set_grant_state(&request_id, "rollback", "g").await, r#"200 "rolled_back" false true"#);
    assert_eq!(set_grant_state(&request_id, "finalize", "g").await, SCOPE_NOT_FOUND_SUMMARY);
    assert!(!is_preapproved(&agent, &url).await);

    let expires_at = get_time_after_seconds(2);
    let (request_id, _) = approve_with_scope(expires_at).await;
    testkit::wait_until("the scope has expired", async || jiff::Timestamp::now() > expires_at).await;
    assert_eq!(set_grant_state(&request_id, "finalize", "g").await, SCOPE_NOT_FOUND_SUMMARY);

    let (request_id, _) = approve_with_scope(get_time_after_seconds(3600)).await;
    for _ in 0..2 {
        assert_eq!(set_grant_state(&request_id, "finalize", "g").await, r#"200 "finalized" true false"#);
    }
    assert!(is_preapproved(&agent, &url).await);
}

#[tokio::test]
async fn the_policy_callback_approves_only_with_auto_approved_true_and_never_a_command() {
    const APPROVAL_BODY: &str = r#"{"auto_approved":true}"#;
    for (status, body, expected) in [
        (200, APPROVAL_BODY, true),
        (200, r#"{"auto_approved":false}"#, false),
        (500, APPROVAL_BODY, false),
        (200, "?", false),
    ] {
        let (sender, mut request_receiver) = tokio::sync::mpsc::unbounded_channel();
        let policy_handler = async move |Path(tool): Path<String>, headers: HeaderMap| {
            sender.send((tool, headers)).unwrap();
            (StatusCode::from_u16(status).unwrap(), body)
        };
        let port =
            start_server(Router::new().route("/base/api/runs/r1/tool-approval-policies/{tool}", get(policy_handler)))
                .await;
        let base_url = format!("http://127.0.0.1:{port}/base/").parse().ok();
        let (agent, url) = start_fetch_agent(|config| config.tool_approval_api_base_url = base_url).await;
        assert_eq!(is_preapproved(&agent, &url).await, expected);
        let (tool, headers) = request_receiver.recv().await.unwrap();
        let token = agent.host.get_turn_token();
        assert_eq!((tool.as_str(), headers["x-agentweaver-run-id"].to_str().unwrap()), ("web_fetch", "r1"));
        assert_eq!(headers["x-agentweaver-run-token"], token.expose());
        assert_eq!(headers["authorization"], format!("Bearer {}", token.expose()));
        drop(request_rm_command_approval(&agent).await);
    }
}

#[tokio::test]
async fn a_policy_can_require_approval_for_every_command() {
    let policy = Policy { require_approval_for_all_shell: true, ..Policy::default() };
    let agent =
        TestAgent::start_with(&[], |config| config.binding = Some(build_binding(Operation::DEFAULT, policy))).await;
    let mut turn = agent.start_turn(&[("run_command", json!({ "command": "ls", "description": "Look" }))]).await;
    let request = json!(read_until(&mut turn, "tool.approval_required").await.event);
    assert_eq!((&request["command"], &request["intention"]), (&json!("ls"), &json!("Look")));
}

#[tokio::test]
async fn a_question_returns_its_answer_or_a_no_answer_message() {
    let question = json!({ "question": "Which?" });
    let agent = TestAgent::start().await;
    for (answer, expected) in [(Some("The blue one."), "The blue one."), (None, "Do not ask again")] {
        let (turn, request_id) = wait_for_request(&agent, "ask_question", question.clone()).await;
        assert_eq!(
            agent.run.get_pending_requests(&turn.handle().message_id).await.unwrap().questions[0].question,
            "Which?"
        );
        assert!(agent.run.answer(&request_id, answer.map(String::from)).await.unwrap().applied);
        assert!(!agent.run.answer(&request_id, Some("Too late.".into())).await.unwrap().applied);
        assert_contains(finish_turn(turn).await.1[0].as_ref().unwrap(), expected);
    }
    let agent = TestAgent::start_with(&["--question-seconds", "0.05"], |_| {}).await;
    let (events, _) = finish_turn(agent.start_turn(&[("ask_question", question)]).await).await;
    assert_eq!(get_payloads(&events, "agent.question_answered")[0]["timedOut"], true);
}

#[tokio::test]
async fn intent_and_outcome_become_events() {
    let (intent, outcome) = (json!({ "intent": "Testing" }), json!({ "achieved": true, "reason": "It passes" }));
    let agent = TestAgent::start().await;
    let (events, _) =
        finish_turn(agent.start_turn(&[("report_intent", intent.clone()), ("report_outcome", outcome.clone())]).await)
            .await;
    assert_eq!(json!(events[0].event)["backend"], "landlock");
    assert_eq!(
        (get_payloads(&events, "agent.intent"), get_payloads(&events, "run.outcome")),
        (vec![intent], vec![outcome])
    );
}
