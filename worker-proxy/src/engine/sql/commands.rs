//! The queue of replies and cancellations to a run's owner, which may be another process.

use super::command::{CommandRecord, ReplyOutcome};
use super::error::{Result, StoreError};
use super::id::RunUuid;
use super::rows::{get_unix_millis, read_json_column};
use super::signals::Topic;
use super::store::SqlStore;

impl SqlStore {
    /// Queues `command` for the owner of `run`. Returns `false` if its request already has a command.
    ///
    /// `message_hash` identifies a repeat of the same reply. `approved_call` identifies the tool call that the command
    /// authorizes, and is empty if there is none.
    pub async fn insert_command(
        &self,
        run: RunUuid,
        command: &CommandRecord,
        message_hash: &str,
        approved_call: &str,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        let insert_result = sqlx::query(
            "INSERT INTO commands (run_id, request_id, message_hash, approved_call, body, outcome, created_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
        )
        .bind(run.to_string())
        .bind(command.get_request_id())
        .bind(message_hash)
        .bind(approved_call)
        .bind(serde_json::to_string(command)?)
        .bind(serde_json::to_string(&ReplyOutcome::Open)?)
        .bind(get_unix_millis())
        .execute(&mut *transaction)
        .await?;
        self.notifier.notify_peers(&mut transaction, Topic::Commands(run)).await?;
        transaction.commit().await?;
        self.notify_subscribers(Topic::Commands(run));
        Ok(insert_result.rows_affected() == 1)
    }

    /// Returns every command of `run`, oldest first.
    pub async fn list_commands(&self, run: RunUuid) -> Result<Vec<(CommandRecord, ReplyOutcome)>> {
        let query = sqlx::query("SELECT body, outcome FROM commands WHERE run_id = $1 ORDER BY created_at, request_id");
        let rows = query.bind(run.to_string()).fetch_all(&self.reader).await?;
        rows.iter().map(|row| Ok((read_json_column(row, "body")?, read_json_column(row, "outcome")?))).collect()
    }

    /// Returns the commands of `run` that have no outcome yet. It fails with [`StoreError::Fenced`] unless the run is
    /// at `epoch`, which is how an idle owner learns that it was replaced.
    pub async fn list_open_commands(&self, run: RunUuid, epoch: i64) -> Result<Vec<CommandRecord>> {
        let query = sqlx::query_scalar(
            "SELECT commands.body FROM runs LEFT JOIN commands ON commands.run_id = runs.id AND outcome = $3 \
             WHERE runs.id = $1 AND epoch = $2 ORDER BY commands.created_at",
        );
        let query = query.bind(run.to_string()).bind(epoch).bind(serde_json::to_string(&ReplyOutcome::Open)?);
        let bodies: Vec<Option<String>> = query.fetch_all(&self.reader).await?;
        if bodies.is_empty() {
            return Err(StoreError::Fenced);
        }
        bodies.iter().flatten().map(|body| Ok(serde_json::from_str(body)?)).collect()
    }

    /// Returns whether `run` has a cancel command, which its owner may not have carried out yet.
    pub async fn has_cancellation(&self, run: RunUuid) -> Result<bool> {
        let query = sqlx::query("SELECT 1 FROM commands WHERE run_id = $1 AND request_id = ''");
        Ok(query.bind(run.to_string()).fetch_optional(&self.reader).await?.is_some())
    }

    /// Returns the outcome of the reply with `message_hash`, or `None` if `run` has no such reply.
    pub async fn find_reply_outcome(&self, run: RunUuid, message_hash: &str) -> Result<Option<ReplyOutcome>> {
        let query = sqlx::query("SELECT outcome FROM commands WHERE run_id = $1 AND message_hash = $2");
        let row = query.bind(run.to_string()).bind(message_hash).fetch_optional(&self.reader).await?;
        row.map(|row| read_json_column(&row, "outcome")).transpose()
    }
}
