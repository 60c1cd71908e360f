//! The minimal baseline server, a lower bound ("floor") for the CPU cost of streaming a turn.
//!
//! A producer task fills a bounded channel, and all ready events are serialized into one buffer.

use std::convert::Infallible;

use axum::http::{StatusCode, header};
use axum::{Json, Router, body::Body, response::IntoResponse, routing::post};
use futures::stream;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::workload::{self, DELTA_TYPE, EVENT_MEDIA_TYPE, Workload};

const EVENTS_PER_WRITE: usize = 128;
const FIXED_UUID: &str = "0198c0de-0000-7000-8000-000000000000";

#[derive(Deserialize)]
struct Request {
    message: Message,
}

#[derive(Deserialize)]
struct Message {
    parts: [TextPart; 1],
}

#[derive(Deserialize)]
struct TextPart {
    text: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Frame {
    Task { id: &'static str, context_id: &'static str, status: Status },
    ArtifactUpdate { task_id: &'static str, context_id: &'static str, artifact: Artifact },
    StatusUpdate { task_id: &'static str, context_id: &'static str, status: Status },
}

#[derive(Serialize)]
struct Status {
    state: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Artifact {
    artifact_id: &'static str,
    parts: [EventPart; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EventPart {
    media_type: &'static str,
    data: Event,
}

#[derive(Serialize)]
struct Event {
    sequence: u64,
    r#type: &'static str,
    payload: Payload,
}

#[derive(Serialize)]
struct Payload {
    delta: String,
}

pub fn build_router() -> Router {
    Router::new().route("/message:stream", post(stream_turn))
}

async fn stream_turn(Json(request): Json<Request>) -> Result<impl IntoResponse, StatusCode> {
    let workload = Workload::from_prompt(&request.message.parts[0].text).ok_or(StatusCode::BAD_REQUEST)?;
    let (sender, mut receiver) = mpsc::channel(2 * EVENTS_PER_WRITE);
    tokio::spawn(produce_frames(workload, sender));
    let mut frames = Vec::new();
    let body = stream::poll_fn(move |context| {
        receiver.poll_recv_many(context, &mut frames, EVENTS_PER_WRITE).map(|frame_count| {
            let mut buffer = Vec::with_capacity(frame_count * 384);
            for frame in frames.drain(..) {
                buffer.extend_from_slice(b"data: ");
                serde_json::to_writer(&mut buffer, &frame).expect("a frame is plain data");
                buffer.extend_from_slice(b"\n\n");
            }
            (frame_count > 0).then_some(Ok::<_, Infallible>(buffer))
        })
    });
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(body)))
}

async fn produce_frames(workload: Workload, frames: mpsc::Sender<Frame>) -> Result<(), mpsc::error::SendError<Frame>> {
    let (task_id, context_id) = (FIXED_UUID, FIXED_UUID);
    frames.send(Frame::Task { id: task_id, context_id, status: Status { state: "TASK_STATE_WORKING" } }).await?;
    for sequence in 1..=workload.deltas {
        workload.wait_for_delta_delay().await;
        let data = Event { sequence, r#type: DELTA_TYPE, payload: Payload { delta: workload::format_delta(sequence) } };
        let artifact = Artifact { artifact_id: "events", parts: [EventPart { media_type: EVENT_MEDIA_TYPE, data }] };
        frames.send(Frame::ArtifactUpdate { task_id, context_id, artifact }).await?;
    }
    frames.send(Frame::StatusUpdate { task_id, context_id, status: Status { state: "TASK_STATE_COMPLETED" } }).await
}
