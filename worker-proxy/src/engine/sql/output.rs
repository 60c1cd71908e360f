//! Folds a run's output entries into its results.

use codec::a2a::Artifact;
use futures::TryStreamExt;

use super::entry::{RunEntry, RunEntryKind};
use super::error::Result;
use super::id::RunUuid;
use super::store::SqlStore;

/// What a run has produced.
#[derive(Debug, Default)]
pub struct RunOutput {
    /// The answer.
    pub text: String,
    /// The artifacts other than the answer text.
    pub artifacts: Vec<Artifact>,
}

impl SqlStore {
    /// Returns the output of `run` as of the entry `last_seq`.
    pub async fn read_output(&self, run: RunUuid, last_seq: i64) -> Result<RunOutput> {
        let (mut output, mut entries) =
            (RunOutput::default(), self.stream_entries(run, RunEntryKind::Output, last_seq));
        while let Some(entry) = entries.try_next().await? {
            match entry {
                RunEntry::Text { deltas, .. } => output.text.extend(deltas),
                RunEntry::Retract(bytes) => {
                    output.text.truncate(output.text.floor_char_boundary(output.text.len().saturating_sub(bytes)));
                }
                RunEntry::Artifact(artifact) => output.artifacts.push(*artifact),
                RunEntry::Message(_) | RunEntry::Status(_) | RunEntry::Internal(_) => {}
            }
        }
        Ok(output)
    }
}
