//! Requests to one host. The host is not trusted, so every response is bounded in size and time.

mod connector;
mod request_error;
mod retry;

pub(crate) use connector::HostConnector;
pub(crate) use request_error::HostRequestError;
pub(crate) use retry::RetryState;

use crate::error::{Error, ErrorKind};
use bytes::Bytes;
use codec::configure::{ConfigureRequest, ConfigureResponse};
use codec::{ErrorCode, RunConfig, Secret, a2a, route};
use http::{HeaderMap, HeaderValue, Method, Request, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use net::tls::ClientTls;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::Duration;
use telemetry::TraceParent;
use url::Url;

/// Less than the time after which a host closes an unused connection.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(20);
const CONTROL_RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const CONTROL_RETRY_TIMEOUT: Duration = Duration::from_secs(30);
/// The response timeout of `/configure`, which may check out a large repository.
const CONFIGURE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// The retry timeout of `/configure`. It is short because a pool can try another pod.
const CONFIGURE_RETRY_TIMEOUT: Duration = Duration::from_secs(2);

/// A host's URL, with the TLS files and the pod UID that authenticate it.
#[derive(Clone, Debug)]
pub struct HostAddress {
    /// `https://10.0.0.7:8088`, or `http://` without TLS.
    pub url: Url,
    /// The worker's certificate and the hosts' certificate authority.
    pub tls: Option<ClientTls>,
    /// The UID of the intended pod. A host in another pod refuses the request.
    pub pod_uid: Option<String>,
}

impl HostAddress {
    pub(crate) fn validate_scheme(&self) -> Result<(), Error> {
        if self.url.scheme() == if self.tls.is_some() { "https" } else { "http" } {
            return Ok(());
        }
        let advice = "a host's URL is https:// with a worker's TLS directory, and http:// without one";
        Err(Error::permanent(ErrorCode::HostAddressInvalid, format!("{}: {advice}", self.url)))
    }
}

/// The state of a host, relative to the run of the client that probes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    /// It accepts the client's token.
    OwnRun,
    /// It has no run yet, or its `/configure` is in progress.
    Standby,
    /// It belongs to another run, is another pod, or has restarted since its run (`host_spent`).
    Unusable,
}

/// A connection pool to one host, with one run's token. Pools create it; workflows use [`crate::Run`].
#[derive(Clone)]
pub struct HostClient(Arc<ClientState>);

struct ClientState {
    http: Client<HostConnector, Full<Bytes>>,
    base_url: String,
    pod_uid: Option<String>,
    token: Secret,
    headers: HeaderMap,
}

impl std::fmt::Debug for HostClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("HostClient").field(&self.0.base_url).finish()
    }
}

