//! The five agents, and the workflow's gates.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::json;
use testkit::agents::{
    self, REVISED_ONCE_TASK, TEST_COMMAND, create_run_config, format_steps, get_role, start_model_with,
};
use testkit::git::{HttpsGitServer, SampleRepository};
use testkit::model::{Gate, ModelRequest, Reply, ScriptedModel};
use tokio_util::sync::CancellationToken;
use worker_proxy::{
    AgentProfile, Error, ErrorKind, EventLog, LogEntry, NotTestedCause, Pool, RemoteWorkflowAgentFactory, Report, Role,
    Status, Step, Workflow,
};

use crate::fixture::{CliOutput, build_cli_command, build_command_reply, start_pool};

#[tokio::test]
async fn a_review_requests_one_revision() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start_with_script(agents::reply_as_agent).await);
    agents::assert_review_requests_revision(&start_pool(&[]), &model, &sample, &sample.open_repository()).await;
}

#[tokio::test]
async fn a_failing_build_blocks_the_work() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start_with_script(agents::reply_as_agent).await);
    let server = HttpsGitServer::start(&sample).await;
    let pool = start_pool(&["--git-ca-file".as_ref(), server.ca_file().as_ref()]);
    agents::assert_failing_build_blocks(
        &pool,
        &model,
        &sample,
        &sample.open_repository().through(server.to_git_server()),
    )
    .await;
}

/// Runs a workflow, and asserts that it releases every pod.
async fn run_workflow(model: &ScriptedModel, configure: impl FnOnce(Workflow) -> Workflow) -> Result<Report, Error> {
    let (sample, pool, config) = (SampleRepository::new(), start_pool(&[]), create_run_config(model));
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let report = configure(Workflow::new(config.clone(), branch).with_test_command(TEST_COMMAND))
        .run(&pool, REVISED_ONCE_TASK)
        .await;
    for suffix in ["", "-build-1", "-build-2"] {
        assert!(pool.attach(&format!("{}{suffix}", config.run_id).parse().unwrap()).await.is_err());
    }
    report
}

#[tokio::test]
async fn each_gate_can_end_the_workflow() {
    for (role, answer, status, expected_last_steps) in [
        (Role::Worker, "Nothing to do.", Status::NoChanges, "worker scribe"),
        (Role::Rai, "VERDICT: RED", Status::Rejected, "rai:RED rubberduck:REVISE scribe"),
        (Role::Rai, "VERDICT: REVISE", Status::BlockedByReview, "rai:REVISE rubberduck:PASS scribe"),
        (Role::Rai, "VERDICT: YELLOW", Status::Approved, "rai:YELLOW rubberduck:PASS build-test:APPROVED scribe"),
        (Role::BuildTest, "VERDICT: REQUEST_CHANGES", Status::BlockedByBuild, "build-test:REQUEST_CHANGES scribe"),
        (Role::BuildTest, "VERDICT: DECLINED", Status::NotTested, "build-test:DECLINED scribe"),
    ] {
        let model = start_model_with(role, move |_| Reply::from_text(answer)).await;
        let report = run_workflow(&model, |workflow| workflow.with_max_revisions(1)).await.unwrap();
        assert!(
            report.status == status && format_steps(&report).ends_with(expected_last_steps),
            "{answer}: {report:?}"
        );
    }
}

#[tokio::test]
async fn a_declined_verdict_on_a_failed_command_gives_status_not_tested() {
    let model =
        start_model_with(Role::BuildTest, |_| Reply::from_text("It is not installed.\nVERDICT: DECLINED")).await;
    let report = run_workflow(&model, |workflow| workflow.with_test_command("no-such-program")).await.unwrap();
    assert_eq!((report.status, report.not_tested_cause), (Status::NotTested, Some(NotTestedCause::Declined)));
}

#[tokio::test]
async fn a_missing_verdict_is_requested_once_and_is_then_an_error() {
    let build_reply = |request: &ModelRequest| {
        Reply::from_text(["Looks fine.", "VERDICT: GREEN"][request.get_user_texts().len() - 1])
    };
    let report = run_workflow(&start_model_with(Role::Rai, build_reply).await, |workflow| workflow).await.unwrap();
    assert_eq!((report.status, report.steps[1].answer.as_str()), (Status::Approved, "Looks fine.\n\nVERDICT: GREEN"));

    let model = start_model_with(Role::BuildTest, |_| Reply::from_text("APPROVED or DECLINED")).await;
    assert_eq!(run_workflow(&model, |workflow| workflow).await.unwrap_err().code, "verdict_unreadable");
}

#[tokio::test]
async fn a_conditional_verdict_is_not_an_approval() {
    for answer in ["VERDICT: PASS provided that the leak is fixed", "VERDICT: PASS\nFix the leak first, though."] {
        let (sample, model) =
            (SampleRepository::new(), start_model_with(Role::Rubberduck, move |_| Reply::from_text(answer)).await);
        let flags = ["--test-command", TEST_COMMAND, REVISED_ONCE_TASK];
        CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags))
            .await
            .assert_exit(1, &["verdict_unreadable"]);
        assert_eq!(model.get_requests().iter().filter(|request| get_role(request) == Role::Rubberduck).count(), 2);
    }
}

