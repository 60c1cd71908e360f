//! Appends to run logs, fenced by `runs.epoch`. Queued batches of all runs share one transaction (group commit).

use std::sync::Arc;

use sqlx::{AnyConnection, AnyPool};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::command::ReplyOutcome;
use super::entry::{RunEntry, RunProgress, SequencedEntry};
use super::error::{Result, StoreError};
use super::id::RunUuid;
use super::rows::{get_unix_millis, insert_entries};
use super::run_counts::{RunCountKey, adjust_run_counts};
use super::signals::{ChangeNotifier, Topic};
use super::state::RunStatus;

const MAX_WRITER_TASKS: u32 = 4;
const MAX_BATCHES_PER_COMMIT: usize = 256;

/// New entries for a run, with the other changes that belong in the same transaction.
pub struct LogBatch {
    /// The run to whose log the entries are appended.
    pub run: RunUuid,
    /// The writer's epoch. The batch is rejected if `runs.epoch` differs.
    pub epoch: i64,
    /// The sequence number of the last stored entry. The batch is rejected if `runs.last_seq` differs.
    pub after_seq: i64,
    /// The entries, numbered from `after_seq + 1`.
    pub entries: Arc<[SequencedEntry]>,
    /// The run's counters after these entries.
    pub progress: RunProgress,
    /// The request id and the outcome of each reply that has been delivered since the previous batch.
    pub reply_outcomes: Vec<(String, ReplyOutcome)>,
}

impl LogBatch {
    pub(super) fn find_last_status(&self) -> Option<&RunStatus> {
        self.entries.iter().rev().find_map(|sequenced| match &sequenced.entry {
            RunEntry::Status(status) => Some(status),
            _ => None,
        })
    }
}

type QueuedBatch = (LogBatch, oneshot::Sender<Result<()>>);

/// The tasks that commit batches. They are aborted when this struct is dropped.
pub(super) struct BatchWriter {
    queue: mpsc::UnboundedSender<QueuedBatch>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl BatchWriter {
    pub(super) fn start(pool: &AnyPool, notifier: &Arc<ChangeNotifier>) -> Self {
        let (queue, receiver) = mpsc::unbounded_channel();
        let receiver = Arc::new(Mutex::new(receiver));
        let tasks = (0..pool.options().get_max_connections().min(MAX_WRITER_TASKS))
            .map(|_| tokio::spawn(write_queued_batches(pool.clone(), notifier.clone(), receiver.clone())));
        Self { queue, _tasks: tasks.map(AbortOnDropHandle::new).collect() }
    }

    pub(super) async fn append_batch(&self, batch: LogBatch) -> Result<()> {
        let (sender, result_receiver) = oneshot::channel();
        self.queue.send((batch, sender)).map_err(|_| StoreError::Closed)?;
        result_receiver.await.map_err(|_| StoreError::Closed)?
    }
}

async fn write_queued_batches(
    pool: AnyPool,
    notifier: Arc<ChangeNotifier>,
    queue: Arc<Mutex<mpsc::UnboundedReceiver<QueuedBatch>>>,
) {
    let mut group = Vec::new();
    while queue.lock().await.recv_many(&mut group, MAX_BATCHES_PER_COMMIT).await > 0 {
        let results =
            commit_group(&pool, &notifier, &group).await.unwrap_or_else(|error| vec![Err(error); group.len()]);
        for ((batch, sender), result) in group.drain(..).zip(results) {
            if result.is_ok() {
                notifier.notify_local(Topic::Log(batch.run), batch.entries);
            }
            // The send fails if the run's driver has dropped the receiver.
            let _ = sender.send(result);
        }
    }
}

/// The run count updates and webhook notifications that one group commit causes.
#[derive(Default)]
struct SideEffects {
    ended_runs: Vec<RunCountKey>,
    has_due_webhooks: bool,
}

async fn commit_group(pool: &AnyPool, notifier: &ChangeNotifier, group: &[QueuedBatch]) -> Result<Vec<Result<()>>> {
    let mut transaction = pool.begin().await?;
    let (mut results, mut effects) = (Vec::with_capacity(group.len()), SideEffects::default());
    for (batch, _) in group {
        if try_advance_last_seq(&mut transaction, batch).await? {
            write_batch(&mut transaction, batch, &mut effects).await?;
            notifier.notify_peers(&mut transaction, Topic::Log(batch.run)).await?;
            results.push(Ok(()));
        } else {
            results.push(Err(StoreError::Fenced));
        }
    }
    adjust_run_counts(&mut transaction, effects.ended_runs, 1).await?;
    transaction.commit().await?;
    if effects.has_due_webhooks {
        notifier.notify_local(Topic::Webhooks, Arc::default());
    }
    Ok(results)
}

/// Returns `false`, and changes nothing, if the run has ended or does not match `batch.epoch` and `batch.after_seq`.
async fn try_advance_last_seq(transaction: &mut AnyConnection, batch: &LogBatch) -> Result<bool> {
    let update_result = sqlx::query(
        "UPDATE runs SET last_seq = $4, progress = $5 \
         WHERE id = $1 AND epoch = $2 AND last_seq = $3 AND owner IS NOT NULL",
    )
    .bind(batch.run.to_string())
    .bind(batch.epoch)
    .bind(batch.after_seq)
    .bind(batch.entries.last().map_or(batch.after_seq, |sequenced| sequenced.seq))
    .bind(serde_json::to_string(&batch.progress)?)
    .execute(transaction)
    .await?;
    Ok(update_result.rows_affected() == 1)
}

async fn write_batch(transaction: &mut AnyConnection, batch: &LogBatch, effects: &mut SideEffects) -> Result<()> {
    let run = batch.run.to_string();
    insert_entries(transaction, batch.run, &batch.entries).await?;
    for (request_id, outcome) in &batch.reply_outcomes {
        // `TooLate` clears `approved_call`, so that the approval no longer authorizes the tool call.
        sqlx::query(
            "UPDATE commands SET outcome = $3, approved_call = CASE WHEN $4 THEN '' ELSE approved_call END \
             WHERE run_id = $1 AND request_id = $2",
        )
        .bind(&run)
        .bind(request_id)
        .bind(serde_json::to_string(outcome)?)
        .bind(*outcome == ReplyOutcome::TooLate)
        .execute(&mut *transaction)
        .await?;
    }
    let Some(status) = batch.find_last_status() else { return Ok(()) };
    let count_key: Vec<RunCountKey> = sqlx::query_as(
        "UPDATE runs SET state = $2, status = $3, updated_at = $4, owner = CASE WHEN $5 THEN NULL ELSE owner END \
         WHERE id = $1 RETURNING caller, agent, state",
    )
    .bind(&run)
    .bind(status.state.as_str())
    .bind(serde_json::to_string(status)?)
    .bind(status.at.as_millisecond())
    .bind(status.state.has_ended())
    .fetch_all(&mut *transaction)
    .await?;
    if status.state.has_ended() {
        effects.ended_runs.extend(count_key);
    }
    let webhook_update_result =
        sqlx::query("UPDATE webhooks SET owed_seq = $2, due_at = COALESCE(due_at, $3) WHERE run_id = $1")
            .bind(&run)
            .bind(status.seq)
            .bind(get_unix_millis())
            .execute(transaction)
            .await?;
    effects.has_due_webhooks |= webhook_update_result.rows_affected() > 0;
    Ok(())
}
