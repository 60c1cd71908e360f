//! The helpers that Turnbridge's cross-process tests share: real host processes, a scripted model and a faulty network.

pub mod agents;
pub mod contract;
pub mod git;
pub mod host;
pub mod model;
pub mod observability;
pub mod relay;

/// Compiles the manual's Rust examples.
#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
#[doc = include_str!("../../docs/workspaces.md")]
#[doc = include_str!("../../docs/workflows.md")]
#[doc = include_str!("../../docs/tools.md")]
mod manual {}

#[cfg(doctest)]
#[doc = include_str!("../released-examples.md")]
mod released_examples {}

pub use host::TestHost;

use std::path::PathBuf;
use std::time::{Duration, Instant};
use worker_proxy::{Error, Event, Outcome, RunEvent, Turn};

/// The timeout of any wait in a test. It is long, to allow for a loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// The path of the program `name`: in `TURNBRIDGE_BIN`, or else in this test's build directory.
pub fn get_binary_path(name: &str) -> PathBuf {
    let get_build_directory = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let path = std::env::var_os("TURNBRIDGE_BIN").map_or_else(get_build_directory, PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --workspace` first", path.display());
    path
}

/// Polls until `condition` holds. Panics with `description` after [`TEST_TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Reads a turn's remaining events and its result.
pub async fn collect_turn(mut turn: Turn) -> (Vec<RunEvent>, Result<Outcome, Error>) {
    let mut events = Vec::new();
    while let Some(Ok(event)) = turn.next().await {
        events.push(event);
    }
    (events, turn.finish().await)
}

/// Reads a turn up to and including its next event of type `kind`.
pub async fn read_until(turn: &mut Turn, kind: &str) -> RunEvent {
    loop {
        let event = tokio::time::timeout(TEST_TIMEOUT, turn.next())
            .await
            .unwrap_or_else(|_| panic!("timed out waiting for {kind}"));
        let event = event.unwrap_or_else(|| panic!("the turn ended without {kind}")).unwrap();
        if event.event.kind() == kind {
            return event;
        }
    }
}

/// Concatenates the text of the `agent.message.delta` events.
pub fn join_deltas(events: &[RunEvent]) -> String {
    let deltas = events.iter().filter_map(|event| match &event.event {
        Event::MessageDelta(chunk) => Some(chunk.delta.as_str()),
        _ => None,
    });
    deltas.collect()
}
