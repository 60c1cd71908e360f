//! The schema of a release file.

use std::collections::BTreeSet;

use codec::{
    ByokProvider, Operation, Secret,
    configure::{ProviderType, WireApi},
    protojson::is_default,
};
use serde::{Deserialize, Serialize};
use strum::VariantNames;
use url::Url;

use crate::{
    digest,
    name::{AgentId, Name},
};

/// The operation that a run needs, from both its release and its caller's scope, to call any partner.
pub(crate) const PARTNER_OPERATION: Operation = Operation::NetworkAccess;

/// One version of an agent.
// Unset optional fields are not serialized, so that adding such a field changes no content hash.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Release {
    pub tenant: Name,
    pub name: Name,
    pub version: Version,
    pub status: ReleaseStatus,
    pub description: NonBlankText,
    pub skills: Vec<Skill>,
    pub instructions: String,
    pub provider: ProviderDefinition,
    #[serde(default, skip_serializing_if = "is_default")]
    pub operations: BTreeSet<Operation>,
    /// The tenant's partner connections that the agent may call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connections: BTreeSet<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    input_modes: Vec<NonBlankText>,
    #[serde(default, skip_serializing_if = "is_default")]
    output_modes: Vec<NonBlankText>,
}

impl Release {
    pub(crate) fn get_agent_id(&self) -> AgentId {
        AgentId { tenant: self.tenant.clone(), name: self.name.clone() }
    }

    /// Hashes every field except `status`, the only one that may change after publication.
    pub(crate) fn compute_content_hash(&self) -> String {
        let mut content = serde_json::json!(self);
        content["status"].take();
        digest::hash_json(&content)
    }

    pub(crate) fn get_input_modes(&self) -> Vec<&str> {
        get_modes_or_default(&self.input_modes, &["text/plain", "application/json"])
    }

    pub(crate) fn get_output_modes(&self) -> Vec<&str> {
        get_modes_or_default(&self.output_modes, &["text/plain"])
    }
}

fn get_modes_or_default<'a>(modes: &'a [NonBlankText], default: &[&'a str]) -> Vec<&'a str> {
    if modes.is_empty() { default.to_vec() } else { modes.iter().map(|mode| mode.0.as_str()).collect() }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::VariantNames)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(!try_from))]
#[serde(try_from = "String")]
#[strum(ascii_case_insensitive)]
pub(crate) enum ReleaseStatus {
    Draft,
    InReview,
    Published,
    Withdrawn,
}

impl TryFrom<String> for ReleaseStatus {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map_err(|_| format!("{text:?} is not one of: {}", Self::VARIANTS.join(", ")))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(!try_from, !into, with = "String", extend("pattern" = r"^\d+\.\d+\.\d+([-+].+)?$")))]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Version(semver::Version);

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| format!("{text:?} is not a semantic version, such as 1.2.0"))
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Text for a card. It is never blank, because verifiers disagree on how to sign empty values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(rename = "Text", extend("pattern" = r"\S")))]
#[serde(try_from = "String")]
pub(crate) struct NonBlankText(pub String);

impl TryFrom<String> for NonBlankText {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.trim().is_empty() { Err("this text must not be blank") } else { Ok(Self(text)) }
    }
}

/// Has the fields of the protocol's `AgentSkill`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct Skill {
    pub id: NonBlankText,
    pub name: NonBlankText,
    pub description: NonBlankText,
    pub tags: Vec<NonBlankText>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub examples: Vec<NonBlankText>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[cfg_attr(test, schemars(rename = "Provider"))]
pub(crate) struct ProviderDefinition {
    #[serde(rename = "type")]
    pub kind: ProviderType,
    #[cfg_attr(test, schemars(with = "String"))]
    pub base_url: Url,
    pub model: String,
    #[serde(skip_serializing_if = "is_default")]
    pub api_key_env: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub wire_api: Option<WireApi>,
    #[serde(skip_serializing_if = "is_default")]
    pub azure_api_version: Option<String>,
}

impl ProviderDefinition {
    pub(crate) fn to_byok_provider(&self, key: Secret) -> ByokProvider {
        ByokProvider {
            wire_api: self.wire_api,
            azure_api_version: self.azure_api_version.clone(),
            ..ByokProvider::new(self.kind, self.base_url.clone(), &self.model, key)
        }
    }
}

#[test]
fn the_published_schema_is_that_of_the_types() {
    testkit::contract::assert_contract_is_current("release.schema.json", schemars::schema_for!(Release).as_value());
}
