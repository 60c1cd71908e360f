//! Reads of a run's log.

use codec::a2a::Message;
use futures::{StreamExt, TryStreamExt, future::ok, stream::BoxStream};
use sqlx::{Row, any::AnyRow};

use super::entry::{RunEntry, RunEntryKind, SequencedEntry};
use super::error::{Result, StoreError};
use super::id::RunUuid;
use super::rows::read_json_column;
use super::state::RunStatus;
use super::store::SqlStore;

impl SqlStore {
    /// Streams the entries of one `kind` up to `last_seq`. The stream holds a connection, so read it promptly.
    pub fn stream_entries(&self, run: RunUuid, kind: RunEntryKind, last_seq: i64) -> BoxStream<'_, Result<RunEntry>> {
        let query = sqlx::query("SELECT body FROM entries WHERE run_id = $1 AND kind = $2 AND seq <= $3 ORDER BY seq");
        let rows = query.bind(run.to_string()).bind(<&str>::from(kind)).bind(last_seq).fetch(&self.reader);
        rows.map(|row| read_json_column(&row?, "body")).boxed()
    }

    /// Returns the callers' messages up to `last_seq`.
    pub async fn list_messages(&self, run: RunUuid, last_seq: i64) -> Result<Vec<Message>> {
        let to_message = |entry| ok(if let RunEntry::Message(message) = entry { Some(*message) } else { None });
        self.stream_entries(run, RunEntryKind::Message, last_seq).try_filter_map(to_message).try_collect().await
    }

    /// Returns the message that started `run`.
    pub async fn get_first_message(&self, run: RunUuid) -> Result<Message> {
        let message = self.list_messages(run, 1).await?.pop();
        message.ok_or_else(|| StoreError::Corrupt(format!("run {run} has no message")))
    }

    /// Returns the state transitions up to `last_seq`.
    pub async fn list_statuses(&self, run: RunUuid, last_seq: i64) -> Result<Vec<RunStatus>> {
        let entries = self.stream_entries(run, RunEntryKind::Status, last_seq);
        entries.try_filter_map(|entry| ok(entry.into_status())).try_collect().await
    }

    /// Returns the status that `run` had at the entry `seq`.
    pub async fn find_status_at(&self, run: RunUuid, seq: i64) -> Result<Option<RunStatus>> {
        let sql = "SELECT body FROM entries WHERE run_id = $1 AND kind = $2 AND seq <= $3 ORDER BY seq DESC LIMIT 1";
        self.query_status(sql, run, seq).await
    }

    /// Returns the first status after the entry `seq`.
    pub async fn find_status_after(&self, run: RunUuid, seq: i64) -> Result<Option<RunStatus>> {
        let sql = "SELECT body FROM entries WHERE run_id = $1 AND kind = $2 AND seq > $3 ORDER BY seq LIMIT 1";
        self.query_status(sql, run, seq).await
    }

    async fn query_status(&self, sql: &'static str, run: RunUuid, seq: i64) -> Result<Option<RunStatus>> {
        let query = sqlx::query(sql).bind(run.to_string()).bind(<&str>::from(RunEntryKind::Status)).bind(seq);
        let row = query.fetch_optional(&self.reader).await?;
        Ok(row.map(|row| read_json_column(&row, "body")).transpose()?.and_then(RunEntry::into_status))
    }

    /// Returns up to `limit` entries after `seq`. Internal entries keep their number, but their events are not loaded.
    pub async fn list_entries_after(&self, run: RunUuid, seq: i64, limit: u32) -> Result<Vec<SequencedEntry>> {
        let query = sqlx::query(
            "SELECT seq, CASE WHEN kind = $4 THEN NULL ELSE body END AS body FROM entries \
             WHERE run_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
        );
        let query =
            query.bind(run.to_string()).bind(seq).bind(i64::from(limit)).bind(<&str>::from(RunEntryKind::Internal));
        query.fetch_all(&self.reader).await?.iter().map(read_entry).collect()
    }
}

fn read_entry(row: &AnyRow) -> Result<SequencedEntry> {
    let entry = match row.try_get::<Option<String>, _>("body")? {
        Some(body) => serde_json::from_str(&body)?,
        None => RunEntry::Internal(Vec::new()),
    };
    Ok(SequencedEntry { seq: row.try_get("seq")?, entry })
}
