//! The journal's bounds, measured by the host's memory use. `tests/e2e soak` runs them at full size.

use crate::raw_client::{assert_rejected, build_message, post_turn, resume_turn};
use futures::{StreamExt, stream};
use std::time::Duration;
use testkit::model::{Reply, ScriptedModel};
use testkit::{TestHost, wait_until};
use worker_proxy::{ErrorKind, Event, RemoteAgentProxy, TurnRequest, WorkflowAgent};

const MEGABYTE: usize = 1_000_000;
const DELTA_BYTES: usize = 2000;
const CONNECTION_FAILED_MESSAGE: &str = "a connection failed";

fn build_numbered_delta(index: usize) -> String {
    format!("{index:010}{}", "x".repeat(DELTA_BYTES - 10))
}

/// If `stall_duration` is zero, the reader stalls until the host drops the reader.
async fn assert_stalled_reader_loses_nothing(text_bytes: usize, stall_duration: Duration, flags: &[&str]) -> TestHost {
    let model = ScriptedModel::start([Reply::from_generator(text_bytes / DELTA_BYTES, build_numbered_delta)]).await;
    let (host, run) = TestHost::start_configured(&model, flags).await;
    let (agent, request) = (RemoteAgentProxy::new(&run), TurnRequest::new("go"));
    let mut turn = agent.turn(request.clone()).await.unwrap();
    match stall_duration {
        Duration::ZERO => {
            wait_until("the host drops the reader", async || host.read_log().contains(CONNECTION_FAILED_MESSAGE)).await
        }
        stall_duration => tokio::time::sleep(stall_duration).await,
    }
    let mut delta_count = 0;
    while let Some(event) = turn.next().await {
        if let Event::MessageDelta(chunk) = event.unwrap().event {
            assert!(chunk.delta == build_numbered_delta(delta_count), "delta {delta_count} is wrong");
            delta_count += 1;
        }
    }
    turn.finish().await.unwrap();
    assert_eq!(delta_count, text_bytes / DELTA_BYTES);
    let (peak_bytes, code_bytes) = (host.read_memory_bytes("VmHWM"), host.read_memory_bytes("RssFile"));
    println!(
        "{} MB of text, stalled {stall_duration:?}: peak RSS {} MB, of which program text {} MB",
        text_bytes / MEGABYTE,
        peak_bytes / MEGABYTE,
        code_bytes / MEGABYTE
    );
    // An unoptimized program's own code takes several times the memory, and is unrelated to the journal.
    assert!(peak_bytes - if cfg!(debug_assertions) { code_bytes } else { 0 } < 64 * MEGABYTE);

    // The start of the journal was evicted. Reading it fails: no event is skipped and the turn does not rerun.
    assert_eq!(agent.resume(&agent.handle(&request), 0).await.unwrap_err().code, "journal_gone");
    assert_eq!(agent.turn(request).await.unwrap_err().kind, ErrorKind::EventsLost);
    assert_eq!(model.request_count(), 1);
    host
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reader_that_stalls_until_it_is_dropped_resumes_and_loses_nothing() {
    let flags = ["--stall-seconds", "1", "--log", "net=debug"];
    let host = assert_stalled_reader_loses_nothing(40 * MEGABYTE, Duration::ZERO, &flags).await;
    assert!(host.read_log().contains(CONNECTION_FAILED_MESSAGE));
}

/// Each journal exceeds the pod's budget while its reader's socket buffer is full. The host then drops the reader.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "run by tests/e2e soak"]
async fn soak_stalled_readers_of_a_pod_over_its_budget_lose_nothing() {
    const TURN_COUNT: usize = 8;
    let model =
        ScriptedModel::start_with_script(|_| Reply::from_generator(30 * MEGABYTE / DELTA_BYTES, build_numbered_delta))
            .await;
    let (host, run) = TestHost::start_configured(&model, &["--stall-seconds", "20", "--log", "net=debug"]).await;
    let start_turn =
        async |index: usize| RemoteAgentProxy::new(&run).with_context(index.to_string()).turn("go").await.unwrap();
    let turns = futures::future::join_all((0..TURN_COUNT).map(start_turn)).await;
    wait_until("the readers are dropped", async || {
        host.read_log().matches(CONNECTION_FAILED_MESSAGE).count() >= TURN_COUNT
    })
    .await;
    assert!(host.read_memory_bytes("RssAnon") > 128 * MEGABYTE, "the journals did not reach the budget");
    for turn in turns {
        turn.finish().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "run by tests/e2e soak"]
async fn soak_large_turns_do_not_evict_a_small_one_that_was_sent_but_not_received() {
    let build_large_reply = || Reply::from_generator(17 * MEGABYTE / DELTA_BYTES, build_numbered_delta);
    let model = ScriptedModel::start([
        Reply::from_text("small"),
        build_large_reply(),
        build_large_reply(),
        build_large_reply(),
    ])
    .await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let (agent, small_request) = (RemoteAgentProxy::new(&run), TurnRequest::new("small"));
    for request in [small_request.clone(), "a".into(), "b".into(), "c".into()] {
        agent.turn(request).await.unwrap().finish().await.unwrap();
    }
    assert_eq!(agent.turn(small_request).await.unwrap().finish().await.unwrap().answer, "small");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "run by tests/e2e soak"]
async fn soak_a_reader_stalled_on_200_mb_loses_nothing() {
    let stall_seconds = if std::env::var_os("CI").is_some() { 10 } else { 30 };
    // An idle timeout below the stall duration shows that waiting for a reader does not count as idle.
    assert_stalled_reader_loses_nothing(200 * MEGABYTE, Duration::from_secs(stall_seconds), &["--idle-seconds", "8"])
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "run by tests/e2e soak"]
async fn soak_once_the_journals_are_full_a_turn_costs_about_100_bytes_at_most() {
    // The journals are full after about 14,000 turns, and their queues and the heap stabilize after as many again.
    const TURN_COUNT: usize = 40_000;
    let model = ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await;
    let (host, run) = TestHost::start_configured(&model, &[]).await;
    post_turn(&host, &build_message("first", "go")).send().await.unwrap().bytes().await.unwrap();
    let measure_memory_after = async |round: usize| {
        // A context for each turn is the worst case, since evicted contexts leave a record too.
        let run_turn = async |turn| {
            let agent = RemoteAgentProxy::new(&run).with_context(format!("{round}-{turn}"));
            agent.turn("go").await.unwrap().finish().await.unwrap();
            model.take_requests();
        };
        stream::iter(0..TURN_COUNT).for_each_concurrent(8, run_turn).await;
        host.read_memory_bytes("RssAnon")
    };
    let (bytes_when_full, bytes_after_second_round) = (measure_memory_after(1).await, measure_memory_after(2).await);
    let bytes_per_turn = bytes_after_second_round.saturating_sub(bytes_when_full) / TURN_COUNT;
    println!("{} MB once the journals are full, then {bytes_per_turn} bytes a turn", bytes_when_full / MEGABYTE);
    // The records take about 55 bytes. The rest is the heap's fragmentation, which varies from run to run.
    assert!(bytes_per_turn <= 125);

    assert_rejected(post_turn(&host, &build_message("first", "go")), 410, "JOURNAL_GONE").await;
    assert_rejected(resume_turn(&host, "first", 2), 410, "JOURNAL_GONE").await;
    assert_rejected(post_turn(&host, &build_message("first", "other")), 409, "MESSAGE_ID_REUSED").await;
    assert_eq!(model.request_count(), 1 + 2 * TURN_COUNT);
}
