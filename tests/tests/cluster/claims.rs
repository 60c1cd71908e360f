//! Many claims at once, claims that fail, and who can access a claimed pod.

use std::{
    collections::HashSet,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    task::Poll,
    time::Duration,
};

use codec::{Secret, configure::ConfigureRequest};
use futures::{
    FutureExt,
    future::{join_all, poll_fn},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use net::tls::ClientTls;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use worker_proxy::{
    Error, HostAddress, HostClient, HostState, Pool, Run, TokenKey,
    kubernetes::{ClusterSettings, KubernetesPool, KubernetesSettings},
};

use crate::{
    helm_release::{HelmRelease, build_https_client, get_pod_ip, wait_until},
    model::{self, PausedTurn, assert_turn_succeeds, build_config, parse_run_id},
};

fn create_host_client(pod: &Pod, tls_directory: &Path, token: Secret) -> HostClient {
    let (url, tls) =
        (format!("https://{}:8088", get_pod_ip(pod)).parse().unwrap(), ClientTls::load(tls_directory).unwrap());
    HostClient::new(HostAddress { url, tls: Some(tls), pod_uid: pod.uid() }, token).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_token_is_valid_only_for_its_own_pod_and_only_a_worker_can_configure() {
    let release = HelmRelease::install("tokens", json!({})).await;
    let (model, pool, worker_credentials_directory) =
        (model::start_echo_model().await, release.connect_pool().await, release.create_settings().credentials_dir);
    let _runs =
        tokio::try_join!(pool.acquire(build_config(&model, "a")), pool.acquire(build_config(&model, "b"))).unwrap();
    let (pod_a, pod_b) = (release.get_run_pod(&parse_run_id("a")).await, release.get_run_pod(&parse_run_id("b")).await);
    let key = TokenKey::new(std::fs::read(worker_credentials_directory.join("token-key")).unwrap()).unwrap();
    let token = key.derive_token(&parse_run_id("a"), &pod_a.uid().unwrap());
    assert_eq!(
        create_host_client(&pod_a, &worker_credentials_directory, token.clone()).probe().await,
        Ok(HostState::OwnRun)
    );
    assert_eq!(
        create_host_client(&pod_b, &worker_credentials_directory, token.clone()).probe().await,
        Ok(HostState::Unusable)
    );

    // A host's own TLS files, plus trust in the hosts' certificate authority, so that any rejection is the host's.
    let (standby_pod, host_tls_directory) =
        (release.wait_for_warm_pods(2).await.remove(0), tempfile::tempdir().unwrap());
    release.copy_secrets(&["turnbridge-host-tls"], host_tls_directory.path());
    std::fs::copy(worker_credentials_directory.join("ca.crt"), host_tls_directory.path().join("ca.crt")).unwrap();
    let error = create_host_client(&standby_pod, host_tls_directory.path(), token.clone())
        .configure(&build_config(&model, "c"))
        .await
        .unwrap_err();
    assert_eq!(error.code, "tls_rejected");

    let anonymous_client = build_https_client(
        "agent-host",
        get_pod_ip(&standby_pod),
        &std::fs::read(worker_credentials_directory.join("ca.crt")).unwrap(),
    );
    let body = ConfigureRequest { config: build_config(&model, "c"), turn_token: token.clone() }.to_json().unwrap();
    let reply = anonymous_client.post("https://agent-host:8088/configure").body(body).send().await.unwrap();
    assert!(matches!(reply.status().as_u16(), 401 | 403), "{reply:?}");
    assert_eq!(
        create_host_client(&standby_pod, &worker_credentials_directory, token).probe().await,
        Ok(HostState::Standby)
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn forty_runs_of_two_workers_get_forty_pods_from_a_pool_of_ten() {
    let release = HelmRelease::install("forty", json!({"host": {"warm": {"min": 10, "max": 10}}})).await;
    let (model, worker_pools) =
        (model::start_echo_model().await, [release.connect_pool().await, release.connect_pool().await]);
    release.wait_for_warm_pods(10).await;

    let claims = (0..40).map(|index| worker_pools[index % 2].acquire(build_config(&model, &format!("run-{index}"))));
    let runs: Vec<_> = join_all(claims).await.into_iter().map(Result::unwrap).collect();
    join_all(runs.iter().map(assert_turn_succeeds)).await;
    let bound_uids: HashSet<_> =
        release.list_leases().await.iter().map(|lease| lease.annotations()["turnbridge/pod-uid"].clone()).collect();
    assert_eq!(bound_uids.len(), 40);
    assert_eq!(bound_uids, release.list_claimed_pods().await.iter().map(|pod| pod.uid().unwrap()).collect());

    for release_result in join_all(runs.into_iter().map(|run| run.release())).await {
        release_result.unwrap();
    }
    release.wait_until_no_claims().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn two_workers_that_claim_one_run_get_one_pod() {
    let release = HelmRelease::install("contest", json!({"host": {"warm": {"min": 3, "max": 3}}})).await;
    let (model, first_pool, second_pool) =
        (model::start_echo_model().await, release.connect_pool().await, release.connect_pool().await);
    release.wait_for_warm_pods(3).await;
    // The later rounds find the pool empty. The configurations differ, as credentials fetched per claim would.
    for round in 1..=5 {
        let first_config = build_config(&model, &format!("run-{round}"));
        let second_config = codec::RunConfig { auto_approve_tools: true, ..first_config.clone() };
        let (first_run, second_run) =
            tokio::try_join!(first_pool.acquire(first_config), second_pool.acquire(second_config)).unwrap();
        assert_eq!(first_run.pod_uid(), second_run.pod_uid());
        assert_eq!((release.list_leases().await.len(), release.list_claimed_pods().await.len()), (round, round));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_failed_claim_does_not_change_the_lease_holder_of_a_live_run() {
    let release = HelmRelease::install("failed-claim", json!({})).await;
    let (model, holder_pool, directory) =
        (model::start_echo_model().await, release.connect_pool().await, tempfile::tempdir().unwrap());
    let config = build_config(&model, "live");
    let run = holder_pool.acquire(config.clone()).await.unwrap();
    let paused_turn = PausedTurn::start(&model, &run).await;
    let read_holder = async || release.list_leases().await.remove(0).spec.unwrap().holder_identity;
    let original_holder = read_holder().await;
    let connect_other_pool = async || {
        let settings = KubernetesSettings { credentials_dir: directory.path().into(), ..release.create_settings() };
        KubernetesPool::connect(settings).await.unwrap()
    };

    release.copy_secrets(&["turnbridge-worker-tls"], directory.path());
    std::fs::write(directory.path().join("token-key"), "k".repeat(32)).unwrap();
    assert_eq!(connect_other_pool().await.acquire(config.clone()).await.unwrap_err().code, "token_key_unknown");
    assert_eq!(read_holder().await, original_holder);

    release.copy_secrets(&["turnbridge-host-tls", "turnbridge-token-key"], directory.path());
    assert_eq!(connect_other_pool().await.acquire(config.clone()).await.unwrap_err().code, "tls_rejected");
    assert_eq!(read_holder().await, original_holder);

    let valid_pool = release.connect_pool().await;
    let failing_claim = valid_pool.claim(&config.run_id).configure(|| async { Err(Error::permanent("no_key", "")) });
    assert_eq!(failing_claim.await.unwrap_err().code, "no_key");
    assert_eq!(read_holder().await, original_holder);
    paused_turn.assert_completes().await;

    assert_eq!(valid_pool.acquire(config).await.unwrap().pod_uid(), run.pod_uid());
    assert_ne!(read_holder().await, original_holder);
}

/// Polls `claim` for at most `wakeup_count` wakeups. Returns its run if it completed.
async fn poll_claim(
    claim: &mut (impl Future<Output = Result<Run, Error>> + Unpin),
    wakeup_count: usize,
) -> Option<Run> {
    let mut remaining_polls = 0..wakeup_count;
    poll_fn(|context| match claim.poll_unpin(context) {
        Poll::Pending if remaining_polls.next().is_some() => Poll::Pending,
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(run) => {
            assert!(wakeup_count >= 3, "the claim was not stopped between its steps");
            Poll::Ready(Some(run.unwrap()))
        }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_claim_that_stops_at_any_point_blocks_and_leaks_nothing() {
    let release = HelmRelease::install("steps", json!({"host": {"warm": {"min": 4, "max": 4}}})).await;
    let (model, first_pool, second_pool) =
        (model::start_echo_model().await, release.connect_pool().await, release.connect_pool().await);

    // A dropped claim is rolled back by its worker, long before the manager would reap it.
    for wakeup_count in 0.. {
        release.wait_for_warm_pods(4).await;
        if let Some(run) =
            poll_claim(&mut first_pool.acquire(build_config(&model, &format!("dropped-{wakeup_count}"))), wakeup_count)
                .await
        {
            run.release().await.unwrap();
            break;
        }
        first_pool.settle().await;
        wait_until("the Lease is deleted", async || release.list_leases().await.is_empty()).await;
    }
    release.wait_until_no_claims().await;

    // An unpolled claim simulates a worker crash: `second_pool` takes it over, and the late rollback is fenced.
    for wakeup_count in 0.. {
        let config = build_config(&model, &format!("frozen-{wakeup_count}"));
        let mut suspended_claim = first_pool.acquire(config.clone());
        let is_finished = poll_claim(&mut suspended_claim, wakeup_count).await.is_some();
        let run = second_pool.acquire(config.clone()).await.unwrap();
        drop(suspended_claim);
        first_pool.settle().await;
        assert_turn_succeeds(&run).await;
        assert_eq!(
            release.list_claimed_pods().await.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).count(),
            1
        );
        run.release().await.unwrap();
        if is_finished {
            break;
        }
    }
    release.wait_until_no_claims().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_pod_that_fails_to_configure_is_replaced_and_the_credentials_are_fetched_again() {
    let release = HelmRelease::install("replace", json!({})).await;
    let (model, pool, run_id) = (model::start_echo_model().await, release.connect_pool().await, parse_run_id("late"));
    let (bound_pods, credentials_directory) = (Mutex::new(Vec::new()), release.create_settings().credentials_dir);
    let build_config_after_binding = || async {
        let pod = release.get_run_pod(&run_id).await.name_any();
        if bound_pods.lock().is_empty() {
            // A host that holds another run refuses this one.
            let other_client =
                create_host_client(&release.get_run_pod(&run_id).await, &credentials_directory, Secret::random());
            other_client.configure(&build_config(&model, "other")).await.unwrap();
        }
        bound_pods.lock().push(pod);
        Ok(build_config(&model, "late"))
    };
    assert_turn_succeeds(&pool.claim(&run_id).configure(build_config_after_binding).await.unwrap()).await;
    let [failed_pod, replacement_pod] = &bound_pods.into_inner()[..] else { panic!("not two pods") };
    assert_eq!(*replacement_pod, release.get_run_pod(&run_id).await.name_any());
    wait_until("the first pod is gone", async || release.get_api::<Pod>().get_opt(failed_pod).await.unwrap().is_none())
        .await;

    // A configuration that no pod would accept consumes one pod, not the whole pool.
    let (mut invalid_config, attempt_count) = (build_config(&model, "outside"), AtomicUsize::new(0));
    invalid_config.workspace = codec::WorkspaceSpec::Shared("/etc".into());
    let rejected_claim = pool.claim(&invalid_config.run_id).configure(|| async {
        attempt_count.fetch_add(1, Ordering::Relaxed);
        Ok(invalid_config.clone())
    });
    assert!(!rejected_claim.await.err().unwrap().retryable);
    assert_eq!((attempt_count.into_inner(), release.list_leases().await.len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn claims_on_an_empty_pool_are_served_in_order_across_workers() {
    let release = HelmRelease::create_namespace("order").await;
    release.deploy(json!({"host": {"warm": {"min": 1, "max": 1}, "nodeSelector": {"opened": "order"}}}));
    let (model, worker_pools) =
        (model::start_echo_model().await, [release.connect_pool().await, release.connect_pool().await]);
    let (queue_positions, served_indexes) = (Mutex::new([None; 4]), Mutex::new(Vec::new()));
    let claim_pod = async |index: usize| {
        wait_until("the previous claim waits", async || release.list_leases().await.len() >= index).await;
        let config = build_config(&model, &format!("run-{index}"));
        let claim = worker_pools[index % 2]
            .claim(&config.run_id)
            .on_progress(|progress| queue_positions.lock()[index] = Some(progress.ahead));
        let build_config_after_binding = || async {
            served_indexes.lock().push(index);
            Ok(config.clone())
        };
        claim.configure(build_config_after_binding).await.unwrap()
    };
    let allow_scheduling = async {
        wait_until("all report their position", async || *queue_positions.lock() == [0, 1, 2, 3].map(Some)).await;
        release.run_kubectl(&["label", "node", "node", "opened=order", "--overwrite"]);
    };
    tokio::join!(join_all((0..4).map(claim_pod)), allow_scheduling);
    assert_eq!(served_indexes.into_inner(), [0, 1, 2, 3]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_claim_that_gets_no_pod_reports_the_cause() {
    let release = HelmRelease::create_namespace("why").await;
    // The quota counts only pods of this PriorityClass, so it does not affect the other pools.
    let priority_class_scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["limited"]});
    let quota = json!({"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [priority_class_scope]}});
    release.create_object(json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "limited"}, "value": 0}));
    release.create_object(
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": quota}),
    );
    release.deploy(json!({"host": {"warm": {"min": 1, "max": 1}}, "pools": {
        "default": null,
        "quota": {"priorityClassName": "limited"},
        "image": {"image": {"tag": "missing"}},
        "nowhere": {"nodeSelector": {"no": "such"}},
        "crash": {"env": {"AGENT_HOST_LISTEN": "nonsense"}},
    }}));
    let (model, settings) = (model::start_echo_model().await, release.create_settings());
    let connect_pool =
        |pool: &str| KubernetesPool::connect(KubernetesSettings { pool: Some(pool.into()), ..settings.clone() });
    for (pool, code, detail) in [
        ("turnbridge-quota", "pool_quota_exceeded", "exceeded quota: none"),
        ("turnbridge-image", "pool_image_pull_failed", "turnbridge-host:missing"),
        ("turnbridge-nowhere", "pool_unschedulable", "node affinity/selector"),
        ("turnbridge-crash", "pool_pod_failing", "nonsense"),
    ] {
        let (pool, config) = (connect_pool(pool).await.unwrap(), build_config(&model, "no-pod"));
        wait_until(&format!("the error is {code}"), async || {
            let claim = pool.claim(&config.run_id).with_timeout(Duration::from_secs(1));
            let error = claim.configure(|| async { Ok(config.clone()) }).await.err().unwrap();
            error.retryable && error.code == code && error.message.contains(detail)
        })
        .await;
    }
    release.wait_until_no_claims().await;

    // On SIGINT the worker deletes its Lease before it exits.
    let mut worker = release.build_worker_command();
    worker.args(["run", "--pool=turnbridge-nowhere", "--model=m", "--base-url", &model.base_url(), "Wait"]);
    let mut worker = worker.spawn().unwrap();
    wait_until("the program waits for a pod", async || release.list_leases().await.len() == 1).await;
    kill_process(Pid::from_raw(worker.id().unwrap().try_into().unwrap()).unwrap(), Signal::INT).unwrap();
    assert_eq!((worker.wait().await.unwrap().code(), release.list_leases().await.len()), (Some(130), 0));

    assert!(connect_pool("mistyped").await.err().unwrap().message.contains("no such pool"));
    let admin_settings = ClusterSettings { kube_context: None, ..settings.cluster.clone() };
    let missing_pool_connection =
        KubernetesPool::connect(KubernetesSettings { cluster: admin_settings, ..settings.clone() });
    assert_eq!(missing_pool_connection.await.err().unwrap().code, "pool_not_found");

    let pool = connect_pool("turnbridge-image").await.unwrap();
    release.run_kubectl(&["delete", "rolebinding", "turnbridge-worker"]);
    let error = pool.acquire(build_config(&model, "denied")).await.err().unwrap();
    assert!(error.code == "kubernetes_forbidden" && !error.retryable && error.message.contains("leases"), "{error:?}");
}
