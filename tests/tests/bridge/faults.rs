//! Turns through a network that fails at random byte offsets. `TURNBRIDGE_SEEDS=1,2,3` runs other seeds.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::time::Duration;
use testkit::model::{ModelRequest, Reply, ScriptedModel};
use testkit::relay::{Direction, Fault, FaultKind, Relay};
use testkit::{TestHost, collect_turn};
use worker_proxy::{ErrorKind, Event, RemoteAgentProxy, Run, TurnLimits};

const TURNS_PER_SEED: usize = 1000;
const FAULT_KINDS: [FaultKind; 3] = [FaultKind::Reset, FaultKind::Stall, FaultKind::HalfClose];
const DIRECTIONS: [Direction; 2] = [Direction::Request, Direction::Reply];

/// The prompt is a number, which selects the reply: some text, perhaps a tool call, and more text.
fn choose_reply(request: &ModelRequest) -> Reply {
    let turn_index: usize = request.get_last_user_text().parse().unwrap();
    let text = Reply::from_generator(1 + turn_index % 12, move |chunk| format!("{turn_index}.{chunk} é\n"));
    match request.get_tool_results().is_empty() && turn_index.is_multiple_of(3) {
        true => text.then(Reply::from_tool_call("read_file", json!({"path": "file"}))),
        false if turn_index.is_multiple_of(5) => text.with_interval(Duration::from_millis(2)),
        false => text,
    }
}

/// Runs `TURNS_PER_SEED` turns. Returns each turn's events and answer, without heartbeats, ids and timings.
async fn run_turns(run: &Run, context_prefix: &str, limits: TurnLimits) -> Vec<Value> {
    let run_turn = async |turn_index: usize| {
        let agent =
            RemoteAgentProxy::new(run).with_context(format!("{context_prefix}-{turn_index}")).with_limits(limits);
        let (events, outcome) = collect_turn(agent.turn(turn_index.to_string()).await.unwrap()).await;
        assert!(events.iter().zip(1..).all(|(event, sequence)| event.sequence == sequence));
        let comparable_events =
            events.into_iter().filter(|event| !event.event.is_heartbeat()).map(|event| match event.event {
                Event::ToolCall(call) => json!(["call", call.tool_name, call.arguments]),
                Event::ToolResult(result) => json!(["result", result.content]),
                Event::Usage(usage) => json!(["usage", usage.total_tokens]),
                other_event => json!([other_event.kind(), other_event]),
            });
        (turn_index, json!([comparable_events.collect::<Vec<_>>(), outcome.unwrap().answer]))
    };
    let mut results: Vec<_> = stream::iter(0..TURNS_PER_SEED).map(run_turn).buffer_unordered(48).collect().await;
    results.sort_by_key(|(turn_index, _)| *turn_index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn count_requests_per_turn(model: &ScriptedModel) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    model.take_requests().iter().for_each(|request| *counts.entry(request.get_last_user_text()).or_default() += 1);
    counts
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_turn_runs_once_and_arrives_complete_despite_resets_stalls_and_half_closes() {
    let model = ScriptedModel::start_with_script(choose_reply).await;
    // Stalled connections are never closed by the relay, so the host must free them itself.
    let (host, direct_run) = TestHost::start_configured(&model, &["--request-seconds", "1"]).await;
    std::fs::write(host.get_workspace_path().join("file"), "contents").unwrap();
    let expected_results = run_turns(&direct_run, "direct", TurnLimits::default()).await;
    let expected_request_counts = count_requests_per_turn(&model);
    assert_eq!(expected_request_counts.values().sum::<usize>(), TURNS_PER_SEED + TURNS_PER_SEED.div_ceil(3));

    for seed in std::env::var("TURNBRIDGE_SEEDS").unwrap_or("1".into()).split(',') {
        let mut rng = fastrand::Rng::with_seed(seed.parse().unwrap());
        let relay = Relay::start(&host.url, move || {
            let (kind, direction) = (rng.choice(FAULT_KINDS)?, rng.choice(DIRECTIONS)?);
            Some(Fault {
                kind,
                direction,
                offset: rng.u64(..if direction == Direction::Request { 1500 } else { 6000 }),
            })
        })
        .await;
        let limits = TurnLimits { silence: Duration::from_millis(400), ..TurnLimits::default() };
        let results = run_turns(&host.connect_run(relay.url.clone(), direct_run.id().clone()), seed, limits).await;
        for (turn, (result, expected_result)) in results.iter().zip(&expected_results).enumerate() {
            assert_eq!(result, expected_result, "seed {seed}, turn {turn}");
        }
        assert_eq!(count_requests_per_turn(&model), expected_request_counts, "seed {seed}");
        let fault_counts = DIRECTIONS.map(|direction| FAULT_KINDS.map(|kind| relay.count_faults(direction, kind)));
        assert!(fault_counts.as_flattened().iter().all(|count| *count >= 20), "too few faults: {fault_counts:?}");
        println!("seed {seed}: resets, stalls and half-closes in requests and in replies: {fault_counts:?}");
    }
}

#[tokio::test]
async fn an_outage_longer_than_the_workers_timeout_leaves_the_turn_resumable() {
    let model = ScriptedModel::start([Reply::from_text("done")]).await;
    let (host, direct_run) = TestHost::start_configured(&model, &[]).await;
    let relay =
        Relay::start(&host.url, || Some(Fault { kind: FaultKind::Reset, direction: Direction::Reply, offset: 0 }))
            .await;
    let limits = TurnLimits { outage: Duration::from_millis(300), ..TurnLimits::default() };
    let request = worker_proxy::TurnRequest::new("go");
    let unreachable_agent =
        RemoteAgentProxy::new(&host.connect_run(relay.url.clone(), direct_run.id().clone())).with_limits(limits);
    let error = unreachable_agent.turn(request.clone()).await.unwrap_err();
    assert_eq!((error.kind, error.retryable), (ErrorKind::Unreachable, true));
    assert_eq!(RemoteAgentProxy::new(&direct_run).turn(request).await.unwrap().finish().await.unwrap().answer, "done");
    assert_eq!(model.request_count(), 1);
}
