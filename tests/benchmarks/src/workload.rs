//! The turn that every server streams. Its prompt is `DELTAS GAP_MS`.

use std::time::Duration;

use futures::{Stream, StreamExt, stream};

pub const EVENT_MEDIA_TYPE: &str = "application/x-agentweaver-run-event+json";
pub const DELTA_TYPE: &str = "agent.message.delta";

#[derive(Clone, Copy, clap::Args)]
pub struct Workload {
    /// The number of deltas in a turn
    #[arg(long)]
    pub deltas: u64,
    /// The delay before each delta
    #[arg(long, default_value_t = 0)]
    pub gap_ms: u64,
}

impl Workload {
    pub fn format_prompt(self) -> String {
        format!("{} {}", self.deltas, self.gap_ms)
    }

    pub fn from_prompt(prompt: &str) -> Option<Self> {
        let (deltas, gap_ms) = prompt.split_once(' ')?;
        Some(Self { deltas: deltas.parse().ok()?, gap_ms: gap_ms.parse().ok()? })
    }

    pub async fn wait_for_delta_delay(self) {
        if self.gap_ms > 0 {
            tokio::time::sleep(Duration::from_millis(self.gap_ms)).await;
        }
    }

    /// Yields the numbers `1..=deltas`, each after a delay of `gap_ms`.
    pub fn stream_delta_numbers(self) -> impl Stream<Item = u64> {
        stream::iter(1..=self.deltas).then(move |number| async move {
            self.wait_for_delta_delay().await;
            number
        })
    }
}

pub fn format_delta(number: u64) -> String {
    format!("word {number} ")
}

pub fn parse_delta_number(delta: &str) -> Option<u64> {
    delta.strip_prefix("word ")?.strip_suffix(' ')?.parse().ok()
}
