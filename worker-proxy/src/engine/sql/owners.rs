//! Failure detection between owners, and the adoption of a dead owner's runs.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::Row;
use tokio::time::Instant;

use super::error::{Result, StoreError};
use super::id::RunUuid;
use super::rows::read_run_id;
use super::store::SqlStore;

/// Detects peers whose heartbeat counter has stopped. It uses the local clock only, so no clocks need to agree.
#[derive(Default)]
pub struct PeerMonitor {
    /// When each pair of owner id and counter value was first read.
    first_seen: HashMap<(String, i64), Instant>,
}

impl PeerMonitor {
    /// Unregisters each peer whose counter has not changed for `owner_timeout`, which makes its runs adoptable.
    pub async fn remove_dead_peers(&mut self, store: &SqlStore, owner_timeout: Duration) -> Result<()> {
        let query = sqlx::query_as("SELECT id, beat FROM gateways WHERE id <> $1").bind(&store.owner_id);
        let heartbeats: Vec<(String, i64)> = query.fetch_all(&store.reader).await?;
        self.first_seen.retain(|heartbeat, _| heartbeats.contains(heartbeat));
        for heartbeat in heartbeats {
            if self.first_seen.entry(heartbeat.clone()).or_insert_with(Instant::now).elapsed() >= owner_timeout {
                let (owner_id, counter) = heartbeat;
                tracing::warn!(gateway = owner_id, "a peer's heartbeat has stopped; its runs will be adopted");
                let delete = sqlx::query("DELETE FROM gateways WHERE id = $1 AND beat = $2");
                delete.bind(owner_id).bind(counter).execute(&store.writer).await?;
            }
        }
        Ok(())
    }
}

impl SqlStore {
    /// Unregisters this owner, so that peers adopt its runs without waiting for the owner timeout.
    pub async fn unregister_owner(&self) -> Result<()> {
        sqlx::query("DELETE FROM gateways WHERE id = $1").bind(&self.owner_id).execute(&self.writer).await?;
        Ok(())
    }

    /// Returns the id and the epoch of each unfinished run that belongs to this owner or to no registered one.
    pub async fn list_adoptable_runs(&self) -> Result<Vec<(RunUuid, i64)>> {
        let query = sqlx::query(
            "SELECT id, epoch FROM runs \
             WHERE owner IS NOT NULL AND owner NOT IN (SELECT id FROM gateways WHERE id <> $1)",
        );
        let rows = query.bind(&self.owner_id).fetch_all(&self.reader).await?;
        rows.iter().map(|row| Ok((read_run_id(row, "id")?, row.try_get("epoch")?))).collect()
    }

    /// Takes the run over and increments its epoch, which fences its previous owner. Returns its row, or fails with
    /// [`StoreError::Fenced`] if the run is no longer at `epoch`.
    pub async fn adopt_run(&self, id: RunUuid, epoch: i64) -> Result<sqlx::any::AnyRow> {
        let mut transaction = self.writer.begin().await?;
        let update = sqlx::query(
            "UPDATE runs SET owner = $1, epoch = epoch + 1 \
             WHERE id = $2 AND epoch = $3 AND owner IS NOT NULL RETURNING *",
        );
        let row =
            update.bind(&self.owner_id).bind(id.to_string()).bind(epoch).fetch_optional(&mut *transaction).await?;
        transaction.commit().await?;
        row.ok_or(StoreError::Fenced)
    }
}
