//! OAuth scopes.

use std::collections::BTreeSet;

use codec::Operation;
use serde::{Deserialize, Serialize};

/// Submit runs, and read and cancel one's own.
pub(crate) const SUBMIT_SCOPE: &str = "runs:submit";
/// See and decide the tenant's waiting runs.
pub(crate) const APPROVE_SCOPE: &str = "runs:approve";

/// A set of scopes. [`SUBMIT_SCOPE`], [`APPROVE_SCOPE`] and operation names grant access; others are only recorded.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "ScopeFormat")]
pub(crate) struct Scope(BTreeSet<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of scopes, or scopes separated by spaces")]
enum ScopeFormat {
    SpaceSeparated(String),
    List(BTreeSet<String>),
}

impl From<ScopeFormat> for Scope {
    fn from(format: ScopeFormat) -> Self {
        match format {
            ScopeFormat::SpaceSeparated(text) => Self::parse(&text),
            ScopeFormat::List(scopes) => Self(scopes),
        }
    }
}

impl Scope {
    pub(crate) fn parse(text: &str) -> Self {
        Self(text.split_whitespace().map(str::to_owned).collect())
    }

    /// Rejects a scope that grants nothing. Only for the operator's own settings: tokens may carry unrelated scopes.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let known_scopes: Vec<_> = [SUBMIT_SCOPE, APPROVE_SCOPE]
            .into_iter()
            .chain(Operation::ALL.iter().map(|operation| operation.as_str()))
            .collect();
        match self.0.iter().find(|scope| !known_scopes.contains(&scope.as_str())) {
            Some(unknown_scope) => {
                Err(format!("the scope {unknown_scope:?} grants nothing; these do: {}", known_scopes.join(" ")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn contains(&self, scope: &str) -> bool {
        self.0.contains(scope)
    }

    pub(crate) fn intersect(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}
