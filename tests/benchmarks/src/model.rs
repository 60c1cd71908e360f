//! A mock model with no latency. Like a hosted one, it sends each delta as an HTTP chunk of its own.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::{DefaultBodyLimit, State};
use axum::{Router, body::Body, http::header, response::IntoResponse, routing::post};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::workload::{self, Workload};

#[derive(clap::Args)]
pub struct ModelScript {
    #[command(flatten)]
    answer: Workload,
    /// The number of tool calls before the answer, for one conversation at a time. After the last call, prints a
    /// JSON line with each call's duration and the last call's result
    #[arg(long, default_value_t = 0)]
    steps: usize,
    #[arg(long, default_value = "")]
    tool: String,
    /// The calls' arguments, where STEP stands for the call's number, from 0
    #[arg(long, default_value = "{}")]
    arguments: String,
}

#[derive(Default)]
struct StepProgress {
    last_call_time: Option<Instant>,
    step_seconds: Vec<f64>,
}

type ModelState = Arc<(ModelScript, Mutex<StepProgress>)>;

pub fn build_router(script: ModelScript) -> Router {
    let routes = Router::new().route("/v1/chat/completions", post(stream_reply));
    routes.layer(DefaultBodyLimit::disable()).with_state(Arc::new((script, Mutex::default())))
}

fn format_chunk(delta: &str, finish_reason: &str) -> String {
    const COMMON_CHUNK_FIELDS: &str = r#""id":"chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT","object":"chat.completion.chunk","created":1741569952,"model":"bench","system_fingerprint":"fp_44709d6fcb""#;
    let choice = format!(r#"{{"index":0,"delta":{delta},"logprobs":null,"finish_reason":{finish_reason}}}"#);
    format!("data: {{{COMMON_CHUNK_FIELDS},\"choices\":[{choice}]}}\n\n")
}

fn format_final_chunk(finish_reason: &str) -> String {
    format_chunk("{}", &json!(finish_reason).to_string()) + "data: [DONE]\n\n"
}

async fn stream_reply(State(model): State<ModelState>, request: Bytes) -> impl IntoResponse {
    let (script, mut progress) = (&model.0, model.1.lock().expect("no request panics"));
    if let Some(last_call_time) = progress.last_call_time.take() {
        progress.step_seconds.push(last_call_time.elapsed().as_secs_f64());
    }
    let step = progress.step_seconds.len();
    let body = if step < script.steps {
        let function = json!({"name": script.tool, "arguments": script.arguments.replace("STEP", &step.to_string())});
        let call = json!({"index": 0, "id": format!("call_{step}"), "type": "function", "function": function});
        let body = format_chunk(&json!({"role": "assistant", "tool_calls": [call]}).to_string(), "null")
            + &format_final_chunk("tool_calls");
        progress.last_call_time = Some(Instant::now());
        Body::from(body)
    } else {
        if step > 0 {
            let request: Value = serde_json::from_slice(&request).unwrap_or_default();
            let result = request["messages"].as_array().and_then(|messages| Some(&messages.last()?["content"]));
            println!("{}", json!({"seconds": std::mem::take(&mut progress.step_seconds), "result": result}));
        }
        let format_content_chunk =
            |number| format_chunk(&format!(r#"{{"content":"{}"}}"#, workload::format_delta(number)), "null");
        let chunks = stream::iter([format_chunk(r#"{"role":"assistant","content":""}"#, "null")])
            .chain(script.answer.stream_delta_numbers().map(format_content_chunk))
            .chain(stream::iter([format_final_chunk("stop")]));
        Body::from_stream(chunks.map(Ok::<_, Infallible>))
    };
    ([(header::CONTENT_TYPE, "text/event-stream")], body)
}
