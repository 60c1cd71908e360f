//! Converts the driver's updates into batches of log entries, and enforces the transition table and the size limits.

use std::collections::HashMap;

use codec::a2a::Message;
use codec::{ErrorCode, Event, Failure, RunEvent};

use super::append::LogBatch;
use super::command::{CommandAction, ReplyOutcome};
use super::entry::{RunEntry, RunProgress, SequencedEntry};
use super::id::RunUuid;
use super::input_request::{InputRequest, InputRequestKind, is_valid_id};
use super::rows::RunHead;
use super::state::{RunState, RunStatus};
use crate::engine::store::{RunCommand, RunUpdate};
use crate::error::Error;

/// At this size, no further event is read until the batch has been taken.
const MAX_BATCH_BYTES: usize = 256 << 10;
/// The size limit of a run's log, because a compromised host could send events indefinitely.
const MAX_RUN_BYTES: usize = 256 << 20;
/// The size limit of an A2A task, which is loaded and sent in one response.
const MAX_TASK_BYTES: usize = 16 << 20;
/// The minimum that a retraction counts towards `MAX_TASK_BYTES`. It makes readers receive the whole answer again.
const MIN_RETRACTION_BYTES: usize = 64 << 10;
const MAX_OPEN_REQUESTS: usize = 64;
/// Open requests are part of the run's status, which every listing reads.
const MAX_OPEN_REQUEST_BYTES: usize = 2 << 20;
/// Added to the size of each event, so that empty events count too.
const EVENT_OVERHEAD_BYTES: usize = 8;
const MESSAGE_SEPARATOR: &str = "\n\n";

pub(super) struct RunRecorder {
    pub(super) status: RunStatus,
    run: RunUuid,
    epoch: i64,
    progress: RunProgress,
    /// The sequence number of the last entry of the previous batch, and `progress.bytes` at that entry.
    batched_seq: i64,
    batched_bytes: usize,
    entries: Vec<SequencedEntry>,
    reply_outcomes: Vec<(String, ReplyOutcome)>,
    /// The message of each listed reply, by request id. `None` once its outcome is recorded, though perhaps not stored.
    reply_messages: HashMap<String, Option<Box<Message>>>,
}

impl RunRecorder {
    pub(super) fn new(head: &RunHead) -> Self {
        Self {
            status: head.status.clone(),
            run: head.id,
            epoch: head.epoch,
            progress: head.progress,
            batched_seq: head.last_seq,
            batched_bytes: head.progress.bytes,
            entries: Vec::new(),
            reply_outcomes: Vec::new(),
            reply_messages: HashMap::new(),
        }
    }

    pub(super) fn is_batch_full(&self) -> bool {
        self.progress.bytes - self.batched_bytes >= MAX_BATCH_BYTES
    }

    /// Returns what was recorded since the previous call, if anything.
    pub(super) fn take_batch(&mut self) -> Option<LogBatch> {
        self.batched_bytes = self.progress.bytes;
        if self.entries.is_empty() && self.reply_outcomes.is_empty() {
            return None;
        }
        let last_seq = self.get_next_seq() - 1;
        Some(LogBatch {
            run: self.run,
            epoch: self.epoch,
            after_seq: std::mem::replace(&mut self.batched_seq, last_seq),
            entries: std::mem::take(&mut self.entries).into(),
            progress: self.progress,
            reply_outcomes: std::mem::take(&mut self.reply_outcomes),
        })
    }

    /// Returns the driver's form of a stored open command, or `None` if its outcome has been recorded.
    pub(super) fn track_command(&mut self, action: CommandAction) -> Option<RunCommand> {
        let CommandAction::Reply { request, reply, message } = action else { return Some(RunCommand::Cancel) };
        let is_open = self.reply_messages.entry(request.id.clone()).or_insert(Some(message)).is_some();
        is_open.then_some(RunCommand::Reply { request_id: request.id, reply })
    }

