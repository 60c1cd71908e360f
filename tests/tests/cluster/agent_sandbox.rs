//! `SandboxClaimPool` against the real API server and real pods, with a mock of the agent-sandbox controller.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;
use worker_proxy::{Pool, kubernetes::SandboxClaimPool};

use crate::{
    helm_release::{HelmRelease, POOL, get_pod_ip, is_ready, wait_for_value, wait_until},
    model::{self, assert_turn_succeeds, build_config, parse_run_id},
};

const NAMESPACE: &str = "agent-sandbox";

fn build_api_resource(kind: &str) -> ApiResource {
    let group = if kind == "Sandbox" { "agents.x-k8s.io" } else { "extensions.agents.x-k8s.io" };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1beta1", kind))
}

/// Builds the CRD of the kind `name`, with its real subresources and a schema that preserves unknown fields.
fn build_crd(name: &str) -> Value {
    let ApiResource { group, plural, .. } = build_api_resource(name);
    let spec = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {}});
    let mut version = json!({"name": "v1beta1", "served": true, "storage": true, "subresources": {"status": {}}});
    version["schema"]["openAPIV3Schema"] = json!({"type": "object", "properties": {"spec": spec, "status": spec}});
    if name == "SandboxWarmPool" {
        version["subresources"]["scale"] =
            json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"});
        version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["replicas"] =
            json!({"type": "integer", "default": 1});
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": name, "plural": plural}, "versions": [version]},
    })
}

fn build_owner_references(object: &DynamicObject, kind: &str) -> Value {
    json!([{"apiVersion": build_api_resource(kind).api_version, "kind": kind, "name": object.name_any(), "uid": object.uid()}])
}

