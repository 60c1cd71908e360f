//! Running turns during upgrades, key rotations, worker crashes, pod deletions and API outages.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use testkit::model::Reply;
use worker_proxy::{History, Pool, RemoteAgentProxy, TurnRequest, WorkflowAgent};

use crate::{
    helm_release::{HelmRelease, POOL, build_https_client, get_pod_ip, run_program, wait_until},
    model::{self, PausedTurn, assert_turn_succeeds, build_config, parse_run_id, read_next_delta},
};

const LEASE_TTL: Duration = Duration::from_secs(15);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn an_upgrade_rolls_the_standby_pods_and_does_not_interrupt_a_turn() {
    let release = HelmRelease::install("upgrade", json!({})).await;
    let (model, pool) = (model::start_echo_model().await, release.connect_pool().await);
    let run = pool.acquire(build_config(&model, "long")).await.unwrap();
    let paused_turn = PausedTurn::start(&model, &run).await;
    let get_names = |pods: Vec<Pod>| pods.iter().map(ResourceExt::name_any).collect::<HashSet<_>>();
    let read_secrets =
        || ["host-tls", "worker-tls", "token-key"].map(|name| release.read_secret(&format!("turnbridge-{name}")));
    let (old_pods, old_secrets) = (get_names(release.wait_for_warm_pods(2).await), read_secrets());

    let host_values = json!({"podAnnotations": {"revision": "2"}});
    release.deploy(json!({"host": host_values}));
    wait_until("the standby pods are new", async || {
        get_names(release.wait_for_warm_pods(2).await).is_disjoint(&old_pods)
    })
    .await;
    assert!(read_secrets() == old_secrets, "an upgrade must keep the keys");
    paused_turn.assert_completes().await;

    let pod = release.get_run_pod(&parse_run_id("long")).await;
    let https_client = build_https_client("agent-host", get_pod_ip(&pod), &old_secrets[1]["ca.crt"]);
    let fetch_certificate = async || {
        let reply = https_client.get("https://agent-host:8088/healthz").send().await.unwrap();
        reply.extensions().get::<reqwest::tls::TlsInfo>().unwrap().peer_certificate().unwrap().to_vec()
    };
    let old_certificate = fetch_certificate().await;
    release.deploy(json!({"host": host_values, "tls": {"generation": 2}, "tokenKey": {"generation": 2}}));
    assert!(read_secrets().iter().zip(&old_secrets).all(|(new, old)| new != old), "a new generation must replace them");
    // A change to the pod makes the kubelet deliver the files now, rather than within a minute.
    release.run_kubectl(&["annotate", "pod", &pod.name_any(), "resync=1"]);
    wait_until("the running host shows its new certificate", async || fetch_certificate().await != old_certificate)
        .await;
    // This also writes the new files to the first worker's credentials directory.
    let second_pool = release.connect_pool().await;
    assert_turn_succeeds(&second_pool.attach(&parse_run_id("long")).await.unwrap()).await;
    let _new_run = pool.acquire(build_config(&model, "new")).await.unwrap();
    let keys: HashSet<_> =
        release.list_leases().await.iter().map(|lease| lease.annotations()["turnbridge/token-key"].clone()).collect();
    assert_eq!(keys.len(), 2, "the first worker must have picked up the new key");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_deleted_pod_is_a_retryable_error_and_the_run_gets_a_new_one() {
    let release = HelmRelease::install("deleted", json!({"host": {"drainSeconds": 1}})).await;
    let (model, pool) = (model::start_echo_model().await, release.connect_pool().await);
    for delete_flags in [&[][..], &["--force", "--grace-period=0"]] {
        let run = pool.acquire(build_config(&model, "deleted-pod")).await.unwrap();
        let paused_turn = PausedTurn::start(&model, &run).await;
        release.run_kubectl(
            &[&["delete", "pod", &release.get_run_pod(&parse_run_id("deleted-pod")).await.name_any()], delete_flags]
                .concat(),
        );
        let error = paused_turn.turn.finish().await.unwrap_err();
        assert!(error.retryable, "{error:?}");
        let error = pool.attach(&parse_run_id("deleted-pod")).await.err().unwrap();
        assert!(error.retryable && error.code == "agent_host_gone", "{error:?}");
    }
    assert_turn_succeeds(&pool.acquire(build_config(&model, "deleted-pod")).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_crashed_workers_turn_is_resumed_by_another_or_else_reaped() {
    let values = json!({"host": {"leaseSeconds": LEASE_TTL.as_secs(), "drainSeconds": 1}, "manager": {"replicas": 2}});
    let (release, model) = (HelmRelease::install("takeover", values).await, model::start_echo_model().await);
    let (first_pool, second_pool) = (release.connect_pool().await, release.connect_pool().await);

    let run = first_pool.acquire(build_config(&model, "resumed")).await.unwrap();
    let PausedTurn { turn, gate, sequence } = PausedTurn::start(&model, &run).await;
    let handle = turn.handle().clone();
    drop((turn, run, first_pool));
    let attached_run = second_pool.attach(&parse_run_id("resumed")).await.unwrap();
    let mut turn = RemoteAgentProxy::new(&attached_run).resume(&handle, sequence).await.unwrap();
    gate.open();
    assert_eq!(read_next_delta(&mut turn).await, (sequence + 1, " after".into()));
    assert_eq!((turn.finish().await.unwrap().answer.as_str(), model.request_count()), ("before after", 1));

    // A holder that has been replaced cannot end the run.
    let current_run = second_pool.attach(&parse_run_id("resumed")).await.unwrap();
    attached_run.release().await.unwrap();
    assert_turn_succeeds(&current_run).await;

    model.push([Reply::wait_for_disconnect()]);
    let mut worker = release.build_worker_command();
    worker.args(["run", "--pool", POOL, "--provider=openai", "--model=m", "--base-url", &model.base_url(), "Wait"]);
    let mut worker = worker.spawn().unwrap();
    model.wait_for_requests(3).await;
    assert_eq!(release.list_claimed_pods().await.len(), 2);
    worker.kill().await.unwrap();
    wait_until("the killed worker's pod is reaped", async || release.list_claimed_pods().await.len() == 1).await;
    assert_eq!(release.list_leases().await.len(), 1);
    assert_turn_succeeds(&current_run).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_run_releases_its_pod_and_continues_on_a_new_one() {
    let release = HelmRelease::install("pause", json!({})).await;
    let (model, pool, mut history) =
        (model::start_echo_model().await, release.connect_pool().await, History::default());
    let run = pool.acquire(build_config(&model, "paused")).await.unwrap();
    let first_pod_uid = run.pod_uid().to_owned();
    history.push_prompt("Shall I?");
    let mut turn = RemoteAgentProxy::new(&run).turn("Shall I?").await.unwrap();
    while let Some(event) = turn.next().await {
        history.push_event(&event.unwrap().event);
    }
    run.release().await.unwrap();
    release.wait_until_no_claims().await;
    assert_eq!(pool.attach(&parse_run_id("paused")).await.unwrap_err().code, "run_not_found");

    let run = pool.acquire(build_config(&model, "paused")).await.unwrap();
    let request = TurnRequest::revision("Yes.").with_history(history.into_entries());
    RemoteAgentProxy::new(&run).turn(request).await.unwrap().finish().await.unwrap();
    assert_ne!(run.pod_uid(), first_pod_uid);
    assert_eq!(model.get_last_request().get_user_texts(), ["Shall I?", "Yes."]);
}

/// Pauses the API server until it is dropped.
struct ApiOutage;

impl ApiOutage {
    fn start() -> Self {
        run_program("deploy/local-cluster", &["freeze"], "");
        Self
    }
}

impl Drop for ApiOutage {
    fn drop(&mut self) {
        run_program("deploy/local-cluster", &["thaw"], "");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn an_api_outage_longer_than_a_lease_neither_interrupts_nor_reaps_a_run() {
    let release = HelmRelease::install("outage", json!({"host": {"leaseSeconds": LEASE_TTL.as_secs()}})).await;
    let (model, pool) = (model::start_echo_model().await, release.connect_pool().await);
    let run = pool.acquire(build_config(&model, "steady")).await.unwrap();
    let (paused_turn, orphaned_run) =
        (PausedTurn::start(&model, &run).await, pool.acquire(build_config(&model, "orphan")).await.unwrap());
    let idle_run = pool.acquire(build_config(&model, "idle")).await.unwrap();
    release.wait_for_warm_pods(2).await;

    let outage = ApiOutage::start();
    // Nothing renews this run, so it survives only if the manager restarts its TTL after the outage.
    drop(orphaned_run);
    let (outage_claim_result, ()) = tokio::join!(pool.acquire(build_config(&model, "meanwhile")), async {
        tokio::time::sleep(LEASE_TTL * 3 / 2).await;
        assert_turn_succeeds(&idle_run).await;
        drop(outage);
    });
    assert_turn_succeeds(&outage_claim_result.unwrap()).await;

    let read_heartbeat =
        async || release.run_kubectl(&["get", "lease/turnbridge-heartbeat", "--output=jsonpath={.spec.renewTime}"]);
    let previous_heartbeat = read_heartbeat().await;
    wait_until("the manager writes a heartbeat again", async || read_heartbeat().await != previous_heartbeat).await;
    let orphaned_run = pool.attach(&parse_run_id("orphan")).await.unwrap();
    // Once this run is reaped, a whole TTL has passed since the outage.
    drop(orphaned_run);
    wait_until("the abandoned runs are reaped", async || release.list_leases().await.len() == 2).await;
    paused_turn.assert_completes().await;
    assert_turn_succeeds(&idle_run).await;
}
