//! The model provider, from flags and environment variables. API keys are not flags, which `ps` would show.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use url::Url;
use worker_proxy::codec::configure::{ProviderType, WireApi};
use worker_proxy::codec::{CopilotCredential, Provider};
use worker_proxy::{ByokProvider, RunConfig, RunId, Secret};

use crate::exit::create_usage_error;

const NO_PROVIDER_MESSAGE: &str = "\
no model provider is configured. Set one of these, and name a model with --model:
  OpenAI          OPENAI_API_KEY
  Anthropic       ANTHROPIC_API_KEY
  Azure OpenAI    AZURE_OPENAI_API_KEY and AZURE_OPENAI_ENDPOINT
  GitHub Copilot  COPILOT_GITHUB_TOKEN
  A local server  --base-url http://127.0.0.1:11434/v1
Or see it work without any: worker-proxy demo";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum ProviderKind {
    /// OpenAI, or any compatible server: OPENAI_API_KEY, OPENAI_BASE_URL
    Openai,
    /// ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL
    Anthropic,
    /// AZURE_OPENAI_API_KEY, AZURE_OPENAI_ENDPOINT
    Azure,
    /// COPILOT_GITHUB_TOKEN, and AGENT_HOST_COPILOT_PROGRAM for hosts on this machine
    Copilot,
}

/// A provider's API type, and the sources of its base URL.
struct ApiDefaults {
    kind: ProviderType,
    url_env_variable: &'static str,
    default_url: Option<&'static str>,
}

