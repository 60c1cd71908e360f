//! A credential that cannot be printed or serialized by accident.

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serializer};
use std::{convert::Infallible, fmt, str::FromStr};
use subtle::ConstantTimeEq;

/// A credential. It has no `Display` and no `Serialize`, compares in constant time and is wiped on drop.
#[derive(Clone, Default)]
pub struct Secret(SecretString);

impl Secret {
    /// Wraps a credential.
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into().into())
    }

    /// 32 random bytes, in hex.
    pub fn random() -> Self {
        Self::new(hex::encode(rand::random::<[u8; 32]>()))
    }

    /// The credential in clear text. Call it only where the credential is sent.
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    /// Whether it holds only white space.
    pub fn is_blank(&self) -> bool {
        self.expose().trim().is_empty()
    }

    /// Whether `presented_token` is this credential.
    pub fn matches(&self, presented_token: &[u8]) -> bool {
        self.expose().as_bytes().ct_eq(presented_token).into()
    }

    /// For `#[serde(serialize_with)]`, on the fields that must transmit a credential.
    pub(crate) fn serialize_exposed<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.expose().as_bytes())
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[REDACTED]")
    }
}

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(value: &str) -> Result<Self, Infallible> {
        Ok(Self::new(value))
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's own message would quote the value.
        String::deserialize(deserializer).map(Self::new).map_err(|_| serde::de::Error::custom("expected a string"))
    }
}