#[tokio::test]
async fn a_scribe_failure_does_not_change_the_status() {
    let model = start_model_with(Role::Scribe, |_| Reply::from_error(400, "no summary today")).await;
    let report = run_workflow(&model, |workflow| workflow).await.unwrap();
    assert_eq!(report.status, Status::Approved);
    assert!(report.summary.unwrap_err().message.contains("no summary today"));
}

#[tokio::test]
async fn the_reviews_run_concurrently_and_can_be_cancelled() {
    let model = ScriptedModel::start_with_script(|request| match get_role(request) {
        Role::Worker => agents::reply_as_agent(request),
        _ => Reply::wait_for_gate(&Gate::new()),
    });
    let (model, cancellation_token) = (model.await, CancellationToken::new());
    let cancel_during_reviews = async {
        model.wait_for_requests(4).await;
        cancellation_token.cancel();
    };
    let (report, ()) = tokio::join!(
        run_workflow(&model, |workflow| workflow.with_cancellation_token(cancellation_token.clone())),
        cancel_during_reviews
    );
    assert_eq!(report.unwrap_err().kind, ErrorKind::Cancelled);
}

#[derive(Default)]
struct RecordingLog(Mutex<Vec<String>>);

#[async_trait]
impl EventLog for RecordingLog {
    async fn append(&self, step: Step, entry: LogEntry<'_>) -> Result<(), Error> {
        let kind = match entry {
            LogEntry::TurnStarting(_) => "start",
            LogEntry::Event(event) if event.event.is_heartbeat() => return Ok(()),
            LogEntry::Event(event) => event.event.kind(),
            LogEntry::Finished(_) => "finished",
        };
        self.0.lock().push(format!("{} {kind}", step.agent.id()));
        if step.agent == Role::Worker { Ok(()) } else { Err(Error::permanent("log_full", "the log is full")) }
    }
}

#[tokio::test]
async fn the_log_gets_every_event_and_its_error_stops_the_workflow() {
    let (model, log) =
        (ScriptedModel::start_with_script(agents::reply_as_agent).await, Arc::new(RecordingLog::default()));
    assert_eq!(run_workflow(&model, |workflow| workflow.with_log(log.clone())).await.unwrap_err().code, "log_full");
    let kinds = ["start", "sandbox.selected", "tool.call", "tool.result", "agent.message.delta", "agent.turn.usage"];
    let expected = kinds.into_iter().chain(["agent.turn.end", "finished"]).map(|kind| format!("worker {kind}"));
    assert_eq!(log.0.lock()[..8], expected.collect::<Vec<_>>());
    assert_eq!(model.request_count(), 2);
}

#[tokio::test]
async fn the_host_enforces_each_agents_permission_ceiling() {
    let (sample, pool, model) = (SampleRepository::new(), start_pool(&[]), ScriptedModel::start([]).await);
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let run = pool.acquire(branch.writable(create_run_config(&model)).await.unwrap()).await.unwrap();
    let agents =
        RemoteWorkflowAgentFactory::new(&run).with_profile(AgentProfile::for_role(Role::Rai).with_charter("Be kind."));

    let all_agents = [
        agents.get_rai_agent(),
        agents.get_rubberduck_agent(),
        agents.get_scribe_agent(),
        agents.get_build_test_agent(),
        agents.get_worker_agent(),
    ];
    let mut change_counts = Vec::new();
    for agent in all_agents {
        let write_reply = Reply::from_tool_call("write_file", json!({"path": "by-tool", "content": "x"}));
        model.push([write_reply, build_command_reply("echo x >by-command"), Reply::from_text("Tried.")]);
        let outcome = agent.turn("Write").await.unwrap().finish().await.unwrap();
        change_counts.push(outcome.write_back.map_or(0, |write_back| write_back.changed_path_count));
    }
    assert_eq!(change_counts, [0, 0, 0, 0, 2]);
    assert!(model.get_requests()[0].get_system_prompt().contains("Be kind."));
}

#[tokio::test]
async fn a_build_has_network_access_only_if_its_profile_allows_it() {
    let (sample, pool, model) = (SampleRepository::new(), start_pool(&[]), ScriptedModel::start([]).await);
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let connect_command = format!("exec 3<>/dev/tcp/127.0.0.1/{}", model.address().port());
    let build_test_profile = AgentProfile::for_role(Role::BuildTest);
    for (profile, can_connect) in [(build_test_profile.clone(), false), (build_test_profile.with_network(), true)] {
        let run =
            pool.acquire(profile.build_run_config(create_run_config(&model), &branch).await.unwrap()).await.unwrap();
        model.push([build_command_reply(&connect_command), Reply::from_text("Tried.")]);
        let agent = RemoteWorkflowAgentFactory::new(&run).with_profile(profile).get_build_test_agent();
        agent.turn("Build").await.unwrap().finish().await.unwrap();
        let result = &model.get_last_request().get_tool_results()[0];
        assert_eq!(result == "[exit code 0]", can_connect, "{result}");
    }
}

#[tokio::test]
async fn a_worker_that_reports_failure_ends_with_gave_up() {
    let model = start_model_with(Role::Worker, |request| match request.get_tool_results().is_empty() {
        true => Reply::from_tool_call("report_outcome", json!({"achieved": false, "reason": "too hard"})),
        false => Reply::from_text("I could not."),
    });
    assert_eq!(run_workflow(&model.await, |workflow| workflow).await.unwrap().status, Status::GaveUp);
}
