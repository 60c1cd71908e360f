//! Webhooks and their undelivered statuses.

use std::{num::NonZeroU32, time::Duration};

use sqlx::{AnyConnection, Row};
use worker_proxy::engine::sql::{RunUuid, StoreError, Topic, get_unix_millis, read_json_column, read_run_id};

use super::handle::{Result, Store, read_bodies};
use super::rate_limits::RateLimit;
use super::run_record::RunRecord;
use super::runs::lock_run;
use crate::name::Name;

pub(crate) type Webhook = codec::a2a::TaskPushNotificationConfig;

/// The maximum number of webhooks per run.
pub(crate) const MAX_WEBHOOKS: usize = 10;

/// The result of [`Store::add_webhook`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum WebhookInsertion {
    Added,
    TooMany,
    RateLimited { retry_after: Duration },
}

/// The exclusive claim on posting to one webhook, valid until `claimed_until`.
#[derive(Debug)]
pub(crate) struct WebhookDelivery {
    pub run: RunUuid,
    pub webhook: Webhook,
    pub sent_seq: i64,
    pub attempts: i64,
    claimed_until: i64,
}

pub(super) async fn upsert_webhook(transaction: &mut AnyConnection, run: &RunRecord, webhook: &Webhook) -> Result<()> {
    // A webhook that is added after the end of its run still gets the final status.
    let has_ended = run.status.state.has_ended();
    let mut body = webhook.clone();
    let credentials =
        body.authentication.as_mut().map(|authentication| std::mem::take(&mut authentication.credentials));
    sqlx::query(
        "INSERT INTO webhooks (run_id, id, body, sent_seq, owed_seq, attempts, due_at, tenant, credentials) \
         VALUES ($1, $2, $3, $4, $5, 0, $6, $7, $8) ON CONFLICT (run_id, id) DO UPDATE \
         SET body = $3, credentials = CASE WHEN $9 AND webhooks.due_at IS NULL THEN '' ELSE $8 END",
    )
    .bind(run.id.to_string())
    .bind(&webhook.id)
    .bind(serde_json::to_string(&body)?)
    .bind(run.status.seq - i64::from(has_ended))
    .bind(run.status.seq)
    .bind(has_ended.then(get_unix_millis))
    .bind(run.agent.tenant.as_str())
    .bind(credentials.unwrap_or_default())
    .bind(has_ended)
    .execute(transaction)
    .await?;
    Ok(())
}

impl Store {
    /// Returns the webhooks of `run`, without their credentials.
    pub(crate) async fn list_webhooks(&self, run: RunUuid) -> Result<Vec<Webhook>> {
        let query = sqlx::query("SELECT body FROM webhooks WHERE run_id = $1 ORDER BY id").bind(run.to_string());
        read_bodies(&query.fetch_all(&self.reader).await?)
    }

    /// Returns the earliest due time of each tenant that has a pending delivery, without scanning any backlog.
    pub(crate) async fn list_next_deliveries(&self) -> Result<Vec<(Name, i64)>> {
        let query = sqlx::query_as::<_, (String, i64)>(
            "SELECT name, due_at FROM (SELECT name, (SELECT due_at FROM webhooks WHERE tenant = tenants.name \
             AND due_at IS NOT NULL ORDER BY due_at LIMIT 1) AS due_at FROM tenants) AS firsts WHERE due_at IS NOT NULL",
        );
        let parse_row = |(tenant, due_at): (String, i64)| {
            Ok((tenant.parse().map_err(|_| StoreError::Corrupt(format!("tenant {tenant:?}")))?, due_at))
        };
        query.fetch_all(&self.reader).await?.into_iter().map(parse_row).collect()
    }

    /// Adds a webhook, or replaces the one with its id. A replacement causes no delivery, so it consumes no quota.
    pub(crate) async fn add_webhook(
        &self,
        run: RunUuid,
        webhook: &Webhook,
        per_minute: NonZeroU32,
    ) -> Result<WebhookInsertion> {
        let mut transaction = self.writer.begin().await?;
        let run = lock_run(&mut transaction, run).await?;
        let ids = sqlx::query_scalar("SELECT id FROM webhooks WHERE run_id = $1").bind(run.id.to_string());
        let ids: Vec<String> = ids.fetch_all(&mut *transaction).await?;
        if !ids.contains(&webhook.id) {
            if ids.len() >= MAX_WEBHOOKS {
                return Ok(WebhookInsertion::TooMany);
            }
            if let Some(retry_after) =
                RateLimit::Webhooks.consume_quota(&mut transaction, &run.agent.tenant, per_minute).await?
            {
                return Ok(WebhookInsertion::RateLimited { retry_after });
            }
        }
        upsert_webhook(&mut transaction, &run, webhook).await?;
        transaction.commit().await?;
        self.notify_subscribers(Topic::Webhooks);
        Ok(WebhookInsertion::Added)
    }

    pub(crate) async fn delete_webhook(&self, run: RunUuid, id: &str) -> Result<()> {
        let query = sqlx::query("DELETE FROM webhooks WHERE run_id = $1 AND id = $2");
        query.bind(run.to_string()).bind(id).execute(&self.writer).await?;
        Ok(())
    }

    /// Claims the oldest due delivery of `tenant`. Unless finished, it is due again at `claim_expiry_millis`.
    pub(crate) async fn claim_delivery(
        &self,
        tenant: &Name,
        claim_expiry_millis: i64,
    ) -> Result<Option<WebhookDelivery>> {
        let mut transaction = self.writer.begin().await?;
        let claim = sqlx::query(
            "UPDATE webhooks SET due_at = $2 WHERE due_at <= $1 \
             AND (run_id, id) IN (SELECT run_id, id FROM webhooks WHERE tenant = $3 AND due_at <= $1 ORDER BY due_at LIMIT 1) \
             RETURNING *",
        );
        let claim = claim.bind(get_unix_millis()).bind(claim_expiry_millis).bind(tenant.as_str());
        let Some(row) = claim.fetch_optional(&mut *transaction).await? else { return Ok(None) };
        transaction.commit().await?;
        let mut webhook: Webhook = read_json_column(&row, "body")?;
        if let Some(authentication) = &mut webhook.authentication {
            authentication.credentials = row.try_get("credentials")?;
        }
        Ok(Some(WebhookDelivery {
            run: read_run_id(&row, "run_id")?,
            webhook,
            sent_seq: row.try_get("sent_seq")?,
            attempts: row.try_get("attempts")?,
            claimed_until: claim_expiry_millis,
        }))
    }

    /// Stores the progress of `delivery`. If a status is still undelivered, the next delivery is due at
    /// `next_due_millis`.
    /// If none is and the run has ended, the credentials are erased.
    pub(crate) async fn finish_delivery(&self, delivery: &WebhookDelivery, next_due_millis: i64) -> Result<()> {
        sqlx::query(
            "UPDATE webhooks SET sent_seq = $4, attempts = $5, due_at = CASE WHEN owed_seq > $4 THEN $6 END, \
             credentials = CASE WHEN owed_seq <= $4 AND EXISTS (SELECT 1 FROM runs WHERE runs.id = $1 AND owner IS NULL) \
             THEN '' ELSE credentials END \
             WHERE run_id = $1 AND id = $2 AND due_at = $3",
        )
        .bind(delivery.run.to_string())
        .bind(&delivery.webhook.id)
        .bind(delivery.claimed_until)
        .bind(delivery.sent_seq)
        .bind(delivery.attempts)
        .bind(next_due_millis)
        .execute(&self.writer)
        .await?;
        Ok(())
    }
}
