//! How the library reports a failed turn to a stream's reader, and when it releases the run.

use codec::ByokProvider;
use futures::{StreamExt, TryStreamExt};
use testkit::host::create_token_key;
use testkit::model::{Gate, Reply, ScriptedModel};
use testkit::{TestHost, read_until};
use worker_proxy::{Error, ErrorKind, FixedPool, Outcome, Pool, RemoteAgentProxy, Run, RunConfig, RunId};
use worker_proxy::{TurnRequest, WorkflowAgent};

async fn acquire_run(model: &ScriptedModel) -> (TestHost, FixedPool, Run) {
    let host = TestHost::start().await;
    let pool = FixedPool::new([host.url.clone()], None, create_token_key()).unwrap();
    let provider: ByokProvider = serde_json::from_value(model.build_provider_config()).unwrap();
    let run = pool.acquire(RunConfig::new(RunId::random(), provider)).await.unwrap();
    (host, pool, run)
}

/// Reads a turn with `?`, as the first example in docs/library.md does.
async fn read_turn(run: &Run, request: TurnRequest) -> Result<Outcome, Error> {
    let mut turn = RemoteAgentProxy::new(run).turn(request).await?;
    while let Some(event) = turn.next().await {
        event?;
    }
    turn.finish().await
}

#[tokio::test]
async fn a_failed_turn_yields_run_failed_and_then_the_error_that_finish_returns() {
    let model = ScriptedModel::start([Reply::from_error(400, "invalid request")]).await;
    let (_host, _pool, run) = acquire_run(&model).await;
    let agent = RemoteAgentProxy::new(&run);
    let mut turn = agent.turn("task").await.unwrap();
    let items: Vec<_> = turn.by_ref().collect().await;
    let [.., Ok(last_event), Err(error)] = &items[..] else { panic!("the last item is not an error: {items:?}") };
    assert_eq!((last_event.event.kind(), error.kind), ("run.failed", ErrorKind::TurnFailed));

    let resumed_turn = agent.resume(turn.handle(), last_event.sequence).await.unwrap();
    assert_eq!(resumed_turn.collect::<Vec<_>>().await, [Err(error.clone())]);
    assert_eq!(turn.finish().await, Err(error.clone()));
}

#[tokio::test]
async fn collecting_a_cancelled_turn_fails() {
    let model = ScriptedModel::start([Reply::from_text("partial").then(Reply::wait_for_disconnect())]).await;
    let (_host, _pool, run) = acquire_run(&model).await;
    let mut turn = RemoteAgentProxy::new(&run).turn("task").await.unwrap();
    read_until(&mut turn, "agent.message.delta").await;
    turn.cancel().await.unwrap();
    assert_eq!(turn.try_collect::<Vec<_>>().await.unwrap_err().kind, ErrorKind::Cancelled);
}

#[tokio::test]
async fn release_after_ends_the_host_whether_the_work_succeeds_or_fails() {
    let cases = [
        (Reply::from_text("done"), Ok("done")),
        (Reply::from_error(400, "invalid request"), Err(ErrorKind::TurnFailed)),
    ];
    for (reply, expected) in cases {
        let model = ScriptedModel::start([reply]).await;
        let (mut host, _pool, run) = acquire_run(&model).await;
        let result = run.release_after(read_turn(&run, "task".into())).await;
        assert_eq!(result.as_ref().map(|outcome| outcome.answer.as_str()).map_err(|error| error.kind), expected);
        assert!(host.wait_for_exit().await.success());
    }
}

#[tokio::test]
async fn dropping_release_after_in_mid_turn_lets_another_worker_resume() {
    let gate = Gate::new();
    let model = ScriptedModel::start([Reply::wait_for_gate(&gate).then(Reply::from_text("done"))]).await;
    let (_host, pool, run) = acquire_run(&model).await;
    let request = TurnRequest::new("task");
    let handle = RemoteAgentProxy::new(&run).handle(&request);
    tokio::select! {
        result = run.release_after(read_turn(&run, request)) => panic!("the turn ended early: {result:?}"),
        () = testkit::wait_until("the model has the request", async || model.request_count() == 1) => {}
    }
    drop(run);

    gate.open();
    let run = pool.attach(&handle.run_id).await.unwrap();
    let turn = RemoteAgentProxy::new(&run).resume(&handle, 0).await.unwrap();
    assert_eq!((turn.finish().await.unwrap().answer.as_str(), model.request_count()), ("done", 1));
}
