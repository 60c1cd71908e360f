//! A host's lifecycle: it accepts one configuration, and its routes require that run's token.

use crate::raw_client::{self, STREAM_PATH, assert_rejected, build_message, get_health};
use futures::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use testkit::TestHost;
use testkit::model::{Reply, ScriptedModel};

/// Every route but `/healthz` and `/configure`, and one that does not exist.
pub const ROUTES: &[(Method, &str)] = &[
    (Method::POST, STREAM_PATH),
    (Method::POST, "/a2a/agent/message:stream"),
    (Method::POST, "/a2a/agent/message:send"),
    (Method::GET, "/a2a/agent/v1/card"),
    (Method::GET, "/a2a/agent/card"),
    (Method::GET, "/.well-known/agent-card.json"),
    (Method::POST, "/a2a/agent/v1/tasks/00000000000000000000000000000000:cancel"),
    (Method::POST, "/configure/mcp-token"),
    (Method::POST, "/configure/copilot-credential"),
    (Method::POST, "/write-back"),
    (Method::POST, "/release"),
    (Method::POST, "/tool-approvals"),
    (Method::POST, "/tool-denials"),
    (Method::GET, "/tool-approvals/x"),
    (Method::POST, "/question-answers"),
    (Method::GET, "/pending-requests?taskId=x"),
    (Method::POST, "/preview-runner/processes"),
    (Method::GET, "/healthz/x"),
    (Method::GET, "/no-such-route"),
];

#[tokio::test]
async fn every_route_rejects_requests_before_configuration_and_without_the_token_after() {
    let (model, host) = (ScriptedModel::start([]).await, TestHost::start().await);
    assert_eq!(get_health(&host).await, (200, json!("standby")));
    for (method, path) in ROUTES {
        assert_rejected(
            host.build_request(method.clone(), path).json(&build_message("m", "hi")),
            503,
            "NOT_CONFIGURED",
        )
        .await;
    }
    assert_eq!(host.post_configure(&host.build_config_json(&model)).await.status(), 200);
    assert_eq!(get_health(&host).await, (200, json!("ready")));
    for (method, path) in ROUTES {
        let build_request = || {
            host.build_anonymous_request(method.clone(), path)
                .header("A2A-Version", "1.0")
                .json(&build_message("m", "hi"))
        };
        assert_eq!(build_request().send().await.unwrap().headers()["www-authenticate"], "Bearer");
        for wrong_token in ["", &host.get_turn_token().expose()[1..]] {
            assert_rejected(build_request().bearer_auth(wrong_token), 401, "turn token").await;
        }
    }
    assert_eq!(model.request_count(), 0);
}

#[tokio::test]
async fn exactly_one_of_fifty_concurrent_configurations_is_accepted() {
    let (model, host) = (ScriptedModel::start([]).await, TestHost::start().await);
    let build_body = |index: usize| {
        let mut body = host.build_config_json(&model);
        body["turnBearerToken"] = format!("{index:032}").into();
        body
    };
    let statuses =
        join_all((0..50).map(async |index| host.post_configure(&build_body(index)).await.status().as_u16())).await;
    assert_eq!(statuses.iter().filter(|status| **status == 409).count(), 49);
    let accepted_index = statuses.iter().position(|status| *status == 200).unwrap();
    for index in 0..50 {
        let card_request =
            host.build_anonymous_request(Method::GET, "/a2a/agent/card").bearer_auth(format!("{index:032}"));
        assert_eq!(card_request.send().await.unwrap().status(), if index == accepted_index { 200 } else { 401 });
    }
    let repeated_reply: Value = host.post_configure(&build_body(accepted_index)).await.json().await.unwrap();
    let directory = host.get_workspace_path().canonicalize().unwrap();
    assert_eq!(repeated_reply, json!({"configured": true, "runId": "r1", "effectiveWorkingDirectory": directory}));
}

