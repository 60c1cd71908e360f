//! The session with the broker.

use std::time::Duration;

use codec::event::McpTokenRefreshRequired;
use codec::{ErrorCode, Failure, Secret};
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CallToolResult, CancelledNotificationParam, ClientCapabilities,
    ClientConfig, Implementation, RequestId, ServerResult, Tool,
};
use rmcp::service::{PeerRequestOptions, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{Peer, RoleClient, ServiceError, ServiceExt};
use tokio::sync::watch;
use tokio::time::timeout;
use url::Url;

use super::settings::McpSettings;
use super::transport::RenewableTokenClient;
use crate::credential_url;
use crate::events::EventSink;
use crate::redact::Redactor;

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TOOL_PAGES: usize = 100;

pub(super) struct McpConnection {
    session: RunningService<RoleClient, ClientConfig>,
    pub token: watch::Sender<Secret>,
    call_timeout: Duration,
    renewal_timeout: Duration,
}

impl McpConnection {
    /// Opens a session and lists its tools.
    pub async fn open_session(settings: &McpSettings, url: &Url, token: &Secret) -> Result<(Self, Vec<Tool>), Failure> {
        let build_failure = |is_unauthorized: bool, cause: String| {
            let redactor = Redactor::default();
            redactor.add_secret(token);
            let (url, cause) = (credential_url::format_url(url), redactor.redact(&cause));
            if is_unauthorized {
                Failure::permanent(
                    ErrorCode::McpBrokerUnauthorized,
                    format!("The MCP broker at {url} rejected mcpBrokerToken"),
                )
            } else {
                Failure::retryable(
                    ErrorCode::McpBrokerUnavailable,
                    format!("The MCP broker at {url} cannot be used: {cause}"),
                )
            }
        };
        let token = watch::Sender::new(token.clone());
        let client = RenewableTokenClient {
            client: credential_url::build_client(url, settings.mcp_ca_file.as_deref())?,
            token: token.subscribe(),
        };
        let transport = StreamableHttpClientTransport::with_client(
            client,
            StreamableHttpClientTransportConfig::with_uri(url.as_str()),
        );
        let client_info = Implementation::new("turnbridge", env!("CARGO_PKG_VERSION"));
        let session_future = async {
            let session = ClientConfig::new(ClientCapabilities::default(), client_info).serve(transport).await;
            let session =
                session.map_err(|error| build_failure(error.is_authorization_required(), format_root_cause(&error)))?;
            let tools = session.list_all_tools_with_max_pages(MAX_TOOL_PAGES).await;
            Ok::<_, Failure>((
                session,
                tools.map_err(|error| build_failure(error.is_authorization_required(), format_root_cause(&error)))?,
            ))
        };
        let (session, tools) = timeout(OPEN_TIMEOUT, session_future)
            .await
            .map_err(|_| build_failure(false, format!("it listed no tools within {} s", OPEN_TIMEOUT.as_secs())))??;
        let call_timeout = Duration::from_secs(settings.mcp_call_timeout_seconds.into());
        let renewal_timeout = Duration::from_secs(settings.mcp_renewal_timeout_seconds.into());
        Ok((Self { session, token, call_timeout, renewal_timeout }, tools.items))
    }

    /// Calls a tool. Retries only a call whose token was rejected, since only that is known not to have run.
    pub async fn call_tool(&self, params: CallToolRequestParams, events: &EventSink) -> Result<CallToolResult, String> {
        let _idle_timeout_guard = events.suspend_idle_timeout();
        let mut token_receiver = self.token.subscribe();
        let mut result = self.send_call(params.clone()).await;
        if result.as_ref().is_err_and(ServiceError::is_authorization_required) {
            if !token_receiver.has_changed().unwrap_or(false) {
                events.emit(McpTokenRefreshRequired {}).await;
            }
            if timeout(self.renewal_timeout, token_receiver.changed()).await.is_ok() {
                result = self.send_call(params).await;
            }
        }
        result.map_err(|error| match error {
            error if error.is_authorization_required() => {
                "The tool did not run: its server rejected this run's token. Do not retry; tell the user.".into()
            }
            ServiceError::McpError(error) => format!("The tool's server refused the call: {}", error.message),
            ServiceError::Timeout { timeout } => {
                format!("The tool did not answer within {} s. It may or may not have taken effect.", timeout.as_secs())
            }
            error => format!("The call failed, and may or may not have taken effect: {}", format_root_cause(&error)),
        })
    }

    async fn send_call(&self, params: CallToolRequestParams) -> Result<CallToolResult, ServiceError> {
        let options = PeerRequestOptions::with_timeout(self.call_timeout);
        let request = self.session.send_request_with_option(CallToolRequest::new(params).into(), options).await?;
        let mut cancel_guard = CancelOnDrop { peer: request.peer.clone(), request: Some(request.id.clone()) };
        let response = request.await_response().await;
        cancel_guard.request = None;
        match response? {
            ServerResult::CallToolResult(result) => Ok(result),
            _ => Err(ServiceError::UnexpectedResponse),
        }
    }
}

/// Sends `notifications/cancelled` for `request` on drop, unless it was cleared.
struct CancelOnDrop {
    peer: Peer<RoleClient>,
    request: Option<RequestId>,
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            let notification = CancelledNotificationParam::new(Some(request), Some("the turn was cancelled".into()));
            let peer = self.peer.clone();
            tokio::spawn(async move { peer.notify_cancelled(notification).await });
        }
    }
}

/// The innermost source of `error`. The outer ones name only the operation that failed.
fn format_root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    anyhow::Chain::new(error).last().unwrap_or(error).to_string()
}
