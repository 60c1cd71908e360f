//! Connections to a provider: base URLs, redirects, private CAs and proxies.

use std::sync::Arc;

use codec::{ByokProvider, Secret};
use rustls::pki_types::PrivateKeyDer;
use testkit::TestHost;
use testkit::model::{Reply, ScriptedModel};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use worker_proxy::RemoteAgentProxy;

use crate::fixture::{CHAT_BACKEND, ProviderFixture, TurnResult, assert_contains};

#[tokio::test]
async fn an_incorrect_base_url_fails_after_one_request_and_is_reported() {
    let model = ScriptedModel::start_with_script(|_| Reply::from_error(404, "Not Found")).await;
    let fixture =
        ProviderFixture::start_with_provider(model, CHAT_BACKEND, &[], |provider| provider.base_url.set_path("/x"))
            .await;
    let result = fixture.run_turn("Work", []).await;
    let message = &result.assert_failure("model_endpoint_not_found").message;
    assert_contains(message, &format!("http://{}/x/chat/completions", fixture.model.address()));
    assert_contains(message, "usually /v1");
    assert_eq!(fixture.model.request_count(), 1);
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let (fixture, redirect_target) = (ProviderFixture::start(CHAT_BACKEND, &[]).await, ScriptedModel::start([]).await);
    let target_url = format!("{}/chat/completions", redirect_target.base_url());
    let result = fixture
        .run_turn("Work", [Reply::from_raw_bytes("").with_status(307).with_header("location", &target_url)])
        .await;
    assert_contains(&result.assert_failure("model_endpoint_redirected").message, &target_url);
    assert_eq!(redirect_target.request_count(), 0);
}

#[tokio::test]
async fn an_invalid_provider_is_rejected_in_standby() {
    let (host, model) = (TestHost::start().await, ScriptedModel::start([]).await);
    for (field, value, expected) in [
        ("baseUrl", "http://model.invalid/v1".into(), "plain HTTP"),
        ("apiKey", "two\nlines".into(), "apiKey"),
        ("headers", serde_json::json!({"bad name": "x"}), "bad name"),
    ] {
        let mut body = host.build_config_json(&model);
        body["byokProviderConfiguration"][field] = value;
        let response = host.post_configure(&body).await;
        assert_eq!(response.status(), 400);
        assert_contains(&response.text().await.unwrap(), expected);
    }
    assert_eq!(host.post_configure(&host.build_config_json(&model)).await.status(), 200);
}

#[tokio::test]
async fn the_proxy_variables_are_honoured() {
    let proxy = ScriptedModel::start([Reply::from_text("Through")]).await;
    let variables = [("HTTP_PROXY", &*format!("http://{}", proxy.address()))];
    let host = TestHost::start_with_env(&variables, &["--allow-plain-http-provider"]).await;
    let mut config = host.build_config(&proxy);
    let url = "http://model.invalid/v1".parse().unwrap();
    config.provider =
        ByokProvider::new(codec::configure::ProviderType::OpenAi, url, "m", Secret::new("a-long-key")).into();
    let agent = RemoteAgentProxy::new(&host.configure_run(&config).await.unwrap());
    assert_eq!(TurnResult::collect(agent.turn("Work").await.unwrap()).await.get_answer(), "Through");
    assert_eq!(proxy.get_last_request().uri, "http://model.invalid/v1/chat/completions");
}

/// Starts a TLS proxy for `model`. Returns its URL, and the PEM of the CA that signed its certificate.
async fn start_tls_proxy(model: &ScriptedModel) -> (url::Url, String) {
    let mut ca = rcgen::CertificateParams::default();
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca.distinguished_name.push(rcgen::DnType::CommonName, "A private CA");
    let ca = rcgen::CertifiedIssuer::self_signed(ca, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/v1", listener.local_addr().unwrap()).parse().unwrap();
    let upstream_address = model.address();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            if let Ok(mut client) = acceptor.accept(socket).await {
                let mut server = TcpStream::connect(upstream_address).await.unwrap();
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
            }
        }
    });
    (url, ca.pem())
}

#[tokio::test]
async fn a_private_ca_is_trusted_only_with_provider_ca_file() {
    let model = ScriptedModel::start([Reply::from_text("Secure")]).await;
    let ((url, ca), (_, unrelated_ca)) = (start_tls_proxy(&model).await, start_tls_proxy(&model).await);
    let run_with_ca = async |pem: String| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
        let flags = ["--provider-ca-file", file.path().to_str().unwrap()];
        let fixture =
            ProviderFixture::start_with_provider(ScriptedModel::start([]).await, CHAT_BACKEND, &flags, |provider| {
                provider.base_url = url.clone()
            })
            .await;
        fixture.run_turn("Work", []).await
    };
    assert_contains(
        &run_with_ca(unrelated_ca).await.assert_failure("model_provider_untrusted").message,
        "AGENT_HOST_PROVIDER_CA_FILE",
    );
    assert_eq!(run_with_ca(ca).await.get_answer(), "Secure");
}