#[tokio::test]
async fn an_invalid_configuration_names_its_cause_and_leaves_the_host_in_standby() {
    let (model, host) = (ScriptedModel::start([Reply::from_text("fine")]).await, TestHost::start().await);
    let copilot_credential = json!({"snapshotReference": "s", "accessToken": "t", "expiresAt": "2999-01-01T00:00:00Z"});
    let build_provider =
        |url: &str| json!({"type": "openai", "baseUrl": url, "model": "m", "apiKey": "a-real-looking-key"});
    let cases = [
        ("runId", Value::Null, 400, "runId"),
        ("runId", json!(7), 400, "runId"),
        ("turnBearerToken", json!("short"), 400, "32"),
        ("copilotCredential", copilot_credential, 400, "exactly one"),
        ("byokProviderConfiguration", Value::Null, 400, "exactly one"),
        ("byokProviderConfiguration", json!({"type": "openai", "model": "m"}), 400, "baseUrl"),
        ("byokProviderConfiguration", build_provider("http://model.invalid/v1"), 400, "plain"),
        ("toolApprovalApiBaseUrl", json!("http://api.invalid"), 400, "AGENT_HOST_ALLOW_PLAIN_HTTP_CALLBACKS"),
        ("purpose", json!("Other"), 400, "purpose"),
        ("mcpBrokerToken", json!("token"), 400, "mcpBrokerToken"),
        ("effectivePermissionBinding", json!({"schemaVersion": 1}), 400, "effectivePermissionBinding"),
        ("workspaceMode", json!("Sideways"), 422, "workspace_mode_invalid"),
        ("workspaceMode", json!("LocalReadOnly"), 422, "sourceRepositoryPath"),
        ("sharedWorkingDirectory", json!(host.directory().join("state")), 422, "sharedWorkingDirectory"),
        ("sharedWorkingDirectory", json!(host.get_workspace_path().join("../../state")), 422, "sharedWorkingDirectory"),
    ];
    for (field, value, status, cause) in cases {
        let mut body = host.build_config_json(&model);
        body[field] = value;
        assert_rejected(host.build_anonymous_request(Method::POST, "/configure").json(&body), status, cause).await;
    }
    for (body, cause) in [("{\"runId\":", "malformed JSON"), ("", "malformed JSON"), ("[]", "object")] {
        assert_rejected(host.build_anonymous_request(Method::POST, "/configure").body(body), 400, cause).await;
    }
    assert_eq!(get_health(&host).await, (200, json!("standby")));

    let body_with_bom_and_crlf = format!("\u{feff}{:#}\n", host.build_config_json(&model)).replace('\n', "\r\n");
    assert_eq!(
        host.build_anonymous_request(Method::POST, "/configure")
            .body(body_with_bom_and_crlf)
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    assert_eq!(
        raw_client::get_final_state(
            &raw_client::fetch_items(raw_client::post_turn(&host, &build_message("m", "hi"))).await
        ),
        "TASK_STATE_COMPLETED"
    );
}

#[tokio::test]
async fn a_restarted_host_is_spent() {
    let model = ScriptedModel::start([]).await;
    let mut host = TestHost::start().await;
    host.restart().await;
    assert_eq!(get_health(&host).await, (200, json!("standby")), "a host that had no run may restart");
    host.configure_run(&host.build_config(&model)).await.unwrap();
    host.restart().await;
    let build_request = |method, path| testkit::host::build_http_client().request(method, host.url.join(path).unwrap());
    assert_rejected(build_request(Method::GET, "/healthz"), 503, "spent").await;
    assert_rejected(build_request(Method::POST, "/configure").json(&host.build_config_json(&model)), 409, "host_spent")
        .await;
    assert_rejected(
        build_request(Method::POST, STREAM_PATH).bearer_auth(host.get_turn_token().expose()),
        503,
        "HOST_SPENT",
    )
    .await;
}

#[tokio::test]
async fn one_hosts_token_is_rejected_by_another() {
    let model = ScriptedModel::start([]).await;
    let ((first_host, _), (second_host, _)) =
        tokio::join!(TestHost::start_configured(&model, &[]), TestHost::start_configured(&model, &[]));
    let build_card_request = |token: codec::Secret| {
        second_host.build_anonymous_request(Method::GET, "/a2a/agent/card").bearer_auth(token.expose())
    };
    assert_rejected(build_card_request(first_host.get_turn_token()), 401, "turn token").await;
    assert_eq!(build_card_request(second_host.get_turn_token()).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_request_for_another_pod_is_rejected() {
    let (model, host) = (ScriptedModel::start([]).await, TestHost::start_with(&["--pod-uid", "mine"]).await);
    let build_configure_request = |uid| {
        host.build_anonymous_request(Method::POST, "/configure")
            .header("Turnbridge-Pod-Uid", uid)
            .json(&host.build_config_json(&model))
    };
    assert_rejected(build_configure_request("other"), 421, "WRONG_POD").await;
    assert_eq!(build_configure_request("mine").send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn without_tls_browser_requests_are_rejected() {
    let (model, host) = (ScriptedModel::start([]).await, TestHost::start().await);
    for (name, value) in [("Origin", "https://page.example"), ("Host", "rebound.example:8088")] {
        let request = host
            .build_anonymous_request(Method::POST, "/configure")
            .header(name, value)
            .json(&host.build_config_json(&model));
        assert_rejected(request, 403, "FOREIGN_ORIGIN").await;
    }
    assert_eq!(get_health(&host).await, (200, json!("standby")));
}
