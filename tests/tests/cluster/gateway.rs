//! The chart's gateway, called with a service account's token.

use k8s_openapi::api::core::v1::Service;
use reqwest::StatusCode;
use serde_json::{Value, json};
use testkit::model::{Gate, Reply};

use crate::{
    helm_release::{HelmRelease, build_https_client, wait_until},
    model,
};

const GATEWAY_HOSTNAME: &str = "turnbridge-gateway.gateway.svc";
const CALLER_SUBJECT: &str = "system:serviceaccount:gateway:caller";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_service_account_token_runs_a_task_in_a_warm_pod() {
    let (release, gate) = (HelmRelease::create_namespace("gateway").await, Gate::new());
    let (model, _database) = (model::start_echo_model().await, release.create_volume("database"));
    let agent_release = json!({
        "tenant": "acme", "name": "echo", "version": "1.0.0", "status": "Published", "description": "Echoes.",
        "skills": [{"id": "echo", "name": "Echo", "description": "Echoes.", "tags": ["test"]}],
        "instructions": "You echo.",
        "provider": {"type": "openai", "baseUrl": model.base_url(), "model": "m"},
        "operations": ["observe"],
    });
    release.deploy(json!({"gateway": {
        "enabled": true,
        "releases": {"echo": agent_release},
        "policy": {"tenants": {"acme": {}}},
        "serviceAccountTokens": {"workloads": [{"subject": CALLER_SUBJECT, "tenant": "acme", "scope": ["runs:submit", "observe"]}]},
        "database": {"volume": {"existingClaim": "database"}},
    }}));
    release.run_kubectl(&["create", "serviceaccount", "caller"]);
    release.run_kubectl(&["rollout", "status", "deployment/turnbridge-gateway", "--timeout=120s"]);
    let warm_pods = release.wait_for_warm_pods(2).await;

    let build_client = async |service: &str| {
        let ip = release.get_api::<Service>().get(service).await.unwrap().spec.unwrap().cluster_ip.unwrap();
        build_https_client(
            &format!("{service}.gateway.svc"),
            &ip,
            &release.read_secret("turnbridge-gateway-trust")["ca.crt"],
        )
    };
    let (gateway_client, broker_client) =
        (build_client("turnbridge-gateway").await, build_client("turnbridge-broker").await);
    let host_args = warm_pods[0].spec.as_ref().unwrap().containers[0].args.as_ref().unwrap();
    let broker_url = host_args.iter().find_map(|arg| arg.strip_prefix("--mcp-url=")).unwrap();
    wait_until("the broker listens at the hosts' --mcp-url and requires a token", async || {
        broker_client.post(broker_url).send().await.is_ok_and(|reply| reply.status() == StatusCode::UNAUTHORIZED)
    })
    .await;
    let agent_url = format!("https://{GATEWAY_HOSTNAME}/agents/acme/echo");
    let fetch_card =
        async || gateway_client.get(format!("{agent_url}/.well-known/agent-card.json")).send().await?.text().await;
    wait_until("the card is served", async || fetch_card().await.is_ok_and(|card| card.contains(&agent_url))).await;

    let send_message = |account: &str, audience: &str| {
        let token = release.run_kubectl(&["create", "token", account, "--audience", audience]);
        let message = json!({"message": {"role": "ROLE_USER", "messageId": "m1", "parts": [{"text": "Hello"}]}});
        gateway_client
            .post(format!("{agent_url}/message:send"))
            .bearer_auth(token.trim())
            .header("A2A-Version", "1.0")
            .json(&message)
            .send()
    };
    assert_eq!(send_message("caller", "another-service").await.unwrap().status(), StatusCode::UNAUTHORIZED);
    assert!(send_message("default", "turnbridge").await.unwrap().status().is_client_error());
    assert_eq!(model.request_count(), 0);

    model.push([Reply::wait_for_gate(&gate).then(Reply::from_text("From a pod."))]);
    let (reply, ()) = tokio::join!(send_message("caller", "turnbridge"), async {
        model.wait_for_requests(1).await;
        let [claimed_pod] = &release.list_claimed_pods().await[..] else { panic!("not one claimed pod") };
        assert!(warm_pods.iter().any(|pod| pod.metadata.uid == claimed_pod.metadata.uid));
        gate.open();
    });
    let task = &reply.unwrap().json::<Value>().await.unwrap()["task"];
    assert_eq!(task["status"]["state"], "TASK_STATE_COMPLETED", "{task}");
    assert!(task["artifacts"].to_string().contains("From a pod."), "{task}");
    let runs = release.run_kubectl(&["exec", "deployment/turnbridge-gateway", "--", "a2a-gateway", "runs", "--json"]);
    assert!(runs.contains(CALLER_SUBJECT), "{runs}");
}