/// Runs one reconciliation: assigns ready Sandboxes to new claims, and refills the pool.
async fn reconcile(client: &Client) -> anyhow::Result<()> {
    let get_api = |name| Api::<DynamicObject>::namespaced_with(client.clone(), NAMESPACE, &build_api_resource(name));
    let (claims, sandboxes, pods) =
        (get_api("SandboxClaim"), get_api("Sandbox"), Api::<Pod>::namespaced(client.clone(), NAMESPACE));
    let pool = get_api("SandboxWarmPool").get(POOL).await?;
    let mut warm_sandboxes = sandboxes.list(&Default::default()).await?.items;
    warm_sandboxes.retain(|sandbox| sandbox.owner_references()[0].kind == "SandboxWarmPool");

    for _ in warm_sandboxes.len() as u64..pool.data["spec"]["replicas"].as_u64().unwrap() {
        let template =
            get_api("SandboxTemplate").get(pool.data["spec"]["sandboxTemplateRef"]["name"].as_str().unwrap()).await?;
        let (mut pod, name) = (template.data["spec"]["podTemplate"].clone(), format!("warm-{}", fastrand::u32(..)));
        let metadata = json!({"name": name, "ownerReferences": build_owner_references(&pool, "SandboxWarmPool")});
        let sandbox = json!({"apiVersion": build_api_resource("Sandbox").api_version, "kind": "Sandbox", "metadata": metadata, "spec": {"podTemplate": pod}});
        let sandbox = sandboxes.create(&Default::default(), &serde_json::from_value(sandbox)?).await?;
        pod["metadata"]["name"] = json!(name);
        pod["metadata"]["ownerReferences"] = build_owner_references(&sandbox, "Sandbox");
        pods.create(&Default::default(), &serde_json::from_value(pod)?).await?;
    }

    let current_claims = claims.list(&Default::default()).await?.items;
    for (claim, sandbox) in current_claims.iter().filter(|claim| claim.data.get("status").is_none()).zip(warm_sandboxes)
    {
        assert_eq!(
            claim.data["spec"],
            json!({"warmPoolRef": {"name": POOL}}),
            "anything more would force a cold start"
        );
        let pod = pods.get(&sandbox.name_any()).await?;
        if is_ready(&pod) {
            let owner_patch = json!({"metadata": {"ownerReferences": build_owner_references(claim, "SandboxClaim")}});
            sandboxes.patch(&sandbox.name_any(), &Default::default(), &Patch::Merge(owner_patch)).await?;
            let ready_condition = json!({"type": "Ready", "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": claim.metadata.creation_timestamp});
            let status = json!({"conditions": [ready_condition], "sandbox": {"name": sandbox.name_any(), "podIPs": [get_pod_ip(&pod)]}});
            claims
                .patch_status(&claim.name_any(), &Default::default(), &Patch::Merge(json!({"status": status})))
                .await?;
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn sandbox_claims_are_created_shared_attached_and_released() {
    let (release, model) = (HelmRelease::create_namespace(NAMESPACE).await, model::start_echo_model().await);
    for name in ["Sandbox", "SandboxClaim", "SandboxTemplate", "SandboxWarmPool"] {
        release.create_object(build_crd(name));
    }
    release.run_kubectl(&["wait", "crd", "--all", "--for=condition=Established"]);
    release.deploy(json!({"host": {"backend": "agent-sandbox"}}));
    // This pod could belong to any run, so it must not be reported as the reason why another claim waits.
    release.create_unschedulable_pod(json!({"turnbridge/pool": POOL}));
    let connect_pool = async || SandboxClaimPool::connect(release.create_settings()).await.unwrap();
    let (first_pool, second_pool) = (connect_pool().await, connect_pool().await);

    let pending_run_config = build_config(&model, "early");
    wait_until("a claim without a controller reports that", async || {
        let claim = first_pool.claim(&pending_run_config.run_id).with_timeout(Duration::from_secs(1));
        claim
            .configure(|| async { Ok(pending_run_config.clone()) })
            .await
            .err()
            .unwrap()
            .message
            .contains("controller running")
    })
    .await;

    // Once the pod is assigned to this claim, its failure is reported.
    wait_until("no claim is left", async || release.run_kubectl(&["get", "sandboxclaims", "--output=name"]).is_empty())
        .await;
    let metadata = json!({"name": "stuck"});
    release.create_object(
        json!({"apiVersion": build_api_resource("Sandbox").api_version, "kind": "Sandbox", "metadata": metadata}),
    );
    let reason = parking_lot::Mutex::new(String::new());
    let claim = first_pool.claim(&pending_run_config.run_id).on_progress(|progress| *reason.lock() = progress.reason);
    let assign_sandbox = async {
        let find_claim =
            async || release.run_kubectl(&["get", "sandboxclaims", "--output=name"]).lines().next().map(String::from);
        let (name, status) =
            (wait_for_value("the SandboxClaim exists", find_claim).await, json!({"status": {"sandbox": metadata}}));
        release.run_kubectl(&["patch", &name, "--subresource=status", "--type=merge", "--patch", &status.to_string()]);
        wait_until("the progress report names the pod", async || {
            reason.lock().contains("pod stuck cannot be scheduled")
        })
        .await;
    };
    tokio::select! {
        outcome = claim.configure(|| async { Ok(pending_run_config.clone()) }) => panic!("{outcome:?}"),
        () = assign_sandbox => {}
    }
    release.run_kubectl(&["delete", "pod/stuck", "sandbox/stuck"]);

    let client = release.client.clone();
    let _controller = AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            if let Err(error) = reconcile(&client).await {
                eprintln!("the mock controller will try again: {error}");
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }));
    let claims = (
        first_pool.acquire(build_config(&model, "a")),
        second_pool.acquire(build_config(&model, "a")),
        first_pool.acquire(build_config(&model, "b")),
    );
    let (run_a, second_run_a, run_b) = tokio::try_join!(claims.0, claims.1, claims.2).unwrap();
    assert!(run_a.pod_uid() == second_run_a.pod_uid() && run_a.pod_uid() != run_b.pod_uid());
    assert_turn_succeeds(&run_b).await;
    let attached_run = second_pool.attach(&parse_run_id("a")).await.unwrap();
    assert_turn_succeeds(&attached_run).await;

    // After the pod is deleted, the run's next SandboxClaim has a new name.
    release.run_kubectl(&["delete", "pod", &release.get_run_pod(&parse_run_id("b")).await.name_any()]);
    let run_b = first_pool.acquire(build_config(&model, "b")).await.unwrap();
    assert_turn_succeeds(&run_b).await;

    let pods = [
        release.get_run_pod(&parse_run_id("a")).await.name_any(),
        release.get_run_pod(&parse_run_id("b")).await.name_any(),
    ];
    tokio::try_join!(attached_run.release(), run_b.release()).unwrap();
    wait_until("the claims and their pods are gone", async || {
        let remaining_objects = release.run_kubectl(&["get", "sandboxclaims,pods", "--output=name"]);
        !remaining_objects.contains("sandboxclaim") && !pods.iter().any(|pod| remaining_objects.contains(pod))
    })
    .await;
}
