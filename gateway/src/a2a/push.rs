//! Push notifications: each change of a task's status, at least once and in order, to each of its webhooks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use codec::a2a::StreamResponse;
use http::{HeaderMap, HeaderValue, Method, header};
use net::address_policy::{AddressPolicy, AddressRejection};
use net::backoff::Backoff;
use net::http_client::{GuardedClient, HttpClientSettings};
use reqwest::dns::Resolve;
use tokio::task::{self, JoinSet};
use worker_proxy::engine::sql::{RunOutput, RunUuid, StoreError, Topic, get_unix_millis};

use super::{response::A2A_JSON_MEDIA_TYPE, view};
use crate::message;
use crate::store::{Store, Webhook, WebhookDelivery};
use crate::{digest, error::ApiError, name::Name};

const MAX_WEBHOOK_BYTES: usize = 16 << 10;
const MAX_CONCURRENT_DELIVERIES: usize = 64;
/// Keeps one tenant's hanging webhooks from delaying other tenants.
const MAX_CONCURRENT_DELIVERIES_PER_TENANT: usize = 16;
const DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit for all the requests of one status change.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than `DELIVERY_TIMEOUT`, so that only a terminated gateway's deliveries are taken over.
const CLAIM_TIMEOUT_MILLIS: i64 = 30_000;
/// With the jittered delays of `RETRY_BACKOFF`, the attempts span about 13 hours.
const MAX_ATTEMPTS: i64 = 25;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(80));

pub(crate) struct WebhookSender {
    store: Arc<Store>,
    address_policy: AddressPolicy,
    client: GuardedClient,
}

/// The running delivery tasks, with the tenant of each.
#[derive(Default)]
struct InFlightDeliveries {
    tasks: JoinSet<()>,
    tenants: HashMap<task::Id, Name>,
}

impl InFlightDeliveries {
    fn count_for_tenant(&self, tenant: &Name) -> usize {
        self.tenants.values().filter(|delivery_tenant| *delivery_tenant == tenant).count()
    }

    /// Waits for a delivery to end. `None` if there is none.
    async fn join_next_delivery(&mut self) -> Option<Name> {
        let join_result = self.tasks.join_next_with_id().await?;
        self.tenants.remove(&join_result.map_or_else(|error| error.id(), |(id, ())| id))
    }
}

impl WebhookSender {
    pub(crate) fn new(store: Arc<Store>, address_policy: AddressPolicy) -> anyhow::Result<Self> {
        Ok(Self {
            store,
            client: HttpClientSettings::default().build_guarded_client(address_policy.clone(), 0)?,
            address_policy,
        })
    }

    /// Rejects a `webhook` that is too large, malformed or at a forbidden address, and gives it an id if it has none.
    /// Its host name is checked again on each connection.
    pub(super) async fn validate_webhook(&self, mut webhook: Webhook) -> Result<Webhook, ApiError> {
        if serde_json::to_vec(&webhook).map_err(StoreError::from)?.len() > MAX_WEBHOOK_BYTES {
            return Err(ApiError::invalid(format!(
                "a push notification configuration has at most {MAX_WEBHOOK_BYTES} bytes"
            )));
        }
        let build_url_error =
            |cause: &dyn std::fmt::Display| ApiError::invalid(format!("the push notification url: {cause}"));
        let url: url::Url = webhook.url.parse().map_err(|error| build_url_error(&error))?;
        self.address_policy.check_url(&url).map_err(|error| build_url_error(&error))?;
        // A DNS failure is accepted, because the name may resolve by the time of a delivery.
        if let Some(Ok(name)) = url.domain().map(str::parse)
            && let Ok(Err(error)) = tokio::time::timeout(DNS_TIMEOUT, self.address_policy.resolve(name)).await
            && error.is::<AddressRejection>()
        {
            return Err(build_url_error(&error));
        }
        build_headers(&webhook).map_err(|_| {
            ApiError::invalid("the push notification token and authentication must be valid header text")
        })?;
        message::validate_id("the push notification id", &webhook.id)?;
        if webhook.id.is_empty() {
            // A deterministic id, because SDKs resend their configuration with each reply.
            webhook.id = digest::hash_json(&serde_json::json!([webhook.url, webhook.token])).replace("sha256:", "");
        }
        Ok(webhook)
    }

