//! The identifiers of runs and turns.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{fmt, str::FromStr};

/// The id of a run: any text of 1 to 256 bytes that is not blank and has no control characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct RunId(String);

/// Text that cannot be a [`RunId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a run id has 1 to 256 bytes, is not blank and has no control characters")]
pub struct InvalidRunId;

impl RunId {
    /// Validates `id`.
    pub fn new(id: impl Into<String>) -> Result<Self, InvalidRunId> {
        let id = id.into();
        if id.trim().is_empty() || id.len() > 256 || id.contains(char::is_control) {
            return Err(InvalidRunId);
        }
        Ok(Self(id))
    }

    /// A unique id: 12 random bytes, in hex.
    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 12]>()))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The SHA-256 of the id, in hex, for labels, paths and refs, which cannot hold arbitrary text.
    pub fn compute_digest(&self) -> String {
        hex::encode(Sha256::digest(&self.0))
    }

    /// Whether `other` is this id, or this id followed by `-` and any suffix.
    pub fn is_same_or_parent_of(&self, other: &str) -> bool {
        other.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }
}

impl TryFrom<String> for RunId {
    type Error = InvalidRunId;

    fn try_from(id: String) -> Result<Self, InvalidRunId> {
        Self::new(id)
    }
}

impl FromStr for RunId {
    type Err = InvalidRunId;

    fn from_str(id: &str) -> Result<Self, InvalidRunId> {
        Self::new(id)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The A2A task id of a turn. It derives from the `messageId`, so a worker can cancel a turn whose reply it never saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId([u8; 16]);

impl TaskId {
    /// The first 16 bytes of the message id's SHA-256.
    pub fn from_message_id(message_id: &str) -> Self {
        let digest = Sha256::digest(message_id);
        Self(std::array::from_fn(|index| digest[index]))
    }
}

impl FromStr for TaskId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}
