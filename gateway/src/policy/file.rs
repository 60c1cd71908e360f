//! The schema of the policy file, and its validation.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use jsonwebtoken::Algorithm;
use serde::Deserialize;
use url::Url;

use super::scope::Scope;
use crate::{
    name::Name,
    yaml::{self, YamlFileError},
};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct GatewayPolicy {
    pub issuers: Vec<IssuerSettings>,
    pub tenants: BTreeMap<Name, TenantPolicy>,
    /// The maximum number of agent-to-agent calls between the first caller and a run.
    pub max_call_depth: u32,
    /// Set by `dev`: its own tokens are trusted, unlisted tenants exist, and a release may name any variable.
    #[serde(skip)]
    pub is_dev_mode: bool,
}

impl Default for GatewayPolicy {
    fn default() -> Self {
        Self { issuers: Vec::new(), tenants: BTreeMap::new(), max_call_depth: 3, is_dev_mode: false }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct IssuerSettings {
    pub issuer: String,
    pub audience: String,
    #[serde(default = "get_default_algorithms")]
    pub algorithms: Vec<Algorithm>,
    /// The URL of the key set. Without it, OIDC discovery is used.
    pub jwks_url: Option<SecureUrl>,
    pub ca_file: Option<PathBuf>,
    /// A file with the bearer token for fetching the keys, which Kubernetes requires.
    pub token_file: Option<PathBuf>,
    /// The tenants that this issuer's tokens may name.
    #[serde(default)]
    pub tenants: Vec<Name>,
    #[serde(default = "get_default_tenant_claim")]
    pub tenant_claim: String,
    #[serde(default)]
    pub workloads: Vec<WorkloadIdentity>,
}

impl IssuerSettings {
    /// Whether `other` fetches its keys from the same URL, with the same CA file and token file.
    pub(crate) fn has_same_key_source(&self, other: &Self) -> bool {
        (&self.issuer, &self.jwks_url, &self.ca_file, &self.token_file)
            == (&other.issuer, &other.jwks_url, &other.ca_file, &other.token_file)
    }

    /// The URL of the OIDC discovery document.
    pub(crate) fn build_discovery_url(&self) -> Result<SecureUrl, String> {
        let url = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        Url::parse(&url).map_err(|_| "it is not a URL, so it needs `jwksUrl`")?.try_into()
    }
}

fn get_default_algorithms() -> Vec<Algorithm> {
    vec![Algorithm::RS256, Algorithm::ES256]
}

fn get_default_tenant_claim() -> String {
    "tenant".into()
}

/// A subject whose tokens name no tenant or scope, such as a Kubernetes service account.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WorkloadIdentity {
    pub subject: String,
    pub tenant: Name,
    pub scope: Scope,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct TenantPolicy {
    /// The environment variables that this tenant's releases may take a provider key from.
    pub api_key_env: Vec<String>,
    pub limits: TenantLimits,
    pub connections: BTreeMap<Name, ConnectionPolicy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct TenantLimits {
    pub runs_per_minute: NonZeroU32,
    pub concurrent_runs: NonZeroU32,
    /// Limits webhooks added to existing tasks, because each new one is sent the whole answer.
    pub webhooks_per_minute: NonZeroU32,
}

impl Default for TenantLimits {
    fn default() -> Self {
        let to_non_zero = |count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MAX);
        Self {
            runs_per_minute: to_non_zero(600),
            concurrent_runs: to_non_zero(100),
            webhooks_per_minute: to_non_zero(600),
        }
    }
}

/// A tenant's relationship with one partner, in either direction or both.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConnectionPolicy {
    pub inbound: Option<InboundSettings>,
    pub outbound: Option<OutboundSettings>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct InboundSettings {
    /// The environment variable with the bearer token that the partner presents.
    pub token_env: String,
    pub scope: Scope,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct OutboundSettings {
    /// The tool description for the model. It is not taken from the card, which a partner could use for prompt
    /// injection.
    pub description: String,
    pub card_url: SecureUrl,
    /// If set, a card with another hash is rejected.
    pub card_hash: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// The environment variable with the bearer token that the gateway presents.
    pub token_env: Option<String>,
    #[serde(default)]
    pub approval: ApprovalRequirement,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ApprovalRequirement {
    #[default]
    Required,
    Never,
}

/// A URL that a credential may be sent to, or keys taken from: HTTPS, or HTTP on loopback.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Url")]
pub(crate) struct SecureUrl(pub Url);

impl TryFrom<Url> for SecureUrl {
    type Error = String;

    fn try_from(url: Url) -> Result<Self, String> {
        match url.scheme() {
            "https" => Ok(Self(url)),
            "http" if net::is_loopback(&url) => Ok(Self(url)),
            _ => Err(format!("{url} must be an https URL, or an http URL on loopback")),
        }
    }
}

impl GatewayPolicy {
    pub(crate) fn read(path: &Path) -> Result<Self, YamlFileError> {
        let policy: Self = yaml::parse_file(path, &yaml::read_file(path)?)?;
        policy.validate().map_err(|error_message| YamlFileError::new(path, None, error_message))?;
        Ok(policy)
    }

    fn validate(&self) -> Result<(), String> {
        for (index, issuer) in self.issuers.iter().enumerate() {
            let name = &issuer.issuer;
            if self.issuers[..index].iter().any(|previous| previous.issuer == *name) {
                return Err(format!("issuer {name} is listed twice"));
            }
            if issuer.algorithms.iter().any(|algorithm| algorithm.family() == jsonwebtoken::AlgorithmFamily::Hmac) {
                return Err(format!("issuer {name}: HMAC algorithms cannot be used with published keys"));
            }
            if issuer.jwks_url.is_none() {
                issuer.build_discovery_url().map_err(|error_message| format!("issuer {name}: {error_message}"))?;
            }
            if issuer.tenants.is_empty() && issuer.workloads.is_empty() {
                return Err(format!("issuer {name} accepts no caller: give it `tenants` or `workloads`"));
            }
            let mut referenced_tenants =
                issuer.tenants.iter().chain(issuer.workloads.iter().map(|workload| &workload.tenant));
            if let Some(tenant) = referenced_tenants.find(|tenant| !self.tenants.contains_key(*tenant)) {
                return Err(format!("issuer {name} names the tenant {tenant}, which is not under `tenants`"));
            }
            for WorkloadIdentity { subject, scope, .. } in &issuer.workloads {
                scope.validate().map_err(|error_message| format!("workload {subject}: {error_message}"))?;
            }
        }
        for (tenant, name, connection) in self.list_connections() {
            let result = connection.inbound.as_ref().map_or(Ok(()), |inbound| inbound.scope.validate());
            result.map_err(|error_message| format!("connection {name} of tenant {tenant}: {error_message}"))?;
        }
        Ok(())
    }

    pub(crate) fn has_tenant(&self, tenant: &Name) -> bool {
        self.is_dev_mode || self.tenants.contains_key(tenant)
    }

    pub(crate) fn get_limits(&self, tenant: &Name) -> TenantLimits {
        self.tenants.get(tenant).map(|tenant| tenant.limits).unwrap_or_default()
    }

    pub(crate) fn allows_api_key_env(&self, tenant: &Name, variable: &str) -> bool {
        self.is_dev_mode
            || self
                .tenants
                .get(tenant)
                .is_some_and(|tenant| tenant.api_key_env.iter().any(|allowed_variable| allowed_variable == variable))
    }

    pub(crate) fn get_outbound(&self, tenant: &Name, connection: &Name) -> Option<&OutboundSettings> {
        self.tenants.get(tenant)?.connections.get(connection)?.outbound.as_ref()
    }

    /// Every connection, with its tenant and name.
    pub(crate) fn list_connections(&self) -> impl Iterator<Item = (&Name, &Name, &ConnectionPolicy)> {
        self.tenants.iter().flat_map(|(tenant, settings)| {
            settings.connections.iter().map(move |(name, connection)| (tenant, name, connection))
        })
    }
}