impl ProviderKind {
    fn get_key_env_variable(self) -> &'static str {
        match self {
            Self::Openai => "OPENAI_API_KEY",
            Self::Anthropic => "ANTHROPIC_API_KEY",
            Self::Azure => "AZURE_OPENAI_API_KEY",
            Self::Copilot => "COPILOT_GITHUB_TOKEN",
        }
    }

    fn get_api_defaults(self) -> Option<ApiDefaults> {
        let (kind, url_env_variable, default_url) = match self {
            Self::Openai => (ProviderType::OpenAi, "OPENAI_BASE_URL", Some("https://api.openai.com/v1")),
            Self::Anthropic => (ProviderType::Anthropic, "ANTHROPIC_BASE_URL", Some("https://api.anthropic.com")),
            Self::Azure => (ProviderType::Azure, "AZURE_OPENAI_ENDPOINT", None),
            Self::Copilot => return None,
        };
        Some(ApiDefaults { kind, url_env_variable, default_url })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ProviderArgs {
    /// The kind of provider [default: openai with --base-url, or else the one whose key is set]
    #[arg(long, env = "TURNBRIDGE_PROVIDER", value_name = "TYPE", ignore_case = true)]
    provider: Option<ProviderKind>,

    /// The base URL of the provider's API
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,

    /// The model, or Azure's deployment. Only Copilot can choose one itself
    #[arg(long, short, env = "TURNBRIDGE_MODEL", value_name = "NAME")]
    pub model: Option<String>,

    /// Which of OpenAI's APIs to call: completions or responses [default: responses for GPT-5 and later]
    #[arg(long, env = "TURNBRIDGE_WIRE_API", value_name = "API")]
    wire_api: Option<WireApi>,

    /// Use Azure's deployment URLs with this version, instead of its v1 API
    #[arg(long, env = "OPENAI_API_VERSION", value_name = "VERSION")]
    azure_api_version: Option<String>,

    /// Send an additional header, whose value is in that environment variable. May be repeated
    #[arg(long, value_name = "NAME=VARIABLE")]
    header: Vec<String>,
}

/// The trimmed value of the environment variable `name`, unless it is blank. A CRLF `.env` file leaves a `\r` on it.
pub fn read_env_variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

impl ProviderArgs {
    /// The configuration of a new run on the selected provider.
    pub fn create_run_config(&self) -> Result<RunConfig> {
        let kind = self.provider.map_or_else(|| self.infer_kind(), Ok)?;
        let provider = match kind.get_api_defaults() {
            Some(api) => self.build_byok_provider(kind, &api)?,
            None => self.build_copilot_provider()?,
        };
        let config = RunConfig::new(RunId::random(), provider);
        config.validate().map_err(|failure| create_usage_error(failure.message))?;
        Ok(config)
    }

    fn infer_kind(&self) -> Result<ProviderKind> {
        let mut kinds_with_key = <ProviderKind as clap::ValueEnum>::value_variants().to_vec();
        kinds_with_key.retain(|kind| read_env_variable(kind.get_key_env_variable()).is_some());
        match kinds_with_key[..] {
            _ if self.base_url.is_some() => Ok(ProviderKind::Openai),
            [] if read_env_variable("OPENAI_BASE_URL").is_some() => Ok(ProviderKind::Openai),
            [] => Err(create_usage_error(NO_PROVIDER_MESSAGE)),
            [kind] => Ok(kind),
            // With several keys set, a guess could send the user's code to the wrong provider.
            _ => {
                let key_variables: Vec<_> = kinds_with_key.iter().map(|kind| kind.get_key_env_variable()).collect();
                Err(create_usage_error(format!(
                    "{} are set: choose with --provider or TURNBRIDGE_PROVIDER",
                    key_variables.join(" and ")
                )))
            }
        }
    }

    fn build_byok_provider(&self, kind: ProviderKind, api: &ApiDefaults) -> Result<Provider> {
        let configured_url = self.base_url.clone().or_else(|| read_env_variable(api.url_env_variable));
        let is_key_optional = configured_url.is_some() && (kind == ProviderKind::Openai || !self.header.is_empty());
        let key = match read_api_key(kind) {
            Err(_) if is_key_optional => Secret::default(),
            key => key?,
        };
        let url = configured_url.as_deref().or(api.default_url);
        let url = url.ok_or_else(|| create_usage_error(format!("set {} or --base-url", api.url_env_variable)))?;
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            create_usage_error(format!("--base-url or {} must be an http(s):// URL", api.url_env_variable))
        })?;
        let model =
            self.model.as_ref().ok_or_else(|| create_usage_error("name a model with --model or TURNBRIDGE_MODEL"))?;
        Ok(Provider::Byok(ByokProvider {
            wire_api: self.wire_api,
            headers: self.header.iter().map(|header| read_header(header)).collect::<Result<_>>()?,
            azure_api_version: self.azure_api_version.clone().filter(|_| kind == ProviderKind::Azure),
            ..ByokProvider::new(api.kind, url, model.trim(), key)
        }))
    }

    fn build_copilot_provider(&self) -> Result<Provider> {
        if self.base_url.is_some() || self.wire_api.is_some() || !self.header.is_empty() {
            return Err(create_usage_error("--base-url, --wire-api and --header do not apply to Copilot"));
        }
        Ok(Provider::Copilot(CopilotCredential {
            snapshot_reference: ProviderKind::Copilot.get_key_env_variable().to_owned(),
            access_token: read_api_key(ProviderKind::Copilot)?,
            // The token's expiry is unknown here. This exceeds any run's duration, and GitHub enforces the real one.
            expires_at: Timestamp::now().checked_add(SignedDuration::from_hours(24))?,
        }))
    }
}

fn read_api_key(kind: ProviderKind) -> Result<Secret> {
    read_env_variable(kind.get_key_env_variable())
        .map(Secret::new)
        .ok_or_else(|| create_usage_error(format!("set {}", kind.get_key_env_variable())))
}

/// Parses `NAME=VARIABLE` and reads the variable. The error omits `header`, which may contain a secret by mistake.
fn read_header(header: &str) -> Result<(String, Secret)> {
    let name_and_value = header
        .split_once('=')
        .and_then(|(name, variable_name)| Some((name.to_owned(), Secret::new(read_env_variable(variable_name)?))));
    name_and_value.ok_or_else(|| {
        create_usage_error("--header takes NAME=VARIABLE, where VARIABLE is an environment variable that is set")
    })
}
