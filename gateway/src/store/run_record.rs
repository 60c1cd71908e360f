//! A row of `runs`.

use std::collections::BTreeSet;

use codec::Operation;
use serde::{Deserialize, Serialize};
use sqlx::{Row, any::AnyRow};
use worker_proxy::engine::sql::{RunHead, StoreError, read_json_column};

use crate::{identity::Identity, name::AgentId, policy::Scope};

/// A run as it was when its row was read. It dereferences to the columns that the engine maintains.
#[derive(Debug, Clone)]
pub(crate) struct RunRecord {
    pub head: RunHead,
    pub agent: AgentId,
    /// See [`Caller::compute_storage_key`](crate::identity::Caller::compute_storage_key).
    pub caller: String,
    pub context_id: String,
    pub message_id: String,
    pub message_hash: String,
    pub release_hash: String,
    pub origin: RunOrigin,
}

/// Who requested a run, and what it was granted. Fixed at admission.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RunOrigin {
    pub kind: OriginKind,
    #[serde(flatten)]
    pub identity: Identity,
    pub scope: Scope,
    /// The release's operations that are also in `scope`.
    pub operations: BTreeSet<Operation>,
    pub call_depth: u32,
    /// The request's trace context, so that a gateway which adopts the run continues the same trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum OriginKind {
    #[serde(rename = "external caller")]
    ExternalCaller,
}

impl RunRecord {
    pub(crate) fn from_row(row: &AnyRow) -> Result<Self, StoreError> {
        let (tenant, agent): (String, String) = (row.try_get("tenant")?, row.try_get("agent")?);
        Ok(Self {
            head: RunHead::from_row(row)?,
            agent: AgentId::parse(&tenant, &agent).map_err(|error| StoreError::Corrupt(error.to_string()))?,
            caller: row.try_get("caller")?,
            context_id: row.try_get("context_id")?,
            message_id: row.try_get("message_id")?,
            message_hash: row.try_get("message_hash")?,
            release_hash: row.try_get("release_hash")?,
            origin: read_json_column(row, "origin")?,
        })
    }
}

impl std::ops::Deref for RunRecord {
    type Target = RunHead;

    fn deref(&self) -> &RunHead {
        &self.head
    }
}
