//! The `web_fetch` tool.

use std::time::Duration;

use codec::Operation;
use net::address_policy::{AddressPolicy, AddressRejection};
use net::http_client::{GuardedClient, HttpClientSettings, format_causes};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

use super::builtin::BuiltinTool;
use super::html::convert_html_to_text;
use super::settings::ToolSettings;
use super::tool::{CallContext, ToolExecutionError};
use crate::approval::ApprovalTarget;
use crate::truncate::truncate_utf8;

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;
const MAX_HTML_BYTES: usize = 2 << 20;

pub(super) struct WebFetchTool {
    policy: AddressPolicy,
    /// Built on first use, because loading the system's root certificates takes milliseconds.
    client: OnceCell<GuardedClient>,
}

impl WebFetchTool {
    pub(super) fn new(settings: &ToolSettings) -> Self {
        Self { policy: AddressPolicy::new(settings.fetch_allow.clone()), client: OnceCell::new() }
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct FetchArguments {
    #[schemars(with = "String")]
    url: Url,
}

impl BuiltinTool for WebFetchTool {
    const NAME: &str = "web_fetch";
    const DESCRIPTION: &str = "Fetch the text at a public http(s) URL.";
    const OPERATION: Operation = Operation::NetworkAccess;
    const IS_READ_ONLY: bool = true;
    type Arguments = FetchArguments;

    fn get_approval_target(&self, FetchArguments { url }: FetchArguments, _: &CallContext) -> Option<ApprovalTarget> {
        // A URL that `call` is certain to reject needs no approval.
        self.policy.check_url(&url).is_ok().then(|| ApprovalTarget::Url(url.into()))
    }

    async fn call(
        &self,
        FetchArguments { url }: FetchArguments,
        context: &CallContext,
    ) -> Result<String, ToolExecutionError> {
        let build_client = async || {
            let settings = HttpClientSettings::default().with_timeout(FETCH_TIMEOUT);
            settings.build_guarded_client(self.policy.clone(), MAX_REDIRECTS)
        };
        let client = self.client.get_or_try_init(build_client).await.map_err(|error| error.to_string())?;
        let request = client.build_request(Method::GET, url).map_err(|error| describe_rejection(&error))?;
        let response = request.send().await.map_err(describe_fetch_error)?;
        let status = response.status();
        let text = read_body_text(response, context).await?;
        if status.is_success() { Ok(text) } else { Err(format!("The server answered {status}.\n{text}").into()) }
    }
}

/// Reads as much of the body as fits in a result, and does not download the rest.
async fn read_body_text(mut response: Response, context: &CallContext) -> Result<String, ToolExecutionError> {
    let media_type = response.headers().get(CONTENT_TYPE).map(|value| value.as_bytes().to_ascii_lowercase());
    let is_html = media_type.is_some_and(|media_type| media_type.starts_with(b"text/html"));
    let max_text_bytes = context.get_max_body_bytes();
    let max_download_bytes = if is_html { max_text_bytes.max(MAX_HTML_BYTES) } else { max_text_bytes };
    let mut body = Vec::new();
    while body.len() <= max_download_bytes
        && let Some(chunk) = response.chunk().await.map_err(describe_fetch_error)?
    {
        body.extend_from_slice(&chunk);
    }
    if body.contains(&0) {
        return Err("The response is binary data, not text.".into());
    }
    let redactor = context.events.get_redactor().clone();
    let convert_body = move || {
        let text = String::from_utf8_lossy(&body);
        let text = if is_html { convert_html_to_text(&text) } else { text.into_owned() };
        if body.len() <= max_download_bytes && text.len() <= max_text_bytes {
            return Ok(text);
        }
        let head = redactor.trim_partial_secret_end(truncate_utf8(text.as_bytes(), max_text_bytes));
        Ok(format!("{}\n[the rest is cut off]", String::from_utf8_lossy(head)))
    };
    context.run_blocking(convert_body).await
}

fn describe_rejection(error: &AddressRejection) -> ToolExecutionError {
    let hint = if matches!(error, AddressRejection::Private(_)) {
        " Only the user or operator can allow it, with AGENT_HOST_FETCH_ALLOW."
    } else {
        ""
    };
    format!("Refused: {error}. Do not retry.{hint}").into()
}

fn describe_fetch_error(error: reqwest::Error) -> ToolExecutionError {
    AddressRejection::find_in(&error)
        .map_or_else(|| format!("The fetch failed: {}", format_causes(&error)).into(), describe_rejection)
}
