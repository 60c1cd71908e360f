//! The conversations on this pod, by `contextId`. Each runs one turn at a time.

use codec::a2a::Error;
use lru::LruCache;
use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};

const MAX_RUNNING_TURNS: usize = 64;
/// Beyond either of these limits, the least recently used conversation is evicted.
const MAX_IDLE_CONTEXTS: usize = 256;
const MAX_IDLE_BYTES: usize = 128 << 20;

struct IdleContext<C> {
    conversation: C,
    size_bytes: usize,
}

pub(super) struct ContextStore<C> {
    busy_context_ids: HashSet<String>,
    command_turn_count: usize,
    idle_contexts: LruCache<String, IdleContext<C>>,
    idle_bytes: usize,
    /// Hashes of the evicted ids, so that a follow-up is rejected instead of being answered without its history.
    evicted_id_hashes: BTreeSet<u64>,
    hasher: RandomState,
}

impl<C> Default for ContextStore<C> {
    fn default() -> Self {
        let (busy_context_ids, command_turn_count, idle_bytes, evicted_id_hashes, hasher) = Default::default();
        Self {
            busy_context_ids,
            command_turn_count,
            idle_contexts: LruCache::unbounded(),
            idle_bytes,
            evicted_id_hashes,
            hasher,
        }
    }
}

impl<C> ContextStore<C> {
    /// Marks the context `id` as busy, and returns its conversation if it has one.
    ///
    /// If `requires_history` is set, a context whose conversation was evicted is an error.
    pub(super) fn acquire_context(&mut self, id: &str, requires_history: bool) -> Result<Option<C>, Error> {
        if self.busy_context_ids.contains(id) {
            let message = "a turn is running in this context: wait for it, cancel it, or use another contextId";
            return Err(Error::custom(409, "CONTEXT_BUSY", message));
        }
        self.check_capacity()?;
        let hash = self.hasher.hash_one(id);
        if requires_history && self.evicted_id_hashes.contains(&hash) {
            let message = "this host has evicted that conversation to free memory: send its history in the setup";
            return Err(Error::custom(410, "CONTEXT_FORGOTTEN", message));
        }
        self.evicted_id_hashes.remove(&hash);
        self.busy_context_ids.insert(id.into());
        let Some(IdleContext { conversation, size_bytes }) = self.idle_contexts.pop(id) else { return Ok(None) };
        self.idle_bytes -= size_bytes;
        Ok(Some(conversation))
    }

    /// Marks the context `id` as idle, and stores its `conversation`, which uses `size_bytes`, for the next turn.
    pub(super) fn release_context(&mut self, id: String, size_bytes: usize, conversation: C) {
        self.busy_context_ids.remove(&id);
        self.idle_contexts.put(id, IdleContext { conversation, size_bytes });
        self.idle_bytes += size_bytes;
        while (self.idle_contexts.len() > MAX_IDLE_CONTEXTS || self.idle_bytes > MAX_IDLE_BYTES)
            && let Some((evicted_id, evicted_context)) = self.idle_contexts.pop_lru()
        {
            self.evicted_id_hashes.insert(self.hasher.hash_one(&evicted_id));
            self.idle_bytes -= evicted_context.size_bytes;
        }
    }

    /// Counts a command turn, which uses no context, against the limit of running turns.
    pub(super) fn begin_command_turn(&mut self) -> Result<(), Error> {
        self.check_capacity()?;
        self.command_turn_count += 1;
        Ok(())
    }

    pub(super) fn end_command_turn(&mut self) {
        self.command_turn_count -= 1;
    }

    fn check_capacity(&self) -> Result<(), Error> {
        if self.busy_context_ids.len() + self.command_turn_count < MAX_RUNNING_TURNS {
            return Ok(());
        }
        Err(Error::custom(
            429,
            "TOO_MANY_CONTEXTS",
            format!("this host runs at most {MAX_RUNNING_TURNS} turns at once"),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_running_turns() {
        let mut contexts = ContextStore::<()>::default();
        (0..MAX_RUNNING_TURNS).for_each(|id| assert_eq!(contexts.acquire_context(&id.to_string(), true), Ok(None)));
        assert_eq!(contexts.acquire_context("0", true).unwrap_err().status, 409);
        assert_eq!(contexts.acquire_context("more", true).unwrap_err().status, 429);
    }

    #[test]
    fn command_turns_count_as_running_turns() {
        let mut contexts = ContextStore::<()>::default();
        (0..MAX_RUNNING_TURNS).for_each(|_| contexts.begin_command_turn().unwrap());
        assert_eq!(contexts.acquire_context("id", true).unwrap_err().status, 429);
        contexts.end_command_turn();
        assert_eq!(contexts.acquire_context("id", true), Ok(None));
    }

    #[test]
    fn an_evicted_conversation_is_rejected_instead_of_continued_empty() {
        let mut contexts = ContextStore::default();
        for id in (0..MAX_IDLE_CONTEXTS).chain([0, MAX_IDLE_CONTEXTS]) {
            contexts.acquire_context(&id.to_string(), true).unwrap();
            contexts.release_context(id.to_string(), 1, id);
        }
        assert_eq!(contexts.acquire_context("0", true), Ok(Some(0)));
        assert_eq!(contexts.acquire_context("1", true).unwrap_err().status, 410);
        assert_eq!(contexts.acquire_context("1", false), Ok(None));

        contexts.release_context("1".into(), MAX_IDLE_BYTES - 1, 1);
        assert_eq!(contexts.acquire_context(&(MAX_IDLE_CONTEXTS - 1).to_string(), true).unwrap_err().status, 410);
        assert_eq!(contexts.acquire_context(&MAX_IDLE_CONTEXTS.to_string(), true), Ok(Some(MAX_IDLE_CONTEXTS)));
    }
}
