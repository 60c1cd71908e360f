//! Sends model requests, and retries those that fail with a transient error.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use codec::{ByokProvider, Failure};
use http::HeaderMap;
use http::header::LOCATION;
use jiff::Timestamp;
use net::http_client::format_causes;
use parking_lot::Mutex;
use reqwest::{Client, Response};
use tokio::time::{sleep, timeout};
use url::Url;

use super::accumulator::{ModelReply, ResponseAccumulator};
use super::classify::parse_error;
use super::endpoint::{build_headers, build_url, find_azure_deployment};
use super::error::{ProviderError, ProviderErrorKind};
use super::format::{RequestBuilder, RequestOptions};
use super::message::ModelMessage;
use super::profile::{ApiKind, ModelProfile};
use super::retry::{RetryPolicy, parse_retry_after};
use super::settings::ModelSettings;
use super::span::RequestSpan;
use super::stream::{MAX_ERROR_BYTES, StreamObserver, build_stall_error, read_stream};
use crate::credential_url::{build_client, format_url};

/// A run's connection to its model provider.
pub(crate) struct ModelClient {
    settings: ModelSettings,
    provider: ByokProvider,
    http_client: Client,
    headers: HeaderMap,
    /// Whether any request has succeeded.
    has_succeeded: AtomicBool,
    /// By model name, the profiles that succeeded after the provider rejected the initial one.
    adapted_profiles: Mutex<HashMap<String, ModelProfile>>,
}

impl ModelClient {
    pub fn new(settings: &ModelSettings, provider: &ByokProvider) -> Result<Self, Failure> {
        Ok(Self {
            settings: settings.clone(),
            provider: provider.clone(),
            http_client: build_client(&provider.base_url, settings.provider_ca_file.as_deref())?,
            headers: build_headers(provider)?,
            has_succeeded: AtomicBool::new(false),
            adapted_profiles: Mutex::default(),
        })
    }

    /// The model for turns that name none.
    pub fn get_default_model(&self) -> &str {
        &self.provider.model
    }
}

/// Sends requests that share their [`RequestOptions`], for a conversation that is only appended to.
pub(crate) struct RequestSender<'a> {
    client: &'a ModelClient,
    pub options: RequestOptions<'a>,
    profile: ModelProfile,
    url: Url,
    request_builder: RequestBuilder,
}

impl<'a> RequestSender<'a> {
    pub fn new(client: &'a ModelClient, options: RequestOptions<'a>) -> Self {
        let adapted_profile = client.adapted_profiles.lock().get(options.model).copied();
        let profile = adapted_profile.unwrap_or_else(|| {
            ModelProfile::for_model(&client.provider, options.model, client.settings.max_output_tokens)
        });
        Self::with_profile(client, options, profile)
    }

    fn with_profile(client: &'a ModelClient, options: RequestOptions<'a>, profile: ModelProfile) -> Self {
        // Azure's Responses route has no deployment in its path, and takes it as the model.
        let deployment = find_azure_deployment(&client.provider).filter(|_| profile.api == ApiKind::Responses);
        let body_options = RequestOptions { model: deployment.unwrap_or(options.model), ..options };
        let request_builder = RequestBuilder::new(profile, &body_options);
        Self { client, options, profile, url: build_url(&client.provider, profile.api, options.model), request_builder }
    }

    /// The model and the URL of the requests, for messages.
    pub fn describe_target(&self) -> String {
        format!("model {:?} at {}", self.options.model, format_url(&self.url))
    }

    /// The output limit that the requests carry.
    pub fn get_output_limit(&self) -> Option<u64> {
        self.profile.get_output_limit()
    }

