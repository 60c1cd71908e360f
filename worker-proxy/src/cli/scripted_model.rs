//! A scripted model for `demo` and `doctor`: a chat-completions server on loopback.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use worker_proxy::codec::configure::ProviderType;
use worker_proxy::{ByokProvider, Secret};

/// The model's text, and the name and arguments of the tool that it then calls.
pub struct ScriptedReply {
    pub text: String,
    pub tool_call: Option<(&'static str, Value)>,
}

/// Returns the next reply, given the tool results so far.
type ReplyGenerator = dyn Fn(&[&str]) -> ScriptedReply + Send + Sync;

pub struct ScriptedModel {
    pub provider: ByokProvider,
    _server: AbortOnDropHandle<io::Result<()>>,
}

impl ScriptedModel {
    /// `word_delay` is the pause after each word, so that a user can read along.
    pub async fn start(
        word_delay: Duration,
        generate_reply: impl Fn(&[&str]) -> ScriptedReply + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}/v1", listener.local_addr()?).parse()?;
        let generate_reply: Arc<ReplyGenerator> = Arc::new(generate_reply);
        let app = Router::new()
            .route("/v1/chat/completions", post(stream_completion))
            .with_state((generate_reply, word_delay));
        let server = axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), app);
        Ok(Self {
            provider: ByokProvider::new(ProviderType::OpenAi, url, "scripted", Secret::default()),
            _server: AbortOnDropHandle::new(tokio::spawn(server.into_future())),
        })
    }
}

async fn stream_completion(
    State((generate_reply, word_delay)): State<(Arc<ReplyGenerator>, Duration)>,
    Json(request): Json<Value>,
) -> impl IntoResponse {
    let messages = request["messages"].as_array().into_iter().flatten();
    let tool_results = messages.filter(|message| message["role"] == "tool");
    let tool_results: Vec<_> = tool_results.map(|message| message["content"].as_str().unwrap_or_default()).collect();
    let ScriptedReply { text, tool_call } = generate_reply(&tool_results);

    let build_chunk =
        |delta, finish_reason: Option<&str>| json!({"choices": [{"delta": delta, "finish_reason": finish_reason}]});
    let mut chunks: Vec<_> =
        text.split_inclusive(' ').map(|word| build_chunk(json!({"content": word}), None)).collect();
    chunks.push(match tool_call {
        Some((name, arguments)) => {
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let call = json!({"index": 0, "id": format!("call_{}", tool_results.len()), "function": function});
            build_chunk(json!({"tool_calls": [call]}), Some("tool_calls"))
        }
        None => build_chunk(json!({}), Some("stop")),
    });
    // Without a tokenizer, four request bytes count as an input token, and a chunk as an output token.
    let usage = json!({"prompt_tokens": request.to_string().len() / 4, "completion_tokens": chunks.len()});
    chunks.push(json!({"choices": [], "usage": usage}));

    let frames = chunks.into_iter().map(|chunk| chunk.to_string()).chain(["[DONE]".to_owned()]);
    let frames = futures::stream::iter(frames.enumerate()).then(move |(index, data)| async move {
        if index > 0 && !word_delay.is_zero() {
            tokio::time::sleep(word_delay).await;
        }
        Ok::<_, Infallible>(format!("data: {data}\n\n"))
    });
    ([("content-type", "text/event-stream")], Body::from_stream(frames))
}
