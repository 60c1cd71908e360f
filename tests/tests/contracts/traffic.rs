//! Records the requests and responses of a real host and gateway, for a validator that knows only the published files.

use codec::configure::ConfigureRequest;
use codec::{Binding, Operation, Policy, TaskId, TurnMessage, TurnSetup, preview, route};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use std::process::Command;
use testkit::model::{Reply, ScriptedModel};
use testkit::{TestHost, get_binary_path, wait_until};

const RELEASE_YAML: &str = "
tenant: acme
name: reviewer
version: 1.2.0-rc.1
status: Published
description: Reviews a patch.
skills: [{id: review, name: Review, description: Reviews a patch., tags: [code]}]
instructions: You review patches.
provider: {type: openai, baseUrl: 'https://api.example.com/v1', model: m, apiKeyEnv: KEY, wireApi: responses}
operations: [observe, workspace.read]
";

struct TrafficRecorder {
    host: TestHost,
    exchanges: Mutex<Vec<Value>>,
}

impl TrafficRecorder {
    /// Sends a request, without a body if `body` is null. Returns the JSON response, or null if it is not JSON.
    async fn send_request(&self, method: Method, path: &str, body: Value) -> Value {
        let request = self.host.build_request(method.clone(), path);
        let response = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        let media_type = response.headers().get("content-type").map(|value| value.to_str().unwrap().to_owned());
        let (status, reply) = (response.status().as_u16(), response.text().await.unwrap());
        self.exchanges.lock().push(json!({
            "method": method.as_str(), "path": path, "body": body, "status": status, "type": media_type, "reply": reply,
        }));
        serde_json::from_str(&reply).unwrap_or_default()
    }

    async fn get(&self, path: &str) -> Value {
        self.send_request(Method::GET, path, Value::Null).await
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.send_request(Method::POST, path, body).await
    }

    async fn run_turn(&self, id: &str) {
        let history = json!([{"role": "user", "text": "earlier"}, {"role": "assistant", "text": "yes"}]);
        let setup = Some(serde_json::from_value::<TurnSetup>(json!({"runId": "r1", "history": history})).unwrap());
        let message = TurnMessage { message_id: id.into(), setup, prompt: "go".into(), ..TurnMessage::default() };
        self.post("/a2a/agent/v1/message:stream", serde_json::from_slice(&message.to_json()).unwrap()).await;
    }

    async fn run_command_turn(&self) {
        let setup =
            Some(serde_json::from_value(json!({"command": {"script": "exit 1", "timeoutMs": 60_000}})).unwrap());
        let message = TurnMessage { message_id: "command".into(), setup, ..TurnMessage::default() };
        self.post("/a2a/agent/v1/message:stream", serde_json::from_slice(&message.to_json()).unwrap()).await;
    }

    /// Waits for a pending request in `list_name` (`approvals` or `questions`), and returns its id.
    async fn wait_for_request_id(&self, list_name: &str) -> String {
        let mut id = Value::Null;
        wait_until(list_name, async || {
            id = self.get(route::PENDING_REQUESTS).await[list_name][0]["requestId"].clone();
            id.is_string()
        })
        .await;
        id.as_str().unwrap().into()
    }

    async fn call_configure_routes(&self, model: &ScriptedModel) {
        let mut config = self.host.build_config(model);
        let policy = Policy { network_enabled: true, ..Policy::default() };
        config.binding = Some(Binding::new(&config.run_id, Operation::ALL.iter().copied(), policy));
        let body = ConfigureRequest { config, turn_token: self.host.get_turn_token() }.to_json().unwrap();
        self.get(route::HEALTH).await;
        self.get("/a2a/agent/v1/card").await;
        self.post(route::CONFIGURE, json!({})).await;
        self.post(route::CONFIGURE, serde_json::from_slice(&body).unwrap()).await;
        self.post(route::CONFIGURE, self.host.build_config_json(model)).await;
        self.get("/a2a/agent/v1/card").await;
        self.post(route::MCP_TOKEN, json!({"mcpBrokerToken": "a token"})).await;
        let copilot_credential =
            json!({"snapshotReference": "s", "accessToken": "a token", "expiresAt": "2099-01-01T00:00:00Z"});
        self.post(route::COPILOT_CREDENTIAL, copilot_credential).await;
        self.post(route::WRITE_BACK, Value::Null).await;
    }