    /// Returns the model's reply to `messages`.
    ///
    /// Retries the model request after a transient error, with backoff and a `model.retry` event. If the provider
    /// rejects a parameter of the [`ModelProfile`], resends the request at once with a corrected profile.
    pub async fn send_with_retries(
        &mut self,
        messages: &[ModelMessage],
        observer: &mut StreamObserver<'_>,
    ) -> Result<ModelReply, ProviderError> {
        let client = self.client;
        let mut retry_policy = RetryPolicy::new(client.settings.provider_retries, client.has_succeeded.load(Relaxed));
        let mut rejected_profiles = Vec::new();
        loop {
            let error = match self.send_attempt(messages, observer).await {
                Ok(reply) => {
                    client.has_succeeded.store(true, Relaxed);
                    if !rejected_profiles.is_empty() {
                        client.adapted_profiles.lock().insert(self.options.model.into(), self.profile);
                    }
                    return Ok(reply);
                }
                Err(error) => error,
            };
            if let Some(profile) = self.profile.adapt_to_error(&error, &client.provider, messages.len() > 1) {
                rejected_profiles.push(self.profile);
                if rejected_profiles.contains(&profile) {
                    return Err(error);
                }
                tracing::info!(?profile, "resending a model request with other parameters");
                *self = Self::with_profile(client, self.options, profile);
                observer.deduplicator.restart_reply().await;
                continue;
            }
            let Some(delay) = retry_policy.get_next_delay(&error) else { return Err(error) };
            tracing::warn!(cause = ?error.kind, ?delay, "retrying a model request");
            let reason = error.format_summary(&self.describe_target(), observer.events.get_redactor());
            observer.deduplicator.report_retry(reason, delay).await;
            sleep(delay).await;
        }
    }

    /// Sends one HTTP request, and records its span and token usage.
    async fn send_attempt(
        &mut self,
        messages: &[ModelMessage],
        observer: &mut StreamObserver<'_>,
    ) -> Result<ModelReply, ProviderError> {
        let client = self.client;
        let body = self.request_builder.build_body(messages);
        let span = RequestSpan::for_provider(client.provider.kind, self.options.model);
        let mut headers = client.headers.clone();
        span.get_trace_parent().inject_into(&mut headers);
        let request = client.http_client.post(self.url.clone()).headers(headers).body(body);

        let stall_timeout = Duration::from_secs(client.settings.provider_stall_seconds.into());
        let mut accumulator = ResponseAccumulator::default();
        let result = match timeout(stall_timeout, send_request(request)).await {
            Ok(Ok(response)) => {
                read_stream(response, self.request_builder.format, stall_timeout, &mut accumulator, observer).await
            }
            Ok(Err(error)) => Err(error),
            Err(_) => Err(build_stall_error(stall_timeout)),
        };
        // A reply that was filtered or interrupted is billed too.
        if result.is_ok() || accumulator.tokens.is_reported() {
            observer.usage_tracker.add_tokens(accumulator.tokens);
            observer.events.record_usage(&observer.usage_tracker.usage);
        }
        let result = result.and_then(|()| accumulator.into_reply());
        match &result {
            Ok(reply) => span.record_success(reply.tokens, reply.model.as_deref(), observer.events.get_redactor()),
            Err(error) => span.record_error(error.kind),
        }
        result
    }
}

/// Returns the response if its status is a success.
async fn send_request(request: reqwest::RequestBuilder) -> Result<Response, ProviderError> {
    let response = request.send().await.map_err(|error| classify_transport_error(&error))?;
    if response.status().is_success() { Ok(response) } else { Err(read_error_response(response).await) }
}

fn classify_transport_error(error: &reqwest::Error) -> ProviderError {
    let detail = format_causes(error);
    let kind = match error.is_connect() {
        true if detail.contains("certificate") => ProviderErrorKind::UntrustedCertificate,
        true => ProviderErrorKind::Unreachable,
        false => ProviderErrorKind::StreamDropped,
    };
    ProviderError::new(kind, detail)
}

async fn read_error_response(mut response: Response) -> ProviderError {
    let status = response.status();
    if let Some(location) = response.headers().get(LOCATION).filter(|_| status.is_redirection()) {
        let target = location.to_str().ok().and_then(|location| response.url().join(location).ok());
        let target = target.as_ref().map_or_else(|| "an invalid address".into(), format_url);
        return ProviderError::new(ProviderErrorKind::Redirected, format!("HTTP {} to {target}", status.as_u16()));
    }
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    let mut error = parse_error(Some(status.as_u16()), &String::from_utf8_lossy(&body));
    error.retry_after = error.retry_after.max(parse_retry_after(response.headers(), Timestamp::now()));
    error
}
