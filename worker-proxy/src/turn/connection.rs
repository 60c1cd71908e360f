//! Reads a turn's frames exactly once and in order, across reconnections.

use super::limits::TurnLimits;
use crate::client::{HostRequestError, RetryState, with_timeout};
use crate::error::{Error, ErrorKind};
use crate::run::Run;
use bytes::Bytes;
use codec::frame::{self, TurnStreamItem};
use codec::sse::{SseMessage, SseReader};
use codec::{ErrorCode, Event, route};
use http::Method;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use std::time::Duration;
use tokio::time::Instant;

/// How long to wait for the end of a body after its last frame, so that the connection can be used again.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// A connection that delivers only keep-alives resets the retry state once it has been open for this long.
const STABLE_CONNECTION_AGE: Duration = Duration::from_secs(1);

/// The logical connection to one turn, which outlives its HTTP connections.
pub(super) struct TurnConnection {
    run: Run,
    message_id: String,
    limits: TurnLimits,
    /// The request body, kept until a response shows that the host has received it.
    unconfirmed_request: Option<Bytes>,
    /// The number of items received.
    cursor: u64,
    stream: Option<ResponseStream>,
    retry: RetryState,
    received_bytes: u64,
    started_at: Instant,
    /// The time spent waiting for the host since its last event other than a heartbeat. It excludes the caller's time.
    stall_duration: Duration,
    waiting_since: Instant,
}

/// The body of one HTTP response.
struct ResponseStream {
    body: Incoming,
    sse: SseReader,
    unread_bytes: Bytes,
    opened_at: Instant,
}

impl TurnConnection {
    /// With a `request`, starts the turn or replays it. Without one, resumes from `cursor` and never starts a turn.
    pub(super) async fn open(
        run: Run,
        message_id: String,
        request: Option<Bytes>,
        cursor: u64,
        limits: TurnLimits,
    ) -> Result<Self, Error> {
        let (retry, now) = (RetryState::new(limits.outage), Instant::now());
        let mut connection = Self {
            run,
            message_id,
            limits,
            unconfirmed_request: request,
            cursor,
            stream: None,
            retry,
            received_bytes: 0,
            started_at: now,
            stall_duration: Duration::ZERO,
            waiting_since: now,
        };
        connection.stream = Some(connection.connect(None).await?);
        Ok(connection)
    }

    /// Reads the items of the next frame, reconnecting as needed.
    pub(super) async fn read_frame(&mut self) -> Result<Vec<TurnStreamItem>, Error> {
        self.waiting_since = Instant::now();
        let mut last_error = None;
        loop {
            let mut stream = match self.stream.take() {
                Some(stream) => stream,
                None => self.connect(last_error).await?,
            };
            match self.read_message(&mut stream).await {
                Ok(message) => {
                    let items = self.decode_frame(&message)?;
                    match items.last() {
                        Some(TurnStreamItem::Status(state)) if state.is_terminal() => stream.drain().await,
                        _ => self.stream = Some(stream),
                    }
                    return Ok(items);
                }
                Err(error) => last_error = Some(error),
            }
        }
    }

    /// Connects. If `last_error` ended the previous connection, waits for the backoff delay first.
    async fn connect(&mut self, mut last_error: Option<HostRequestError>) -> Result<ResponseStream, Error> {
        let (run, is_reconnect) = (self.run.clone(), last_error.is_some());
        let attempts = async {
            loop {
                if let Some(error) = last_error {
                    self.retry.wait_before_retry(error).await?;
                    self.check_timeouts()?;
                    telemetry::metrics::RECONNECTS.add([], 1);
                }
                match with_timeout(self.retry.scale_timeout(self.limits.silence), self.send_request()).await {
                    Ok(body) => {
                        self.unconfirmed_request = None;
                        return Ok(ResponseStream {
                            body,
                            sse: SseReader::new(route::MAX_FRAME_BYTES),
                            unread_bytes: Bytes::new(),
                            opened_at: Instant::now(),
                        });
                    }
                    Err(error) => {
                        last_error = Some(if is_reconnect { error.reclassify_for_reconnect() } else { error })
                    }
                }
            }
        };
        // A lost claim ends only a reconnection, because a terminating pod may still finish the turn on an open stream.
        tokio::select! {
            biased;
            connect_result = attempts => connect_result,
            error = run.wait_until_lost() => Err(error),
        }
    }