    /// Delivers each notification when it is due. Never returns.
    pub(crate) async fn deliver_notifications(self: &Arc<Self>) {
        let (mut subscription, mut in_flight) = (self.store.subscribe(Topic::Webhooks), InFlightDeliveries::default());
        loop {
            let delay = self.start_due_deliveries(&mut in_flight).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot list the due webhook deliveries");
                Duration::MAX
            });
            tokio::select! {
                _ = subscription.wait_for_change() => {}
                Some(_) = in_flight.join_next_delivery() => {}
                () = tokio::time::sleep(delay) => {}
            }
        }
    }

    /// Starts due deliveries up to the concurrency limits, and returns the time until the next is due.
    async fn start_due_deliveries(
        self: &Arc<Self>,
        in_flight: &mut InFlightDeliveries,
    ) -> Result<Duration, StoreError> {
        while in_flight.tasks.len() < MAX_CONCURRENT_DELIVERIES {
            let (due_times, now) = (self.store.list_next_deliveries().await?, get_unix_millis());
            // Among the tenants with a due delivery, selects the one with the fewest in flight.
            let next_delivery = due_times
                .into_iter()
                .map(|(tenant, due_at)| (due_at.max(now), in_flight.count_for_tenant(&tenant), due_at, tenant))
                .filter(|(_, in_flight_count, ..)| *in_flight_count < MAX_CONCURRENT_DELIVERIES_PER_TENANT)
                .min();
            let Some((.., due_at, tenant)) = next_delivery else { break };
            if let Ok(delay_millis @ 1..) = u64::try_from(due_at - now) {
                return Ok(Duration::from_millis(delay_millis));
            }
            if let Some(delivery) = self.store.claim_delivery(&tenant, get_unix_millis() + CLAIM_TIMEOUT_MILLIS).await?
            {
                in_flight.tenants.insert(in_flight.tasks.spawn(self.clone().run_delivery(delivery)).id(), tenant);
            }
        }
        Ok(Duration::MAX)
    }

    async fn run_delivery(self: Arc<Self>, delivery: WebhookDelivery) {
        let run = delivery.run;
        if let Err(error) = self.deliver_next_status(delivery).await {
            tracing::warn!(%run, %error, "cannot read or update a webhook delivery");
        }
    }

    async fn deliver_next_status(&self, mut delivery: WebhookDelivery) -> Result<(), StoreError> {
        let Some(run) = self.store.find_run(delivery.run).await? else { return Ok(()) };
        let Some(status) = self.store.find_status_after(run.id, delivery.sent_seq).await? else {
            return self.store.finish_delivery(&delivery, get_unix_millis()).await;
        };
        // The answer is sent once, before the final status, instead of one request for each delta.
        let answer = if status.state.has_ended() {
            self.store.read_output(run.id, status.seq).await?
        } else {
            RunOutput::default()
        };
        let artifacts = view::build_artifacts(answer)
            .into_iter()
            .map(|artifact| view::build_artifact_update(&run, artifact, false, true));
        let events: Vec<_> = artifacts.chain([view::build_status_update(&run, &status)]).collect();

        let result = tokio::time::timeout(DELIVERY_TIMEOUT, self.post_events(&delivery.webhook, &events)).await;
        let (error, attempt) = (result.context("the webhook timed out").flatten().err(), delivery.attempts + 1);
        let will_retry = attempt < MAX_ATTEMPTS && error.as_ref().is_some_and(|error| !error.is::<AddressRejection>());
        let delay = if will_retry { RETRY_BACKOFF.get_delay(delivery.attempts as u32).as_millis() as i64 } else { 0 };
        (delivery.sent_seq, delivery.attempts) =
            if will_retry { (delivery.sent_seq, attempt) } else { (status.seq, 0) };
        self.store.finish_delivery(&delivery, get_unix_millis() + delay).await?;
        if let Some(error) = error {
            tracing::warn!(run_id = %run.id, attempt, will_retry, "a push notification failed: {error:#}");
        }
        Ok(())
    }

    async fn post_events(&self, webhook: &Webhook, events: &[StreamResponse]) -> anyhow::Result<()> {
        for event in events {
            let request = self
                .client
                .build_request(Method::POST, webhook.url.parse()?)?
                .headers(build_headers(webhook)?)
                .json(event);
            let response = request.send().await.map_err(|error| match AddressRejection::find_in(&error) {
                Some(rejection) => anyhow::Error::from(rejection.clone()),
                // A webhook's URL often holds a secret.
                None => error.without_url().into(),
            })?;
            ensure!(response.status().is_success(), "the webhook answered {}", response.status());
        }
        Ok(())
    }
}

fn build_headers(webhook: &Webhook) -> Result<HeaderMap, header::InvalidHeaderValue> {
    let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(A2A_JSON_MEDIA_TYPE))]);
    if !webhook.token.is_empty() {
        headers.insert("x-a2a-notification-token", webhook.token.parse()?);
    }
    if let Some(authentication) = &webhook.authentication {
        headers.insert(
            header::AUTHORIZATION,
            format!("{} {}", authentication.scheme, authentication.credentials).trim().parse()?,
        );
    }
    Ok(headers)
}

/// Returns `webhook` for an API response: with the task id, and without credentials.
pub(super) fn to_public_webhook(mut webhook: Webhook, run: RunUuid) -> Webhook {
    webhook.task_id = run.to_string();
    if let Some(authentication) = &mut webhook.authentication {
        authentication.credentials.clear();
    }
    webhook
}
