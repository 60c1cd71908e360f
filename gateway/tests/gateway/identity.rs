//! Authentication, and the isolation of callers from each other.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use axum::{Json, Router, routing::get};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp, jwk::Jwk};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testkit::model::Reply;

use crate::harness::*;

const PARTNER_TOKEN: &str = "a-partner-token-of-at-least-32-characters";

/// An OpenID provider with one key at a time.
struct MockIssuer {
    url: String,
    key: Arc<Mutex<(String, EncodingKey)>>,
    fetch_count: Arc<AtomicUsize>,
    is_down: Arc<AtomicBool>,
}

fn generate_key(id: &str) -> (String, EncodingKey) {
    (
        id.into(),
        EncodingKey::from_ec_der(
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialized_der(),
        ),
    )
}

impl MockIssuer {
    async fn start() -> Self {
        let (key, fetch_count) = (Arc::new(Mutex::new(generate_key("one"))), Arc::new(AtomicUsize::new(0)));
        let (current_key, fetch_counter) = (key.clone(), fetch_count.clone());
        let is_down = Arc::new(AtomicBool::new(false));
        let is_down_flag = is_down.clone();
        let serve_keys = async move || {
            fetch_counter.fetch_add(1, Ordering::SeqCst);
            if is_down_flag.load(Ordering::SeqCst) {
                return Err(http::StatusCode::BAD_GATEWAY);
            }
            let (id, key) = &*current_key.lock();
            let mut public_jwk = Jwk::from_encoding_key(key, Algorithm::ES256).unwrap();
            public_jwk.common.key_id = Some(id.clone());
            Ok(Json(json!({"keys": [{"kty": "future"}, public_jwk]})))
        };
        let address = spawn_server(|address| {
            let discovery =
                Json(json!({"issuer": format!("http://{address}"), "jwks_uri": format!("http://{address}/keys")}));
            Router::new().route("/.well-known/openid-configuration", get(discovery)).route("/keys", get(serve_keys))
        });
        Self { url: format!("http://{}", address.await), key, fetch_count, is_down }
    }

    /// Valid claims, merged with `overrides`. A null removes a claim.
    fn build_claims(&self, overrides: Value) -> Value {
        let valid_claims = json!({
            "iss": self.url, "aud": ["other", "gateway"], "sub": "ann", "tenant": "acme",
            "scope": "openid runs:submit", "exp": get_current_timestamp() + 3600,
        });
        let mut claims = valid_claims.as_object().unwrap().clone();
        claims.extend(overrides.as_object().unwrap().clone());
        claims.into_iter().filter(|(_, value)| !value.is_null()).collect()
    }

    fn issue_token(&self, overrides: Value) -> String {
        sign_token(&self.key.lock(), Algorithm::ES256, &self.build_claims(overrides))
    }
}

fn sign_token((id, key): &(String, EncodingKey), algorithm: Algorithm, claims: &Value) -> String {
    jsonwebtoken::encode(&Header { kid: Some(id.clone()), ..Header::new(algorithm) }, claims, key).unwrap()
}

/// Starts `serve` with a policy that trusts `issuer`. The `token` command creates the signing key.
async fn start_with_issuer(deployment: &mut Deployment, issuer: &MockIssuer) -> Gateway {
    deployment.issue_token("acme", "ann", "runs:submit").await;
    deployment.env.push(("PARTNER_TOKEN", format!("{PARTNER_TOKEN}\n")));
    let policy = json!({
        "issuers": [{
            "issuer": issuer.url, "audience": "gateway", "tenants": ["acme", "globex"],
            "workloads": [{"subject": "system:serviceaccount:ci:builder", "tenant": "acme", "scope": ["runs:submit", "observe"]}],
        }],
        "tenants": {
            "acme": {"apiKeyEnv": ["MODEL_KEY"], "connections": {"initech": {"inbound": {"tokenEnv": "PARTNER_TOKEN", "scope": "runs:submit"}}}},
            "globex": {},
            "unrelated": {},
        },
    });
    deployment.write_file("policy.yaml", policy.to_string());
    deployment.start_serve().await
}

