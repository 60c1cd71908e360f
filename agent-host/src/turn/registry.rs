//! Records every turn that this pod has received, so that none runs twice.

use crate::events::{Journal, MAX_IN_FLIGHT_BYTES};
use codec::a2a::{Error, TaskState};
use codec::{TaskId, TurnMessage};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const MAX_TURNS: usize = 2_000_000;
/// The total size of the journals of retired turns: those that were delivered, or had no reader.
const MAX_RETIRED_BYTES: usize = 32 << 20;
/// Journals above and below this size are evicted separately, so that a few large ones cannot evict many small ones.
const LARGE_JOURNAL_BYTES: usize = 1 << 20;

/// A hash of a message's content. As bytes it needs no padding in a [`TurnRecord`].
pub(super) type Fingerprint = [u8; 8];

/// The record of a turn, which is never evicted.
#[derive(Clone, Copy)]
pub(super) enum TurnRecord {
    /// Cancelled before its message was received.
    CancelledBeforeStart,
    Received(Fingerprint, TaskState),
}

/// A turn whose journal is still retained.
pub(super) struct RetainedTurn {
    pub journal: Arc<Journal>,
    /// `None` once the turn has ended.
    pub cancellation: Option<CancellationToken>,
}

/// Journals with their sizes, oldest first.
#[derive(Default)]
struct JournalQueue {
    journals: VecDeque<(TaskId, usize)>,
    bytes: usize,
}

impl JournalQueue {
    fn push(&mut self, task_id: TaskId, size_bytes: usize) {
        self.journals.push_back((task_id, size_bytes));
        self.bytes += size_bytes;
    }

    fn pop(&mut self) -> Option<TaskId> {
        let (task_id, size_bytes) = self.journals.pop_front()?;
        self.bytes -= size_bytes;
        Some(task_id)
    }
}

#[derive(Default)]
pub(super) struct TurnRegistry {
    /// A tree, because a hash table doubles, and needs three times the memory while it resizes.
    records: BTreeMap<TaskId, TurnRecord>,
    retained_turns: HashMap<TaskId, RetainedTurn>,
    /// Retired journals that are larger than `MAX_IN_FLIGHT_BYTES`.
    untrimmed_journals: JournalQueue,
    large_trimmed_journals: JournalQueue,
    small_trimmed_journals: JournalQueue,
    pub last_retired_at: Option<Instant>,
    hasher: RandomState,
}

impl TurnRegistry {
    /// Equal for messages with the same content, regardless of JSON formatting.
    pub(super) fn compute_fingerprint(&self, message: &TurnMessage) -> Fingerprint {
        let setup = message.setup.as_ref().and_then(|setup| serde_json::to_vec(&(setup, message.form)).ok());
        self.hasher.hash_one((&message.context_id, &message.prompt, setup)).to_le_bytes()
    }

    pub(super) fn get_record(&self, task_id: TaskId) -> Option<TurnRecord> {
        self.records.get(&task_id).copied()
    }

    pub(super) fn get_retained_turn(&self, task_id: TaskId) -> Option<&RetainedTurn> {
        self.retained_turns.get(&task_id)
    }

    pub(super) fn list_journals(&self) -> impl Iterator<Item = Arc<Journal>> {
        self.retained_turns.values().map(|turn| turn.journal.clone())
    }

    pub(super) fn check_capacity(&self) -> Result<(), Error> {
        if self.records.len() < MAX_TURNS {
            return Ok(());
        }
        let message = format!("this host has reached its limit of {MAX_TURNS} turns: continue on a new pod");
        Err(Error::custom(429, "TOO_MANY_TURNS", message))
    }

    pub(super) fn cancel_before_start(&mut self, task_id: TaskId) {
        self.records.insert(task_id, TurnRecord::CancelledBeforeStart);
    }

    pub(super) fn begin_turn(&mut self, task_id: TaskId, fingerprint: Fingerprint, turn: RetainedTurn) {
        self.records.insert(task_id, TurnRecord::Received(fingerprint, TaskState::Working));
        self.retained_turns.insert(task_id, turn);
    }

    pub(super) fn end_turn(&mut self, task_id: TaskId, terminal_state: TaskState) {
        if let Some(TurnRecord::Received(_, state)) = self.records.get_mut(&task_id) {
            *state = terminal_state;
        }
        if let Some(turn) = self.retained_turns.get_mut(&task_id) {
            turn.cancellation = None;
        }
    }

    /// Adds the journal of the ended `task_id` to the retired journals, within `MAX_RETIRED_BYTES`. The oldest are
    /// first trimmed to their last `MAX_IN_FLIGHT_BYTES`, which a reader may not have received, and then evicted.
    /// `task_id` is never evicted.
    pub(super) fn retire_turn(&mut self, task_id: TaskId) {
        let Some(size_bytes) = self.get_retained_turn(task_id).map(|turn| turn.journal.release_budget()) else {
            return;
        };
        while size_bytes
            + self.untrimmed_journals.bytes
            + self.large_trimmed_journals.bytes
            + self.small_trimmed_journals.bytes
            > MAX_RETIRED_BYTES
        {
            if let Some(oldest_task_id) = self.untrimmed_journals.pop() {
                let trimmed_bytes =
                    self.get_retained_turn(oldest_task_id).map_or(0, |turn| turn.journal.trim_to_in_flight_bytes());
                self.get_trimmed_queue(trimmed_bytes).push(oldest_task_id, trimmed_bytes);
                continue;
            }
            let larger_queue =
                std::cmp::max_by_key(&mut self.small_trimmed_journals, &mut self.large_trimmed_journals, |queue| {
                    queue.bytes
                });
            let Some(oldest_task_id) = larger_queue.pop() else { break };
            self.retained_turns.remove(&oldest_task_id);
        }
        let queue = if size_bytes > MAX_IN_FLIGHT_BYTES {
            &mut self.untrimmed_journals
        } else {
            self.get_trimmed_queue(size_bytes)
        };
        queue.push(task_id, size_bytes);
        self.last_retired_at = Some(Instant::now());
    }

    fn get_trimmed_queue(&mut self, size_bytes: usize) -> &mut JournalQueue {
        if size_bytes < LARGE_JOURNAL_BYTES {
            &mut self.small_trimmed_journals
        } else {
            &mut self.large_trimmed_journals
        }
    }
}
