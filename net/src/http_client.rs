//! Builds every outbound HTTP client, except the worker's mTLS connection to a host.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Certificate, Client, ClientBuilder, Method, RequestBuilder, redirect};
use url::Url;

use crate::address_policy::{AddressPolicy, AddressRejection, is_loopback};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("turnbridge/", env!("CARGO_PKG_VERSION"));

/// The certificate authorities that a client trusts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrustRoots<'a> {
    /// The system trust store.
    #[default]
    System,
    /// The system trust store and the certificates in this PEM file.
    SystemAnd(&'a Path),
    /// Only the certificates in this PEM file.
    Only(&'a Path),
    /// No roots, for plain HTTP. Loading the system roots takes longer than all the rest of `/configure`.
    Empty,
}

/// Why a client could not be built.
#[derive(Debug, thiserror::Error)]
pub enum HttpClientError {
    /// The file of [`TrustRoots`] is unreadable or holds no valid certificate.
    #[error("cannot use the CA file {}: {cause}", path.display())]
    CaFile {
        /// The file.
        path: PathBuf,
        /// The read or parse error.
        cause: String,
    },
    /// The TLS library rejected the configuration, as it does when the system has no certificate authorities.
    #[error("TLS cannot be set up: {0}")]
    Tls(String),
}

/// The settings of an HTTP client. The default trusts the system's roots, uses its proxy, and has no total timeout.
#[derive(Clone, Copy, Debug, Default)]
pub struct HttpClientSettings<'a> {
    /// The certificate authorities to trust.
    pub trust_roots: TrustRoots<'a>,
    /// The limit for a whole request, including its response body.
    pub timeout: Option<Duration>,
    /// Whether to ignore `HTTPS_PROXY`, `HTTP_PROXY` and `ALL_PROXY`.
    pub bypass_proxy: bool,
}

impl<'a> HttpClientSettings<'a> {
    /// Settings for requests to the origin of `url` only: no proxy for loopback, and no roots for plain HTTP.
    /// `ca_file` is trusted in addition to the system's roots.
    pub fn for_url(url: &Url, ca_file: Option<&'a Path>) -> Self {
        let trust_roots = match url.scheme() {
            "http" => TrustRoots::Empty,
            _ => ca_file.map_or(TrustRoots::System, TrustRoots::SystemAnd),
        };
        Self { trust_roots, timeout: None, bypass_proxy: is_loopback(url) }
    }

    /// Sets [`timeout`](Self::timeout).
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Builds a client that follows no redirect, so that a request's credential reaches no other address.
    pub fn build_client(self) -> Result<Client, HttpClientError> {
        self.create_builder()?.redirect(redirect::Policy::none()).build().map_err(describe_build_error)
    }

    /// Builds a client for untrusted URLs, which connects only to addresses that `policy` allows.
    ///
    /// If `max_redirects` is 0, a redirect is returned as the response. No proxy is used, because a proxy would
    /// resolve host names without `policy`.
    pub fn build_guarded_client(
        self,
        policy: AddressPolicy,
        max_redirects: usize,
    ) -> Result<GuardedClient, HttpClientError> {
        let redirect_policy = policy.clone();
        let redirects = redirect::Policy::custom(move |attempt| match redirect_policy.check_url(attempt.url()) {
            _ if max_redirects == 0 => attempt.stop(),
            Err(rejection) => attempt.error(rejection),
            Ok(()) if attempt.previous().len() > max_redirects => attempt.error("too many redirects"),
            Ok(()) => attempt.follow(),
        });
        let builder = self.create_builder()?.no_proxy().dns_resolver(policy.clone()).redirect(redirects);
        Ok(GuardedClient { client: builder.build().map_err(describe_build_error)?, policy })
    }

