//! The URL and the headers of a provider's requests.

use codec::configure::ProviderType;
use codec::{ByokProvider, ErrorCode, Failure};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::profile::ApiKind;

/// The version that every Anthropic-compatible server supports.
const ANTHROPIC_VERSION: &str = "2023-06-01";
/// For a deployment URL that names no version.
const DEFAULT_AZURE_VERSION: &str = "2024-10-21";
/// The first dated version of Azure's API that has the Responses route.
const FIRST_AZURE_RESPONSES_VERSION: &str = "2025-03-01";

fn get_route(api: ApiKind) -> &'static str {
    match api {
        ApiKind::ChatCompletions => "/chat/completions",
        ApiKind::Responses => "/responses",
        ApiKind::Messages => "/messages",
    }
}

/// The path of `base_url` without a trailing slash or route, and whether it had a route.
fn strip_route(base_url: &Url) -> (&str, bool) {
    let path = base_url.path().trim_end_matches('/');
    let apis = [ApiKind::ChatCompletions, ApiKind::Responses, ApiKind::Messages];
    apis.into_iter().find_map(|api| path.strip_suffix(get_route(api))).map_or((path, false), |base| (base, true))
}

/// The URL of `api` under the provider's base URL.
///
/// As in the providers' SDKs, an OpenAI base URL includes the version and an Anthropic one does not. A bare origin gets
/// `/v1`, and a URL that ends with a route is used as it is.
pub(super) fn build_url(provider: &ByokProvider, api: ApiKind, model: &str) -> Url {
    if provider.kind == ProviderType::Azure {
        return build_azure_url(provider, api, model);
    }
    let (base, has_route) = strip_route(&provider.base_url);
    let lacks_version = !has_route && !base.ends_with("/v1") && (base.is_empty() || api == ApiKind::Messages);
    let mut url = provider.base_url.clone();
    url.set_path(&format!("{base}{}{}", if lacks_version { "/v1" } else { "" }, get_route(api)));
    url
}

/// The deployment that an Azure base URL names.
pub(super) fn find_azure_deployment(provider: &ByokProvider) -> Option<&str> {
    let (_, deployment) = strip_route(&provider.base_url).0.split_once("/deployments/")?;
    (provider.kind == ProviderType::Azure).then_some(deployment)
}

fn build_azure_url(provider: &ByokProvider, api: ApiKind, model: &str) -> Url {
    let (route, deployment) = (get_route(api), find_azure_deployment(provider));
    let root = strip_route(&provider.base_url).0.split("/deployments/").next().unwrap_or_default();
    let is_v1 = root.ends_with("/v1");
    let root = root.strip_suffix("/v1").unwrap_or(root);
    let root = root.strip_suffix("/openai").unwrap_or(root);

    let (query_version, mut query): (Vec<_>, Vec<_>) =
        provider.base_url.query_pairs().partition(|(name, _)| name == "api-version");
    let version = provider.azure_api_version.as_deref().filter(|version| !version.trim().is_empty());
    let version = version.or(query_version.first().map(|(_, version)| version.as_ref()));
    let dated_version = version.filter(|version| version.starts_with(|c: char| c.is_ascii_digit()));
    // A version that was chosen for chat completions may predate Responses.
    let has_dated_responses =
        dated_version.is_some_and(|version| version >= FIRST_AZURE_RESPONSES_VERSION || provider.wire_api.is_some());

    let mut url = provider.base_url.clone();
    let version = match api {
        ApiKind::Responses if !is_v1 && has_dated_responses => {
            url.set_path(&format!("{root}/openai{route}"));
            dated_version
        }
        ApiKind::ChatCompletions if !is_v1 && (dated_version.is_some() || deployment.is_some()) => {
            url.set_path(&format!("{root}/openai/deployments"));
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.push(deployment.unwrap_or(model)).extend(route.split('/').skip(1));
            }
            dated_version.or(Some(DEFAULT_AZURE_VERSION))
        }
        _ => {
            url.set_path(&format!("{root}/openai/v1{route}"));
            version.filter(|version| *version == "preview")
        }
    };
    query.extend(version.map(|version| ("api-version".into(), version.into())));
    url.set_query(None);
    if !query.is_empty() {
        url.query_pairs_mut().extend_pairs(query);
    }
    url
}

