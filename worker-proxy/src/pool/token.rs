//! Derives turn tokens by HMAC, from a key that all workers share and no host pod has.

use crate::error::Error;
use codec::{ErrorCode, RunId, Secret};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const MIN_KEY_BYTES: usize = 32;

/// The key that all workers of a pool share.
#[derive(Clone)]
pub struct TokenKey(Hmac<Sha256>);

impl std::fmt::Debug for TokenKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TokenKey").field(&self.id()).finish()
    }
}

impl TokenKey {
    /// A key of at least 32 bytes. White space around it, such as a file's trailing newline, is ignored.
    pub fn new(key: impl AsRef<[u8]>) -> Result<Self, Error> {
        let key = key.as_ref().trim_ascii();
        match Hmac::new_from_slice(key) {
            Ok(mac) if key.len() >= MIN_KEY_BYTES => Ok(Self(mac)),
            _ => Err(Error::permanent(
                ErrorCode::TokenKeyInvalid,
                format!("a token key needs at least {MIN_KEY_BYTES} bytes"),
            )),
        }
    }

    /// A key that only this process has.
    pub fn random() -> Self {
        let mut key = hmac::digest::Key::<Hmac<Sha256>>::default();
        key.iter_mut().zip(Secret::random().expose().bytes()).for_each(|(byte, random)| *byte = random);
        Self(Hmac::new(&key))
    }

    /// An identifier that reveals nothing about the key.
    pub fn id(&self) -> String {
        self.sign_fields(&["key id"])[..16].into()
    }

    /// The turn token of a run on a pod.
    pub fn derive_token(&self, run_id: &RunId, pod_uid: &str) -> Secret {
        Secret::new(self.sign_fields(&["turn token", run_id.as_str(), pod_uid]))
    }

    fn sign_fields(&self, fields: &[&str]) -> String {
        // A run id has no control characters, so the NUL separator is unambiguous.
        hex::encode(self.0.clone().chain_update(fields.join("\0")).finalize().into_bytes())
    }
}