    fn create_builder(self) -> Result<ClientBuilder, HttpClientError> {
        let mut builder = Client::builder().user_agent(USER_AGENT).connect_timeout(CONNECT_TIMEOUT);
        if let Some(timeout) = self.timeout {
            builder = builder.timeout(timeout);
        }
        if self.bypass_proxy {
            builder = builder.no_proxy();
        }
        Ok(match self.trust_roots {
            TrustRoots::System => builder,
            TrustRoots::SystemAnd(path) => builder.tls_certs_merge(read_certificates(path)?),
            TrustRoots::Only(path) => builder.tls_certs_only(read_certificates(path)?),
            TrustRoots::Empty => builder.tls_certs_only([]),
        })
    }
}

/// An HTTP client that connects only to addresses that its [`AddressPolicy`] allows.
#[derive(Clone, Debug)]
pub struct GuardedClient {
    client: Client,
    policy: AddressPolicy,
}

impl GuardedClient {
    /// Starts a request. Sending it can still be rejected: see [`AddressRejection::find_in`].
    pub fn build_request(&self, method: Method, url: Url) -> Result<RequestBuilder, AddressRejection> {
        self.policy.check_url(&url)?;
        Ok(self.client.request(method, url))
    }
}

/// The sources of `error`, joined by colons. Its own text is left out, because it has the URL, which may hold a key.
pub fn format_causes(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |&cause| cause.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn describe_build_error(error: reqwest::Error) -> HttpClientError {
    HttpClientError::Tls(format_causes(&error))
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>, HttpClientError> {
    let create_error = |cause| HttpClientError::CaFile { path: path.into(), cause };
    let pem = std::fs::read(path).map_err(|error| create_error(error.to_string()))?;
    // A byte order mark would hide the section that follows it.
    let pem = String::from_utf8_lossy(&pem).replace('\u{feff}', "");
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(certificates) if certificates.is_empty() => Err(create_error("it holds no PEM certificate".into())),
        result => result.map_err(|error| create_error(format_causes(&error))),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Starts a server that redirects `/redirect` to its own literal address, and answers other paths with 204.
    async fn start_redirect_server() -> Url {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut request = [0; 1024];
                let length = stream.read(&mut request).await.unwrap();
                let status = if request[..length].starts_with(b"GET /redirect") { 302 } else { 204 };
                let reply = format!("HTTP/1.1 {status} \r\nlocation: http://{address}/\r\nconnection: close\r\n\r\n");
                stream.write_all(reply.as_bytes()).await.unwrap();
            }
        });
        format!("http://localhost:{}/redirect", address.port()).parse().unwrap()
    }

    #[tokio::test]
    async fn a_guarded_client_checks_resolved_names_and_redirects() {
        let url = start_redirect_server().await;
        let get_status = async |allowed: &[&str], max_redirects| {
            let policy = AddressPolicy::new(allowed.iter().map(|text| text.parse().unwrap()));
            let client = HttpClientSettings::for_url(&url, None).build_guarded_client(policy, max_redirects).unwrap();
            let result = client.build_request(Method::GET, url.clone()).unwrap().send().await;
            result
                .map(|response| response.status().as_u16())
                .map_err(|error| AddressRejection::find_in(&error).cloned())
        };
        assert_eq!(get_status(&[], 5).await, Err(Some(AddressRejection::Private("localhost".into()))));
        assert_eq!(get_status(&["localhost"], 5).await, Err(Some(AddressRejection::Private("127.0.0.1".into()))));
        assert_eq!(get_status(&["localhost"], 0).await, Ok(302));
        assert_eq!(get_status(&["127.0.0.1"], 5).await, Ok(204));
    }

    #[tokio::test]
    async fn a_plain_client_follows_no_redirect() {
        let url = start_redirect_server().await;
        let client = HttpClientSettings::for_url(&url, None).build_client().unwrap();
        assert_eq!(client.get(url).send().await.unwrap().status(), 302);
    }

    #[test]
    fn a_ca_file_without_certificates_is_named_in_the_error() {
        let path = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
        let settings = HttpClientSettings { trust_roots: TrustRoots::Only(path), ..Default::default() };
        let message = settings.build_client().unwrap_err().to_string();
        assert!(message.ends_with("Cargo.toml: it holds no PEM certificate"), "{message}");
    }
}
