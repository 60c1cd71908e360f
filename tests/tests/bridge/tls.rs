//! Mutual TLS, with a certificate authority for each side.

use crate::configure::ROUTES;
use crate::raw_client::assert_rejected;
use net::tls::{ClientTls, HOST_NAME, TlsFiles};
use reqwest::Method;
use tempfile::TempDir;
use testkit::model::{Reply, ScriptedModel};
use testkit::relay::{Direction, Fault, FaultKind, Relay};
use testkit::{TestHost, wait_until};
use worker_proxy::{Certificates, Error, FixedPool, HostAddress, HostClient, Pool, RemoteAgentProxy, Run};

async fn start_tls_host(files: &TlsFiles) -> (TestHost, TempDir) {
    let directory = TempDir::new().unwrap();
    files.write(&directory.path().join("tls")).unwrap();
    (TestHost::start_with(&["--tls-dir", directory.path().join("tls").to_str().unwrap()]).await, directory)
}

async fn acquire_run(host: &TestHost, model: &ScriptedModel, tls: ClientTls) -> Result<Run, Error> {
    FixedPool::new([host.url.clone()], Some(tls), testkit::host::create_token_key())?
        .acquire(host.build_config(model))
        .await
}

fn build_client_tls(files: &TlsFiles) -> ClientTls {
    ClientTls::from_pem(files.clone()).unwrap()
}

#[tokio::test]
async fn only_a_workers_certificate_is_accepted() {
    let (model, certificates) =
        (ScriptedModel::start([Reply::from_text("hello")]).await, Certificates::generate().unwrap());
    let (host, _directory) = start_tls_host(&certificates.host).await;

    let other_host_files = TlsFiles { peer_ca: certificates.worker.peer_ca.clone(), ..certificates.host.clone() };
    let untrusted_files = Certificates::generate().unwrap().worker;
    let worker_with_wrong_ca = TlsFiles { peer_ca: untrusted_files.peer_ca.clone(), ..certificates.worker.clone() };
    let untrusted_worker_files = TlsFiles { peer_ca: certificates.worker.peer_ca.clone(), ..untrusted_files };
    for files in [other_host_files, untrusted_worker_files, worker_with_wrong_ca] {
        let error = acquire_run(&host, &model, build_client_tls(&files)).await.unwrap_err();
        assert_eq!((error.code.as_str(), error.retryable), ("tls_rejected", false), "{error}");
    }

    let host_ca = reqwest::Certificate::from_pem(certificates.worker.peer_ca.as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([host_ca]);
    let client = client.resolve(HOST_NAME, host.url.authority().parse().unwrap()).build().unwrap();
    let build_request_without_certificate =
        |method, path: &str| client.request(method, format!("https://{HOST_NAME}:{}{path}", host.url.port().unwrap()));
    assert_eq!(
        build_request_without_certificate(Method::GET, "/healthz").send().await.unwrap().text().await.unwrap(),
        r#""standby""#
    );
    assert_rejected(
        build_request_without_certificate(Method::POST, "/configure").json(&host.build_config_json(&model)),
        401,
        "certificate",
    )
    .await;

    let run = acquire_run(&host, &model, build_client_tls(&certificates.worker)).await.unwrap();
    assert_eq!(RemoteAgentProxy::new(&run).turn("hi").await.unwrap().finish().await.unwrap().answer, "hello");
    for (method, path) in ROUTES {
        assert_rejected(
            build_request_without_certificate(method.clone(), path).bearer_auth(host.get_turn_token().expose()),
            401,
            "certificate",
        )
        .await;
    }
}

#[tokio::test]
async fn both_sides_reload_rotated_files() {
    let (model, old_certificates, new_certificates) =
        (ScriptedModel::start([]).await, Certificates::generate().unwrap(), Certificates::generate().unwrap());
    let (host, directory) = start_tls_host(&old_certificates.host).await;
    let (host_tls_directory, worker_tls_directory) = (directory.path().join("tls"), directory.path().join("worker"));
    old_certificates.worker.write(&worker_tls_directory).unwrap();
    let worker_tls = ClientTls::load(&worker_tls_directory).unwrap();
    acquire_run(&host, &model, worker_tls.clone()).await.unwrap();

    std::fs::remove_dir_all(&host_tls_directory).unwrap();
    new_certificates.host.write(&host_tls_directory).unwrap();
    wait_until("the host refuses the old worker", async || {
        acquire_run(&host, &model, worker_tls.clone()).await.is_err()
    })
    .await;
    std::fs::remove_dir_all(&worker_tls_directory).unwrap();
    new_certificates.worker.write(&worker_tls_directory).unwrap();
    wait_until("the worker presents its new certificate", async || {
        acquire_run(&host, &model, worker_tls.clone()).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn turns_survive_broken_connections_under_tls_too() {
    let model = ScriptedModel::start_with_script(|request| {
        Reply::from_generator(200, |number| format!("{number} ")).then(Reply::from_text(request.get_last_user_text()))
    })
    .await;
    let (certificates, mut rng) = (Certificates::generate().unwrap(), fastrand::Rng::with_seed(1));
    let (host, _directory) = start_tls_host(&certificates.host).await;
    let direct_run = acquire_run(&host, &model, build_client_tls(&certificates.worker)).await.unwrap();
    let relay = Relay::start(&host.url, move || {
        let (kind, direction) = (
            rng.choice([FaultKind::Reset, FaultKind::HalfClose])?,
            rng.choice([Direction::Request, Direction::Reply])?,
        );
        Some(Fault { kind, direction, offset: rng.u64(..if direction == Direction::Request { 4000 } else { 40_000 }) })
    })
    .await;
    let address =
        HostAddress { url: relay.url.clone(), tls: Some(build_client_tls(&certificates.worker)), pod_uid: None };
    let run = Run::new(
        direct_run.id().clone(),
        HostClient::new(address, host.get_turn_token()).unwrap(),
        testkit::host::NoClaim,
    );
    for prompt in (0..50).map(|number| format!("turn {number}")) {
        let (events, outcome) = testkit::collect_turn(RemoteAgentProxy::new(&run).turn(&prompt).await.unwrap()).await;
        let expected_text = (0..200).map(|number| format!("{number} ")).collect::<String>() + &prompt;
        assert_eq!((testkit::join_deltas(&events), outcome.unwrap().answer), (expected_text.clone(), expected_text));
    }
    assert!(model.request_count() == 50 && relay.count_faults(Direction::Reply, FaultKind::HalfClose) > 0);
}
