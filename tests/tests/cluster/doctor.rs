//! `worker-proxy doctor --pool`, for a healthy pool and for each fault.

use std::{path::Path, time::Duration};

use axum::{Json, Router, http::StatusCode};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use tokio::{net::TcpListener, process::Command};

use crate::{
    helm_release::{HelmRelease, POOL, run_program, wait_until},
    model,
};

/// Returns whether `doctor` passed, and its report.
async fn run_doctor(worker: &mut Command, pool: &str) -> (bool, String) {
    let output = worker.args(["doctor", "--pool", pool]).output().await.unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_check_fails((has_passed, report): &(bool, String), check: &str, expected_substrings: &[&str]) {
    let line = report.lines().find(|line| line.starts_with(&format!("FAIL  {check}: "))).expect(report);
    assert!(!has_passed && expected_substrings.iter().all(|substring| line.contains(substring)), "{report}");
}

/// Writes worker credentials to `directory` that expire in `days`, and returns the expiry time.
pub fn write_credentials(directory: &Path, days: i64) -> Timestamp {
    let expiry = Timestamp::from_second(Timestamp::now().as_second()).unwrap() + SignedDuration::from_hours(days * 24);
    let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(expiry.as_second().unsigned_abs());
    let certificate = params.self_signed(&key).unwrap().pem();
    for (file, content) in [("tls.crt", &certificate), ("ca.crt", &certificate), ("tls.key", &key.serialize_pem())] {
        std::fs::write(directory.join(file), content).unwrap();
    }
    std::fs::write(directory.join("token-key"), "k".repeat(32)).unwrap();
    expiry
}

/// Serves `api` on loopback, and writes `directory`/kubeconfig with the context that [`build_isolated_command`] uses.
pub async fn serve_mock_api(directory: &Path, api: Router) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, api).into_future());
    let contexts = json!([{"name": "c", "context": {"cluster": "c"}}]);
    let config = json!({"clusters": [{"name": "c", "cluster": {"server": server}}], "contexts": contexts});
    std::fs::write(directory.join("kubeconfig"), config.to_string()).unwrap();
}

/// Builds a `worker-proxy` command that uses only the kubeconfig and credentials in `directory`.
pub fn build_isolated_command(directory: &Path) -> Command {
    let mut worker = Command::new(testkit::get_binary_path("worker-proxy"));
    worker.env_clear().kill_on_drop(true).env("PATH", "/usr/bin:/bin").env("TURNBRIDGE_KUBE_CONTEXT", "c");
    worker.env("KUBECONFIG", directory.join("kubeconfig")).env("TURNBRIDGE_CREDENTIALS_DIR", directory);
    worker
}