#[tokio::test]
async fn invalid_tokens_are_rejected() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let task =
        gateway.build_client("acme/helper", &issuer.issue_token(json!({}))).send_and_wait(build_message("mine")).await;
    let (now, claims) = (get_current_timestamp(), issuer.build_claims(json!({})));
    let encode_segment = |value: &Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let cases = [
        (issuer.issue_token(json!({"exp": now - 5})), "expired"),
        (issuer.issue_token(json!({"exp": null})), "exp"),
        (issuer.issue_token(json!({"nbf": now + 3000})), "not valid yet"),
        (issuer.issue_token(json!({"aud": "other"})), "audience"),
        (issuer.issue_token(json!({"aud": null})), "aud"),
        (issuer.issue_token(json!({"iss": "someone else"})), "issuer is not trusted"),
        (issuer.issue_token(json!({"tenant": "unrelated"})), "no tenant"),
        (issuer.issue_token(json!({"tenant": null})), "no tenant"),
        (format!("{}.{}.", encode_segment(&json!({"alg": "none"})), encode_segment(&claims)), "algorithm"),
        (
            sign_token(&("one".into(), EncodingKey::from_secret(&[7; 64]).unwrap()), Algorithm::HS256, &claims),
            "algorithm",
        ),
        (sign_token(&generate_key("one"), Algorithm::ES256, &claims), "signature"),
        (deployment.issue_token("acme", "ann", ALL_SCOPES).await, "issuer is not trusted"),
        (format!("{PARTNER_TOKEN}x"), "neither"),
        (String::new(), "token"),
    ];
    for (token, cause) in cases {
        for client in gateway.build_client("acme/helper", &token).clone_for_each_binding() {
            for (method, params) in
                [("SendMessage", build_message("hi")), ("GetTask", build_task_params(&task)), ("ListTasks", json!({}))]
            {
                let error = client.call_method(method, params).await.unwrap_err();
                assert!(error.status == 401 && error.message.contains(cause), "{error:?} is not about {cause}");
            }
        }
    }
    assert_eq!((deployment.model.request_count(), issuer.fetch_count.load(Ordering::SeqCst)), (1, 1));
}

#[tokio::test]
async fn other_callers_cannot_access_a_task() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    deployment.write_file("releases/second.yaml", deployment.render_release("second"));
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let build_caller = |overrides| gateway.build_client("acme/helper", &issuer.issue_token(overrides));
    let ann = build_caller(json!({}));
    deployment.model.push([Reply::wait_for_disconnect()]);
    let task = ann.start_task(build_message("mine")).await;
    let webhook = json!({"taskId": get_task_id(&task), "id": "w", "url": deployment.model.base_url()});
    let calls = [
        ("GetTask", build_task_params(&task)),
        ("CancelTask", build_task_params(&task)),
        ("SubscribeToTask", build_task_params(&task)),
        ("SendMessage", build_reply(&task, "approve")),
        ("CreateTaskPushNotificationConfig", webhook.clone()),
        ("GetTaskPushNotificationConfig", webhook.clone()),
        ("ListTaskPushNotificationConfigs", webhook.clone()),
        ("DeleteTaskPushNotificationConfig", webhook),
    ];
    let other_tenant_client = build_caller(json!({"tenant": "globex", "scope": ALL_SCOPES}));
    let other_callers = [
        (other_tenant_client.clone(), "TASK_NOT_FOUND"),
        (build_caller(json!({"sub": "bob", "scope": ALL_SCOPES})), "TASK_NOT_FOUND"),
        (build_caller(json!({"azp": "another-app"})), "TASK_NOT_FOUND"),
        (gateway.build_client("acme/helper", PARTNER_TOKEN), "TASK_NOT_FOUND"),
        (gateway.build_client("acme/second", &ann.token), "TASK_NOT_FOUND"),
        (build_caller(json!({"scope": "observe"})), "INSUFFICIENT_SCOPE"),
    ];
    for (other_caller, reason) in other_callers {
        for client in other_caller.clone_for_each_binding() {
            for (method, params) in &calls {
                assert_eq!(client.expect_error_reason(method, params.clone()).await, reason, "{method}");
            }
            assert!(!format!("{:?}", client.call_method("ListTasks", json!({})).await).contains(get_task_id(&task)));
        }
    }
    assert_eq!(other_tenant_client.expect_error_reason("SendMessage", build_message("hi")).await, "NOT_FOUND");
    assert_eq!(
        build_caller(json!({"scope": "runs:approve"})).expect_error_reason("SendMessage", build_message("hi")).await,
        "INSUFFICIENT_SCOPE"
    );
    ann.wait_for_state(&task, "WORKING").await;
}

