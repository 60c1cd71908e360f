//! Admission of a new run, within its tenant's limits.

use std::time::Duration;

use sqlx::AnyConnection;
use worker_proxy::engine::sql::{SequencedEntry, insert_entries};

use super::handle::{Result, Store};
use super::rate_limits::RateLimit;
use super::run_record::RunRecord;
use super::runs::query_run_by_message;
use super::webhooks::{Webhook, upsert_webhook};
use crate::policy::TenantLimits;

/// The result of [`Store::admit_run`].
#[derive(Debug)]
pub(crate) enum AdmissionResult {
    Admitted,
    /// The caller has sent this message id before.
    Duplicate(Box<RunRecord>),
    TooManyRuns,
    RateLimited {
        retry_after: Duration,
    },
}

impl Store {
    /// Inserts `run` with this gateway as its owner, unless it is a duplicate or its tenant has reached `limits`.
    pub(crate) async fn admit_run(
        &self,
        run: &RunRecord,
        first_entries: &[SequencedEntry],
        webhook: Option<&Webhook>,
        limits: TenantLimits,
    ) -> Result<AdmissionResult> {
        let tenant = run.agent.tenant.as_str();
        let mut transaction = self.writer.begin().await?;
        let rate_limit_delay =
            RateLimit::Runs.consume_quota(&mut transaction, &run.agent.tenant, limits.runs_per_minute).await?;
        if let Some(original_run) =
            query_run_by_message(&mut transaction, &run.caller, &run.agent.name, &run.message_id).await?
        {
            return Ok(AdmissionResult::Duplicate(Box::new(original_run)));
        }
        if let Some(retry_after) = rate_limit_delay {
            return Ok(AdmissionResult::RateLimited { retry_after });
        }
        let active_count: i64 = sqlx::query_scalar("SELECT COUNT(*) FROM runs WHERE tenant = $1 AND owner IS NOT NULL")
            .bind(tenant)
            .fetch_one(&mut *transaction)
            .await?;
        if active_count >= i64::from(limits.concurrent_runs.get()) {
            return Ok(AdmissionResult::TooManyRuns);
        }
        insert_run(&mut transaction, run, &self.owner_id).await?;
        insert_entries(&mut transaction, run.id, first_entries).await?;
        if let Some(webhook) = webhook {
            upsert_webhook(&mut transaction, run, webhook).await?;
        }
        transaction.commit().await?;
        Ok(AdmissionResult::Admitted)
    }
}

async fn insert_run(transaction: &mut AnyConnection, run: &RunRecord, owner: &str) -> Result<()> {
    sqlx::query(
        "INSERT INTO runs (id, tenant, agent, caller, context_id, message_id, message_hash, release_hash, origin, state, \
         status, progress, last_seq, owner, epoch, created_at, updated_at) \
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $16)",
    )
    .bind(run.id.to_string())
    .bind(run.agent.tenant.as_str())
    .bind(run.agent.name.as_str())
    .bind(&run.caller)
    .bind(&run.context_id)
    .bind(&run.message_id)
    .bind(&run.message_hash)
    .bind(&run.release_hash)
    .bind(serde_json::to_string(&run.origin)?)
    .bind(run.status.state.as_str())
    .bind(serde_json::to_string(&run.status)?)
    .bind(serde_json::to_string(&run.progress)?)
    .bind(run.last_seq)
    .bind(owner)
    .bind(run.epoch)
    .bind(run.status.at.as_millisecond())
    .execute(transaction)
    .await?;
    Ok(())
}
