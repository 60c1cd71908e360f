//! Requests to the API server, with a concurrency limit, a timeout and retries.

use std::{sync::Arc, time::Duration};

use backon::Retryable;
use codec::ErrorCode;
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Preconditions},
    client::Body,
    config::KubeConfigOptions,
};
use net::backoff::Backoff;
use tokio::{sync::Semaphore, time::error::Elapsed};
use tower::BoxError;

use super::settings::ClusterSettings;
use crate::error::Error;

/// Measured from when a request gets its permit, so that it excludes the time in the queue.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(200));
const MAX_RETRIES: usize = 2;
/// Each request uses a connection. Without a limit, a burst of claims or the renewals that accumulate in an outage
/// would exhaust the worker's file descriptors and flood the API server with handshakes. An open watch does not count.
pub(super) const MAX_CONCURRENT_REQUESTS: usize = 128;

/// A client for one namespace of one cluster.
#[derive(Clone)]
pub(super) struct Cluster {
    client: Client,
    unlimited_client: Client,
}

impl Cluster {
    pub async fn connect(settings: &ClusterSettings) -> Result<Self, Error> {
        let mut config = match settings.kube_context.clone() {
            None => Config::infer().await.map_err(create_config_error)?,
            context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
                .await
                .map_err(create_config_error)?,
        };
        if let Some(namespace) = &settings.namespace {
            validate_name("namespace", namespace)?;
            config.default_namespace.clone_from(namespace);
        }
        Client::try_from(config).map(Self::new).map_err(create_config_error)
    }

    /// Applies [`MAX_CONCURRENT_REQUESTS`] and [`REQUEST_TIMEOUT`] to the requests of `unlimited_client`.
    pub fn new(unlimited_client: Client) -> Self {
        let (client, permits) = (unlimited_client.clone(), Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)));
        let service = tower::service_fn(move |request| {
            let (client, permits) = (client.clone(), permits.clone());
            async move {
                let _permit = permits.acquire().await;
                Ok::<_, BoxError>(tokio::time::timeout(REQUEST_TIMEOUT, send_and_buffer(&client, request)).await??)
            }
        });
        Self { client: Client::new(service, unlimited_client.default_namespace()), unlimited_client }
    }

    /// The same cluster with its own concurrency limit, for requests that must not queue behind those of `self`.
    pub fn with_separate_limit(&self) -> Self {
        Self::new(self.unlimited_client.clone())
    }

    pub async fn get_version(&self) -> Result<String, Error> {
        let info = send_with_retry("read the cluster's version", || self.client.apiserver_version()).await?.ok();
        let message = "the cluster's address has no /version, so it is not a Kubernetes API server";
        info.map(|info| info.git_version).ok_or_else(|| Error::permanent(ErrorCode::KubernetesRefused, message))
    }

    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn namespaced_api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    pub fn cluster_scoped_api<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn dynamic_api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        Api::default_namespaced_with(self.client.clone(), resource)
    }
}

fn create_config_error(cause: impl std::fmt::Display) -> Error {
    let advice = "run this in a pod, or set KUBECONFIG or --kube-context";
    Error::permanent(ErrorCode::KubernetesNotConfigured, format!("no cluster to connect to; {advice}: {cause}"))
}

/// Reads the whole response body, so that the timeout covers it. For a watch, returns after the headers.
async fn send_and_buffer(client: &Client, request: http::Request<Body>) -> kube::Result<http::Response<Body>> {
    let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
    let (head, body) = client.send(request).await?.into_parts();
    Ok(http::Response::from_parts(head, if is_watch { body } else { body.collect_bytes().await?.into() }))
}

/// The resource for one `kind` of kubernetes-sigs/agent-sandbox.
pub(super) fn get_sandbox_resource(kind: &str) -> ApiResource {
    let group = if kind == "Sandbox" { "agents.x-k8s.io" } else { "extensions.agents.x-k8s.io" };
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1beta1", kind))
}

/// Accepts only a DNS label, because `name` goes unescaped into paths and selectors. `kind` is for the error message.
pub(super) fn validate_name(kind: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let message = format!("{name:?} is not a valid {kind} name: use 1 to 63 lowercase letters, digits and dashes");
    Err(Error::permanent(ErrorCode::KubernetesNotConfigured, message))
}

