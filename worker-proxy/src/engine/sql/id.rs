//! The primary key of a stored run.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A run's id as a version 7 UUID. Later runs have higher ids, which keeps indexes compact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RunUuid(Uuid);

impl RunUuid {
    /// Generates the id of a new run.
    pub fn generate() -> Self {
        Self(Uuid::now_v7())
    }
}

impl FromStr for RunUuid {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, uuid::Error> {
        text.parse().map(Self)
    }
}

impl TryFrom<String> for RunUuid {
    type Error = uuid::Error;

    fn try_from(text: String) -> Result<Self, uuid::Error> {
        text.parse()
    }
}

impl From<RunUuid> for String {
    fn from(id: RunUuid) -> Self {
        id.to_string()
    }
}

impl fmt::Display for RunUuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