    /// Fails once the run is in a terminal state, with the reason.
    pub(super) fn record_update(&mut self, update: RunUpdate<'_>) -> Result<(), Error> {
        match update {
            _ if self.status.state.has_ended() => {}
            RunUpdate::TurnStarting if self.status.state != RunState::Accepted => {}
            RunUpdate::TurnStarting => self.set_state(RunState::Running, Vec::new(), None),
            RunUpdate::Event(event) => self.record_event(event),
            RunUpdate::Artifact(artifact) => self.push_task_entry(RunEntry::Artifact(artifact)),
            RunUpdate::ReplyApplied(request_id) => self.record_reply(request_id, ReplyOutcome::Applied),
            RunUpdate::ReplyTooLate(request_id) => self.record_reply(request_id, ReplyOutcome::TooLate),
            RunUpdate::Cancelled => self.set_state(RunState::Cancelled, Vec::new(), None),
            RunUpdate::Ended(Ok(outcome)) => self.complete_run(&outcome.answer),
            RunUpdate::Ended(Err(error)) => self.fail_run(error.clone().into()),
        }
        match &self.status.failure {
            Some(failure) => Err(failure.clone().into()),
            None if self.status.state.has_ended() => Err(Error::permanent(ErrorCode::RunEnded, "the run has ended")),
            None => Ok(()),
        }
    }

    /// Only text and requests are visible to callers. Every other event is internal, new kinds included.
    fn record_event(&mut self, event: RunEvent) {
        self.progress.cursor = self.progress.cursor.max(event.sequence);
        self.progress.bytes += EVENT_OVERHEAD_BYTES;
        match event.event {
            Event::MessageDelta(text) => self.append_text(text.delta),
            Event::ApprovalRequired(request) => self.open_request(request.into()),
            Event::QuestionAsked(question) => self.open_request(question.into()),
            _ => self.record_internal_event(&event),
        }
        if self.progress.bytes > MAX_RUN_BYTES {
            let message = format!("the run's events passed {} MiB", MAX_RUN_BYTES >> 20);
            self.fail_run(Failure::permanent(ErrorCode::RunTooLarge, message));
        }
    }

    fn record_internal_event(&mut self, event: &RunEvent) {
        let json = serde_json::value::to_raw_value(event).unwrap_or_default();
        self.progress.bytes += json.get().len();
        match self.entries.last_mut() {
            Some(SequencedEntry { entry: RunEntry::Internal(events), .. }) => events.push(json),
            _ => self.push_entry(RunEntry::Internal(vec![json])),
        }
        match &event.event {
            // Text after a tool call is a new message.
            Event::ToolCall(_) => self.progress.earlier_messages_end = self.progress.answer_end,
            Event::ModelRetry(retry) if retry.discarded_bytes > 0 => {
                self.retract_text(retry.discarded_bytes.try_into().unwrap_or(usize::MAX));
            }
            Event::ApprovalResolved(resolved) => self.close_request(&resolved.request_id),
            Event::QuestionAnswered(answered) => self.close_request(&answered.request_id),
            _ => {}
        }
    }

    fn record_reply(&mut self, request_id: &str, outcome: ReplyOutcome) {
        self.reply_outcomes.push((request_id.to_owned(), outcome));
        let message = self.reply_messages.insert(request_id.to_owned(), None).flatten();
        // The model never saw a late reply, so it is not part of the history.
        if let Some(message) = message.filter(|_| outcome == ReplyOutcome::Applied) {
            self.push_task_entry(RunEntry::Message(message));
        }
        self.close_request(request_id);
    }

    fn fail_run(&mut self, failure: Failure) {
        self.set_state(RunState::Failed, Vec::new(), Some(failure));
    }

    /// `answer` is used only if the turn streamed no text.
    fn complete_run(&mut self, answer: &str) {
        if !self.progress.has_text {
            self.append_text(answer.to_owned());
        }
        match self.entries.last_mut() {
            Some(SequencedEntry { entry: RunEntry::Text { last, .. }, .. }) => *last = true,
            _ if self.progress.has_text => {
                self.push_entry(RunEntry::Text { deltas: Vec::new(), first: false, last: true });
            }
            _ => {}
        }
        // The end of the turn closes any request that is still open.
        self.set_state(RunState::Running, Vec::new(), None);
        self.set_state(RunState::Completed, Vec::new(), None);
    }

    fn append_text(&mut self, mut delta: String) {
        if delta.is_empty() || !self.reserve_task_bytes(delta.len()) {
            return;
        }
        if self.progress.answer_end > 0 && self.progress.answer_end == self.progress.earlier_messages_end {
            delta.insert_str(0, MESSAGE_SEPARATOR);
        }
        self.progress.answer_end += delta.len();
        let first = !std::mem::replace(&mut self.progress.has_text, true);
        match self.entries.last_mut() {
            Some(SequencedEntry { entry: RunEntry::Text { deltas, .. }, .. }) => deltas.push(delta),
            _ => self.push_entry(RunEntry::Text { deltas: vec![delta], first, last: false }),
        }
    }