/// A reference that makes the garbage collector delete an object together with its owner, `name`.
pub(super) fn create_owner_reference<K: Resource<DynamicType = ()>>(name: &str, uid: &str) -> OwnerReference {
    OwnerReference {
        api_version: K::api_version(&()).into(),
        kind: K::kind(&()).into(),
        name: name.into(),
        uid: uid.into(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}

/// Parameters that delete an object only if it has `uid` and, if given, `resource_version`.
pub(super) fn create_delete_params(uid: &str, resource_version: Option<&str>) -> DeleteParams {
    DeleteParams::background()
        .preconditions(Preconditions { uid: Some(uid.into()), resource_version: resource_version.map(Into::into) })
}

/// The responses that are normal when several processes write the same objects.
pub(super) enum ApiResponse<T> {
    Success(T),
    NotFound,
    Conflict,
}

impl<T> ApiResponse<T> {
    pub fn ok(self) -> Option<T> {
        match self {
            Self::Success(value) => Some(value),
            Self::NotFound | Self::Conflict => None,
        }
    }
}

/// Sends `request`, and retries while the API server is unavailable. A `Conflict` may therefore be with the caller's
/// own earlier attempt. `action` completes the error message "cannot ...".
pub(super) async fn send_with_retry<T, F>(action: &str, request: impl Fn() -> F) -> Result<ApiResponse<T>, Error>
where
    F: Future<Output = kube::Result<T>>,
{
    let attempt = || async {
        match request().await {
            Ok(value) => Ok(ApiResponse::Success(value)),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(ApiResponse::NotFound),
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(ApiResponse::Conflict),
            Err(error) => Err(convert_error(action, &error)),
        }
    };
    attempt.retry(RETRY_BACKOFF.with_max_retries(MAX_RETRIES)).when(is_unavailable).await
}

/// Whether `error` leaves it unknown if the request was applied.
pub(super) fn is_unavailable(error: &Error) -> bool {
    error.code == ErrorCode::KubernetesUnavailable
}

pub(super) fn create_timeout_error(action: &str) -> Error {
    Error::retryable(ErrorCode::KubernetesUnavailable, format!("cannot {action}: the API server does not respond"))
}

pub(super) fn convert_error(action: &str, error: &kube::Error) -> Error {
    if matches!(error, kube::Error::Service(cause) if cause.is::<Elapsed>()) {
        return create_timeout_error(action);
    }
    let kube::Error::Api(status) = error else {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        return Error::retryable(
            ErrorCode::KubernetesUnavailable,
            format!("cannot {action}: the API server is unreachable: {cause}"),
        );
    };
    let message = format!("cannot {action}: {}", status.message);
    match status.code {
        // Quota admission and RBAC use the same code and reason, so only the message distinguishes them.
        403 if status.message.contains("exceeded quota") => Error::retryable(ErrorCode::PoolQuotaExceeded, message),
        401 | 403 => Error::permanent(ErrorCode::KubernetesForbidden, message),
        408 | 410 | 429 | 500.. => Error::retryable(ErrorCode::KubernetesUnavailable, message),
        _ => Error::permanent(ErrorCode::KubernetesRefused, message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_requests_is_queued_and_none_times_out_in_the_queue() {
        let respond_slowly = async |_| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            http::Response::builder().status(404).body(Body::empty())
        };
        let cluster = Cluster::new(Client::new(tower::service_fn(respond_slowly), "n"));
        let started_at = tokio::time::Instant::now();
        let results = futures::future::join_all((0..MAX_CONCURRENT_REQUESTS * 40).map(|_| cluster.get_version())).await;
        assert!(results.into_iter().all(|result| result.unwrap_err().code == ErrorCode::KubernetesRefused));
        assert_eq!(started_at.elapsed().as_secs(), 40);
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_that_stalls_after_its_headers_times_out() {
        let send_headers_only = async |_| {
            let frames = futures::stream::pending::<Result<hyper::body::Frame<bytes::Bytes>, BoxError>>();
            http::Response::builder().body(http_body_util::StreamBody::new(frames))
        };
        let cluster = Cluster::new(Client::new(tower::service_fn(send_headers_only), "n"));
        assert_eq!(cluster.get_version().await, Err(create_timeout_error("read the cluster's version")));
    }

    #[test]
    fn a_name_cannot_extend_a_selector_or_a_path() {
        assert!(validate_name("pool", "turnbridge-big-2").is_ok());
        for name in ["", "a,b=c", "../secrets", "Big", &"a".repeat(64)] {
            assert!(validate_name("pool", name).is_err(), "{name}");
        }
    }
}
