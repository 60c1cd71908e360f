//! One worker is killed, and another resumes from the events that the first stored.

use serde_json::json;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use testkit::host::{RUN_ID, create_token_key};
use testkit::model::{Gate, Reply, ScriptedModel};
use testkit::{TestHost, collect_turn, join_deltas, read_until, wait_until};
use tokio::process::{Child, Command};
use worker_proxy::{
    Approver, Decision, FixedPool, Pool, RemoteAgentProxy, RunEvent, TurnHandle, TurnRequest, WorkflowAgent,
};

/// Builds a command that runs only the ignored test `test_name` of this test binary.
pub fn build_child_test_command(test_name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test_name, "--ignored"]).stdout(std::process::Stdio::null()).kill_on_drop(true);
    command
}

fn read_stored_events(directory: &Path) -> Vec<RunEvent> {
    let log = std::fs::read_to_string(directory.join("events")).unwrap_or_default();
    log.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Starts the turn or resumes it, and logs its events. Events after `LAST_STORED_SEQUENCE` are not stored.
#[tokio::test]
#[ignore = "a child process of the takeover test"]
async fn run_worker_process() {
    let get_env = |name| std::env::var(name).unwrap();
    let directory = std::path::PathBuf::from(get_env("DIRECTORY"));
    let pool = FixedPool::new([get_env("HOST").parse().unwrap()], None, create_token_key()).unwrap();
    let agent = RemoteAgentProxy::new(&pool.attach(&RUN_ID.parse().unwrap()).await.unwrap());
    let mut turn = match std::fs::read(directory.join("handle")) {
        Ok(handle) => {
            let handle: TurnHandle = serde_json::from_slice(&handle).unwrap();
            agent
                .resume(&handle, read_stored_events(&directory).last().map_or(0, |event| event.sequence))
                .await
                .unwrap()
        }
        Err(_) => {
            let request = TurnRequest::new("count");
            std::fs::write(directory.join("handle"), json!(agent.handle(&request)).to_string()).unwrap();
            agent.turn(request).await.unwrap()
        }
    };
    let last_stored_sequence: u64 = get_env("LAST_STORED_SEQUENCE").parse().unwrap();
    let mut log = std::fs::File::options().create(true).append(true).open(directory.join("events")).unwrap();
    while let Some(event) = turn.next().await {
        let event = event.unwrap();
        if event.sequence <= last_stored_sequence {
            log.write_all(format!("{}\n", json!(event)).as_bytes()).unwrap();
        } else if event.sequence - last_stored_sequence == 100 {
            std::fs::write(directory.join("unstored-events-received"), "").unwrap();
        }
    }
    std::fs::write(directory.join("answer"), turn.finish().await.unwrap().answer).unwrap();
}

#[tokio::test]
async fn a_killed_workers_turn_is_finished_by_another_with_every_event_once() {
    let (gate, directory) = (Gate::new(), tempfile::TempDir::new().unwrap());
    let generate_numbers =
        |first_number: usize| Reply::from_generator(500, move |number| format!("{} ", first_number + number));
    let model =
        ScriptedModel::start([generate_numbers(0).then(Reply::wait_for_gate(&gate)).then(generate_numbers(500))]).await;
    let (host, _run) = TestHost::start_configured(&model, &[]).await;
    let spawn_worker = |last_stored_sequence: u64| -> Child {
        let mut command = build_child_test_command("takeover::run_worker_process");
        command
            .env("HOST", host.url.as_str())
            .env("DIRECTORY", directory.path())
            .env("LAST_STORED_SEQUENCE", last_stored_sequence.to_string());
        command.spawn().unwrap()
    };

    let mut first_worker = spawn_worker(137);
    wait_until("the first worker has received more than it stored", async || {
        directory.path().join("unstored-events-received").exists()
    })
    .await;
    first_worker.kill().await.unwrap();
    assert_eq!(read_stored_events(directory.path()).len(), 137);
    gate.open();
    assert!(spawn_worker(u64::MAX).wait().await.unwrap().success());

    let (events, expected_text) =
        (read_stored_events(directory.path()), (0..1000).map(|number| format!("{number} ")).collect::<String>());
    assert!(events.iter().zip(1..).all(|(event, sequence)| event.sequence == sequence));
    assert_eq!((join_deltas(&events), events.last().unwrap().event.kind()), (expected_text.clone(), "agent.turn.end"));
    assert_eq!(
        (std::fs::read_to_string(directory.path().join("answer")).unwrap(), model.request_count()),
        (expected_text, 1)
    );
}

#[tokio::test]
async fn resuming_after_any_stored_event_returns_the_remaining_events_and_the_outcome() {
    let model = ScriptedModel::start([Reply::from_deltas(["a", "b", "c"]), Reply::from_error(400, "no")]).await;
    let (_host, run) = TestHost::start_configured(&model, &[]).await;
    let agent = RemoteAgentProxy::new(&run);
    for request in [TurnRequest::new("succeeds"), TurnRequest::new("fails")] {
        let handle = agent.handle(&request);
        assert_eq!(agent.resume(&handle, 0).await.unwrap_err().code, "task_not_found");
        let (events, outcome) = collect_turn(agent.turn(request).await.unwrap()).await;
        for stored_count in 0..=events.len() {
            let resumed_result = collect_turn(agent.resume(&handle, stored_count as u64).await.unwrap()).await;
            assert_eq!(resumed_result, (events[stored_count..].to_vec(), outcome.clone()));
        }
    }
    assert_eq!(model.request_count(), 2);
}

#[tokio::test]
async fn a_pending_approval_and_question_survive_a_takeover() {
    struct AlwaysApprove;

    #[async_trait::async_trait]
    impl Approver for AlwaysApprove {
        async fn decide(&self, _: &codec::event::ApprovalRequired) -> Decision {
            Decision::APPROVE
        }

        async fn answer(&self, question: &codec::event::QuestionAsked) -> Option<String> {
            Some(format!("yes to {}", question.question))
        }
    }

    let model = ScriptedModel::start([]).await;
    let (_host, run) = TestHost::start_configured(&model, &["--heartbeat-seconds", "0.05"]).await;
    let cases = [
        ("run_command", json!({"command": "rm -rf absent && echo approved"}), "tool.approval_required", "approved"),
        ("ask_question", json!({"question": "tea?"}), "agent.question_asked", "yes to tea?"),
    ];
    for (tool, arguments, request_event_type, expected_result) in cases {
        model.push([Reply::from_tool_call(tool, arguments), Reply::from_text("done")]);
        let mut first_turn = RemoteAgentProxy::new(&run).turn("go").await.unwrap();
        read_until(&mut first_turn, request_event_type).await;
        let (handle, stored_sequence) =
            (first_turn.handle().clone(), read_until(&mut first_turn, "agent.heartbeat").await.sequence);
        drop(first_turn);
        let second_agent = RemoteAgentProxy::new(&run).with_approver(Arc::new(AlwaysApprove));
        assert_eq!(second_agent.resume(&handle, stored_sequence).await.unwrap().finish().await.unwrap().answer, "done");
        assert!(
            model.get_last_request().get_tool_results()[0].contains(expected_result),
            "{:?}",
            model.get_last_request().get_tool_results()
        );
    }
}
