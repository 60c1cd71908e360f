//! An issuer's public keys: discovered, cached, and fetched again when it rotates them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use jsonwebtoken::{
    DecodingKey,
    jwk::{Jwk, PublicKeyUse},
};
use parking_lot::RwLock;
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};
use url::Url;

use super::error::TokenError;
use crate::{
    fetch,
    policy::{IssuerSettings, SecureUrl},
};

/// The age at which keys are fetched again, so that a revoked key stops working.
const KEY_REFRESH_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// The age up to which cached keys are used while the issuer is unavailable.
const MAX_STALE_AGE: Duration = Duration::from_secs(60 * 60);
/// Limits the requests to the issuer that tokens with unknown key ids can cause.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct KeyCache {
    keys: Arc<RwLock<Option<CachedKeys>>>,
    source: Option<KeySource>,
    /// When the last fetch began. Held during a fetch.
    last_attempt: Mutex<Option<Instant>>,
}

struct CachedKeys {
    keys_by_id: Vec<(Option<String>, Arc<DecodingKey>)>,
    fetched_at: Instant,
}

impl CachedKeys {
    fn new(keys: &[Jwk], fetched_at: Instant) -> Self {
        let signing_keys = keys.iter().filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        let keys_by_id = signing_keys
            .filter_map(|key| Some((key.common.key_id.clone(), Arc::new(DecodingKey::from_jwk(key).ok()?))));
        Self { keys_by_id: keys_by_id.collect(), fetched_at }
    }
}

impl KeyCache {
    pub(super) fn from_keys(keys: &[Jwk]) -> Self {
        let keys = Arc::new(RwLock::new(Some(CachedKeys::new(keys, Instant::now()))));
        Self { keys, source: None, last_attempt: Mutex::default() }
    }

    /// Shares the keys of `previous`, but not its client, so that the CA file is read again.
    pub(super) fn from_issuer(issuer: &IssuerSettings, previous: Option<&Self>) -> anyhow::Result<Self> {
        let keys = previous.map(|previous| previous.keys.clone()).unwrap_or_default();
        Ok(Self { keys, source: Some(KeySource::new(issuer)?), last_attempt: Mutex::default() })
    }

    pub(super) async fn get_key(&self, id: Option<&str>) -> Result<Arc<DecodingKey>, TokenError> {
        let unknown_key_error = TokenError::Invalid("its issuer does not publish the key that signed it");
        let Some(source) = &self.source else { return self.get_cached_key(id, Duration::MAX).ok_or(unknown_key_error) };
        if let Some(key) = self.get_cached_key(id, KEY_REFRESH_INTERVAL) {
            return Ok(key);
        }
        let requested_at = Instant::now();
        let mut last_attempt = match (self.last_attempt.try_lock(), self.get_cached_key(id, MAX_STALE_AGE)) {
            (Ok(attempt), Some(key)) if attempt.is_some_and(|at| at.elapsed() < MIN_FETCH_INTERVAL) => return Ok(key),
            (Ok(attempt), _) => attempt,
            (Err(_), Some(key)) => return Ok(key),
            (Err(_), None) => self.last_attempt.lock().await,
        };
        // Skips the fetch if another one started after `requested_at`.
        if last_attempt.is_none_or(|at| at < requested_at) && self.get_cached_key(id, KEY_REFRESH_INTERVAL).is_none() {
            tokio::time::sleep_until(last_attempt.map_or(requested_at, |at| at + MIN_FETCH_INTERVAL)).await;
            let started_at = *last_attempt.insert(Instant::now());
            match source.fetch_keys().await {
                Ok(keys) => *self.keys.write() = Some(CachedKeys::new(&keys, started_at)),
                Err(error) => tracing::warn!(issuer = source.issuer, "cannot fetch the issuer's keys: {error:#}"),
            }
        }
        let is_up_to_date = self.keys.read().as_ref().is_some_and(|keys| keys.fetched_at >= requested_at);
        self.get_cached_key(id, MAX_STALE_AGE).ok_or(if is_up_to_date {
            unknown_key_error
        } else {
            TokenError::KeysUnavailable
        })
    }

    fn get_cached_key(&self, id: Option<&str>, max_age: Duration) -> Option<Arc<DecodingKey>> {
        let keys = self.keys.read();
        match (id, keys.as_ref().filter(|keys| keys.fetched_at.elapsed() < max_age)?.keys_by_id.as_slice()) {
            (None, [(_, only_key)]) => Some(only_key.clone()),
            (_, cached_keys) => {
                cached_keys.iter().find(|(key_id, _)| key_id.as_deref() == id).map(|(_, key)| key.clone())
            }
        }
    }
}

struct KeySource {
    issuer: String,
    location: KeyLocation,
    token_file: Option<PathBuf>,
    client: reqwest::Client,
}

enum KeyLocation {
    Discovery(Url),
    KeySet(Url),
}

impl KeySource {
    fn new(settings: &IssuerSettings) -> anyhow::Result<Self> {
        let location = match &settings.jwks_url {
            Some(SecureUrl(url)) => KeyLocation::KeySet(url.clone()),
            None => KeyLocation::Discovery(settings.build_discovery_url().map_err(anyhow::Error::msg)?.0),
        };
        let client = fetch::build_client(settings.ca_file.as_deref(), fetch::DOCUMENT_TIMEOUT)?;
        Ok(Self { issuer: settings.issuer.clone(), location, token_file: settings.token_file.clone(), client })
    }

    async fn fetch_keys(&self) -> anyhow::Result<Vec<Jwk>> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: SecureUrl,
        }
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<serde_json::Value>,
        }

        let url = match &self.location {
            KeyLocation::KeySet(url) => url.clone(),
            KeyLocation::Discovery(url) => {
                let discovery: Discovery = self.fetch_document(url.clone()).await?;
                ensure!(
                    discovery.issuer == self.issuer,
                    "its discovery document names the issuer {:?}",
                    discovery.issuer
                );
                discovery.jwks_uri.0
            }
        };
        let KeySet { keys } = self.fetch_document(url).await?;
        // Skips keys of unknown types, so that the others remain usable.
        Ok(keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect())
    }

    async fn fetch_document<T: serde::de::DeserializeOwned>(&self, url: Url) -> anyhow::Result<T> {
        // The token may grant more than key access, so a discovery document must not redirect it to another origin.
        let (KeyLocation::Discovery(configured_url) | KeyLocation::KeySet(configured_url)) = &self.location;
        let token_file = self.token_file.as_ref().filter(|_| url.origin() == configured_url.origin());
        let mut request = self.client.get(url);
        if let Some(path) = token_file {
            // Read for each request, because Kubernetes rotates it.
            let token =
                tokio::fs::read_to_string(path).await.with_context(|| format!("cannot read {}", path.display()))?;
            request = request.bearer_auth(token.trim());
        }
        fetch::fetch_json(request).await
    }
}