    fn send_request(&self) -> impl Future<Output = Result<Incoming, HostRequestError>> + use<> {
        let (cursor, body) = match &self.unconfirmed_request {
            Some(request) => (None, request.clone()),
            None => {
                (Some(self.cursor), serde_json::json!({"message": {"messageId": self.message_id}}).to_string().into())
            }
        };
        let host = self.run.host().clone();
        async move { host.send_once(Method::POST, &format!("{}/message:stream", route::A2A), cursor, body).await }
    }

    async fn read_message(&mut self, stream: &mut ResponseStream) -> Result<SseMessage, HostRequestError> {
        loop {
            if let Some(message) =
                stream.sse.read_message(&mut stream.unread_bytes).map_err(Error::from_protocol_violation)?
            {
                return Ok(message);
            }
            stream.unread_bytes = with_timeout(self.limits.silence, stream.read_chunk()).await?;
            if stream.unread_bytes.ends_with(frame::KEEP_ALIVE_COMMENT)
                && stream.opened_at.elapsed() >= STABLE_CONNECTION_AGE
            {
                self.retry.reset();
            }
            self.received_bytes += stream.unread_bytes.len() as u64;
            if self.received_bytes > self.limits.total_bytes {
                let message = format!("the turn sent more than the limit of {} bytes", self.limits.total_bytes);
                return Err(Error::permanent(ErrorCode::TurnTooLarge, message).with_kind(ErrorKind::Misbehaved).into());
            }
            self.check_timeouts()?;
        }
    }

    fn decode_frame(&mut self, message: &SseMessage) -> Result<Vec<TurnStreamItem>, Error> {
        let items = frame::decode_items(&message.data).map_err(Error::from_protocol_violation)?;
        self.cursor += items.len() as u64;
        if message.last_event_id.as_deref().and_then(|id| id.parse().ok()) != Some(self.cursor) {
            return Err(Error::from_protocol_violation(format_args!(
                "the frame that ends at item {} has another id",
                self.cursor
            )));
        }
        if !items.is_empty() {
            self.retry.reset();
        }
        let is_heartbeat = |item: &TurnStreamItem| matches!(item, TurnStreamItem::Event(event) if matches!(event.event, Event::Heartbeat(_)));
        self.stall_duration = match items.iter().all(is_heartbeat) {
            true => self.stall_duration + self.waiting_since.elapsed(),
            false => Duration::ZERO,
        };
        Ok(items)
    }

    fn check_timeouts(&self) -> Result<(), Error> {
        let now = Instant::now();
        let (code, message) = if now - self.started_at > self.limits.total_time {
            (ErrorCode::A2aTurnTimeout, format!("the turn took longer than the limit of {:?}", self.limits.total_time))
        } else if let Some(limit) =
            self.limits.stall_time.filter(|limit| self.stall_duration + (now - self.waiting_since) > *limit)
        {
            (ErrorCode::A2aStreamIdleTimeout, format!("the turn made no progress for {limit:?}"))
        } else {
            return Ok(());
        };
        Err(Error::retryable(code, message).with_kind(ErrorKind::Misbehaved))
    }
}

impl ResponseStream {
    async fn read_chunk(&mut self) -> Result<Bytes, HostRequestError> {
        match self.body.frame().await {
            Some(Ok(frame)) => Ok(frame.into_data().unwrap_or_default()),
            Some(Err(error)) => Err(HostRequestError::from_transport(&error)),
            None => Err(HostRequestError::Interrupted("the stream ended before the turn did".into())),
        }
    }

    async fn drain(mut self) {
        let _ = with_timeout(DRAIN_TIMEOUT, self.read_chunk()).await;
    }
}
