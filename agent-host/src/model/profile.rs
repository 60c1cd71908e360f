//! The table of what each provider and model needs in a request.

use codec::ByokProvider;
use codec::configure::{ProviderType, WireApi};

use super::error::{ProviderError, ProviderErrorKind};

/// The smallest output limit of any model on the Messages API.
const MIN_MESSAGES_MAX_TOKENS: u64 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApiKind {
    ChatCompletions,
    Responses,
    Messages,
}

/// The request parameters that differ between providers and models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ModelProfile {
    pub api: ApiKind,
    /// Chat completions: whether the output limit is `max_completion_tokens` instead of `max_tokens`.
    pub uses_max_completion_tokens: bool,
    /// Chat completions: the `reasoning_content` of an assistant message that has none.
    pub reasoning_placeholder: Option<&'static str>,
    /// Chat completions: whether to send `stream_options`, which requests the token usage.
    pub sends_stream_options: bool,
    /// Responses: whether to send `include`, which requests the encrypted reasoning.
    pub includes_encrypted_reasoning: bool,
    /// The operator's `--max-output-tokens`.
    configured_output_limit: Option<u64>,
    /// Messages, where the output limit is required: its value when the operator sets none.
    default_max_tokens: u64,
}

impl ModelProfile {
    /// The profile for `model`, from its name and from `provider`'s type and URL.
    pub fn for_model(provider: &ByokProvider, model: &str, configured_output_limit: Option<u64>) -> Self {
        let model = model.to_ascii_lowercase();
        let host = provider.base_url.host_str().unwrap_or_default();
        // Azure spells GPT-3.5 as `gpt-35`.
        let gpt_version = model.strip_prefix("gpt-").and_then(parse_version).filter(|(major, _)| *major != 35);
        let is_o_series = model.strip_prefix('o').and_then(parse_version).is_some();
        let claude_version = model.split_once("claude").map(|(_, suffix)| {
            // A name without a version is an alias of a current model.
            parse_version(suffix.trim_start_matches(|c: char| !c.is_ascii_digit())).unwrap_or((u32::MAX, 0))
        });
        Self {
            api: match (provider.kind, provider.wire_api) {
                (ProviderType::Anthropic, _) => ApiKind::Messages,
                (_, Some(WireApi::Completions)) => ApiKind::ChatCompletions,
                (_, Some(WireApi::Responses)) => ApiKind::Responses,
                _ if provider.base_url.path().trim_end_matches('/').ends_with("/responses") => ApiKind::Responses,
                // GPT-5.6 and later reject function tools on chat completions, and earlier ones lose their reasoning.
                _ if gpt_version >= Some((5, 0)) => ApiKind::Responses,
                _ => ApiKind::ChatCompletions,
            },
            // OpenAI's reasoning models reject `max_tokens`. Mistral rejects the other name, and Ollama ignores it.
            uses_max_completion_tokens: gpt_version.is_some()
                || is_o_series
                || provider.kind == ProviderType::Azure
                || host == "api.openai.com",
            // In thinking mode, DeepSeek and Kimi require the field on every assistant message.
            reasoning_placeholder: ["deepseek", "kimi", "moonshot"]
                .iter()
                .any(|vendor| model.contains(vendor) || host.contains(vendor))
                .then_some(""),
            sends_stream_options: true,
            includes_encrypted_reasoning: true,
            configured_output_limit,
            default_max_tokens: match claude_version {
                Some(version) if version >= (4, 6) => 128_000,
                Some((4, 5)) => 64_000,
                _ => 32_000,
            },
        }
    }

    /// The output limit that requests carry.
    pub fn get_output_limit(&self) -> Option<u64> {
        self.configured_output_limit.or((self.api == ApiKind::Messages).then_some(self.default_max_tokens))
    }

