//! Streams a reply into a response body, no faster than the client reads.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use tokio::sync::{mpsc, watch};

use super::encoder::Encoder;
use super::reply::{Reply, ReplyAction};
use super::request::ModelRequest;

const BATCH_BYTES: usize = 64 * 1024;

pub(super) fn stream_reply(reply: Reply, request: &ModelRequest, disconnect_count: watch::Sender<usize>) -> Response {
    let (chunk_sender, mut receiver) = mpsc::channel::<io::Result<Bytes>>(1);
    let body = Body::from_stream(futures::stream::poll_fn(move |context| receiver.poll_recv(context)));
    let status = StatusCode::from_u16(reply.status).expect("a valid status");
    let mut response = (status, [("content-type", "text/event-stream")], body).into_response();
    for (name, value) in &reply.headers {
        let name: HeaderName = name.parse().expect("a valid header name");
        response.headers_mut().insert(name, value.parse().expect("a valid header value"));
    }

    let encoder = Encoder::new(request.get_wire_format(), request.index);
    let mut output =
        BodyWriter { chunk_sender: chunk_sender.clone(), split_rng: reply.split_seed.map(fastrand::Rng::with_seed) };
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = chunk_sender.closed() => disconnect_count.send_modify(|count| *count += 1),
            () = write_reply(&reply, encoder, &mut output) => {}
        }
    });
    response
}

async fn write_reply(reply: &Reply, mut encoder: Encoder, output: &mut BodyWriter) {
    let is_framed = !reply.actions.iter().any(|action| matches!(action, ReplyAction::Raw(_)));
    if is_framed {
        encoder.write_start(reply.usage);
    }
    for action in &reply.actions {
        match action {
            ReplyAction::Deltas(count, delta) => {
                for index in 0..*count {
                    encoder.write_text(&delta(index));
                    output.flush_if_due(&mut encoder, reply.interval).await;
                }
            }
            ReplyAction::ToolCall { name, arguments } => encoder.write_tool_call(name, arguments),
            ReplyAction::Raw(bytes) => {
                encoder.buffer.extend_from_slice(bytes);
                output.flush_if_due(&mut encoder, reply.interval).await;
            }
            ReplyAction::Wait(gate) => {
                output.flush(&mut encoder).await;
                gate.wait_until_open().await;
            }
            ReplyAction::Disconnect => {
                output.flush(&mut encoder).await;
                // hyper discards what it has not yet written when a body fails, so give it time to write.
                tokio::time::sleep(Duration::from_millis(20)).await;
                return output.send(Err(io::Error::other("the script aborts the connection"))).await;
            }
        }
    }
    if is_framed {
        encoder.write_end(reply.usage, reply.is_truncated);
    }
    output.flush(&mut encoder).await;
}

struct BodyWriter {
    chunk_sender: mpsc::Sender<io::Result<Bytes>>,
    split_rng: Option<fastrand::Rng>,
}

impl BodyWriter {
    async fn flush_if_due(&mut self, encoder: &mut Encoder, interval: Option<Duration>) {
        if interval.is_some() || encoder.buffer.len() >= BATCH_BYTES {
            self.flush(encoder).await;
        }
        if let Some(interval) = interval {
            tokio::time::sleep(interval).await;
        }
    }

    async fn flush(&mut self, encoder: &mut Encoder) {
        let mut bytes = Bytes::from(std::mem::take(&mut encoder.buffer));
        while !bytes.is_empty() {
            let length = self.split_rng.as_mut().map_or(usize::MAX, |random| random.usize(1..=16));
            self.send(Ok(bytes.split_to(length.min(bytes.len())))).await;
        }
    }

    async fn send(&self, chunk: io::Result<Bytes>) {
        if self.chunk_sender.send(chunk).await.is_err() {
            // The client has disconnected; the caller's `closed` branch counts that.
            std::future::pending::<()>().await;
        }
    }
}
