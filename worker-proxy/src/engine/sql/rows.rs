//! Reads and writes of single rows, which the application's own queries share with the store's.

use serde::de::DeserializeOwned;
use sqlx::{AnyConnection, Row, any::AnyRow};

use super::entry::{RunProgress, SequencedEntry};
use super::error::{Result, StoreError};
use super::id::RunUuid;
use super::state::RunStatus;

/// The columns of a row of `runs` that its driver needs, as they were when the row was read.
#[derive(Debug, Clone)]
pub struct RunHead {
    /// The primary key.
    pub id: RunUuid,
    /// The latest status.
    pub status: RunStatus,
    /// The counters as of `last_seq`.
    pub progress: RunProgress,
    /// The number of entries in the run's log.
    pub last_seq: i64,
    /// The fencing token: 1 for the first owner, and incremented by each adoption.
    pub epoch: i64,
}

impl RunHead {
    /// Parses a `row` of `runs`.
    pub fn from_row(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: read_run_id(row, "id")?,
            status: read_json_column(row, "status")?,
            progress: read_json_column(row, "progress")?,
            last_seq: row.try_get("last_seq")?,
            epoch: row.try_get("epoch")?,
        })
    }
}

/// Returns the current time in the unit of the time columns.
pub fn get_unix_millis() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Parses the JSON text in `column`.
pub fn read_json_column<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    Ok(serde_json::from_str(&row.try_get::<String, _>(column)?)?)
}

/// Parses the run id in `column`.
pub fn read_run_id(row: &AnyRow, column: &str) -> Result<RunUuid> {
    let id: String = row.try_get(column)?;
    id.parse().map_err(|_| StoreError::Corrupt(format!("run id {id:?}")))
}

/// Inserts `entries` into the log of `run`, without fencing. The caller keeps `runs.last_seq` consistent.
pub async fn insert_entries(transaction: &mut AnyConnection, run: RunUuid, entries: &[SequencedEntry]) -> Result<()> {
    for SequencedEntry { seq, entry } in entries {
        sqlx::query("INSERT INTO entries (run_id, seq, kind, body) VALUES ($1, $2, $3, $4)")
            .bind(run.to_string())
            .bind(seq)
            .bind(<&str>::from(entry.get_kind()))
            .bind(serde_json::to_string(entry)?)
            .execute(&mut *transaction)
            .await?;
    }
    Ok(())
}
