//! Verifies JWTs and partners' inbound tokens.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use serde::Deserialize;

use super::{
    caller::{Caller, Identity},
    error::TokenError,
    issuer::{DEV_ISSUER, TrustedIssuer},
};
use crate::{
    digest,
    keys::SigningKeys,
    policy::{GatewayPolicy, read_secret_from_env},
};

const MIN_PARTNER_TOKEN_LENGTH: usize = 32;

pub(crate) struct Authenticator {
    issuers: HashMap<String, TrustedIssuer>,
    /// Keyed by the token's hash, so that lookup timing reveals nothing about the token.
    partners: HashMap<String, Caller>,
}

impl Authenticator {
    /// With `dev_keys`, also accepts the tokens of `a2a-gateway token`. Reuses the cached issuer keys of `previous`.
    pub(crate) fn new(
        policy: &GatewayPolicy,
        dev_keys: Option<&SigningKeys>,
        previous: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let mut issuers = HashMap::new();
        for issuer in &policy.issuers {
            let previous = previous.and_then(|previous| previous.issuers.get(&issuer.issuer));
            let trusted_issuer =
                TrustedIssuer::from_settings(issuer, previous).with_context(|| format!("issuer {}", issuer.issuer))?;
            issuers.insert(issuer.issuer.clone(), trusted_issuer);
        }
        issuers.extend(dev_keys.map(|keys| (DEV_ISSUER.to_owned(), TrustedIssuer::for_dev(keys))));

        let mut partners = HashMap::new();
        for (tenant, name, connection) in policy.list_connections() {
            let Some(inbound) = &connection.inbound else { continue };
            let location = format!("connection {name} of tenant {tenant}");
            let token = read_secret_from_env(&inbound.token_env).context(location.clone())?;
            ensure!(
                token.expose().len() >= MIN_PARTNER_TOKEN_LENGTH,
                "{location}: {} must hold at least {MIN_PARTNER_TOKEN_LENGTH} characters",
                inbound.token_env
            );
            let identity = Identity { issuer: "connection".into(), workload: name.to_string(), delegated_user: None };
            let caller = Caller { tenant: tenant.clone(), identity, scope: inbound.scope.clone() };
            let is_duplicate = partners.insert(digest::hash_bytes(token.expose()), caller).is_some();
            ensure!(!is_duplicate, "{location} has the same token as another connection");
        }
        Ok(Self { issuers, partners })
    }

    pub(crate) async fn authenticate(&self, token: &str) -> Result<Caller, TokenError> {
        #[derive(Deserialize)]
        struct UnverifiedClaims {
            iss: String,
        }

        if let Some(partner) = self.partners.get(&digest::hash_bytes(token)) {
            return Ok(partner.clone());
        }
        // The unverified `iss` only selects the keys that verify the token.
        let UnverifiedClaims { iss } = jsonwebtoken::dangerous::insecure_decode_claims(token)
            .map_err(|_| TokenError::Invalid("it is neither a JWT with an issuer nor a partner's token"))?;
        self.issuers.get(&iss).ok_or(TokenError::Invalid("its issuer is not trusted"))?.verify_token(token).await
    }
}

/// The token in a request's `Authorization` header.
pub(crate) fn get_bearer_token(headers: &http::HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
