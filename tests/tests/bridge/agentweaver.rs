//! A client that sends and reads what Agentweaver 0.34's .NET worker does, and nothing more.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use codec::{Binding, Operation, Policy, RunEventDataPartCodec, TurnSetup, WriteBack};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use std::path::Path;
use std::sync::Arc;
use testkit::TestHost;
use testkit::model::{Reply, ScriptedModel};

const TURN_TOKEN: &str = "q83vEjRWeJCrze8SNFZ4kKvN7xI0VniQq83vEjRWeJA=";

fn build_binding() -> Value {
    let mut binding = json!(Binding::new(&"r1".parse().unwrap(), Operation::ALL.iter().copied(), Policy::default()));
    (binding["parentBindingId"], binding["parentVersion"], binding["policy"]["allowedOperations"]) = Default::default();
    binding
}

/// Builds the `/configure` body of Agentweaver's launcher: every field is present, and unset values are null or empty.
fn build_configure_body(host: &TestHost, model: &ScriptedModel, extra_fields: Value) -> Value {
    let mut body = json!({
        "runId": "r1", "turnBearerToken": TURN_TOKEN, "effectivePermissionBinding": build_binding(),
        "purpose": "Default",
        "userId": "", "projectId": null, "agentName": null, "copilotCredential": null, "modelProviderKey": null,
        "byokProviderConfiguration": {
            "id": "p", "name": "P", "type": "openai", "baseUrl": model.base_url(), "model": "m", "apiKey": "",
            "wireApi": null, "headers": null, "azureApiVersion": null,
        },
        "toolApprovalApiBaseUrl": null, "autoApproveTools": false, "repositoryAccessToken": null,
        "previewRunnerCredential": "", "mcpBrokerToken": null, "sharedWorkingDirectory": null,
        "workingDirectory": host.get_workspace_path(), "workspaceMode": "Shared", "sourceRepositoryPath": null,
        "sourceRef": null,
        "baseCommitSha": null, "expectedTreeHash": null, "scratchRoot": null, "commitAuthorName": null,
        "commitAuthorEmail": null,
    });
    body.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    body
}

/// The data that the .NET worker extracts from one turn.
#[derive(Debug, Default)]
struct ReceivedTurn {
    task_id: String,
    events: Vec<Value>,
    answer: String,
    write_backs: Vec<Value>,
}

async fn run_turn(host: &TestHost, context_id: &str, previous_turn: Option<&ReceivedTurn>) -> ReceivedTurn {
    let setup = json!({
        "workingDirectory": "/elsewhere", "repositoryPath": "/elsewhere", "runId": context_id,
        "isRevision": previous_turn.is_some(),
        "apiBaseUrl": "http://api.invalid", "apiKey": "unused", "userId": "",
        "effectivePermissionBinding": build_binding(),
    });
    let parts = json!([
        {"raw": BASE64_STANDARD.encode(setup.to_string()), "mediaType": TurnSetup::MEDIA_TYPE}, {"text": "task"},
    ]);
    let mut message = json!({
        "role": "ROLE_USER", "messageId": uuid::Uuid::new_v4().simple().to_string(), "contextId": context_id,
        "parts": parts,
    });
    if let Some(previous_turn) = previous_turn {
        message["referenceTaskIds"] = json!([previous_turn.task_id]);
    }
    let request = host
        .build_anonymous_request(Method::POST, "/a2a/agent/message:stream")
        .bearer_auth(TURN_TOKEN)
        .header("A2A-Version", "1.0");
    let request =
        request.header("Accept", "text/event-stream").header("Content-Type", "application/json; charset=utf-8");
    let response = request.body(json!({"message": message}).to_string()).send().await.unwrap();

    let mut received_turn = ReceivedTurn::default();
    for (_, frame) in crate::raw_client::read_frames(response).await {
        let (kind, body) = frame.as_object().unwrap().iter().next().unwrap();
        let required_keys: &[&str] = match kind.as_str() {
            "task" => &["/id", "/status/state"],
            "artifactUpdate" => &["/taskId", "/artifact/artifactId", "/artifact/parts"],
            "statusUpdate" => &["/taskId", "/status/state"],
            other => panic!("the worker ends abnormally on {other}"),
        };
        assert!(
            required_keys.iter().all(|key| body.pointer(key).is_some()) && body["contextId"] == context_id,
            "{frame}"
        );
        assert!(body.get("artifacts").is_none(), "the worker would show these twice");
        received_turn.task_id = body.pointer(required_keys[0]).unwrap().as_str().unwrap().into();
        for part in body["artifact"]["parts"].as_array().into_iter().flatten() {
            received_turn.answer += part["text"].as_str().unwrap_or_default();
            // The .NET worker ignores `data` parts, so only `raw` parts are decoded.
            let Some(raw) = part["raw"].as_str() else { continue };
            let json = serde_json::from_slice(&BASE64_STANDARD.decode(raw).unwrap()).unwrap();
            match part["mediaType"].as_str().unwrap() {
                RunEventDataPartCodec::MEDIA_TYPE => received_turn.events.push(json),
                WriteBack::MEDIA_TYPE => received_turn.write_backs.push(json),
                other => panic!("{other}"),
            }
        }
    }
    assert!(received_turn.events.iter().zip(1..).all(|(event, sequence)| event["sequence"] == sequence));
    received_turn
}

