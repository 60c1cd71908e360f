//! The Copilot image in a `restricted` pod, with the scripted model as a mock of GitHub's service.

use codec::{CopilotCredential, RunConfig, Secret};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use testkit::model::{API_KEY, Reply, ScriptedModel, build_github_routes};
use worker_proxy::{Pool, RemoteAgentProxy};

use crate::{
    helm_release::HelmRelease,
    model::{NODE_IP, parse_run_id},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_copilot_pool_runs_a_turn_with_a_command() {
    let model = ScriptedModel::start_at(NODE_IP, build_github_routes(), |_| Reply::from_text("Done.")).await;
    model.push([Reply::from_tool_call("run_command", json!({"command": "echo sum=$((40 + 2))"}))]);
    let url_variables = ["COPILOT_API_URL", "COPILOT_DEBUG_GITHUB_API_URL"];
    let arguments = url_variables.map(|name| format!("--copilot-env={name}=http://{}", model.address()));
    let release = HelmRelease::install("copilot", json!({"host": {"copilot": true, "extraArgs": arguments}})).await;

    let credential = CopilotCredential {
        snapshot_reference: "s".into(),
        access_token: Secret::new(API_KEY),
        expires_at: Timestamp::now() + SignedDuration::from_hours(1),
    };
    let run = release.connect_pool().await.acquire(RunConfig::new(parse_run_id("copilot"), credential)).await.unwrap();
    let outcome = RemoteAgentProxy::new(&run).turn("Add").await.unwrap().finish().await.unwrap();
    assert_eq!(outcome.answer, "Done.");
    assert!(model.get_last_request().get_tool_results()[0].contains("sum=42"));
}
