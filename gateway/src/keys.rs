//! The gateway's signing keys.

use std::{io::Write, path::Path};

use anyhow::Context;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{
    Algorithm, EncodingKey, Header,
    jwk::{Jwk, JwkSet, PublicKeyUse, ThumbprintHash},
};
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use serde::Serialize;
use serde_json::{Value, json};

const SIGNING_ALGORITHM: Algorithm = Algorithm::ES256;

/// The private key that signs, and the public keys of all configured keys, so that cached cards still verify after a
/// rotation.
pub(crate) struct SigningKeys {
    active_key: EncodingKey,
    active_key_id: String,
    public_keys: JwkSet,
}

impl SigningKeys {
    /// Reads the PEM files at `paths`. The first is the active key.
    pub(crate) fn load(paths: &[impl AsRef<Path>]) -> anyhow::Result<Self> {
        let load_key =
            |path: &Path| read_key(path).with_context(|| format!("cannot use signing key {}", path.display()));
        let (private_keys, keys): (Vec<_>, Vec<_>) =
            paths.iter().map(|path| load_key(path.as_ref())).collect::<anyhow::Result<_>>()?;
        let (active_key, active_key_id) = private_keys.into_iter().next().context("no signing key was given")?;
        Ok(Self { active_key, active_key_id, public_keys: JwkSet { keys } })
    }

    /// Generates a key at `path` unless the file exists. Concurrent calls all end up with the same key.
    pub(crate) fn create_if_missing(path: &Path) -> anyhow::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("the key's path has no directory")?)?;
        file.write_all(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem().as_bytes())?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => Err(failure.error.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn get_public_keys(&self) -> &JwkSet {
        &self.public_keys
    }

    /// Returns an `AgentCardSignature`: a detached JWS over the canonical JSON of `card`.
    pub(crate) fn sign_card(&self, card: &Value, jwks_url: &str) -> anyhow::Result<Value> {
        let header = json!({"alg": SIGNING_ALGORITHM, "typ": "JOSE", "kid": self.active_key_id, "jku": jwks_url});
        let protected = BASE64_URL_SAFE_NO_PAD.encode(header.to_string());
        let payload = BASE64_URL_SAFE_NO_PAD.encode(serde_json_canonicalizer::to_vec(card)?);
        let signature = jsonwebtoken::crypto::sign(
            format!("{protected}.{payload}").as_bytes(),
            &self.active_key,
            SIGNING_ALGORITHM,
        )?;
        Ok(json!({"protected": protected, "signature": signature}))
    }

    pub(crate) fn sign_token(&self, claims: &impl Serialize) -> anyhow::Result<String> {
        let header = Header { kid: Some(self.active_key_id.clone()), ..Header::new(SIGNING_ALGORITHM) };
        Ok(jsonwebtoken::encode(&header, claims, &self.active_key)?)
    }
}

fn read_key(path: &Path) -> anyhow::Result<((EncodingKey, String), Jwk)> {
    // A byte order mark would hide the first PEM section.
    let pem = std::fs::read_to_string(path)?.replace('\u{feff}', "");
    let key_pair = PrivateKeyDer::from_pem_slice(pem.as_bytes()).context("it holds no unencrypted key in PEM")?;
    // OpenSSL and Helm write SEC1, and the signer reads only PKCS#8.
    let key_pair = EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_FIXED_SIGNING, key_pair.secret_der());
    let key = EncodingKey::from_ec_der(key_pair.ok().context("it is not an ECDSA P-256 key")?.to_pkcs8v1()?.as_ref());
    let mut public_key = Jwk::from_encoding_key(&key, SIGNING_ALGORITHM)?;
    let id = public_key.thumbprint(ThumbprintHash::SHA256)?;
    public_key.common.key_id = Some(id.clone());
    public_key.common.public_key_use = Some(PublicKeyUse::Signature);
    Ok(((key, id), public_key))
}
