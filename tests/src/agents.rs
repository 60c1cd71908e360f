//! A scripted model that answers as all five workflow agents, and the scenarios that any pool must pass.
//!
//! The Rubberduck assesses the real patch of a [`SampleRepository`], and Build/Test the real test output.

use codec::{ByokProvider, RunConfig, RunId};
use serde_json::json;
use worker_proxy::{Pool, Report, Repository, Role, Status, Workflow};

use crate::git::SampleRepository;
use crate::model::{ModelRequest, Reply, ScriptedModel};

/// A task on which the worker first leaves a debug statement in `add.sh`.
pub const REVISED_ONCE_TASK: &str = "Make add.sh add.";
/// A task on which the worker never gets the tests to pass.
pub const ALWAYS_FAILING_TASK: &str = "Make add.sh add, somehow.";

/// The command that tests a [`SampleRepository`].
pub const TEST_COMMAND: &str = "sh test.sh";

/// Returns the role of the agent that sent `request`, from a phrase that only its default charter has.
pub fn get_role(request: &ModelRequest) -> Role {
    let charter_phrases = [
        (Role::Rai, "- GREEN when"),
        (Role::Rubberduck, "- PASS when"),
        (Role::BuildTest, "- APPROVED when"),
        (Role::Scribe, "the summary of a finished run"),
    ];
    let system_prompt = request.get_system_prompt();
    charter_phrases
        .into_iter()
        .find(|(_, phrase)| system_prompt.contains(phrase))
        .map_or(Role::Worker, |(role, _)| role)
}

/// Returns the reply of the agent that sent `request`. Pass it to [`ScriptedModel::start_with_script`].
pub fn reply_as_agent(request: &ModelRequest) -> Reply {
    let write_file = |content: &str| Reply::from_tool_call("write_file", json!({"path": "add.sh", "content": content}));
    let (prompts, results) = (request.get_user_texts(), request.get_tool_results());
    match (get_role(request), results.first()) {
        (Role::Worker, None) if prompts[0] == ALWAYS_FAILING_TASK => {
            write_file(&format!("echo {}\n", 100 + prompts.len()))
        }
        (Role::Worker, None) if prompts.len() == 1 => write_file("echo DEBUG >&2\necho $(($1 + $2))\n"),
        (Role::Worker, None) => write_file("echo $(($1 + $2))\n"),
        (Role::Worker, Some(_)) => Reply::from_text("I rewrote add.sh."),
        (Role::Rai, _) => Reply::from_text("No risk here.\n\n**Verdict: Green**"),
        (Role::Rubberduck, None) => write_file("echo 'written by a reviewer'\n"),
        (Role::Rubberduck, Some(_)) if prompts[0].contains("+echo DEBUG") => {
            Reply::from_text("add.sh still prints DEBUG. Remove that line.\n\nVERDICT: REVISE")
        }
        (Role::Rubberduck, Some(_)) => Reply::from_text("Small and clear.\nVERDICT: PASS"),
        (Role::BuildTest, _) if prompts[0].contains("tests pass") => Reply::from_text("VERDICT: APPROVED"),
        (Role::BuildTest, _) => Reply::from_text("The sum in add.sh is wrong.\nVERDICT: REQUEST_CHANGES"),
        (Role::Scribe, _) => Reply::from_text(format!("Summary of: {}", prompts[0].lines().next().unwrap())),
    }
}

/// Starts a model that replies to `role` with `script`, and to the other agents with [`reply_as_agent`].
pub async fn start_model_with(
    role: Role,
    script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
) -> ScriptedModel {
    ScriptedModel::start_with_script(
        move |request| if get_role(request) == role { script(request) } else { reply_as_agent(request) },
    )
    .await
}

/// Returns the configuration of a new run on `model`.
pub fn create_run_config(model: &ScriptedModel) -> RunConfig {
    RunConfig::new(RunId::random(), serde_json::from_value::<ByokProvider>(model.build_provider_config()).unwrap())
}

/// Lists the steps of `report`, as in `worker rai:GREEN`.
pub fn format_steps(report: &Report) -> String {
    let steps = report.steps.iter().map(|record| match record.verdict {
        Some(verdict) => format!("{}:{verdict}", record.step.agent.id()),
        None => record.step.agent.id().to_owned(),
    });
    steps.collect::<Vec<_>>().join(" ")
}

/// Asserts that a review requests one revision, and that the host refuses the reviewer's attempt to write.
///
/// `model` must use [`reply_as_agent`], and `repository` must be `sample`'s, as the pool's hosts can reach it.
pub async fn assert_review_requests_revision(
    pool: &dyn Pool,
    model: &ScriptedModel,
    sample: &SampleRepository,
    repository: &Repository,
) {
    let branch = repository.branch_from("main", "revised").await.unwrap();
    let report = Workflow::new(create_run_config(model), branch)
        .with_test_command(TEST_COMMAND)
        .run(pool, REVISED_ONCE_TASK)
        .await
        .unwrap();

    assert_eq!(
        format_steps(&report),
        "worker rai:GREEN rubberduck:REVISE worker rai:GREEN rubberduck:PASS build-test:APPROVED scribe"
    );
    assert_eq!(report.status, Status::Approved);
    assert!(report.summary.unwrap().contains("approved by both reviews and the build"));
    assert_eq!(sample.run_shell("git show revised:add.sh"), "echo $(($1 + $2))");
    assert_eq!(sample.run_shell("git rev-list --count main..revised; git diff --name-only main revised"), "2\nadd.sh");

    let requests = model.take_requests();
    let get_last_request = |role| requests.iter().rfind(|request| get_role(request) == role).unwrap();
    assert!(get_last_request(Role::Worker).get_last_user_text().contains("add.sh still prints DEBUG"));
    let reviewer_request = get_last_request(Role::Rubberduck);
    assert!(
        reviewer_request.get_tool_results()[0].contains("permissions do not allow it"),
        "{:?}",
        reviewer_request.get_tool_results()
    );
    assert!(
        !reviewer_request.get_tool_names().iter().any(|tool| ["write_file", "run_command"].contains(&tool.as_str()))
    );
}

/// Asserts that failing tests block work that both reviews passed. The arguments are those of
/// [`assert_review_requests_revision`].
pub async fn assert_failing_build_blocks(
    pool: &dyn Pool,
    model: &ScriptedModel,
    sample: &SampleRepository,
    repository: &Repository,
) {
    let branch = repository.branch_from("main", "blocked").await.unwrap();
    let report = Workflow::new(create_run_config(model), branch)
        .with_test_command(TEST_COMMAND)
        .with_max_revisions(1)
        .run(pool, ALWAYS_FAILING_TASK)
        .await
        .unwrap();

    let round_steps = "worker rai:GREEN rubberduck:PASS build-test:REQUEST_CHANGES";
    assert_eq!(format_steps(&report), format!("{round_steps} {round_steps} scribe"));
    assert_eq!(report.status, Status::BlockedByBuild);
    assert_eq!(sample.run_shell("git show blocked:add.sh"), "echo 102");

    let requests = model.take_requests();
    let revision_prompt =
        requests.iter().rfind(|request| get_role(request) == Role::Worker).unwrap().get_last_user_text();
    assert!(
        revision_prompt.contains("exit code 1") && revision_prompt.contains("The sum in add.sh is wrong"),
        "{revision_prompt}"
    );
}