    /// The profile without the parameter that `error` rejects, if there is one.
    ///
    /// An Azure deployment or a gateway's alias hides the model's name, so only the server can correct the profile.
    /// `can_compact` tells whether a full context window has another remedy than a lower output limit.
    pub fn adapt_to_error(self, error: &ProviderError, provider: &ByokProvider, can_compact: bool) -> Option<Self> {
        use ProviderErrorKind::{ContextExceeded, EndpointNotFound, ModelNotFound, RequestRejected, ToolsUnsupported};
        match error.kind {
            RequestRejected | ToolsUnsupported | EndpointNotFound | ModelNotFound => {}
            ContextExceeded if !can_compact && self.api == ApiKind::Messages => {}
            _ => return None,
        }
        let has_configured_limit = self.configured_output_limit.is_some();
        let may_change_api = provider.wire_api.is_none();
        let requires_responses = ["v1/responses", "responses api", "chatcompletion operation does not work"]
            .iter()
            .any(|term| error.is_rejection_of(term));
        Some(match self.api {
            ApiKind::ChatCompletions if may_change_api && requires_responses => {
                Self { api: ApiKind::Responses, ..self }
            }
            ApiKind::ChatCompletions if has_configured_limit && error.is_rejection_of("max_completion_tokens") => {
                Self { uses_max_completion_tokens: !self.uses_max_completion_tokens, ..self }
            }
            ApiKind::ChatCompletions if error.is_rejection_of("stream_options") => {
                Self { sends_stream_options: false, ..self }
            }
            ApiKind::ChatCompletions if error.is_rejection_of("reasoning_content") => {
                // Some Kimi servers treat an empty string as missing, and Groq rejects the field.
                let reasoning_placeholder = match self.reasoning_placeholder {
                    None => Some(""),
                    Some("") => Some(" "),
                    Some(_) => None,
                };
                Self { reasoning_placeholder, ..self }
            }
            // A gateway may serve GPT models on chat completions only.
            ApiKind::Responses if may_change_api && error.kind == EndpointNotFound => {
                Self { api: ApiKind::ChatCompletions, ..self }
            }
            ApiKind::Responses if error.is_rejection_of("encrypted content is not supported") => {
                Self { includes_encrypted_reasoning: false, ..self }
            }
            ApiKind::Messages if !has_configured_limit && error.is_rejection_of("max_tokens") => {
                Self { default_max_tokens: (self.default_max_tokens / 2).max(MIN_MESSAGES_MAX_TOKENS), ..self }
            }
            _ => return None,
        })
    }
}

/// The major and minor version at the start of `text`, as in `6.2-sol` or `4-5`. A date is not a minor version.
fn parse_version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next().filter(|minor| minor.len() <= 2).and_then(|minor| minor.parse().ok());
    Some((major, minor.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_profile(kind: ProviderType, model: &str) -> ModelProfile {
        let provider = ByokProvider::new(kind, "https://h/v1".parse().unwrap(), model, Default::default());
        ModelProfile::for_model(&provider, model, None)
    }

    #[test]
    fn only_gpt_5_and_later_default_to_responses() {
        for model in ["gpt-5.4-mini", "gpt-5.6", "GPT-6-luna", "gpt-6.2-sol", "gpt-10"] {
            assert_eq!(select_profile(ProviderType::OpenAi, model).api, ApiKind::Responses, "{model}");
        }
        for model in ["gpt-4o", "gpt-4.1", "gpt-35-turbo", "gpt-oss-120b", "gpt-oss:20b", "qwen3", "olmo-3"] {
            assert_eq!(select_profile(ProviderType::OpenAi, model).api, ApiKind::ChatCompletions, "{model}");
        }
    }

    #[test]
    fn the_default_output_limit_follows_the_claude_version() {
        for (model, expected) in [
            ("claude-sonnet-5-5", 128_000),
            ("us.anthropic.claude-opus-4-6-v1", 128_000),
            ("claude-mythos-preview", 128_000),
            ("claude-haiku-4-5-20251001", 64_000),
            ("claude-opus-4-20250514", 32_000),
            ("smollm2", 32_000),
        ] {
            assert_eq!(select_profile(ProviderType::Anthropic, model).default_max_tokens, expected, "{model}");
        }
    }
}
