//! The subcommands and flags of `a2a-gateway`.

use aws_lc_rs::{
    encoding::{AsDer, EcPrivateKeyRfc5915Der},
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn every_command_has_help_with_an_example() {
    let deployment = Deployment::new().await;
    for command in ["", "serve", "dev", "token", "runs", "check", "completions"] {
        assert!(deployment.run_command(&format!("{command} --help")).await.contains("Example"), "{command}");
    }
    assert_eq!(deployment.run_command("--version").await, format!("a2a-gateway {}\n", env!("CARGO_PKG_VERSION")));
    assert!(deployment.run_command("completions bash").await.contains("--allow-push-to"));
}

#[tokio::test]
async fn runs_lists_and_shows_runs_and_escapes_their_text() {
    let deployment = Deployment::new().await;
    assert!(
        deployment.run_failing_command("runs --data data").await.contains("there is no database at data/gateway.db")
    );
    let gateway = deployment.start_dev("").await;
    let task = deployment
        .create_client(&gateway, "ann\u{1b}[2J", "runs:submit")
        .await
        .send_and_wait(build_message("hi"))
        .await;

    let (list_output, details) = (
        deployment.run_command("runs --data data").await,
        deployment.run_command(&format!("runs --data data {}", get_task_id(&task))).await,
    );
    assert!(
        list_output.contains(&format!("{}  Completed", get_task_id(&task))) && list_output.contains("acme/helper"),
        "{list_output}"
    );
    for line in [
        "version: 1.0.0",
        "  kind: external caller",
        "  workload: ann\\u{1b}[2J",
        "    state: Accepted",
        "receipts: none",
    ] {
        assert!(details.lines().any(|actual_line| actual_line == line), "{line} is not in {details}");
    }
    assert!(!format!("{list_output}{}", gateway.read_log()).contains('\u{1b}'));
    assert_eq!(deployment.run_command("runs --data data --json --state WaitingForApproval").await, "");
    assert_eq!(deployment.run_command("runs --data data --json --tenant acme").await.lines().count(), 1);
}

#[tokio::test]
async fn unsafe_or_invalid_settings_fail_at_startup() {
    let deployment = Deployment::new().await;
    let _running_gateway = deployment.start_dev("").await;
    let dev_command = "dev --releases releases --listen";
    assert!(
        deployment
            .run_failing_command(&format!("{dev_command} 127.0.0.1:0 --data data"))
            .await
            .contains("another gateway is using it")
    );
    assert!(
        deployment.run_failing_command(&format!("{dev_command} 0.0.0.0:0 --data other")).await.contains("in the clear")
    );
    let format_issuer_policy = |issuer: &str, extra_fields: &str| {
        format!("tenants: {{acme: {{}}}}\nissuers: [{{issuer: {issuer:?}, audience: a, {extra_fields}}}]")
    };
    let policies = [
        ("tenants:\n  acme: {limit: 1}".to_owned(), "policy.yaml:2: unknown field `limit`"),
        (format_issuer_policy("https://127.0.0.1", "tenants: [acme], algorithms: [HS256]"), "HMAC"),
        (format_issuer_policy("https://127.0.0.1", "tenants: [acne]"), "not under `tenants`"),
        (format_issuer_policy("http://login.invalid", "tenants: [acme]"), "must be an https URL"),
        (
            format_issuer_policy(
                "https://127.0.0.1",
                "workloads: [{subject: s, tenant: acme, scope: 'runs:submit, observe'}]",
            ),
            "workload s: the scope \"runs:submit,\" grants nothing",
        ),
        ("tenants: {acme: {connections: {x: {inbound: {tokenEnv: UNSET, scope: []}}}}}".into(), "UNSET is not set"),
        (
            "tenants: {acme: {connections: {x: {inbound: {tokenEnv: PATH, scope: []}}}}}".into(),
            "at least 32 characters",
        ),
    ];
    for (policy, cause) in policies {
        deployment.write_file("policy.yaml", policy);
        let stderr = deployment
            .run_failing_command(&format!("{dev_command} 127.0.0.1:0 --data other --policy policy.yaml"))
            .await;
        assert!(stderr.contains(cause), "{stderr}");
    }
    let stderr = deployment.run_failing_command("runs --database postgres://me:hunter2@[bad/db").await;
    assert!(stderr.contains("malformed") && !stderr.contains("hunter2"), "{stderr}");
}

#[tokio::test]
async fn serve_uses_tls_and_publishes_old_and_new_keys() {
    let deployment = Deployment::new().await;
    let certified_key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    deployment.write_file("tls.crt", certified_key.cert.pem());
    deployment.write_file("tls.key", certified_key.signing_key.serialize_pem());
    deployment.write_file("ca.crt", format!("\u{feff}{}", certified_key.cert.pem()));
    let issuer = json!({"issuer": "https://127.0.0.1", "audience": "a", "tenants": ["acme"], "caFile": "ca.crt"});
    let policy = json!({"issuers": [issuer], "tenants": {"acme": {"apiKeyEnv": ["MODEL_KEY"]}}});
    deployment.write_file("policy.yaml", policy.to_string());
    // SEC1, the format that OpenSSL and Helm write.
    let sec1_key: EcPrivateKeyRfc5915Der =
        EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap().private_key().as_der().unwrap();
    let format_pem_section = |label: &str, der: &[u8]| {
        format!("-----BEGIN {label}-----\r\n{}\r\n-----END {label}-----\r\n", BASE64_STANDARD.encode(der))
    };
    let curve_section = format_pem_section("EC PARAMETERS", b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07");
    deployment.write_file("new.pem", curve_section + &format_pem_section("EC PRIVATE KEY", sec1_key.as_ref()));
    deployment.issue_token("acme", "makes-the-key", "runs:submit").await;

    let file_flags = "--tls-dir . --policy policy.yaml --database runs.db --signing-key new.pem,data/signing-key.pem";
    let gateway = deployment
        .start_gateway(&format!("serve --local-hosts --public-url https://agents.test/a2a/ {file_flags}"))
        .await;
    let https_client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_der(certified_key.cert.der()).unwrap()]);
    let https_client = https_client.build().unwrap();
    let fetch_json = async |path: &str| {
        https_client.get(format!("{}/{path}", gateway.url)).send().await.unwrap().json::<Value>().await.unwrap()
    };
    assert!(gateway.url.starts_with("https://"));
    let keys = fetch_json(".well-known/jwks.json").await["keys"].take();
    assert!(keys[0]["kid"] != keys[1]["kid"] && keys[1]["crv"] == "P-256" && keys[0]["d"].is_null(), "{keys}");
    let card = fetch_json("agents/acme/helper/.well-known/agent-card.json").await;
    assert_eq!(card["supportedInterfaces"][1]["url"], "https://agents.test/a2a/agents/acme/helper/rpc");
}
