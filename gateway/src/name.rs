//! Names of tenants, agents and connections.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Leaves room for a prefix within the 64 characters that model providers allow a tool's name.
const MAX_NAME_LENGTH: usize = 56;

/// A name that is safe as a URL segment and as part of a tool's name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(extend("pattern" = "^[A-Za-z0-9_-]+$", "maxLength" = MAX_NAME_LENGTH)))]
#[serde(try_from = "String")]
pub(crate) struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a name: use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, '-' and '_'")]
pub(crate) struct InvalidName(String);

impl Name {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        let is_valid = (1..=MAX_NAME_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'));
        if is_valid { Ok(Self(text)) } else { Err(InvalidName(text)) }
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Identifies an agent across its releases.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct AgentId {
    pub tenant: Name,
    pub name: Name,
}

impl AgentId {
    pub(crate) fn parse(tenant: &str, name: &str) -> Result<Self, InvalidName> {
        Ok(Self { tenant: tenant.parse()?, name: name.parse()? })
    }
}

impl fmt::Display for AgentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.tenant, self.name)
    }
}
