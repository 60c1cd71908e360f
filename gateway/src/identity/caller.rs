//! The identity, tenant and scope of an authenticated caller.

use serde::{Deserialize, Serialize};

use crate::{digest, name::Name, policy::Scope};

/// An authenticated caller.
#[derive(Debug, Clone)]
pub(crate) struct Caller {
    pub tenant: Name,
    pub identity: Identity,
    pub scope: Scope,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Identity {
    pub issuer: String,
    /// The program that calls.
    pub workload: String,
    /// The user that the workload acts for.
    pub delegated_user: Option<String>,
}

impl Caller {
    /// The key under which the caller's runs are stored. One user through two workloads has two keys.
    pub(crate) fn compute_storage_key(&self) -> String {
        let Identity { issuer, workload, delegated_user } = &self.identity;
        digest::hash_bytes(serde_json::json!([self.tenant, issuer, workload, delegated_user]).to_string())
    }
}
