//! Verifies one issuer's JWTs and reads a caller from their claims.

use jsonwebtoken::{Algorithm, Validation, errors::ErrorKind};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    caller::{Caller, Identity},
    error::TokenError,
    key_cache::KeyCache,
};
use crate::{
    keys::SigningKeys,
    name::Name,
    policy::{IssuerSettings, Scope},
};

/// The issuer, and the audience, of `a2a-gateway token`.
pub(crate) const DEV_ISSUER: &str = "turnbridge-dev";
/// The clock skew allowed for `nbf`. None is allowed for `exp`.
const NOT_BEFORE_LEEWAY_SECONDS: u64 = 60;

pub(super) struct TrustedIssuer {
    settings: IssuerSettings,
    keys: KeyCache,
    allows_any_tenant: bool,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    /// RFC 8693: the party that acts for `sub`.
    act: Option<Actor>,
    azp: Option<String>,
    client_id: Option<String>,
    scope: Option<Scope>,
    scp: Option<Scope>,
    #[serde(flatten)]
    other_claims: Map<String, Value>,
}

#[derive(Deserialize)]
struct Actor {
    sub: String,
}

impl TrustedIssuer {
    /// Reuses the cached keys of `previous` if their source is unchanged, because the issuer may be unavailable.
    pub(super) fn from_settings(settings: &IssuerSettings, previous: Option<&Self>) -> anyhow::Result<Self> {
        let previous = previous.filter(|previous| previous.settings.has_same_key_source(settings));
        let keys = KeyCache::from_issuer(settings, previous.map(|previous| &previous.keys))?;
        Ok(Self { keys, settings: settings.clone(), allows_any_tenant: false })
    }

    pub(super) fn for_dev(keys: &SigningKeys) -> Self {
        let settings = IssuerSettings {
            issuer: DEV_ISSUER.into(),
            audience: DEV_ISSUER.into(),
            algorithms: vec![Algorithm::ES256],
            jwks_url: None,
            ca_file: None,
            token_file: None,
            tenants: Vec::new(),
            tenant_claim: "tenant".into(),
            workloads: Vec::new(),
        };
        Self { settings, keys: KeyCache::from_keys(&keys.get_public_keys().keys), allows_any_tenant: true }
    }

    pub(super) async fn verify_token(&self, token: &str) -> Result<Caller, TokenError> {
        let header = jsonwebtoken::decode_header(token).ok();
        let header = header.filter(|header| self.settings.algorithms.contains(&header.alg));
        let header = header.ok_or(TokenError::Invalid("it is not signed with an accepted algorithm"))?;
        let key = self.keys.get_key(header.kid.as_deref()).await?;

        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        validation.validate_nbf = true;
        validation.leeway = NOT_BEFORE_LEEWAY_SECONDS;
        validation.reject_tokens_expiring_in_less_than = NOT_BEFORE_LEEWAY_SECONDS;
        let token_data = jsonwebtoken::decode(token, &key, &validation).map_err(|error| {
            TokenError::Invalid(match error.kind() {
                ErrorKind::ExpiredSignature => "it has expired",
                ErrorKind::ImmatureSignature => "it is not valid yet",
                ErrorKind::InvalidAudience => "its audience is not accepted",
                ErrorKind::MissingRequiredClaim(_) | ErrorKind::Json(_) => {
                    "it needs well-formed exp, aud and sub claims"
                }
                _ => "its signature is invalid",
            })
        })?;
        self.resolve_caller(token_data.claims)
    }

    fn resolve_caller(&self, claims: Claims) -> Result<Caller, TokenError> {
        let token_scope = claims.scope.or(claims.scp);
        let (tenant, scope) = match self.settings.workloads.iter().find(|workload| workload.subject == claims.sub) {
            Some(workload_identity) => {
                let scope = token_scope
                    .map_or_else(|| workload_identity.scope.clone(), |scope| scope.intersect(&workload_identity.scope));
                (workload_identity.tenant.clone(), scope)
            }
            None => {
                let tenant = self.resolve_tenant(claims.other_claims.get(&self.settings.tenant_claim));
                (tenant.ok_or(TokenError::Invalid("it belongs to no tenant here"))?, token_scope.unwrap_or_default())
            }
        };
        let actor = claims.act.map(|actor| actor.sub).or(claims.azp).or(claims.client_id);
        let (workload, delegated_user) = match actor {
            Some(actor) if actor != claims.sub => (actor, Some(claims.sub)),
            _ => (claims.sub, None),
        };
        Ok(Caller {
            tenant,
            identity: Identity { issuer: self.settings.issuer.clone(), workload, delegated_user },
            scope,
        })
    }

    fn resolve_tenant(&self, claim: Option<&Value>) -> Option<Name> {
        match (claim, self.settings.tenants.as_slice()) {
            (None, [only_tenant]) => Some(only_tenant.clone()),
            (claim, allowed_tenants) => {
                let tenant = claim?.as_str()?.parse().ok()?;
                (self.allows_any_tenant || allowed_tenants.contains(&tenant)).then_some(tenant)
            }
        }
    }
}
