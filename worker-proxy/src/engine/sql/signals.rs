//! Change notifications within a process and between replicas. They can be lost, so subscribers also poll.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, postgres::PgListener};
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::database::DatabaseLocation;
use super::entry::SequencedEntry;
use super::error::Result;
use super::id::RunUuid;

const POSTGRES_CHANNEL: &str = "turnbridge";
/// Bounds the delay when a peer's notification is lost with a connection.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// What a [`Subscription`] observes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    /// New entries in a run's log.
    Log(RunUuid),
    /// New commands for a run.
    Commands(RunUuid),
    /// A webhook delivery became due.
    Webhooks,
}

/// The entries of the notified change if this process wrote them, which saves subscribers a query.
type NewEntries = Arc<[SequencedEntry]>;

pub(super) struct ChangeNotifier {
    /// The sender id in this process's PostgreSQL notifications. `None` on SQLite, which has no peers.
    sender_id: Option<String>,
    topics: Mutex<HashMap<Topic, watch::Sender<NewEntries>>>,
}

impl ChangeNotifier {
    pub(super) fn new(sender_id: Option<String>) -> Self {
        Self { sender_id, topics: Mutex::default() }
    }

    pub(super) fn subscribe(self: &Arc<Self>, topic: Topic) -> Subscription {
        let receiver = self.topics.lock().entry(topic).or_default().subscribe();
        let guard = TopicGuard { notifier: self.clone(), topic };
        Subscription { receiver, next_poll_at: Instant::now() + POLL_INTERVAL, _guard: guard }
    }

    /// Notifies this process's subscribers of `topic`. Call it after the change is committed.
    pub(super) fn notify_local(&self, topic: Topic, entries: NewEntries) {
        if let Some(sender) = self.topics.lock().get(&topic) {
            sender.send_replace(entries);
        }
    }

    /// Notifies other replicas. Call it inside the change's `transaction`: PostgreSQL delivers it at the commit.
    pub(super) async fn notify_peers(&self, transaction: &mut AnyConnection, topic: Topic) -> Result<()> {
        if let Some(sender_id) = &self.sender_id {
            let payload = serde_json::to_string(&(sender_id, topic))?;
            let notify = sqlx::query("SELECT 1 FROM pg_notify($1, $2)").bind(POSTGRES_CHANNEL).bind(payload);
            notify.execute(transaction).await?;
        }
        Ok(())
    }

    /// Starts the task that passes the notifications of peers on to local subscribers.
    pub(super) async fn listen_to_peers(
        self: &Arc<Self>,
        location: &DatabaseLocation,
    ) -> Result<Option<AbortOnDropHandle<()>>> {
        let DatabaseLocation::Postgres(url) = location else { return Ok(None) };
        let mut listener = PgListener::connect(url.as_str()).await?;
        listener.listen(POSTGRES_CHANNEL).await?;
        let notifier = self.clone();
        Ok(Some(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                match listener.recv().await {
                    Ok(notification) => notifier.handle_notification(notification.payload()),
                    Err(error) => {
                        tracing::warn!(%error, "cannot receive notifications from other gateways");
                        tokio::time::sleep(POLL_INTERVAL).await;
                    }
                }
            }
        }))))
    }

    fn handle_notification(&self, payload: &str) {
        if let Ok((sender_id, topic)) = serde_json::from_str::<(&str, Topic)>(payload)
            && Some(sender_id) != self.sender_id.as_deref()
        {
            self.notify_local(topic, NewEntries::default());
        }
    }
}

/// Observes the changes of one [`Topic`] that are committed after its creation.
pub struct Subscription {
    // Declared before `_guard`, so that it is dropped before the guard counts the receivers.
    receiver: watch::Receiver<NewEntries>,
    /// The time of the next poll. It is stored so that cancelling [`Self::wait_for_change`] does not postpone it.
    next_poll_at: Instant,
    _guard: TopicGuard,
}

impl Subscription {
    /// Waits for a notification or the next poll. Returns the new entries if they are known, and otherwise none.
    pub async fn wait_for_change(&mut self) -> NewEntries {
        let is_notified = tokio::time::timeout_at(self.next_poll_at, self.receiver.changed()).await.is_ok();
        self.next_poll_at = Instant::now() + POLL_INTERVAL;
        if is_notified { self.receiver.borrow_and_update().clone() } else { NewEntries::default() }
    }
}

/// Removes `topic` from the map when its last subscription is dropped.
struct TopicGuard {
    notifier: Arc<ChangeNotifier>,
    topic: Topic,
}

impl Drop for TopicGuard {
    fn drop(&mut self) {
        let mut topics = self.notifier.topics.lock();
        if topics.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            topics.remove(&self.topic);
        }
    }
}
