//! The real host with a runtime that calls no model, so that `tests/bench` can measure A2A streaming in isolation.
//!
//! A turn's prompt is `DELTAS GAP_MS`.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use agent_host::{Conversation, Runtime, TurnInput, TurnOutput};
use async_trait::async_trait;
use codec::{Failure, HistoryEntry};

struct NumberedDeltaRuntime;

impl Runtime for NumberedDeltaRuntime {
    fn create_conversation(&self, _: Vec<HistoryEntry>) -> Box<dyn Conversation> {
        Box::new(Self)
    }
}

#[async_trait]
impl Conversation for NumberedDeltaRuntime {
    async fn run_turn(&mut self, turn: TurnInput) -> Result<TurnOutput, Failure> {
        let (deltas, gap_ms) = turn.prompt.split_once(' ').expect("the prompt is DELTAS GAP_MS");
        let delta_delay = Duration::from_millis(gap_ms.parse().unwrap());
        for number in 1..=deltas.parse::<u64>().unwrap() {
            if !delta_delay.is_zero() {
                tokio::time::sleep(delta_delay).await;
            }
            turn.events.emit_delta(&format!("word {number} ")).await;
        }
        Ok(TurnOutput { answer: "Done.".into(), usage: Default::default() })
    }
}

fn main() -> ExitCode {
    agent_host::main_with_runtime(std::env::args_os(), Arc::new(NumberedDeltaRuntime)).into()
}
