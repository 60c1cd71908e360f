//! rmcp's HTTP client, with a token that can be renewed during a session.

use std::collections::HashMap;
use std::sync::Arc;

use codec::Secret;
use http::{HeaderName, HeaderValue};
use rmcp::model::ClientJsonRpcMessage;
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use rmcp::transport::streamable_http_client::{
    AuthRequiredError, StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse,
};
use tokio::sync::watch;

type Headers = HashMap<HeaderName, HeaderValue>;
type TransportResult<T> = Result<T, StreamableHttpError<reqwest::Error>>;

/// Delegates to rmcp's implementation for `reqwest::Client`, which applies its default size limits.
#[derive(Clone)]
pub(super) struct RenewableTokenClient {
    pub client: reqwest::Client,
    pub token: watch::Receiver<Secret>,
}

impl RenewableTokenClient {
    fn get_bearer_token(&self) -> Option<String> {
        Some(self.token.borrow().expose().trim().to_owned())
    }
}

impl StreamableHttpClient for RenewableTokenClient {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> TransportResult<StreamableHttpPostResponse> {
        match self.client.post_message(uri, message, session, self.get_bearer_token(), headers).await {
            // rmcp recognizes a 401 only by its `WWW-Authenticate` header, which many servers omit.
            Err(StreamableHttpError::UnexpectedServerResponse(text)) if text.starts_with("HTTP 401") => {
                Err(StreamableHttpError::AuthRequired(AuthRequiredError::new("Bearer".into())))
            }
            result => result,
        }
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> TransportResult<()> {
        self.client.delete_session(uri, session, self.get_bearer_token(), headers).await
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event_id: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> TransportResult<BoxedSseResponse> {
        self.client.get_stream(uri, session, last_event_id, self.get_bearer_token(), headers).await
    }
}