#[tokio::test]
async fn a_run_records_its_workload_and_user() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let read_run_origin = async |token: &str| {
        deployment
            .read_run_record(&gateway.build_client("acme/helper", token).send_and_wait(build_message("hi")).await)
            .await["origin"]
            .take()
    };
    let build_expected_origin =
        |issuer: &str, workload: &str, user: Option<&str>, scope: &[&str], operations: &[&str]| {
            json!({
                "kind": "external caller", "issuer": issuer, "workload": workload, "delegatedUser": user,
                "scope": scope, "operations": operations, "callDepth": 0,
            })
        };
    let delegated_token =
        issuer.issue_token(json!({"act": {"sub": "ide"}, "scope": null, "scp": ["runs:submit", "preview.manage"]}));
    assert_eq!(
        read_run_origin(&delegated_token).await,
        build_expected_origin(&issuer.url, "ide", Some("ann"), &["preview.manage", "runs:submit"], &[])
    );
    let service_account = "system:serviceaccount:ci:builder";
    let mapped_token = issuer.issue_token(json!({"sub": service_account, "tenant": null, "scope": null}));
    assert_eq!(
        read_run_origin(&mapped_token).await,
        build_expected_origin(&issuer.url, service_account, None, &["observe", "runs:submit"], &["observe"])
    );
    assert_eq!(
        read_run_origin(PARTNER_TOKEN).await,
        build_expected_origin("connection", "initech", None, &["runs:submit"], &[])
    );
}

#[tokio::test]
async fn key_rotation_accepts_the_new_key_and_rejects_the_old() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let list_tasks = async |token: &str| {
        gateway
            .build_client("acme/helper", token)
            .call_method("ListTasks", json!({}))
            .await
            .map_err(|error| error.status)
    };
    let old_token = issuer.issue_token(json!({}));
    assert!(list_tasks(&old_token).await.is_ok());
    *issuer.key.lock() = generate_key("two");
    assert!(list_tasks(&issuer.issue_token(json!({}))).await.is_ok());
    assert_eq!(issuer.fetch_count.load(Ordering::SeqCst), 2);
    assert_eq!(list_tasks(&old_token).await, Err(401));
}

#[tokio::test]
async fn token_file_is_sent_only_to_the_configured_origin() {
    let deployment = Deployment::new().await;
    deployment.issue_token("acme", "ann", "runs:submit").await;
    deployment.write_file("account-token", "own-token\n");
    let requests = Arc::new(Mutex::new(Vec::new()));
    // Each document is both an empty key set and a discovery document that points at `jwks_address`, or at its own server.
    let start_issuer = async |jwks_address: Option<std::net::SocketAddr>| {
        let requests = requests.clone();
        spawn_server(move |address| {
            Router::new().fallback(async move |headers: http::HeaderMap| {
                requests
                    .lock()
                    .push((address, headers.get("authorization").is_some_and(|value| value == "Bearer own-token")));
                let jwks_url = format!("http://{}/keys", jwks_address.unwrap_or(address));
                Json(json!({"issuer": format!("http://{address}"), "jwks_uri": jwks_url, "keys": []}))
            })
        })
        .await
    };
    let (same_origin, other_origin) = (start_issuer(None).await, start_issuer(None).await);
    let delegating_origin = start_issuer(Some(other_origin)).await;
    let cases = [
        (json!({"issuer": format!("http://{same_origin}")}), vec![(same_origin, true), (same_origin, true)]),
        (
            json!({"issuer": format!("http://{delegating_origin}")}),
            vec![(delegating_origin, true), (other_origin, false)],
        ),
        // The Helm chart's configuration: `jwksUrl` is not at the issuer's origin.
        (json!({"issuer": "cluster", "jwksUrl": format!("http://{other_origin}/keys")}), vec![(other_origin, true)]),
    ];
    for (mut issuer, expected_requests) in cases {
        let token = sign_token(&generate_key("one"), Algorithm::ES256, &json!({"iss": issuer["issuer"]}));
        (issuer["audience"], issuer["tenants"]) = (json!("gateway"), json!(["acme"]));
        issuer["tokenFile"] = json!("account-token");
        let policy = json!({"issuers": [issuer], "tenants": {"acme": {"apiKeyEnv": ["MODEL_KEY"]}}});
        deployment.write_file("policy.yaml", policy.to_string());
        let gateway = deployment.start_serve().await;
        assert_eq!(
            gateway.build_client("acme/helper", &token).expect_error_reason("ListTasks", json!({})).await,
            "UNAUTHENTICATED"
        );
        assert_eq!(std::mem::take(&mut *requests.lock()), expected_requests);
        gateway.stop().await;
    }
}

