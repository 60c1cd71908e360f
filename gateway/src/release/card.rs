//! Agent cards.

use std::sync::Arc;

use bytes::Bytes;
use codec::a2a;
use serde_json::json;
use url::Url;

use super::definition::Release;
use crate::{digest, keys::SigningKeys, policy::SUBMIT_SCOPE};

pub(crate) const JWKS_PATH: &str = "/.well-known/jwks.json";
/// The last path segment of an agent's JSON-RPC endpoint.
pub(crate) const RPC_SEGMENT: &str = "rpc";
const RELEASE_EXTENSION: &str = "urn:turnbridge:release:v1";

/// Builds the signed card of a release.
pub(crate) struct CardSigner {
    public_url: String,
    keys: Arc<SigningKeys>,
}

pub(crate) struct SignedCard {
    pub body: Bytes,
    /// A weak ETag, because each replica's signature has different bytes.
    pub etag: String,
}

impl CardSigner {
    pub(crate) fn new(public_url: &Url, keys: Arc<SigningKeys>) -> Self {
        Self { public_url: public_url.as_str().trim_end_matches('/').to_owned(), keys }
    }

    /// Lists each public field explicitly, so that a field added to [`Release`] is private by default.
    pub(crate) fn build_card(&self, release: &Release, hash: &str) -> anyhow::Result<SignedCard> {
        let base_url = format!("{}/agents/{}", self.public_url, release.get_agent_id());
        let mut card = json!({
            "name": release.name,
            "description": release.description,
            "version": release.version,
            "supportedInterfaces": [
                {"url": base_url, "protocolBinding": "HTTP+JSON", "protocolVersion": a2a::VERSION},
                {"url": format!("{base_url}/{RPC_SEGMENT}"), "protocolBinding": "JSONRPC", "protocolVersion": a2a::VERSION},
            ],
            "capabilities": {
                "streaming": true,
                "pushNotifications": true,
                "extensions": [{
                    "uri": RELEASE_EXTENSION,
                    "description": "The published release that this card describes.",
                    "params": {"tenant": release.tenant, "contentHash": hash},
                }],
            },
            "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {
                "scheme": "Bearer",
                "description": "A JWT from a trusted issuer, or a partner's token.",
            }}},
            "securityRequirements": [{"schemes": {"bearer": {"list": [SUBMIT_SCOPE]}}}],
            "defaultInputModes": release.get_input_modes(),
            "defaultOutputModes": release.get_output_modes(),
            "skills": release.skills,
        });
        let signature = self.keys.sign_card(&card, &format!("{}{JWKS_PATH}", self.public_url))?;
        let etag = format!("W/\"{}\"", digest::hash_json(&json!([card, signature["protected"]])));
        card["signatures"] = json!([signature]);
        Ok(SignedCard { body: card.to_string().into(), etag })
    }
}
