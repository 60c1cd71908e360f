//! URLs that receive a run's credential: its model provider, MCP broker and callbacks.

use std::path::Path;

use codec::{ErrorCode, Failure};
use net::http_client::HttpClientSettings;
use url::Url;

/// Builds the client for `url`, which trusts `ca_file` in addition to the system's roots.
pub(crate) fn build_client(url: &Url, ca_file: Option<&Path>) -> Result<reqwest::Client, Failure> {
    let client = HttpClientSettings::for_url(url, ca_file).build_client();
    client.map_err(|error| Failure::permanent(ErrorCode::TlsConfigurationInvalid, error.to_string()))
}

/// Rejects a `url` that is plain HTTP and not on loopback. The error names `field`, which holds the URL, and
/// `override_variable`, which disables this check.
pub(crate) fn require_encryption(url: &Url, field: &str, override_variable: &str) -> Result<(), Failure> {
    if url.scheme() == "https" || net::is_loopback(url) {
        return Ok(());
    }
    let message =
        format!("{field} would send a credential over plain HTTP. Use https, or set {override_variable}=true");
    Err(Failure::permanent(ErrorCode::InvalidConfiguration, message))
}

/// Formats `url` for a message, without its query, which may hold a key.
pub(crate) fn format_url(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_allowed_only_on_loopback() {
        let is_allowed = |url: &str| require_encryption(&url.parse().unwrap(), "url", "VARIABLE").is_ok();
        for url in ["https://a.example", "http://localhost:1", "http://127.0.0.9", "http://[::1]", "http://LOCALHOST"] {
            assert!(is_allowed(url), "{url}");
        }
        for url in ["http://a.example", "http://localhost.a.example", "http://127.0.0.1.a.example", "http://192.0.2.1"]
        {
            assert!(!is_allowed(url), "{url}");
        }
    }
}
