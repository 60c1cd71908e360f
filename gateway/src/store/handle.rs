//! The gateway's handle on the database.

use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use worker_proxy::engine::sql::{SqlStore, StoreError, read_json_column};

pub(super) type Result<T> = std::result::Result<T, StoreError>;

/// The engine's store, extended with the gateway's queries.
pub(crate) struct Store(pub SqlStore);

impl std::ops::Deref for Store {
    type Target = SqlStore;

    fn deref(&self) -> &SqlStore {
        &self.0
    }
}

/// Parses the column `body` of each of `rows`.
pub(super) fn read_bodies<T: DeserializeOwned>(rows: &[AnyRow]) -> Result<Vec<T>> {
    rows.iter().map(|row| read_json_column(row, "body")).collect()
}