fn run_git(repository: &Path, arguments: &[&str]) -> String {
    let mut git = std::process::Command::new("git");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-c", "user.name=T", "-c", "user.email=t@example.com"]);
    let output = git.current_dir(repository).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[tokio::test]
async fn the_dotnet_worker_gets_every_event_the_answer_once_and_the_write_back() {
    let write_reply = Reply::from_text("Writing. ")
        .then(Reply::from_tool_call("write_file", json!({"path": "new.txt", "content": "made"})));
    let model = ScriptedModel::start([
        write_reply,
        Reply::from_deltas(["All ", "done"]),
        Reply::from_text("Nothing to do"),
        Reply::from_text("PASS"),
    ])
    .await;
    let host = TestHost::start().await;
    let source_repository = host.get_workspace_path();
    run_git(&source_repository, &["init", "-q", "-b", "agentweaver/r1"]);
    run_git(&source_repository, &["commit", "-q", "--allow-empty", "-m", "base"]);
    let checkout_fields = json!({
        "purpose": "ImplementationTurn", "workspaceMode": "LocalWritable", "sourceRepositoryPath": source_repository,
        "sourceRef": "agentweaver/r1",
        "baseCommitSha": run_git(&source_repository, &["rev-parse", "HEAD"]),
        "expectedTreeHash": run_git(&source_repository, &["rev-parse", "HEAD^{tree}"]),
        "scratchRoot": host.directory().join("scratch"), "commitAuthorName": "Agent",
        "commitAuthorEmail": "agent@example.com",
    });
    let configure_response = host.post_configure(&build_configure_body(&host, &model, checkout_fields)).await;
    assert_eq!(configure_response.status(), 200, "{}", configure_response.text().await.unwrap());
    let second_response = host.post_configure(&build_configure_body(&host, &model, json!({}))).await;
    assert_eq!(
        (second_response.status().as_u16(), second_response.json().await.unwrap()),
        (409, json!("Already configured"))
    );

    let first_turn = run_turn(&host, "r1", None).await;
    let event_types: Vec<_> = first_turn.events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    assert!(
        event_types.contains(&"tool.result") && event_types.ends_with(&["agent.turn.usage", "agent.turn.end"]),
        "{event_types:?}"
    );
    assert_eq!(
        (event_types[0], first_turn.answer.as_str(), first_turn.write_backs.len()),
        ("sandbox.selected", "All done", 1)
    );
    let write_back_ref = first_turn.write_backs[0]["writebackRef"].as_str().unwrap();
    assert!(write_back_ref.starts_with("refs/agentweaver/writeback/"));
    assert_eq!(run_git(&source_repository, &["show", &format!("{write_back_ref}:new.txt")]), "made");

    let revision_turn = run_turn(&host, "r1", Some(&first_turn)).await;
    assert_eq!(model.get_last_request().get_user_texts().len(), 2);
    assert_eq!(revision_turn.write_backs[0]["hasChanges"], false);
    assert_eq!(revision_turn.write_backs[0]["baseCommitSha"], first_turn.write_backs[0]["resultCommitSha"]);
    assert_eq!(run_turn(&host, "r1-rubberduck", None).await.answer, "PASS");
}

#[tokio::test]
async fn the_provider_is_validated_before_each_turn_when_that_is_configured() {
    let statuses = Arc::new(Mutex::new(vec![StatusCode::BAD_GATEWAY, StatusCode::CONFLICT, StatusCode::NO_CONTENT]));
    let handle_validation = async move |headers: HeaderMap, Json(body): Json<Value>| {
        assert_eq!(headers["authorization"], format!("Bearer {TURN_TOKEN}"));
        assert_eq!([&headers["x-agentweaver-run-id"], &headers["x-agentweaver-run-token"]], ["r1", TURN_TOKEN]);
        assert_eq!(body, json!({"expected_provider_key": "key-1"}));
        statuses.lock().pop().unwrap()
    };
    let api = axum::Router::new().route("/api/runs/r1/model-provider/validate", axum::routing::post(handle_validation));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let callback_fields = json!({
        "toolApprovalApiBaseUrl": format!("http://{}", listener.local_addr().unwrap()), "modelProviderKey": "key-1",
    });
    tokio::spawn(axum::serve(listener, api).into_future());
    let (model, host) = (ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await, TestHost::start().await);
    assert_eq!(host.post_configure(&build_configure_body(&host, &model, callback_fields)).await.status(), 200);

    assert_eq!(run_turn(&host, "r1", None).await.answer, "ok");
    for code in ["model_provider_changed", "model_provider_validation_unavailable"] {
        assert_eq!(run_turn(&host, "r1", None).await.events.pop().unwrap()["payload"]["errorCode"], code);
    }
    assert_eq!(model.request_count(), 1);
}

#[tokio::test]
async fn a_failed_checkout_has_its_code_and_leaves_the_host_spent() {
    let (model, host) = (ScriptedModel::start([]).await, TestHost::start().await);
    run_git(&host.get_workspace_path(), &["init", "-q", "-b", "main"]);
    run_git(&host.get_workspace_path(), &["commit", "-q", "--allow-empty", "-m", "base"]);
    let checkout_fields = json!({
        "workspaceMode": "LocalReadOnly", "sourceRepositoryPath": host.get_workspace_path(), "sourceRef": "main",
        "baseCommitSha": "1".repeat(40), "expectedTreeHash": "2".repeat(40),
    });
    for (extra_fields, code) in [
        (checkout_fields.clone(), "workspace_base_commit_mismatch"),
        (checkout_fields, "workspace_base_commit_mismatch"),
        (json!({}), "host_spent"),
    ] {
        let reply = host.post_configure(&build_configure_body(&host, &model, extra_fields)).await;
        assert_eq!(reply.status(), 409);
        assert_eq!(reply.json::<Value>().await.unwrap()["error"], code);
    }
    assert_eq!(crate::raw_client::get_health(&host).await, (503, json!("spent")));
}
