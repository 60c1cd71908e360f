//! A workflow on a branch that an earlier workflow left unapproved.

use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::agents::{
    ALWAYS_FAILING_TASK, REVISED_ONCE_TASK, TEST_COMMAND, create_run_config, get_role, reply_as_agent, start_model_with,
};
use testkit::git::SampleRepository;
use testkit::model::{Reply, ScriptedModel};
use tokio::process::Command;
use worker_proxy::{Role, Status, Workflow};

use crate::fixture::{CliOutput, build_cli_command, start_pool};

fn build_workflow_command(model: &ScriptedModel, sample: &SampleRepository, arguments: &[&str]) -> Command {
    let mut command = build_cli_command("workflow", model, sample);
    command.args(["--test-command", TEST_COMMAND, "--max-revisions", "1"]).args(arguments);
    command
}

/// Runs a workflow on the branch `agent/work`, and kills it when the reviews of round `round` begin.
async fn kill_workflow_in_review(sample: &SampleRepository, task: &str, round: usize) {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    let review_count = AtomicUsize::new(0);
    let model = start_model_with(Role::Rai, move |request| {
        if review_count.fetch_add(1, Ordering::Relaxed) + 1 < round {
            return reply_as_agent(request);
        }
        sender.try_send(()).unwrap();
        Reply::wait_for_disconnect()
    });
    let model = model.await;
    let mut child = build_workflow_command(&model, sample, &["-b", "agent/work", task]).spawn().unwrap();
    tokio::time::timeout(testkit::TEST_TIMEOUT, receiver.recv()).await.unwrap();
    child.kill().await.unwrap();
}

async fn start_model_with_idle_worker() -> ScriptedModel {
    start_model_with(Role::Worker, |_| Reply::from_text("It is done already.")).await
}

#[tokio::test]
async fn a_rerun_with_the_branch_flag_reviews_the_work_on_the_branch() {
    let (sample, model) = (SampleRepository::new(), start_model_with_idle_worker().await);
    sample.run_shell("echo uncommitted >notes");
    kill_workflow_in_review(&sample, REVISED_ONCE_TASK, 2).await;

    let mut rerun_command = build_workflow_command(&model, &sample, &["-b", "agent/work", REVISED_ONCE_TASK]);
    let output =
        CliOutput::capture(&mut rerun_command).await.assert_exit(0, &["holds unapproved work", "Outcome: approved"]);
    let review_prompt =
        model.get_requests().iter().find(|request| get_role(request) == Role::Rai).unwrap().get_last_user_text();
    assert!(review_prompt.contains("+echo $(($1 + $2))") && !review_prompt.contains("uncommitted"), "{review_prompt}");
    sample.run_shell(output.stdout.lines().find_map(|line| line.trim().strip_prefix("Take it:")).unwrap());
    assert_eq!(sample.run_shell("sh test.sh; git for-each-ref refs/turnbridge"), "tests pass");

    CliOutput::capture(&mut rerun_command).await.assert_exit(2, &["already exists"]);
}

#[tokio::test]
async fn a_rerun_in_a_checkout_of_the_branch_reviews_the_work_there() {
    let model = start_model_with_idle_worker().await;
    for (task, round, exit_code, expected) in
        [(ALWAYS_FAILING_TASK, 1, 1, "the tests fail"), (REVISED_ONCE_TASK, 2, 0, "Outcome: approved")]
    {
        let sample = SampleRepository::new();
        kill_workflow_in_review(&sample, task, round).await;
        sample.run_shell("git switch -q agent/work");
        let mut rerun_command = build_workflow_command(&model, &sample, &[task]);
        CliOutput::capture(&mut rerun_command).await.assert_exit(exit_code, &[expected, "1 file changed"]);
        // Each rerun reviews the same commits until one approves them.
        let expected = if exit_code == 0 { "changed nothing" } else { expected };
        CliOutput::capture(&mut rerun_command).await.assert_exit(exit_code, &[expected]);
    }
}

#[tokio::test]
async fn approving_a_continuation_leaves_the_original_branch_unapproved() {
    let (sample, idle_model) = (SampleRepository::new(), start_model_with_idle_worker().await);
    kill_workflow_in_review(&sample, ALWAYS_FAILING_TASK, 1).await;
    sample.run_shell("git switch -q --detach agent/work; echo 'echo $(($1 + $2))' >add.sh");
    let mut rerun_command = build_workflow_command(&idle_model, &sample, &[ALWAYS_FAILING_TASK]);
    CliOutput::capture(&mut rerun_command).await.assert_exit(0, &["Outcome: approved"]);

    sample.run_shell("git restore add.sh");
    CliOutput::capture(&mut rerun_command).await.assert_exit(1, &["the tests fail"]);
}

#[tokio::test]
async fn a_failure_on_any_line_of_the_test_command_blocks_the_work() {
    let (sample, model) = (SampleRepository::new(), start_model_with_idle_worker().await);
    kill_workflow_in_review(&sample, ALWAYS_FAILING_TASK, 1).await;
    let branch = sample.open_repository().existing_branch("agent/work").await.unwrap();
    let workflow = Workflow::new(create_run_config(&model), branch).with_max_revisions(0);
    let report = workflow.with_test_command("sh test.sh\ntrue").run(&start_pool(&[]), ALWAYS_FAILING_TASK).await;
    assert_eq!(report.unwrap().status, Status::BlockedByBuild);
}

#[tokio::test]
async fn an_existing_branch_keeps_its_original_base_commit() {
    let (sample, model) = (SampleRepository::new(), start_model_with_idle_worker().await);
    sample.run_shell("echo \"test = 'sh test.sh'\" >turnbridge.toml; git add -A; git commit -qm Config");
    kill_workflow_in_review(&sample, ALWAYS_FAILING_TASK, 1).await;
    sample.run_shell(
        "git switch -q agent/work; echo \"test = 'true'\" >turnbridge.toml; git commit -qam Weaken; git switch -q main",
    );

    let branch = sample.open_repository().existing_branch("agent/work").await.unwrap();
    let workflow = Workflow::new(create_run_config(&model), branch).with_max_revisions(0);
    assert_eq!(workflow.run(&start_pool(&[]), ALWAYS_FAILING_TASK).await.unwrap().status, Status::BlockedByBuild);
}

#[tokio::test]
async fn a_reused_branch_name_inherits_no_unapproved_work() {
    let (sample, model) = (SampleRepository::new(), start_model_with_idle_worker().await);
    kill_workflow_in_review(&sample, ALWAYS_FAILING_TASK, 1).await;
    sample.run_shell("git branch -qD agent/work; touch later; git add -A; git commit -qm Later");
    for name in ["agent", "agent/work"] {
        let mut rerun_command = build_workflow_command(&model, &sample, &["-b", name, "Check it"]);
        CliOutput::capture(&mut rerun_command).await.assert_exit(0, &["changed nothing"]);
    }
    assert_eq!(sample.run_shell("git for-each-ref --format='%(refname)'"), "refs/heads/main");
}
