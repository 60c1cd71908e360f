//! A running turn, as a stream of events.

use super::approval_dispatcher::ApprovalDispatcher;
use super::connection::TurnConnection;
use super::instrumentation::TurnInstrumentation;
use super::request::TurnHandle;
use super::validator::{Outcome, SequenceValidator, ValidatedItem};
use crate::error::{Error, ErrorKind};
use crate::run::Run;
use codec::RunEvent;
use codec::frame::TurnStreamItem;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// A turn's events, each once and in order, read only as fast as they are pulled.
///
/// The stream ends without an `Err` item only if the turn succeeded. Otherwise its last item is the error, after
/// the `run.failed` event if the host sent one. [`Turn::finish`] returns the outcome, or that same error. Dropping a
/// turn leaves it running.
#[must_use = "a turn that nobody reads is cancelled after five minutes"]
pub struct Turn {
    run: Run,
    handle: TurnHandle,
    frames: BoxStream<'static, Result<Vec<TurnStreamItem>, Error>>,
    items: std::vec::IntoIter<TurnStreamItem>,
    validator: SequenceValidator,
    /// Events up to this sequence number are read again to rebuild the outcome, and are not yielded.
    last_stored_sequence: u64,
    approval_dispatcher: Option<ApprovalDispatcher>,
    instrumentation: Option<TurnInstrumentation>,
    result: Option<Result<Outcome, Error>>,
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Turn").field(&self.handle).finish()
    }
}

impl Turn {
    pub(super) fn new(
        run: Run,
        handle: TurnHandle,
        connection: TurnConnection,
        instrumentation: TurnInstrumentation,
        validator: SequenceValidator,
        last_stored_sequence: u64,
        approval_dispatcher: Option<ApprovalDispatcher>,
    ) -> Self {
        let frames = stream::unfold(Box::new(connection), |mut connection| async {
            Some((connection.read_frame().await, connection))
        })
        .boxed();
        Self {
            run,
            handle,
            frames,
            items: Vec::new().into_iter(),
            validator,
            last_stored_sequence,
            approval_dispatcher,
            instrumentation: Some(instrumentation),
            result: None,
        }
    }

    /// The handle with which another worker can resume this turn.
    pub fn handle(&self) -> &TurnHandle {
        &self.handle
    }

    /// The next event. It is safe to drop this future, as `select!` does.
    pub async fn next(&mut self) -> Option<Result<RunEvent, Error>> {
        StreamExt::next(self).await
    }

    /// Stops the turn. Its stream continues to a `run.failed` and an error, unless the turn had already ended.
    ///
    /// The future borrows nothing, so it can run while the events are read.
    pub fn cancel(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (run, message_id) = (self.run.clone(), self.handle.message_id.clone());
        async move { run.cancel(&message_id).await }
    }

    /// Skips any events that are left, and returns the result.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        loop {
            match self.result.take() {
                Some(result) => return result,
                None => drop(self.next().await),
            }
        }
    }

    /// Stores `result`, and returns the stream's last item: the error, or `None` on success.
    fn set_result(&mut self, result: Result<Outcome, Error>) -> Option<Result<RunEvent, Error>> {
        (self.frames, self.approval_dispatcher) = (stream::empty().boxed(), None);
        if let Some(instrumentation) = self.instrumentation.take() {
            instrumentation.record_result(&self.handle, &result);
        }
        let error = self.result.insert(result).as_ref().err()?.clone();
        if matches!(error.kind, ErrorKind::Misbehaved | ErrorKind::EventsLost) {
            // The turn may still be running, and would consume tokens with no reader.
            tokio::spawn(self.cancel());
        }
        Some(Err(error))
    }
}

impl Stream for Turn {
    type Item = Result<RunEvent, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let turn = self.get_mut();
        while turn.result.is_none() {
            let Some(item) = turn.items.next() else {
                match ready!(turn.frames.poll_next_unpin(context)) {
                    Some(Ok(items)) => turn.items = items.into_iter(),
                    Some(Err(error)) => return Poll::Ready(turn.set_result(Err(error))),
                    None => break,
                }
                continue;
            };
            match turn.validator.validate_item(item) {
                Ok(ValidatedItem::Event(event)) if event.sequence > turn.last_stored_sequence => {
                    TurnInstrumentation::record_event(&event.event);
                    if let Some(approval_dispatcher) = &mut turn.approval_dispatcher {
                        approval_dispatcher.handle_event(&event.event);
                    }
                    return Poll::Ready(Some(Ok(event)));
                }
                Ok(ValidatedItem::Event(_) | ValidatedItem::Skipped) => {}
                Ok(ValidatedItem::Succeeded(outcome)) => return Poll::Ready(turn.set_result(Ok(*outcome))),
                Err(error) => return Poll::Ready(turn.set_result(Err(error))),
            }
        }
        Poll::Ready(None)
    }
}
