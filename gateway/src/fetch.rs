//! Requests to the servers that the operator names: issuers and partners.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use net::http_client::{HttpClientError, HttpClientSettings, TrustRoots};

pub(crate) const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Builds a client that trusts only `ca_file` if it is given, and otherwise the system's certificate authorities.
pub(crate) fn build_client(ca_file: Option<&Path>, timeout: Duration) -> Result<reqwest::Client, HttpClientError> {
    let trust_roots = ca_file.map_or(TrustRoots::System, TrustRoots::Only);
    HttpClientSettings { trust_roots, ..Default::default() }.with_timeout(timeout).build_client()
}

/// Reads the body of `response`, and fails once it exceeds `max_bytes`.
pub(crate) async fn read_body(mut response: reqwest::Response, max_bytes: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        ensure!(body.len() + chunk.len() <= max_bytes, "the response is larger than {max_bytes} bytes");
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Gets a small JSON document, such as a key set or a card.
pub(crate) async fn fetch_json<T: serde::de::DeserializeOwned>(request: reqwest::RequestBuilder) -> anyhow::Result<T> {
    let response = request.timeout(DOCUMENT_TIMEOUT).send().await?;
    let (url, status) = (response.url().clone(), response.status());
    ensure!(status.is_success(), "{url} answered {status}");
    serde_json::from_slice(&read_body(response, 1 << 20).await?)
        .with_context(|| format!("{url} sent unexpected content"))
}