    async fn call_decision_routes(&self) {
        let (id, scope) = (self.wait_for_request_id("approvals").await, json!({"scopeGrantId": "g"}));
        self.post(route::TOOL_APPROVALS, json!({"requestId": id, "runId": "another"})).await;
        self.post(route::TOOL_APPROVALS, json!({"requestId": id, "scope": "run", "scopeGrantId": "g"})).await;
        self.get(&format!("/tool-approvals/{id}")).await;
        self.post(&format!("/tool-approvals/{id}/finalize"), scope.clone()).await;
        self.post("/tool-approvals/unknown/rollback", scope).await;
        self.post(route::TOOL_DENIALS, json!({"requestId": "unknown"})).await;
        self.post(route::TOOL_DENIALS, json!({"requestId": self.wait_for_request_id("approvals").await})).await;
        self.post(
            route::QUESTION_ANSWERS,
            json!({"requestId": self.wait_for_request_id("questions").await, "answer": "yes"}),
        )
        .await;
    }

    async fn call_preview_routes(&self) {
        let start_response = self.post(preview::PROCESSES_PATH, json!({"command": "sleep 600"})).await;
        let session_path = format!(
            "{}/{}",
            preview::PROCESSES_PATH,
            start_response["session_id"].as_str().unwrap_or_else(|| panic!("{start_response}"))
        );
        self.post(&format!("{session_path}/observe-bound-port"), json!({"timeoutSeconds": 1})).await;
        self.post(&format!("{session_path}/health-check"), json!({"port": self.host.url.port()})).await;
        self.post(&format!("{session_path}/retain"), Value::Null).await;
        self.send_request(Method::DELETE, &session_path, Value::Null).await;
        self.post(&format!("{}/unknown/retain", preview::PROCESSES_PATH), Value::Null).await;
    }
}

/// Runs `a2a-gateway check` on variants of `RELEASE_YAML`. Returns each variant and whether it was accepted.
fn check_releases() -> Vec<Value> {
    let edits = [
        ("", ""),
        ("operations", "operation"),
        ("name: reviewer", "name: a/b"),
        ("1.2.0-rc.1", "one"),
        ("Published", "Live"),
        ("openai", "unknown"),
        ("workspace.read", "everything"),
        ("instructions: You review patches.", ""),
        ("description: Reviews a patch.\n", "description: ' '\n"),
    ];
    let directory = tempfile::tempdir().unwrap();
    let check_release = |(old_text, new_text): (&str, &str)| {
        let (text, file) = (RELEASE_YAML.replace(old_text, new_text), directory.path().join("release.yaml"));
        std::fs::write(&file, &text).unwrap();
        let check_output =
            Command::new(get_binary_path("a2a-gateway")).env_clear().arg("check").arg(file).output().unwrap();
        assert_eq!(
            check_output.status.success(),
            old_text.is_empty(),
            "{text}{}",
            String::from_utf8_lossy(&check_output.stderr)
        );
        json!({"release": serde_saphyr::from_str::<Value>(&text).unwrap(), "accepted": check_output.status.success()})
    };
    edits.map(check_release).into()
}

#[tokio::test]
#[ignore = "run by tests/e2e contracts"]
async fn real_traffic_and_releases_match_the_published_files() {
    let build_remove_call = |name| Reply::from_tool_call("run_command", json!({"command": format!("rm -rf {name}")}));
    let model = ScriptedModel::start([
        Reply::from_error(503, "busy"),
        Reply::from_tool_call("report_intent", json!({"intent": "tidy up"})),
        build_remove_call("a"),
        build_remove_call("b"),
        Reply::from_tool_call("ask_question", json!({"question": "Go on?"})),
        Reply::from_tool_call("report_outcome", json!({"achieved": true, "reason": "tidy"})),
        Reply::from_text("done").with_usage(10, 2),
        Reply::from_error(400, "no"),
    ])
    .await;
    let recorder = TrafficRecorder { host: TestHost::start().await, exchanges: Mutex::default() };
    recorder.call_configure_routes(&model).await;
    tokio::join!(recorder.run_turn("succeeds"), recorder.call_decision_routes());
    recorder.run_turn("fails").await;
    recorder.run_command_turn().await;
    for message_id in ["succeeds", "never sent"] {
        recorder
            .post(&format!("/a2a/agent/v1/tasks/{}:cancel", TaskId::from_message_id(message_id)), Value::Null)
            .await;
    }
    recorder.call_preview_routes().await;
    recorder.post(route::RELEASE, Value::Null).await;

    let record_path = recorder.host.directory().join("record.json");
    std::fs::write(
        &record_path,
        json!({"exchanges": *recorder.exchanges.lock(), "releases": check_releases()}).to_string(),
    )
    .unwrap();
    let mut validator = Command::new(std::env::var_os("CONTRACTS_PYTHON").unwrap());
    validator.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/suites/contracts/validate.py")).arg(record_path).env_clear();
    assert!(validator.status().unwrap().success());
}
