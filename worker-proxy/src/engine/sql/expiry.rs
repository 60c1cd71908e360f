//! Deletion of runs that ended before the retention period.

use std::time::Duration;

use super::error::Result;
use super::rows::get_unix_millis;
use super::run_counts::adjust_run_counts;
use super::store::SqlStore;

/// Each batch is a transaction of its own, so that active runs get the writer connection in between.
const RUNS_PER_DELETION: i64 = 200;

impl SqlStore {
    /// Deletes the runs that ended more than `retention` ago, with all their rows, and returns their number.
    pub async fn delete_expired_runs(&self, retention: Duration) -> Result<usize> {
        let cutoff_millis = get_unix_millis().saturating_sub(i64::try_from(retention.as_millis()).unwrap_or(i64::MAX));
        let mut total_count = 0;
        while let deleted_count @ 1.. = self.delete_run_batch(cutoff_millis).await? {
            total_count += deleted_count;
        }
        // SQLite overwrites deleted rows, but their old pages stay in the WAL. PostgreSQL vacuums by itself.
        if total_count > 0 && !self.is_shared {
            sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.writer).await?;
        }
        Ok(total_count)
    }

    async fn delete_run_batch(&self, ended_before: i64) -> Result<usize> {
        let mut transaction = self.writer.begin().await?;
        let delete_query = sqlx::query_as(
            "DELETE FROM runs WHERE id IN \
             (SELECT id FROM runs WHERE updated_at < $1 AND owner IS NULL ORDER BY updated_at LIMIT $2) \
             RETURNING caller, agent, state",
        );
        let deleted_runs = delete_query.bind(ended_before).bind(RUNS_PER_DELETION).fetch_all(&mut *transaction).await?;
        let deleted_count = deleted_runs.len();
        adjust_run_counts(&mut transaction, deleted_runs, -1).await?;
        transaction.commit().await?;
        Ok(deleted_count)
    }
}
