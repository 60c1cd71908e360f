//! Converts a run's log to an A2A stream: the task first, then its updates.

use std::sync::Arc;

use codec::a2a::StreamResponse;
use worker_proxy::engine::sql::{LogFollower, RunEntry, RunState, SequencedEntry, StoreError};

use super::view::{self, TaskDetail};
use crate::error::ApiError;
use crate::store::{RunRecord, Store};

pub(super) struct StreamFrame {
    /// The sequence number of the last log entry that the frame covers.
    pub id: i64,
    pub event: StreamResponse,
}

/// What a stream does if its task already requires input when it opens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnInputRequired {
    /// Sends the task and closes, for `SendStreamingMessage`.
    Close,
    /// Waits for further updates, for `SubscribeToTask`.
    KeepOpen,
}

pub(super) struct TaskStream {
    store: Arc<Store>,
    run: RunRecord,
    follower: LogFollower,
    includes_output: bool,
    first_frame: Option<StreamFrame>,
    /// The last state sent, if the stream may close on it.
    state: Option<RunState>,
}

impl TaskStream {
    /// With `last_event_id`, the first frame has the task as it was at that event, without artifacts.
    pub(super) async fn open(
        store: Arc<Store>,
        mut run: RunRecord,
        mut detail: TaskDetail,
        last_event_id: Option<&str>,
        on_input_required: OnInputRequired,
    ) -> Result<Self, ApiError> {
        let includes_output = detail.includes_artifacts;
        if let Some(id) = last_event_id {
            let build_unknown_id_error = || ApiError::invalid("Last-Event-ID is not the id of an event of this task");
            run.head.last_seq = id
                .trim()
                .parse()
                .ok()
                .filter(|seq| (0..=run.last_seq).contains(seq))
                .ok_or_else(build_unknown_id_error)?;
            // Entries 1 and 2 are the message and the first status, which the first frame covers.
            run.head.last_seq = run.last_seq.max(2);
            run.head.status = store.find_status_at(run.id, run.last_seq).await?.ok_or_else(build_unknown_id_error)?;
            detail.includes_artifacts = false;
        }
        let first_frame =
            StreamFrame { id: run.last_seq, event: StreamResponse::Task(view::read_task(&store, &run, detail).await?) };
        let state =
            Some(run.status.state).filter(|state| state.has_ended() || on_input_required == OnInputRequired::Close);
        Ok(Self {
            follower: LogFollower::new(&store, run.id, run.last_seq),
            store,
            run,
            includes_output,
            first_frame: Some(first_frame),
            state,
        })
    }

    /// Returns the next frames, an empty list if no entry arrived in time, or `None` at the end of the stream.
    pub(super) async fn read_frames(&mut self) -> Result<Option<Vec<StreamFrame>>, StoreError> {
        if let Some(first_frame) = self.first_frame.take() {
            return Ok(Some(vec![first_frame]));
        }
        // During a replay, an input request that was already resolved does not close the stream.
        let is_waiting = self.state == Some(RunState::WaitingForApproval) && self.follower.is_caught_up();
        if is_waiting || self.state.is_some_and(RunState::has_ended) {
            return Ok(None);
        }
        let mut frames = Vec::new();
        for SequencedEntry { seq, entry } in self.follower.read_entries(&self.store).await?.iter() {
            frames.extend(self.convert_entry(*seq, entry).await?.map(|event| StreamFrame { id: *seq, event }));
        }
        Ok(Some(frames))
    }

    async fn convert_entry(&mut self, seq: i64, entry: &RunEntry) -> Result<Option<StreamResponse>, StoreError> {
        let (artifact, append, last_chunk) = match entry {
            RunEntry::Status(status) => {
                self.state = Some(status.state);
                return Ok(Some(view::build_status_update(&self.run, status)));
            }
            RunEntry::Message(_) | RunEntry::Internal(_) => return Ok(None),
            _ if !self.includes_output => return Ok(None),
            RunEntry::Text { deltas, first, last } => (view::build_answer_artifact(deltas.concat()), !first, *last),
            // A2A has no retraction, so the whole artifact is replaced.
            RunEntry::Retract(_) => {
                (view::build_answer_artifact(self.store.read_output(self.run.id, seq).await?.text), false, false)
            }
            RunEntry::Artifact(artifact) => ((**artifact).clone(), false, true),
        };
        Ok(Some(view::build_artifact_update(&self.run, artifact, append, last_chunk)))
    }
}
