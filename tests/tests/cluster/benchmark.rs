//! Prints the latency from `acquire` to the first delta, of a cold pod start and of a claim PATCH. Asserts no limit.
//!
//! `TURNBRIDGE_ROUNDS` sets the number of rounds; a p99 means little below 100. The model is on plain HTTP, so the
//! time excludes what a real provider adds: loading the system's certificate authorities, and its handshake.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Api, Client, Config, ResourceExt, api::Patch, config::KubeConfigOptions, runtime::wait::await_condition};
use serde_json::json;
use worker_proxy::{Pool, RemoteAgentProxy, Run, kubernetes::KubernetesPool};

use crate::{
    helm_release::{HelmRelease, POOL, is_ready},
    model::{self, build_config, read_next_delta},
};

const WARM_POD_COUNT: usize = 2;
/// Cold start latency has low variance, so it is sampled less often.
const ROUNDS_PER_COLD_START: usize = 6;
/// Stopping a pod takes seconds, so claimed pods are deleted in batches.
const ROUNDS_PER_CLEANUP: usize = 10;

fn compute_percentile_ms(durations: &[Duration], percent: usize) -> f64 {
    let mut durations = durations.to_vec();
    durations.sort();
    durations[(durations.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn acquire_to_first_delta() {
    let round_count = std::env::var("TURNBRIDGE_ROUNDS").map_or(3, |round_count| round_count.parse().unwrap());
    let release = HelmRelease::install("benchmark", json!({"host": {"warm": {"min": WARM_POD_COUNT}}})).await;
    let (model, settings) = (model::start_echo_model().await, release.create_settings());
    // The baseline PATCH uses the worker's service account and an already open connection.
    let worker_options = KubeConfigOptions { context: settings.cluster.kube_context.clone(), ..Default::default() };
    let client = Client::try_from(Config::from_kubeconfig(&worker_options).await.unwrap()).unwrap();
    let (worker_pod_api, pods) = (Api::<Pod>::namespaced(client, release.namespace), release.get_api::<Pod>());
    let pool = KubernetesPool::connect(settings).await.unwrap();
    let spec = release.get_api::<Deployment>().get(POOL).await.unwrap().spec.unwrap().template.spec;
    // No pod is starting or stopping. A claim's replacement starts while it is timed, as it does in real use.
    let wait_for_idle_pool = async || release.wait_for_warm_pods(WARM_POD_COUNT).await.remove(0);

    let [mut acquire_durations, mut first_delta_durations, mut patch_durations, mut cold_start_durations] =
        [const { Vec::new() }; 4];
    let mut runs = Vec::new();
    for round in 0..round_count {
        wait_for_idle_pool().await;
        let start_time = Instant::now();
        let run = pool.acquire(build_config(&model, &format!("run-{round}"))).await.unwrap();
        acquire_durations.push(start_time.elapsed());
        let mut turn = RemoteAgentProxy::new(&run).turn("ping").await.unwrap();
        read_next_delta(&mut turn).await;
        first_delta_durations.push(start_time.elapsed());
        turn.finish().await.unwrap();
        runs.push(run);

        let pod = worker_pod_api.get(&wait_for_idle_pool().await.name_any()).await.unwrap();
        let claim_patch =
            json!({"metadata": {"resourceVersion": pod.resource_version(), "labels": {"turnbridge/state": "claimed"}}});
        let start_time = Instant::now();
        worker_pod_api.patch_metadata(&pod.name_any(), &Default::default(), &Patch::Merge(claim_patch)).await.unwrap();
        patch_durations.push(start_time.elapsed());

        if round % ROUNDS_PER_COLD_START == 0 {
            wait_for_idle_pool().await;
            let name = format!("cold-{round}");
            let pod = json!({"metadata": {"name": name, "labels": {"turnbridge/state": "claimed"}}, "spec": spec});
            let (pod, start_time) = (serde_json::from_value(pod).unwrap(), Instant::now());
            pods.create(&Default::default(), &pod).await.unwrap();
            await_condition(pods.clone(), &name, |pod: Option<&Pod>| pod.is_some_and(is_ready)).await.unwrap();
            cold_start_durations.push(start_time.elapsed());
        }
        if runs.len() == ROUNDS_PER_CLEANUP {
            try_join_all(runs.drain(..).map(Run::release)).await.unwrap();
            release.run_kubectl(&["delete", "pods", "--selector=turnbridge/state=claimed", "--wait=false"]);
            release.wait_until_no_claims().await;
        }
    }

    println!("\n{:<26}{:>10}{:>10}{:>10}", "", "samples", "p50 ms", "p99 ms");
    for (name, durations) in [
        ("acquire to first delta", &first_delta_durations),
        ("  of which acquire", &acquire_durations),
        ("bare claim PATCH", &patch_durations),
        ("cold pod to Ready", &cold_start_durations),
    ] {
        println!(
            "{name:<26}{:>10}{:>10.1}{:>10.1}",
            durations.len(),
            compute_percentile_ms(durations, 50),
            compute_percentile_ms(durations, 99)
        );
    }
    let [first_delta_ms, patch_ms, cold_start_ms] = [&first_delta_durations, &patch_durations, &cold_start_durations]
        .map(|durations| compute_percentile_ms(durations, 50));
    println!(
        "p50: {:.1} times below the cold pod (goal 20), {:.1} times the PATCH (goal 4)",
        cold_start_ms / first_delta_ms,
        first_delta_ms / patch_ms
    );
}
