//! From `helm install` to the first turn, and from `helm uninstall` to an empty namespace.

use k8s_openapi::api::{core::v1::Pod, networking::v1::NetworkPolicy};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::{Value, json};
use testkit::model::{Reply, ScriptedModel};
use worker_proxy::Pool;

use crate::{
    helm_release::{HelmRelease, POOL, run_program, try_run_program, wait_for_value, wait_until},
    model::{self, assert_turn_succeeds, build_config, parse_run_id},
};

/// Builds the worker pod shown in the chart's `notes`, with `command`, `model` and `arguments`, and no API key.
pub fn build_worker_pod(notes: &str, command: &str, model: &ScriptedModel, arguments: &[&str]) -> Value {
    let manifest = notes.split_once("<<'END'\n").unwrap().1.split_once("\nEND\n").unwrap().0;
    let mut pod: Value = serde_saphyr::from_str(manifest).unwrap();
    let container = &mut pod["spec"]["containers"][0];
    container["envFrom"] = json!([]);
    let args = container["args"].as_array_mut().unwrap();
    args[0] = command.into();
    *args.last_mut().unwrap() = format!("--base-url={}", model.base_url()).into();
    args.extend(arguments.iter().map(|argument| json!(argument)));
    pod
}

/// Runs a pod to completion and returns its log.
pub async fn run_pod(release: &HelmRelease, pod: Value) -> String {
    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
    release.create_object(pod);
    let phase = wait_for_value("the worker ends", async || {
        let status = release.get_api::<Pod>().get(&name).await.unwrap().status?;
        status.phase.filter(|phase| phase == "Succeeded" || phase == "Failed")
    });
    let (phase, log) = (phase.await, release.run_kubectl(&["logs", &name]));
    assert_eq!(phase, "Succeeded", "{log}");
    release.run_kubectl(&["delete", "pod", &name]);
    log
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_worker_pod_runs_a_sandboxed_command_and_uninstalling_leaves_nothing() {
    let release = HelmRelease::create_namespace("install").await;
    let notes = release.deploy(json!({}));
    assert!(release.run_helm(&["test", POOL], "").contains("Succeeded"));

    let command = "echo ran as $(id -u) >note && cat note; cat /turnbridge/tls/tls.key";
    let model = model::start_scripted_model(|_| Reply::from_text("All done.")).await;
    model.push([Reply::from_tool_call("run_command", json!({"command": command}))]);
    let log = run_pod(&release, build_worker_pod(&notes, "run", &model, &["Look around"])).await;
    assert!(log.contains("All done."), "{log}");
    let output = &model.get_last_request().get_tool_results()[0];
    assert!(output.contains("ran as 65532") && output.contains("tls.key: Permission denied"), "{output}");
    release.wait_until_no_claims().await;
    // The same user outside the sandbox can read tls.key, so the denial came from the sandbox.
    let standby_pod = release.wait_for_warm_pods(2).await[0].name_any();
    release.run_kubectl(&["exec", &standby_pod, "--", "grep", "--quiet", "PRIVATE KEY", "/turnbridge/tls/tls.key"]);

    for denied_action in [["get", "secrets"], ["create", "pods"], ["patch", "deployments"], ["update", "configmaps"]] {
        let args = ["auth", "can-i", "--namespace=install", "--as=system:serviceaccount:install:turnbridge-worker"];
        assert_eq!(
            try_run_program("kubectl", &[&args[..], &denied_action].concat(), ""),
            Err("no\n".into()),
            "{denied_action:?}"
        );
    }

    let _unreleased_run = release.connect_pool().await.acquire(build_config(&model, "kept")).await.unwrap();
    let claimed_pod = release.get_run_pod(&parse_run_id("kept")).await;
    let policy = release.get_api::<NetworkPolicy>().get("turnbridge-host").await.unwrap().spec.unwrap();
    assert!(Selector::try_from(policy.pod_selector.unwrap()).unwrap().matches(claimed_pod.labels()));
    let status_table = release.run_kubectl(&["exec", "deployment/turnbridge-manager", "--", "worker-proxy", "status"]);
    let row = status_table.lines().find(|line| line.contains(&claimed_pod.name_any())).expect(&status_table);
    assert!(row.contains("claimed") && row.contains("kept") && status_table.contains("warm "), "{status_table}");

    release.run_helm(&["uninstall", POOL], "");
    let kinds = "all,leases,secrets,configmaps,serviceaccounts,roles,rolebindings,networkpolicies";
    wait_until("only Kubernetes' default objects remain", async || {
        release.run_kubectl(&["get", kinds, "--output=name"]) == "configmap/kube-root-ca.crt\nserviceaccount/default\n"
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn the_plain_manifests_give_a_working_pool() {
    let (release, model) = (HelmRelease::create_namespace("turnbridge").await, model::start_echo_model().await);
    let manifests = include_str!("../../../deploy/manifests.yaml")
        .replace("image: turnbridge-", "image: localhost/turnbridge-")
        .replace(":0.1.0", ":test");
    let all_manifests = run_program("deploy/make-secrets", &[], "") + "---\n" + &manifests;
    run_program("kubectl", &["create", "--namespace=turnbridge", "--filename=-"], &all_manifests);
    assert_turn_succeeds(&release.connect_pool().await.acquire(build_config(&model, "plain")).await.unwrap()).await;
}
