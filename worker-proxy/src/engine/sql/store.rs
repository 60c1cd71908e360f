//! One process's access to the database.

use std::sync::Arc;

use sqlx::AnyPool;

use super::append::{BatchWriter, LogBatch};
use super::database::{DatabaseLocation, connect_pools, lock_database_file, run_migrations};
use super::error::{Result, StoreError};
use super::signals::{ChangeNotifier, Subscription, Topic};

/// The connection pools, the process's identity as an owner of runs, and its change notifications. The same SQL runs
/// on SQLite and PostgreSQL.
pub struct SqlStore {
    /// The pool for queries that only read.
    pub reader: AnyPool,
    /// The pool for transactions that write. On SQLite it has one connection.
    pub writer: AnyPool,
    /// The value of `runs.owner` for the runs that this process drives.
    pub owner_id: String,
    pub(super) is_shared: bool,
    pub(super) notifier: Arc<ChangeNotifier>,
    batch_writer: Option<BatchWriter>,
    _peer_listener: Option<tokio_util::task::AbortOnDropHandle<()>>,
    _file_lock: Option<std::fs::File>,
}

impl SqlStore {
    /// Opens an existing database for reading, while other processes may be using it.
    pub async fn open_for_reading(location: &DatabaseLocation) -> anyhow::Result<Self> {
        if let DatabaseLocation::Sqlite(path) = location {
            anyhow::ensure!(path.is_file(), "there is no database at {location}");
        }
        Self::connect(location).await
    }

    /// Creates or migrates the database, and registers this process as an owner of runs.
    pub async fn open_as_owner(location: &DatabaseLocation) -> anyhow::Result<Self> {
        let file_lock = lock_database_file(location)?;
        let mut store = Self { _file_lock: file_lock, ..Self::connect(location).await? };
        run_migrations(&store.writer, location).await?;
        if !store.is_shared {
            // This process holds the file's lock, so every listed owner is dead and its runs can be adopted at once.
            sqlx::query("DELETE FROM gateways").execute(&store.writer).await?;
        }
        store.batch_writer = Some(BatchWriter::start(&store.writer, &store.notifier));
        store._peer_listener = store.notifier.listen_to_peers(location).await?;
        store.send_heartbeat().await?;
        Ok(store)
    }

    async fn connect(location: &DatabaseLocation) -> anyhow::Result<Self> {
        let (writer, reader) = connect_pools(location).await?;
        let (owner_id, is_shared) = (uuid::Uuid::new_v4().to_string(), location.is_shared());
        let notifier = Arc::new(ChangeNotifier::new(is_shared.then(|| owner_id.clone())));
        Ok(Self {
            reader,
            writer,
            owner_id,
            is_shared,
            notifier,
            batch_writer: None,
            _peer_listener: None,
            _file_lock: None,
        })
    }

    /// Records that this owner is alive. It registers the owner again if a peer has removed it.
    pub async fn send_heartbeat(&self) -> Result<()> {
        let sql =
            "INSERT INTO gateways (id, beat) VALUES ($1, 0) ON CONFLICT (id) DO UPDATE SET beat = gateways.beat + 1";
        sqlx::query(sql).bind(&self.owner_id).execute(&self.writer).await?;
        Ok(())
    }

    /// Returns once `batch` is on disk. Each run has at most one batch in flight, which bounds the queue.
    pub async fn append_batch(&self, batch: LogBatch) -> Result<()> {
        self.batch_writer.as_ref().ok_or(StoreError::Closed)?.append_batch(batch).await
    }

    /// Subscribes to the changes of `topic` that are committed from now on.
    pub fn subscribe(&self, topic: Topic) -> Subscription {
        self.notifier.subscribe(topic)
    }

    /// Wakes this process's subscribers of `topic`. Call it after the change is committed.
    pub fn notify_subscribers(&self, topic: Topic) {
        self.notifier.notify_local(topic, Arc::default());
    }
}
