//! The scripted model's reply to one request.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

/// One reply, built from the constructors and joined with [`Reply::then`].
///
/// Unless it contains raw bytes, it is encoded in the requested route's format, with opening and closing frames.
#[derive(Clone)]
pub struct Reply {
    pub(super) status: u16,
    pub(super) headers: Vec<(String, String)>,
    pub(super) actions: Vec<ReplyAction>,
    pub(super) interval: Option<Duration>,
    pub(super) split_seed: Option<u64>,
    pub(super) usage: TokenCounts,
    pub(super) is_truncated: bool,
}

#[derive(Clone)]
pub(super) enum ReplyAction {
    Deltas(usize, Arc<dyn Fn(usize) -> String + Send + Sync>),
    ToolCall { name: String, arguments: String },
    Raw(Bytes),
    Wait(Gate),
    Disconnect,
}

#[derive(Clone, Copy)]
pub(super) struct TokenCounts {
    /// Includes `cached`.
    pub input: u64,
    pub output: u64,
    pub cached: u64,
}

impl Reply {
    fn from_action(action: ReplyAction) -> Self {
        Self {
            status: 200,
            headers: Vec::new(),
            actions: vec![action],
            interval: None,
            split_seed: None,
            usage: TokenCounts { input: 10, output: 5, cached: 0 },
            is_truncated: false,
        }
    }

    /// Text in one delta.
    pub fn from_text(text: impl Into<String>) -> Self {
        Self::from_deltas([text])
    }

    /// Text in the given deltas.
    pub fn from_deltas(deltas: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let deltas: Vec<String> = deltas.into_iter().map(Into::into).collect();
        Self::from_generator(deltas.len(), move |index| deltas[index].clone())
    }

    /// `count` deltas, generated lazily as the client reads.
    pub fn from_generator(count: usize, delta: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        Self::from_action(ReplyAction::Deltas(count, Arc::new(delta)))
    }

    /// A tool call. Its id is `call_<request index>_<position in the reply>`, both from 0.
    pub fn from_tool_call(name: &str, arguments: Value) -> Self {
        Self::from_raw_tool_call(name, &arguments.to_string())
    }

    /// A tool call whose arguments need not be JSON.
    pub fn from_raw_tool_call(name: &str, arguments: &str) -> Self {
        Self::from_action(ReplyAction::ToolCall { name: name.into(), arguments: arguments.into() })
    }

    /// Waits until `gate` opens or the client disconnects.
    pub fn wait_for_gate(gate: &Gate) -> Self {
        Self::from_action(ReplyAction::Wait(gate.clone()))
    }

    /// Waits until the client disconnects.
    pub fn wait_for_disconnect() -> Self {
        Self::wait_for_gate(&Gate::new())
    }

    /// Aborts the connection.
    pub fn abort_connection() -> Self {
        Self::from_action(ReplyAction::Disconnect)
    }

    /// Sends `bytes` unchanged. A reply with raw bytes gets no opening or closing frames.
    pub fn from_raw_bytes(bytes: impl Into<Bytes>) -> Self {
        Self::from_action(ReplyAction::Raw(bytes.into()))
    }

    /// An HTTP error with the usual `{"error": {"message": ...}}` body.
    pub fn from_error(status: u16, message: &str) -> Self {
        Self::from_json(status, &json!({"error": {"message": message}}))
    }

    /// A JSON body with any status.
    pub fn from_json(status: u16, body: &Value) -> Self {
        Self::from_raw_bytes(body.to_string()).with_status(status).with_header("content-type", "application/json")
    }

    /// Appends the content of `next`. Status, headers, interval and usage stay those of `self`.
    pub fn then(mut self, next: Reply) -> Self {
        self.actions.extend(next.actions);
        self
    }

    /// Sets the HTTP status.
    pub fn with_status(mut self, status: u16) -> Self {
        self.status = status;
        self
    }

    /// Sets a response header.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends each delta, and each raw chunk, separately, with `interval` between them.
    pub fn with_interval(mut self, interval: Duration) -> Self {
        self.interval = Some(interval);
        self
    }

    /// Splits the body into HTTP chunks of 1 to 16 bytes, chosen by `seed`.
    pub fn with_random_chunking(mut self, seed: u64) -> Self {
        self.split_seed = Some(seed);
        self
    }

    /// Sets the reported tokens. The default is 10 in and 5 out.
    pub fn with_usage(mut self, input: u64, output: u64) -> Self {
        self.usage = TokenCounts { input, output, ..self.usage };
        self
    }

    /// Reports that `tokens` of the input came from the prompt cache.
    pub fn with_cached_tokens(mut self, tokens: u64) -> Self {
        self.usage.cached = tokens;
        self
    }

    /// Ends the reply with the finish reason for the output token limit.
    pub fn with_truncation(mut self) -> Self {
        self.is_truncated = true;
        self
    }
}

/// A latch that blocks replies until a test opens it. It stays open.
#[derive(Clone, Default)]
pub struct Gate(CancellationToken);

impl Gate {
    /// A closed gate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Releases the blocked replies.
    pub fn open(&self) {
        self.0.cancel();
    }

    pub(super) async fn wait_until_open(&self) {
        self.0.cancelled().await;
    }
}
