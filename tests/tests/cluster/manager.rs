//! Scaling, reaping, and their metrics.

use futures::future::join_all;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::ResourceExt;
use serde_json::json;
use testkit::observability::MetricsEndpoint;
use worker_proxy::Pool;

use crate::{
    helm_release::{HelmRelease, POOL, get_pod_ip, is_ready, wait_for_value, wait_until},
    model::{self, build_config},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn two_managers_scale_reap_and_report_and_helm_does_not_undo_it() {
    let values = json!({
        "host": {"warm": {"min": 1, "max": 3, "scaleDownAfterSeconds": 2}, "leaseSeconds": 15, "nodeSelector": {"opened": "scale"}},
        "manager": {"replicas": 2},
        "monitoring": {"enabled": true, "podMonitor": false, "rules": false},
    });
    let release = HelmRelease::install("scale", values.clone()).await;
    let (model, pool) = (model::start_echo_model().await, release.connect_pool().await);
    let read_replicas =
        async || release.get_api::<Deployment>().get(POOL).await.unwrap().spec.unwrap().replicas.unwrap();
    let metrics_endpoints = wait_for_value("both managers serve metrics", async || {
        let managers = release.list_objects::<Pod>("app.kubernetes.io/component=manager").await;
        let is_managing =
            |pod: &Pod| is_ready(pod) && release.run_kubectl(&["logs", &pod.name_any()]).contains("managing");
        let get_endpoint = |pod: &Pod| MetricsEndpoint { address: format!("{}:9464", get_pod_ip(pod)) };
        <[Pod; 2]>::try_from(managers)
            .ok()
            .filter(|pods| pods.iter().all(is_managing))
            .map(|pods| pods.each_ref().map(get_endpoint))
    });
    let metrics_endpoints = metrics_endpoints.await;
    let wait_for_counts = async |[warm_count, starting_count, claimed_count, waiting_count]: [usize; 4]| {
        let format_line = |state, count| format!(r#"pool_pods{{pool="turnbridge",state="{state}"}} {count}"#);
        let waiting_line = format!(r#"pool_waiting_claims{{pool="turnbridge"}} {waiting_count}"#);
        let lines = [
            &format_line("warm", warm_count),
            &format_line("starting", starting_count),
            &format_line("claimed", claimed_count),
            &waiting_line,
        ];
        for endpoint in &metrics_endpoints {
            endpoint.wait_for_metrics(&lines.map(String::as_str)).await;
        }
    };
    metrics_endpoints[0]
        .wait_for_metrics(&[
            r#"pool_min_warm_pods{pool="turnbridge"} 1"#,
            r#"pool_reaped_runs_total{pool="turnbridge"} 0"#,
        ])
        .await;

    let claims = join_all((0..4).map(|index| pool.acquire(build_config(&model, &format!("run-{index}")))));
    let (runs, ()) = tokio::join!(claims, async {
        wait_until("the pool is at its maximum", async || read_replicas().await == 3).await;
        wait_for_counts([0, 3, 0, 4]).await;
        let read_generation = async || release.get_api::<Deployment>().get(POOL).await.unwrap().metadata.generation;
        let original_generation = read_generation().await;
        release.deploy(values);
        assert_eq!(read_generation().await, original_generation);
        release.run_kubectl(&["label", "node", "node", "opened=scale", "--overwrite"]);
    });
    assert!(runs.iter().all(Result::is_ok));
    wait_until("the pool is back at its minimum", async || read_replicas().await == 1).await;
    wait_for_counts([1, 0, 4, 0]).await;
    drop(runs);

    let failed_pod = release.wait_for_warm_pods(1).await[0].name_any();
    release.run_kubectl(&["patch", "pod", &failed_pod, "--patch", r#"{"spec": {"activeDeadlineSeconds": 1}}"#]);
    wait_until("the failed pod is gone", async || {
        release.get_api::<Pod>().get_opt(&failed_pod).await.unwrap().is_none()
    })
    .await;

    let read_reaped_count = async |endpoint: &MetricsEndpoint| -> usize {
        let metrics_text = endpoint.scrape_metrics().await;
        let line = metrics_text.lines().find(|line| line.starts_with("turnbridge_pool_reaped_runs_total"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    wait_until("each abandoned run is counted once", async || {
        read_reaped_count(&metrics_endpoints[0]).await + read_reaped_count(&metrics_endpoints[1]).await == 4
    })
    .await;
}