    /// The host's `byte_count` excludes the separator before a message, which is removed with the whole message.
    fn retract_text(&mut self, byte_count: usize) {
        let RunProgress { answer_end, earlier_messages_end, .. } = self.progress;
        let mut new_end = answer_end.saturating_sub(byte_count);
        if earlier_messages_end > 0 && new_end <= earlier_messages_end + MESSAGE_SEPARATOR.len() {
            new_end = earlier_messages_end;
        }
        if self.reserve_task_bytes(new_end.max(MIN_RETRACTION_BYTES)) {
            self.progress.answer_end = new_end;
            self.push_entry(RunEntry::Retract(answer_end - new_end));
        }
    }

    fn open_request(&mut self, request: InputRequest) {
        let mut open_requests = self.status.waiting_for.clone();
        if open_requests.iter().any(|open_request| open_request.id == request.id) {
            return;
        }
        let has_valid_id = is_valid_id(&request.id);
        match request.kind {
            InputRequestKind::Approval { .. } => self.progress.approvals_asked += 1,
            InputRequestKind::Question { .. } => self.progress.questions_asked += 1,
        }
        open_requests.push(request);
        let byte_count: usize = open_requests.iter().map(InputRequest::count_bytes).sum();
        if has_valid_id && open_requests.len() <= MAX_OPEN_REQUESTS && byte_count <= MAX_OPEN_REQUEST_BYTES {
            self.set_state(RunState::WaitingForApproval, open_requests, None);
        } else {
            let message = "the turn's open requests are too many or too large, or one has a bad id";
            self.fail_run(Failure::permanent(ErrorCode::InvalidRequest, message));
        }
    }

    fn close_request(&mut self, request_id: &str) {
        let mut open_requests = self.status.waiting_for.clone();
        open_requests.retain(|request| request.id != request_id);
        if open_requests.len() < self.status.waiting_for.len() {
            let state = if open_requests.is_empty() { RunState::Running } else { RunState::WaitingForApproval };
            self.set_state(state, open_requests, None);
        }
    }

    /// The only function that changes a run's state. It ignores a transition that the table does not allow.
    fn set_state(&mut self, state: RunState, waiting_for: Vec<InputRequest>, failure: Option<Failure>) {
        if self.status.state.can_transition_to(state) {
            self.progress.bytes += waiting_for.iter().map(InputRequest::count_bytes).sum::<usize>();
            self.status = RunStatus { waiting_for, failure, ..RunStatus::new(state, self.get_next_seq()) };
            self.push_entry(RunEntry::Status(self.status.clone()));
        }
    }

    /// Fails the run, and returns `false`, if `byte_count` more would exceed [`MAX_TASK_BYTES`].
    fn reserve_task_bytes(&mut self, byte_count: usize) -> bool {
        let is_within_limit = self.progress.task_bytes + byte_count <= MAX_TASK_BYTES;
        if is_within_limit {
            self.progress.task_bytes += byte_count;
            self.progress.bytes += byte_count;
        } else {
            let message = format!("the task's answer and replies passed {} MiB", MAX_TASK_BYTES >> 20);
            self.fail_run(Failure::permanent(ErrorCode::TaskTooLarge, message));
        }
        is_within_limit
    }

    fn push_task_entry(&mut self, entry: RunEntry) {
        if self.reserve_task_bytes(serde_json::to_vec(&entry).map_or(0, |json| json.len())) {
            self.push_entry(entry);
        }
    }

    fn push_entry(&mut self, entry: RunEntry) {
        self.entries.push(SequencedEntry { seq: self.get_next_seq(), entry });
    }

    fn get_next_seq(&self) -> i64 {
        self.entries.last().map_or(self.batched_seq, |last| last.seq) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retractions_are_bounded_in_number_and_in_resent_bytes() {
        for (answer_bytes, max_retractions) in [(1 << 10, 255), (1 << 20, 15)] {
            let (status, progress) = (RunStatus::new(RunState::Running, 0), RunProgress::default());
            let mut recorder =
                RunRecorder::new(&RunHead { id: RunUuid::generate(), status, progress, last_seq: 0, epoch: 1 });
            recorder.append_text("a".repeat(answer_bytes));
            (0..max_retractions).for_each(|_| recorder.retract_text(1));
            assert!(!recorder.status.state.has_ended());
            recorder.retract_text(1);
            assert_eq!(recorder.status.failure.unwrap().code, "task_too_large");
        }
    }
}
