//! The model provider of a run, with its credential.

use crate::secret::Secret;
use crate::string_enum::string_enum;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use std::collections::BTreeMap;
use url::Url;

/// The provider of a run's model.
#[derive(Clone, Debug, PartialEq)]
pub enum Provider {
    /// An API reached with the run's own key.
    Byok(ByokProvider),
    /// GitHub Copilot.
    Copilot(CopilotCredential),
}

impl From<ByokProvider> for Provider {
    fn from(provider: ByokProvider) -> Self {
        Self::Byok(provider)
    }
}

impl From<CopilotCredential> for Provider {
    fn from(credential: CopilotCredential) -> Self {
        Self::Copilot(credential)
    }
}

impl Provider {
    pub(super) fn list_secrets(&self) -> Vec<&Secret> {
        match self {
            // A header's name does not show whether its value is a credential, so every value is a secret.
            Self::Byok(byok) => byok.headers.values().chain([&byok.api_key]).collect(),
            Self::Copilot(copilot) => vec![&copilot.access_token],
        }
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        match self {
            Self::Byok(byok) => {
                byok.validate().map_err(|error_message| format!("byokProviderConfiguration.{error_message}"))
            }
            Self::Copilot(copilot) => copilot.validate(),
        }
    }
}

string_enum! {
    /// The family of a provider's API.
    pub enum ProviderType {
        /// OpenAI, and every compatible server.
        OpenAi = "openai",
        /// Azure OpenAI.
        Azure = "azure",
        /// Anthropic Messages.
        Anthropic = "anthropic",
    }
}

string_enum! {
    /// Which of OpenAI's two APIs to call.
    pub enum WireApi {
        /// Chat completions.
        Completions = "completions",
        /// Responses.
        Responses = "responses",
    }
}

/// A `byokProviderConfiguration`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ByokProvider {
    /// The API's family.
    #[serde(rename = "type")]
    pub kind: ProviderType,
    /// The base URL of the API.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub base_url: Url,
    /// The model, unless a turn names another.
    pub model: String,
    /// The key. It may be blank for `openai`, since local servers need none.
    #[serde(default, serialize_with = "Secret::serialize_exposed")]
    pub api_key: Secret,
    /// If unset, Responses for GPT-5 and later, and chat completions for other models.
    #[serde(default)]
    pub wire_api: Option<WireApi>,
    /// Sent with every request.
    #[serde(default, serialize_with = "serialize_exposed_headers")]
    pub headers: BTreeMap<String, Secret>,
    /// Selects Azure's deployment URLs instead of its v1 API.
    #[serde(default)]
    pub azure_api_version: Option<String>,
}

fn serialize_exposed_headers<S: Serializer>(
    headers: &BTreeMap<String, Secret>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(headers.iter().map(|(name, value)| (name, value.expose())))
}

impl ByokProvider {
    /// A provider with default settings.
    pub fn new(kind: ProviderType, base_url: Url, model: impl Into<String>, api_key: Secret) -> Self {
        let (model, headers) = (model.into(), BTreeMap::new());
        Self { kind, base_url, model, api_key, wire_api: None, headers, azure_api_version: None }
    }

    fn validate(&self) -> Result<(), &'static str> {
        if !matches!(self.base_url.scheme(), "http" | "https") {
            Err("baseUrl must start with https:// or http://")
        } else if !self.base_url.username().is_empty() || self.base_url.password().is_some() {
            Err("baseUrl must hold no credential: use apiKey or headers")
        } else if self.model.trim().is_empty() {
            Err("model is blank")
        } else if self.api_key.is_blank() && self.kind != ProviderType::OpenAi && self.headers.is_empty() {
            Err("apiKey is blank")
        } else {
            Ok(())
        }
    }
}

/// A `copilotCredential`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct CopilotCredential {
    /// The issuer's name for this credential.
    pub snapshot_reference: String,
    /// The GitHub token.
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub access_token: Secret,
    /// When the token expires.
    #[cfg_attr(feature = "schema", schemars(with = "crate::schema::TimestampSchema"))]
    pub expires_at: Timestamp,
}

impl CopilotCredential {
    /// Checks that the credential has no blank field and has not expired.
    pub fn validate(&self) -> Result<(), String> {
        if self.snapshot_reference.trim().is_empty() {
            Err("copilotCredential.snapshotReference is blank".into())
        } else if self.access_token.is_blank() {
            Err("copilotCredential.accessToken is blank".into())
        } else if self.expires_at <= Timestamp::now() {
            Err(format!("copilotCredential.expiresAt is in the past: {}", self.expires_at))
        } else {
            Ok(())
        }
    }
}