impl HostClient {
    /// A client that authenticates with `token`. It connects on its first request.
    pub fn new(address: HostAddress, token: Secret) -> Result<Self, Error> {
        address.validate_scheme()?;
        let HostAddress { url, tls, pod_uid } = address;
        let mut headers = HeaderMap::new();
        let mut bearer = parse_header_value(format!("Bearer {}", token.expose()))?;
        bearer.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, bearer);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(a2a::VERSION_HEADER, HeaderValue::from_static(a2a::VERSION));
        if let Some(uid) = &pod_uid {
            headers.insert(route::POD_UID_HEADER, parse_header_value(uid.clone())?);
        }
        let http = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .build(HostConnector::new(tls));
        let base_url = url.as_str().trim_end_matches('/').into();
        Ok(Self(Arc::new(ClientState { http, base_url, pod_uid, token, headers })))
    }

    /// The pod's UID, or its URL where there is no pod.
    pub fn pod_uid(&self) -> &str {
        self.0.pod_uid.as_deref().unwrap_or(&self.0.base_url)
    }

    /// Configures a standby host for a run. Sending the same configuration again has no effect.
    ///
    /// A retryable error means that another host may succeed. A host with a different configuration returns
    /// `already_configured`.
    pub async fn configure(&self, config: &RunConfig) -> Result<ConfigureResponse, Error> {
        config.validate()?;
        let body = ConfigureRequest { config: config.clone(), turn_token: self.0.token.clone() }.to_json()?;
        self.send_with_retry(
            Method::POST,
            route::CONFIGURE,
            body.into(),
            CONFIGURE_RESPONSE_TIMEOUT,
            CONFIGURE_RETRY_TIMEOUT,
        )
        .await
    }

    /// Finds out whether the host is configured for this client's run. It changes nothing.
    pub async fn probe(&self) -> Result<HostState, Error> {
        let card_path = format!("{}/card", route::A2A);
        let result = self
            .send_with_retry(Method::GET, &card_path, Bytes::new(), CONTROL_RESPONSE_TIMEOUT, CONFIGURE_RETRY_TIMEOUT)
            .await;
        match result {
            Ok(serde::de::IgnoredAny) => Ok(HostState::OwnRun),
            Err(error) => match error.code {
                ErrorCode::NotConfigured => Ok(HostState::Standby),
                ErrorCode::Unauthenticated | ErrorCode::WrongPod | ErrorCode::HostSpent => Ok(HostState::Unusable),
                _ => Err(error),
            },
        }
    }

    /// Reads a control route, retrying for [`CONTROL_RETRY_TIMEOUT`].
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.send_with_retry(Method::GET, path, Bytes::new(), CONTROL_RESPONSE_TIMEOUT, CONTROL_RETRY_TIMEOUT).await
    }

    /// Posts to an idempotent control route, retrying for [`CONTROL_RETRY_TIMEOUT`].
    pub(crate) async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Error> {
        let body = serde_json::json!(body).to_string();
        self.send_with_retry(Method::POST, path, body.into(), CONTROL_RESPONSE_TIMEOUT, CONTROL_RETRY_TIMEOUT).await
    }

    /// Sends a request, retrying for up to `retry_timeout`, and parses the response as JSON; an empty body is `null`.
    /// Each attempt is limited to `response_timeout`.
    pub(crate) async fn send_with_retry<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        response_timeout: Duration,
        retry_timeout: Duration,
    ) -> Result<T, Error> {
        let mut retry = RetryState::new(retry_timeout);
        loop {
            let attempt = async { read_body(self.send_once(method.clone(), path, None, body.clone()).await?).await };
            match with_timeout(response_timeout, attempt).await {
                Ok(response) if response.is_empty() => {
                    return codec::from_json(b"null").map_err(Error::from_protocol_violation);
                }
                Ok(response) => return codec::from_json(&response).map_err(Error::from_protocol_violation),
                Err(error) => retry.wait_before_retry(error).await?,
            }
        }
    }

    /// Sends a request once, and returns the body of a successful response.
    pub(crate) async fn send_once(
        &self,
        method: Method,
        path: &str,
        cursor: Option<u64>,
        body: Bytes,
    ) -> Result<Incoming, HostRequestError> {
        if body.len() > route::MAX_REQUEST_BYTES {
            let message = format!("the request has {} bytes; a host takes {}", body.len(), route::MAX_REQUEST_BYTES);
            return Err(Error::permanent(ErrorCode::RequestTooLarge, message).with_kind(ErrorKind::Refused).into());
        }
        let request = Request::builder().method(method).uri([&self.0.base_url, path].concat()).body(Full::new(body));
        let mut request =
            request.map_err(|error| Error::permanent(ErrorCode::HostAddressInvalid, error.to_string()))?;
        request.headers_mut().clone_from(&self.0.headers);
        TraceParent::current().inject_into(request.headers_mut());
        if let Some(cursor) = cursor {
            request.headers_mut().insert(route::LAST_EVENT_ID_HEADER, cursor.into());
        }
        let response = self.0.http.request(request).await.map_err(|error| HostRequestError::from_transport(&error))?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(HostRequestError::from_response(status, &read_body(response.into_body()).await?)),
        }
    }
}

/// Awaits `future`, and fails with [`HostRequestError::Interrupted`] after `timeout`.
pub(crate) async fn with_timeout<T>(
    timeout: Duration,
    future: impl Future<Output = Result<T, HostRequestError>>,
) -> Result<T, HostRequestError> {
    let result = tokio::time::timeout(timeout, future).await;
    result.unwrap_or_else(|_| Err(HostRequestError::Interrupted(format!("nothing arrived for {timeout:?}"))))
}

async fn read_body(body: Incoming) -> Result<Bytes, HostRequestError> {
    match Limited::new(body, route::MAX_REQUEST_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(Error::from_protocol_violation("a reply is too large").into())
        }
        Err(error) => Err(HostRequestError::from_transport(&*error)),
    }
}

fn parse_header_value(text: String) -> Result<HeaderValue, Error> {
    text.try_into()
        .map_err(|_| Error::permanent(ErrorCode::HostAddressInvalid, "a token or pod UID must be visible ASCII"))
}
