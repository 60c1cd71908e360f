//! `worker-proxy self-test`: runs a turn on a pod, with a mock model that runs one command and echoes its output.

use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use axum::{Json, Router, http::header::CONTENT_TYPE, response::IntoResponse};
use codec::{ByokProvider, RunConfig, RunId, Secret, configure::ProviderType};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use worker_proxy::{
    Pool, RemoteAgentProxy,
    kubernetes::{KubernetesPool, KubernetesSettings},
};

/// The chart's NetworkPolicy lets hosts reach this port of a test pod.
const MODEL_PORT: u16 = 8089;
/// Does not contain [`EXPECTED_OUTPUT`] literally, so that output proves that a shell ran the command.
const TEST_COMMAND: &str = "echo sum=$((40 + 2))";
const EXPECTED_OUTPUT: &str = "sum=42";

#[derive(clap::Args)]
pub struct SelfTest {
    /// This pod's address, at which the host reaches the mock model.
    #[arg(long, env = "TURNBRIDGE_POD_IP")]
    pod_ip: IpAddr,
    #[command(flatten)]
    kubernetes: KubernetesSettings,
}

impl SelfTest {
    pub async fn execute_command(self) -> Result<()> {
        let address = SocketAddr::new(self.pod_ip, MODEL_PORT);
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        tokio::spawn(axum::serve(listener, Router::new().fallback(serve_completion)).into_future());
        let base_url = format!("http://{address}/v1").parse()?;
        let provider = ByokProvider::new(ProviderType::OpenAi, base_url, "self-test", Secret::default());

        let pool = KubernetesPool::connect(self.kubernetes).await?;
        let started_at = Instant::now();
        let run =
            pool.acquire(RunConfig { auto_approve_tools: true, ..RunConfig::new(RunId::random(), provider) }).await?;
        println!("Claimed and configured a pod in {:.0?}.", started_at.elapsed());
        let turn = async { RemoteAgentProxy::new(&run).turn("Run the test command.").await?.finish().await };
        let answer = run.release_after(turn).await?.answer;
        ensure!(answer.contains(EXPECTED_OUTPUT), "the turn ran, but its command did not: {answer}");
        println!("Ran a turn with a sandboxed command.");
        Ok(())
    }
}

async fn serve_completion(Json(request): Json<Value>) -> impl IntoResponse {
    let tool_result =
        request["messages"].as_array().and_then(|messages| messages.iter().find(|message| message["role"] == "tool"));
    let choice = match tool_result {
        Some(tool_result) => json!({"index": 0, "delta": {"content": tool_result["content"]}, "finish_reason": "stop"}),
        None => {
            let function = json!({"name": "run_command", "arguments": json!({"command": TEST_COMMAND}).to_string()});
            let call = json!({"index": 0, "id": "call_1", "type": "function", "function": function});
            json!({"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"})
        }
    };
    ([(CONTENT_TYPE, "text/event-stream")], format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [choice]})))
}