#[tokio::test]
async fn a_changed_policy_is_reloaded_and_an_invalid_one_is_ignored() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let [partner, ann] =
        [PARTNER_TOKEN, &issuer.issue_token(json!({}))].map(|token| gateway.build_client("acme/helper", token));
    let mut policy: Value =
        serde_json::from_slice(&std::fs::read(deployment.resolve_path("policy.yaml")).unwrap()).unwrap();
    deployment.write_file("policy.yaml", "tenant: {}");
    gateway.wait_for_log("keeping the last valid policy: policy.yaml:1: unknown field `tenant`").await;
    let task = partner.send_and_wait(build_message("hi")).await;

    policy["tenants"]["acme"]["connections"] = json!({});
    deployment.write_file("policy.yaml", policy.to_string());
    gateway.wait_for_log("policy reloaded").await;
    assert_eq!(partner.expect_error_reason("GetTask", build_task_params(&task)).await, "UNAUTHENTICATED");
    assert_eq!(get_state(&ann.send_and_wait(build_message("hi")).await), "COMPLETED");

    // A release is served only while the policy allows its `apiKeyEnv`.
    for (keys, status) in [(json!([]), 404), (json!(["MODEL_KEY"]), 200)] {
        policy["tenants"]["acme"]["apiKeyEnv"] = keys;
        deployment.write_file("policy.yaml", policy.to_string());
        wait_until(async || (gateway.fetch_card("acme/helper").await.status() == status).then_some(())).await;
    }
}

#[tokio::test]
async fn cached_keys_survive_a_policy_change_unless_their_source_changes() {
    let (mut deployment, issuer) = (Deployment::new().await, MockIssuer::start().await);
    let gateway = start_with_issuer(&mut deployment, &issuer).await;
    let ann = gateway.build_client("acme/helper", &issuer.issue_token(json!({})));
    ann.list_task_ids(json!({})).await;
    issuer.is_down.store(true, Ordering::SeqCst);
    let mut policy: Value =
        serde_json::from_slice(&std::fs::read(deployment.resolve_path("policy.yaml")).unwrap()).unwrap();
    let policy_changes = [
        ("/tenants/acme", "limits", json!({"concurrentRuns": 5}), None),
        ("/issuers/0", "workloads", json!([]), None),
        ("/issuers/0", "tenants", json!(["globex"]), Some(401)),
        ("/issuers/0", "jwksUrl", json!(format!("{}/moved", issuer.url)), Some(503)),
    ];
    for (reload_count, (pointer, field, value, expected_status)) in (1..).zip(policy_changes) {
        policy.pointer_mut(pointer).unwrap()[field] = value;
        deployment.write_file("policy.yaml", policy.to_string());
        wait_until(async || (gateway.read_log().matches("policy reloaded").count() == reload_count).then_some(()))
            .await;
        assert_eq!(
            ann.call_method("ListTasks", json!({})).await.err().map(|error| error.status),
            expected_status,
            "{field}"
        );
    }
}
