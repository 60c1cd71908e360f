//! Keeps the model from copying a redaction mark into a file.
//!
//! Tool results reach the model unredacted, so a mark in a file is that file's own text. The model sees a mark that
//! replaces a secret only when the worker sends redacted output back, such as a review or a restored history, or when
//! an MCP broker echoes its token. From then on a mark in a call is ambiguous, and the model has to confirm it.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use codec::TurnSetup;
use parking_lot::Mutex;
use serde_json::Value;

use crate::redact::{REDACTION_MARK, Redactor};

#[derive(Debug, thiserror::Error)]
#[error(
    "This call was not run, because it contains {REDACTION_MARK}. In the messages that you received, that mark can \
     replace a hidden value. Files and command output are never redacted: read the value there, and use it. If you \
     mean the mark as literal text, repeat this call unchanged."
)]
pub(super) struct UnconfirmedRedactionMarkError;

#[derive(Debug, Default)]
pub(super) struct RedactionMarkGuard {
    is_enabled: AtomicBool,
    is_mark_in_prompt: AtomicBool,
    /// The hashes of the arguments that have been rejected once.
    rejected_argument_hashes: Mutex<HashSet<u64>>,
}

impl RedactionMarkGuard {
    /// Records that the model has received a mark that may replace a secret.
    pub(super) fn enable_validation(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    /// Records the marks in a turn's input.
    ///
    /// A history is built from events, and a revision can quote the output of another host, so a mark in either enables
    /// the guard. A mark in a first prompt is usually the user's own text, and counts only once this host has redacted
    /// a secret, which shows that the run's content contains one.
    pub(super) fn inspect_input(&self, prompt: &str, setup: &TurnSetup) {
        let has_mark = |text: &str| text.contains(REDACTION_MARK);
        let is_in_prompt = has_mark(prompt) || setup.system_prompt_context.as_deref().is_some_and(has_mark);
        self.is_mark_in_prompt.fetch_or(is_in_prompt, Relaxed);
        let is_in_history = setup.history.iter().flat_map(serde_json::to_string).any(|entry| has_mark(&entry));
        if is_in_history || (setup.is_revision && has_mark(prompt)) {
            self.enable_validation();
        }
    }

    /// If the guard is enabled, rejects `arguments` that contain the mark, unless they repeat a rejected call.
    pub(super) fn validate_arguments(
        &self,
        arguments: &Value,
        redactor: &Redactor,
    ) -> Result<(), UnconfirmedRedactionMarkError> {
        let is_enabled =
            self.is_enabled.load(Relaxed) || (self.is_mark_in_prompt.load(Relaxed) && redactor.has_redacted());
        if !is_enabled || !arguments.to_string().contains(REDACTION_MARK) {
            return Ok(());
        }
        let mut rejected_argument_hashes = self.rejected_argument_hashes.lock();
        let hash = rejected_argument_hashes.hasher().hash_one(arguments);
        if rejected_argument_hashes.insert(hash) { Err(UnconfirmedRedactionMarkError) } else { Ok(()) }
    }
}
