//! The load generator for all servers. With `--reader sdk` or `eventsource` it is the proxy's baseline.

use std::time::Instant;

use a2a::{Message, Part, PartContent, Role, SendMessageRequest, StreamResponse, TaskState};
use a2a_client::{A2AClient, rest::RestTransport};
use anyhow::{Context, ensure};
use eventsource_stream::Eventsource;
use futures::{TryStreamExt, future::try_join_all};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde::Deserialize;
use serde_json::json;

use crate::workload::{self, Workload};

#[derive(clap::Args)]
pub struct LoadArgs {
    /// The base URL, to which `/message:stream` is appended
    url: String,
    #[command(flatten)]
    workload: Workload,
    #[arg(long)]
    token: String,
    /// The number of concurrent streams
    #[arg(long, default_value_t = 1)]
    streams: usize,
    /// The number of sequential turns on each stream
    #[arg(long, default_value_t = 1)]
    turns: usize,
    #[arg(long, value_enum, default_value_t = StreamReader::Lines)]
    reader: StreamReader,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StreamReader {
    /// Splits lines, and reads each frame into borrowed structs
    Lines,
    /// Parses with eventsource-stream, and reads each frame into borrowed structs
    Eventsource,
    /// The official Rust client
    Sdk,
}

impl LoadArgs {
    pub async fn run_streams(self) -> anyhow::Result<()> {
        let headers = HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {}", self.token).parse()?)]);
        let client = reqwest::Client::builder().no_proxy().default_headers(headers).build()?;
        let run_stream = async || {
            let mut turn_seconds = Vec::new();
            for _ in 0..self.turns {
                let start_time = Instant::now();
                let TurnProgress { delta_count, is_completed } = self.run_turn(&client).await?;
                ensure!(
                    is_completed && delta_count == self.workload.deltas,
                    "received {delta_count} deltas; completed: {is_completed}"
                );
                turn_seconds.push(start_time.elapsed().as_secs_f64());
            }
            Ok(turn_seconds)
        };
        let turn_seconds = try_join_all((0..self.streams).map(|_| run_stream())).await?.concat();
        println!("{}", json!(turn_seconds));
        Ok(())
    }

    async fn run_turn(&self, client: &reqwest::Client) -> anyhow::Result<TurnProgress> {
        let message = Message::new(Role::User, vec![Part::text(self.workload.format_prompt())]);
        let request = SendMessageRequest { message, configuration: None, metadata: None, tenant: None };
        let post_request = async || {
            let builder = client.post(format!("{}/message:stream", self.url)).header("A2A-Version", "1.0");
            builder.json(&request).send().await?.error_for_status()
        };
        let mut progress = TurnProgress::default();
        match self.reader {
            StreamReader::Lines => {
                let (mut response, mut buffer) = (post_request().await?, Vec::new());
                while let Some(chunk) = response.chunk().await? {
                    let complete_line_bytes = memchr::memrchr(b'\n', &chunk).map_or(0, |end| buffer.len() + end);
                    buffer.extend_from_slice(&chunk);
                    for data in str::from_utf8(&buffer[..complete_line_bytes])?
                        .lines()
                        .filter_map(|line| line.strip_prefix("data:"))
                    {
                        progress.record_frame(data)?;
                    }
                    buffer.drain(..complete_line_bytes);
                }
            }
            StreamReader::Eventsource => {
                let mut frames = post_request().await?.bytes_stream().eventsource();
                while let Some(frame) = frames.try_next().await? {
                    progress.record_frame(&frame.data)?;
                }
            }
            StreamReader::Sdk => {
                let client = A2AClient::new(RestTransport::new(client.clone(), self.url.clone()));
                let mut responses = client.send_streaming_message(&request).await?;
                while let Some(response) = responses.try_next().await? {
                    progress.record_response(response)?;
                }
            }
        }
        Ok(progress)
    }
}

#[derive(Default)]
struct TurnProgress {
    delta_count: u64,
    is_completed: bool,
}

impl TurnProgress {
    fn record_delta(&mut self, text: &str) -> anyhow::Result<()> {
        self.delta_count += 1;
        ensure!(
            workload::parse_delta_number(text) == Some(self.delta_count),
            "expected delta {}, got {text:?}",
            self.delta_count
        );
        Ok(())
    }

    fn record_frame(&mut self, data: &str) -> anyhow::Result<()> {
        let frame: Frame = serde_json::from_str(data).with_context(|| format!("the frame {data:.300}"))?;
        self.is_completed = frame.status_update.is_some_and(|update| update.status.state == "TASK_STATE_COMPLETED");
        let parts = frame.artifact_update.into_iter().flat_map(|update| update.artifact.parts);
        parts.filter_map(|part| part.data?.payload.delta).try_for_each(|text| self.record_delta(text))
    }

    fn record_response(&mut self, response: StreamResponse) -> anyhow::Result<()> {
        match response {
            StreamResponse::StatusUpdate(update) => self.is_completed = update.status.state == TaskState::Completed,
            StreamResponse::ArtifactUpdate(update) => {
                for part in update.artifact.parts {
                    if let PartContent::Data(event) = part.content
                        && let Some(text) = event["payload"]["delta"].as_str()
                    {
                        self.record_delta(text)?;
                    }
                }
            }
            StreamResponse::Task(_) | StreamResponse::Message(_) => {}
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frame<'a> {
    #[serde(borrow)]
    artifact_update: Option<ArtifactUpdate<'a>>,
    status_update: Option<StatusUpdate<'a>>,
}

#[derive(Deserialize)]
struct StatusUpdate<'a> {
    #[serde(borrow)]
    status: Status<'a>,
}

#[derive(Deserialize)]
struct Status<'a> {
    state: &'a str,
}

#[derive(Deserialize)]
struct ArtifactUpdate<'a> {
    #[serde(borrow)]
    artifact: Artifact<'a>,
}

#[derive(Deserialize)]
struct Artifact<'a> {
    #[serde(borrow)]
    parts: Vec<EventPart<'a>>,
}

#[derive(Deserialize)]
struct EventPart<'a> {
    #[serde(borrow)]
    data: Option<Event<'a>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    payload: Payload<'a>,
}

#[derive(Deserialize)]
struct Payload<'a> {
    delta: Option<&'a str>,
}
