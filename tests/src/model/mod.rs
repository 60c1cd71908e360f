//! A scripted model: a loopback HTTP server that implements the providers' streaming formats and records its requests.
//!
//! ```no_run
//! # use {serde_json::json, testkit::model::{Reply, ScriptedModel}};
//! # async {
//! let call = Reply::from_tool_call("read_file", json!({"path": "a.txt"}));
//! let model = ScriptedModel::start([call, Reply::from_text("Done.")]).await;
//! let echo = ScriptedModel::start_with_script(|request| Reply::from_text(request.get_last_user_text())).await;
//! # };
//! ```

mod encoder;
mod github;
mod reply;
mod request;
mod response;

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::ListenerExt;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use encoder::{MODEL_NAME, WireFormatKind};
pub use github::{COPILOT_MODELS, REVOKED_TOKEN, build_github_routes};
pub use reply::{Gate, Reply};
pub use request::{ModelMessage, ModelRequest};

/// The key in [`ScriptedModel::build_provider_config`].
pub const API_KEY: &str = "sk-scripted-0123456789abcdef";

const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// The running server. It stops accepting connections when dropped.
pub struct ScriptedModel {
    address: SocketAddr,
    state: Arc<ServerState>,
    _server: AbortOnDropHandle<()>,
}

struct ServerState {
    script: Box<dyn Fn(&ModelRequest) -> Reply + Send + Sync>,
    queued_replies: Mutex<VecDeque<Reply>>,
    recorded_requests: Mutex<Vec<ModelRequest>>,
    request_count: watch::Sender<usize>,
    disconnect_count: watch::Sender<usize>,
}

impl ScriptedModel {
    /// Answers with `replies` in order. Any further request gets status 400.
    pub async fn start(replies: impl IntoIterator<Item = Reply>) -> Self {
        let model = Self::start_with_script(|_| Reply::from_error(400, "the model's script has no reply left")).await;
        model.push(replies);
        model
    }

    /// Answers each request with what `script` returns for it.
    pub async fn start_with_script(script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_with_routes(Router::new(), script).await
    }

    /// Like [`Self::start_with_script`], with further routes on the same address.
    pub async fn start_with_routes(
        routes: Router,
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Self::start_at(Ipv4Addr::LOCALHOST, routes, script).await
    }

    /// Like [`Self::start_with_routes`], on the local address `ip`, so that pods can reach it.
    pub async fn start_at(
        ip: Ipv4Addr,
        routes: Router,
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let state = Arc::new(ServerState {
            script: Box::new(script),
            queued_replies: Mutex::default(),
            recorded_requests: Mutex::default(),
            request_count: watch::Sender::new(0),
            disconnect_count: watch::Sender::new(0),
        });
        let app =
            routes.fallback_service(post(handle_request).with_state(state.clone())).layer(DefaultBodyLimit::disable());
        let listener = TcpListener::bind((ip, 0)).await.expect("bind a port");
        let address = listener.local_addr().expect("the bound address");
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        let server = tokio::spawn(async move { axum::serve(listener, app).await.expect("serve the model") });
        Self { address, state, _server: AbortOnDropHandle::new(server) }
    }

    /// Queues replies. Queued replies are used before the script function is asked.
    pub fn push(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.queued_replies.lock().extend(replies);
    }

    /// The listening address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `http://127.0.0.1:PORT/v1`.
    pub fn base_url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    /// A `byokProviderConfiguration` for this server, on chat completions.
    pub fn build_provider_config(&self) -> Value {
        self.build_provider_config_for_format(WireFormatKind::Chat)
    }

    /// A `byokProviderConfiguration` for this server, on the given format.
    pub fn build_provider_config_for_format(&self, format: WireFormatKind) -> Value {
        let (kind, wire_api) = match format {
            WireFormatKind::Chat => ("openai", None),
            WireFormatKind::Responses => ("openai", Some("responses")),
            WireFormatKind::Anthropic => ("anthropic", None),
        };
        json!({"type": kind, "wireApi": wire_api, "baseUrl": self.base_url(), "model": MODEL_NAME, "apiKey": API_KEY})
    }

    /// The requests so far, in order of arrival.
    pub fn get_requests(&self) -> Vec<ModelRequest> {
        self.state.recorded_requests.lock().clone()
    }

    /// The newest request.
    pub fn get_last_request(&self) -> ModelRequest {
        self.state.recorded_requests.lock().last().expect("the model has had no request").clone()
    }

    /// Removes and returns the recorded requests, so that a long test does not accumulate them.
    /// [`Self::request_count`] is not reset.
    pub fn take_requests(&self) -> Vec<ModelRequest> {
        std::mem::take(&mut self.state.recorded_requests.lock())
    }

    /// The number of requests received.
    pub fn request_count(&self) -> usize {
        *self.state.request_count.borrow()
    }

    /// Waits until `count` requests have arrived in total.
    pub async fn wait_for_requests(&self, count: usize) {
        wait_for_count(&self.state.request_count, count, "requests").await;
    }

    /// Waits until clients have disconnected from `count` unfinished replies in total.
    pub async fn wait_for_disconnects(&self, count: usize) {
        wait_for_count(&self.state.disconnect_count, count, "disconnects").await;
    }
}

async fn wait_for_count(counter: &watch::Sender<usize>, count: usize, counter_name: &str) {
    let mut watcher = counter.subscribe();
    let is_count_reached =
        tokio::time::timeout(TEST_TIMEOUT, watcher.wait_for(|actual| *actual >= count)).await.is_ok();
    assert!(is_count_reached, "the model saw {} {counter_name}, not {count}", *counter.borrow());
}

async fn handle_request(State(state): State<Arc<ServerState>>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    if WireFormatKind::from_path(uri.path()).is_none() {
        return StatusCode::NOT_FOUND.into_response();
    }
    let request = {
        let mut recorded_requests = state.recorded_requests.lock();
        let request = ModelRequest::new(*state.request_count.borrow(), uri, headers, body);
        recorded_requests.push(request.clone());
        state.request_count.send_modify(|count| *count += 1);
        request
    };
    let queued_reply = state.queued_replies.lock().pop_front();
    let reply = queued_reply.unwrap_or_else(|| (state.script)(&request));
    response::stream_reply(reply, &request, state.disconnect_count.clone())
}