#[tokio::test]
async fn doctor_checks_the_certificate_without_access_to_the_cluster() {
    let directory = tempfile::tempdir().unwrap();
    let reject_request =
        async || (StatusCode::UNAUTHORIZED, Json(json!({"kind": "Status", "code": 401, "message": "Unauthorized"})));
    let run_isolated_doctor = async || run_doctor(&mut build_isolated_command(directory.path()), POOL).await;
    let unconfigured_result = run_isolated_doctor().await;
    assert_check_fails(&unconfigured_result, "worker credentials", &["--credentials-dir"]);
    assert_check_fails(&unconfigured_result, "cluster", &["set KUBECONFIG"]);

    serve_mock_api(directory.path(), Router::new().fallback(reject_request)).await;
    for (days, expected_text) in [(-1, "expired at"), (13, "expires soon, at")] {
        let expiry = write_credentials(directory.path(), days);
        assert_check_fails(
            &run_isolated_doctor().await,
            "worker certificate",
            &[&format!("{expected_text} {expiry}"), "tls.generation"],
        );
    }
    let (expiry, unauthorized_result) = (write_credentials(directory.path(), 15), run_isolated_doctor().await);
    assert!(
        unauthorized_result.1.contains(&format!("ok    worker certificate: valid until {expiry}")),
        "{}",
        unauthorized_result.1
    );
    assert_check_fails(&unauthorized_result, "cluster", &["Unauthorized", "kubectl version"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn doctor_passes_a_healthy_pool_and_says_how_to_fix_each_fault() {
    let (release, model) = (HelmRelease::create_namespace("doctor").await, model::start_echo_model().await);
    let unschedulable_pool = json!({"warm": {"min": 1}, "nodeSelector": {"no": "such"}});
    let cold_pool = json!({"warm": {"min": 0, "max": 1}});
    release.deploy(json!({"pools": {"cold": cold_pool, "nowhere": unschedulable_pool, "refused": {"priorityClassName": "missing"}}}));
    let build_command = || {
        let mut worker = release.build_worker_command();
        worker.env("OPENAI_BASE_URL", model.base_url()).env("TURNBRIDGE_MODEL", "m");
        worker
    };
    release.wait_for_warm_pods(2).await;
    let (has_passed, report) = run_doctor(&mut build_command(), POOL).await;
    let expected_lines = ["host certificate: valid until", "sandbox: landlock", "provider: "];
    assert!(has_passed && expected_lines.iter().all(|line| report.contains(line)), "{report}");

    // A new Deployment has one replica, which the manager would keep for five minutes.
    release.run_kubectl(&["scale", "deployment/turnbridge-cold", "--replicas=0"]);
    wait_until("it has no pod", async || {
        release.list_objects::<Pod>("turnbridge/pool=turnbridge-cold").await.is_empty()
    })
    .await;
    let (has_passed, report) = run_doctor(&mut build_command(), "turnbridge-cold").await;
    assert!(has_passed && expected_lines.iter().all(|line| report.contains(line)), "{report}");
    assert!(report.contains("standby host: not checked"), "{report}");

    release.wait_for_warm_pods(2).await;
    release.create_unschedulable_pod(json!({"turnbridge/pool": POOL, "turnbridge/state": "standby"}));
    let degraded_result = run_doctor(&mut build_command(), POOL).await;
    assert_check_fails(&degraded_result, "pods", &["2 warm", "pod stuck cannot be scheduled"]);
    assert!(expected_lines.iter().all(|line| degraded_result.1.contains(line)), "{}", degraded_result.1);
    release.run_kubectl(&["delete", "pod/stuck"]);

    for (account, check, advice) in
        [("turnbridge-host", "pool", "worker Role"), ("turnbridge-manager", "permissions", "may not update leases")]
    {
        let context = release.create_settings_for(account).cluster.kube_context.unwrap();
        assert_check_fails(
            &run_doctor(build_command().env("TURNBRIDGE_KUBE_CONTEXT", context), POOL).await,
            check,
            &[advice],
        );
    }
    for (pool, cause) in [("turnbridge-nowhere", "cannot be scheduled"), ("turnbridge-refused", "no PriorityClass")] {
        wait_until("the report has the cause", async || run_doctor(&mut build_command(), pool).await.1.contains(cause))
            .await;
        assert_check_fails(&run_doctor(&mut build_command(), pool).await, "pods", &["0 warm", cause]);
        let status = build_command().args(["status", "--pool", pool]).output().await.unwrap().stdout;
        assert!(String::from_utf8_lossy(&status).contains(cause));
    }

    // A certificate that is about to expire fails its check, but the trial run still happens.
    let directory = tempfile::tempdir().unwrap();
    release
        .copy_secrets(&["turnbridge-worker-tls", "turnbridge-token-key", "turnbridge-authorities"], directory.path());
    let issue_certificate_script = "cd \"$0\" && openssl req -x509 -days 3 -subj /CN=worker -key tls.key -out tls.crt \
                 -CA $1.crt -CAkey $1.key -addext basicConstraints=CA:FALSE";
    let run_doctor_with_issuer = async |ca_name| {
        run_program("sh", &["-c", issue_certificate_script, directory.path().to_str().unwrap(), ca_name], "");
        release.wait_for_warm_pods(2).await;
        run_doctor(build_command().env("TURNBRIDGE_CREDENTIALS_DIR", directory.path()), POOL).await
    };
    let expiring_result = run_doctor_with_issuer("worker").await;
    assert_check_fails(&expiring_result, "worker certificate", &["expires soon"]);
    assert!(expiring_result.1.contains("ok    provider"), "{}", expiring_result.1);
    assert_check_fails(&run_doctor_with_issuer("host").await, "standby host", &["TLS", "Mount the Secrets"]);
}
