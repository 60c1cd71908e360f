//! Content hashes, in the format `sha256:<hex>`.

use sha2::{Digest, Sha256};

pub(crate) fn hash_bytes(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Hashes the canonical JSON (RFC 8785) of `value`, so that whitespace and key order do not affect the result.
pub(crate) fn hash_json(value: &serde_json::Value) -> String {
    // Only numbers that a `Value` cannot hold lack a canonical form.
    hash_bytes(serde_json_canonicalizer::to_vec(value).unwrap_or_else(|_| value.to_string().into_bytes()))
}
