//! Per-tenant rate limits, stored as the time until which the quota is consumed.

use std::{num::NonZeroU32, time::Duration};

use sqlx::{AnyConnection, AssertSqlSafe};

use super::handle::Result;
use crate::name::Name;

const MICROS_PER_MINUTE: i64 = 60_000_000;

#[derive(Clone, Copy)]
pub(super) enum RateLimit {
    Runs,
    Webhooks,
}

impl RateLimit {
    /// Consumes one of `per_minute` units, and locks the tenant's row until `transaction` ends.
    /// If none was left, returns the delay until one is; the caller must then roll `transaction` back.
    pub(super) async fn consume_quota(
        self,
        transaction: &mut AnyConnection,
        tenant: &Name,
        per_minute: NonZeroU32,
    ) -> Result<Option<Duration>> {
        let column = match self {
            Self::Runs => "runs_spent_until",
            Self::Webhooks => "webhooks_spent_until",
        };
        let query = sqlx::query_scalar(AssertSqlSafe(format!(
            "INSERT INTO tenants (name, {column}) VALUES ($1, $2 + $3) ON CONFLICT (name) DO UPDATE \
             SET {column} = CASE WHEN tenants.{column} > $2 THEN tenants.{column} ELSE $2 END + $3 RETURNING {column}"
        )));
        let (now, interval_micros) =
            (jiff::Timestamp::now().as_microsecond(), MICROS_PER_MINUTE / i64::from(per_minute.get()));
        let consumed_until_micros: i64 =
            query.bind(tenant.as_str()).bind(now).bind(interval_micros).fetch_one(transaction).await?;
        let excess_micros = u64::try_from(consumed_until_micros - now - MICROS_PER_MINUTE).unwrap_or(0);
        Ok((excess_micros > 0).then(|| Duration::from_micros(excess_micros)))
    }
}