/// The headers of every request. Those in `provider.headers` replace the defaults of the same name.
pub(super) fn build_headers(provider: &ByokProvider) -> Result<HeaderMap, Failure> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream, application/json"));
    if provider.kind == ProviderType::Anthropic {
        headers.insert("anthropic-version", HeaderValue::from_static(ANTHROPIC_VERSION));
    }
    let key = provider.api_key.expose().trim();
    if !key.is_empty() {
        let is_entra_token = key.starts_with("eyJ") && key.matches('.').count() == 2;
        let (name, value) = match provider.kind {
            ProviderType::Anthropic => (HeaderName::from_static("x-api-key"), key.into()),
            ProviderType::Azure if !is_entra_token => (HeaderName::from_static("api-key"), key.into()),
            ProviderType::Azure | ProviderType::OpenAi => (AUTHORIZATION, format!("Bearer {key}")),
        };
        headers.insert(name, parse_sensitive_value(&value, "apiKey")?);
    }
    for (name, value) in &provider.headers {
        let field = format!("headers[{name:?}]");
        let name = HeaderName::try_from(name).map_err(|_| build_field_error(&field, "is not a header name"))?;
        if [CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
            return Err(build_field_error(&field, "is set by the host"));
        }
        headers.insert(name, parse_sensitive_value(value.expose().trim(), &field)?);
    }
    Ok(headers)
}

fn parse_sensitive_value(value: &str, field: &str) -> Result<HeaderValue, Failure> {
    let mut value = HeaderValue::from_str(value)
        .map_err(|_| build_field_error(field, "holds a line break or control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn build_field_error(field: &str, problem: &str) -> Failure {
    Failure::permanent(ErrorCode::InvalidConfiguration, format!("byokProviderConfiguration.{field} {problem}"))
}

#[cfg(test)]
mod tests {
    use ProviderType::*;
    use codec::configure::WireApi;

    use super::*;
    use crate::model::profile::ModelProfile;

    fn build_path(kind: ProviderType, base: &str, customize: impl Fn(&mut ByokProvider)) -> String {
        let mut provider =
            ByokProvider::new(kind, format!("https://h{base}").parse().unwrap(), "a b/c", Default::default());
        customize(&mut provider);
        let api = ModelProfile::for_model(&provider, &provider.model, None).api;
        build_url(&provider, api, &provider.model).as_str().replace("https://h", "")
    }

    #[test]
    fn each_form_of_base_url_gives_one_url() {
        for (kind, base, expected) in [
            (OpenAi, "", "/v1/chat/completions"),
            (OpenAi, "/v1/", "/v1/chat/completions"),
            (OpenAi, "/v1/chat/completions", "/v1/chat/completions"),
            (OpenAi, "/chat/completions", "/chat/completions"),
            (OpenAi, "/v1/responses", "/v1/responses"),
            (OpenAi, "/v1beta/openai/", "/v1beta/openai/chat/completions"),
            (OpenAi, "/v1?team=a", "/v1/chat/completions?team=a"),
            (Anthropic, "/", "/v1/messages"),
            (Anthropic, "/v1", "/v1/messages"),
            (Anthropic, "/anthropic", "/anthropic/v1/messages"),
            (Anthropic, "/anthropic/messages", "/anthropic/messages"),
            (Azure, "", "/openai/v1/chat/completions"),
            (Azure, "/openai/", "/openai/v1/chat/completions"),
            (Azure, "/apim/openai/v1/", "/apim/openai/v1/chat/completions"),
            (Azure, "/openai/deployments/d", "/openai/deployments/d/chat/completions?api-version=2024-10-21"),
            (
                Azure,
                "/openai/deployments/d/chat/completions?api-version=2025-01-01",
                "/openai/deployments/d/chat/completions?api-version=2025-01-01",
            ),
        ] {
            assert_eq!(build_path(kind, base, |_| {}), expected, "{kind} {base}");
        }
    }

    #[test]
    fn an_azure_version_selects_the_dated_api() {
        let set_version = |provider: &mut ByokProvider| provider.azure_api_version = Some("2025-04-01".into());
        let set_responses = |provider: &mut ByokProvider| provider.wire_api = Some(WireApi::Responses);
        let set_gpt = |provider: &mut ByokProvider| provider.model = "gpt-6.2-sol".into();
        for (actual, expected) in [
            (
                build_path(Azure, "", set_version),
                "/openai/deployments/a%20b%2Fc/chat/completions?api-version=2025-04-01",
            ),
            (build_path(Azure, "/openai/v1", set_version), "/openai/v1/chat/completions"),
            (build_path(Azure, "/openai/deployments/d", set_responses), "/openai/v1/responses"),
            (build_path(Azure, "/?api-version=2025-04-01", set_responses), "/openai/responses?api-version=2025-04-01"),
            (build_path(Azure, "/?api-version=2024-10-21", set_gpt), "/openai/v1/responses"),
        ] {
            assert_eq!(actual, expected);
        }
    }
}
