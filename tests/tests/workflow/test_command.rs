//! Detection of a workflow's test command, and the effect of its result on the workflow's status.

use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};
use testkit::agents::{
    ALWAYS_FAILING_TASK, REVISED_ONCE_TASK, TEST_COMMAND, create_run_config, get_role, reply_as_agent, start_model_with,
};
use testkit::git::SampleRepository;
use testkit::model::{ModelRequest, Reply, ScriptedModel};
use url::Url;
use worker_proxy::codec::Purpose;
use worker_proxy::{
    AgentProfile, Error, LocalPool, NotTestedCause, Pool, Role, Run, RunConfig, RunId, Secret, Status, TurnLimits,
    Workflow,
};

use crate::fixture::{CliOutput, build_cli_command, build_command_reply, start_pool};

const CREATE_CONFIG_SCRIPT: &str = "echo \"test = 'sh test.sh'\" >turnbridge.toml";

/// Runs `script` in the request's first step, and then answers `answer`.
fn reply_after_command(request: &ModelRequest, script: &str, answer: &str) -> Reply {
    if request.get_tool_results().is_empty() { build_command_reply(script) } else { Reply::from_text(answer) }
}

fn get_last_prompt(model: &ScriptedModel, role: Role) -> String {
    model.get_requests().iter().rfind(|request| get_role(request) == role).unwrap().get_last_user_text()
}

#[tokio::test]
async fn the_command_comes_from_the_config_file_or_the_first_manifest_with_tests() {
    let package_json_script = r#"echo '{"scripts": {"test": "mocha"}}' >package.json"#;
    let makefile_script = "echo 'test: all' >Makefile";
    for (scripts, expected) in [
        (&["true"][..], None),
        (&[CREATE_CONFIG_SCRIPT, "touch Cargo.toml"], Some("sh test.sh")),
        (&["mkdir ci; echo 'test = \"linked\"' >ci/a; ln -s ci/a turnbridge.toml"], Some("linked")),
        (&["touch turnbridge.toml Cargo.toml", package_json_script], Some("cargo test --workspace")),
        (&["mkdir Cargo.toml; touch Cargo.toml/go.mod"], None),
        (&[package_json_script, makefile_script], Some("npm test")),
        (&[package_json_script, "touch pnpm-lock.yaml"], Some("pnpm test")),
        (&[package_json_script, "touch yarn.lock"], Some("yarn test")),
        (
            &[r#"printf '\357\273\277{"packageManager":"yarn@4","scripts":{"test":"a"}}' >package.json"#],
            Some("yarn test"),
        ),
        (&["echo {} >package.json", makefile_script], Some("make test --eval='.PHONY: test'")),
        (&[r#"echo '{"scripts":{"test":"echo \"Error: no test specified\" && exit 1"}}' >package.json"#], None),
        (&["touch pyproject.toml"], Some("python3 -m pytest")),
        (&["touch setup.py"], Some("python3 -m pytest")),
        (&["touch go.mod"], Some("go test ./...")),
        (&["touch pom.xml"], Some("mvn test --batch-mode")),
        (&["touch pom.xml mvnw"], Some("./mvnw test --batch-mode")),
        (&["touch build.gradle"], Some("gradle test")),
        (&["touch settings.gradle.kts gradlew"], Some("./gradlew test")),
        (&[r"printf 'check test \\\r\n  all:: a # b=c\r\n' >GNUmakefile"], Some("make test --eval='.PHONY: test'")),
        (&[r"printf '.PHONY: test\ntest := 1\n# test:\nunit-test:\n\ttest : 1\n' >Makefile"], None),
        (&[makefile_script, "mkdir test; touch test/a"], Some("make test --eval='.PHONY: test'")),
        (&[makefile_script, "mkdir test; touch test/a; echo '.PHONY: all test' >>Makefile"], Some("make test")),
    ] {
        let (sample, model) = (SampleRepository::new(), ScriptedModel::start([]).await);
        sample.run_shell(&scripts.join("\n"));
        let branch = sample.open_repository().branch_from_working_tree("work").await.unwrap();
        let test_command = Workflow::new(create_run_config(&model), branch).find_test_command().await.unwrap();
        assert_eq!(test_command.map(|test_command| test_command.command).as_deref(), expected, "{scripts:?}");
    }
}

#[tokio::test]
async fn the_flag_takes_precedence_and_needs_no_command_from_the_model() {
    let sample = SampleRepository::new();
    sample.run_shell("echo \"test = 'false'\" >turnbridge.toml");
    let model = start_model_with(Role::BuildTest, |_| Reply::from_text("VERDICT: APPROVED")).await;
    let flags = ["--test-command", "bash -c 'sh test.sh'", REVISED_ONCE_TASK];
    CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags))
        .await
        .assert_exit(0, &["Test command, from --test-command", "tests pass", "Outcome: approved"]);
}

#[tokio::test]
async fn build_test_cannot_approve_a_failure_even_by_repairing_its_checkout() {
    let sample = SampleRepository::new();
    sample.run_shell(CREATE_CONFIG_SCRIPT);
    let repair_script = "echo 'echo 5' >add.sh; sh test.sh";
    let model =
        start_model_with(Role::BuildTest, |request| reply_after_command(request, repair_script, "VERDICT: APPROVED"));
    let (model, flags) = (model.await, ["--json", "--max-revisions", "1", ALWAYS_FAILING_TASK]);
    let output = CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags)).await;
    let output = output.assert_exit(1, &["the tests fail"]);

    let lines: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let is_test_step = |line: &&Value| line["agent"] == "build-test" && line["type"] == "workflow.step.finished";
    let payload = &lines.iter().find(is_test_step).unwrap()["payload"];
    assert_eq!([&payload["verdict"], &payload["testRun"]["command"]], ["REQUEST_CHANGES", TEST_COMMAND]);
    assert!(get_last_prompt(&model, Role::Worker).contains("It failed (exit code 1)"));
}

#[tokio::test]
async fn the_worker_cannot_replace_the_command() {
    let sample = SampleRepository::new();
    sample.run_shell(CREATE_CONFIG_SCRIPT);
    let model = ScriptedModel::start_with_script(|request| match get_role(request) {
        Role::Worker => reply_after_command(request, "echo \"test = 'seq 1'\" >turnbridge.toml", "Done."),
        Role::BuildTest => reply_after_command(request, "seq 1", "VERDICT: APPROVED"),
        _ => reply_as_agent(request),
    });
    CliOutput::capture(build_cli_command("workflow", &model.await, &sample).args(["--max-revisions", "0", "Fix it"]))
        .await
        .assert_exit(1, &["from turnbridge.toml: sh test.sh", "The test command failed (exit code 1)"]);
}

#[tokio::test]
async fn without_a_command_the_status_is_not_tested() {
    let model = start_model_with(Role::BuildTest, |request| reply_after_command(request, "seq 1", "VERDICT: APPROVED"));
    let (sample, model) = (SampleRepository::new(), model.await);
    let output =
        CliOutput::capture(build_cli_command("workflow", &model, &sample).args(["--json", REVISED_ONCE_TASK])).await;
    let output = output.assert_exit(1, &["--test-command", "turnbridge.toml"]);
    let last_line: Value = serde_json::from_str(output.stdout.lines().last().unwrap()).unwrap();
    assert_eq!(last_line["payload"]["status"], "not-tested");
    assert!(last_line["payload"]["notTestedCause"].as_str().unwrap().contains("turnbridge.toml"));
}

#[tokio::test]
async fn invalid_settings_are_refused_before_any_model_request() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start_with_script(reply_as_agent).await);
    for (config, command, expected) in [
        (r"# Tests\ntset = 1", TEST_COMMAND, "turnbridge.toml, line 2: unknown field `tset`"),
        (r"\n\ntest = make", TEST_COMMAND, "turnbridge.toml, line 3"),
        ("", " ", "the test command is empty"),
    ] {
        sample.run_shell(&format!("printf '{config}' >turnbridge.toml"));
        CliOutput::capture(build_cli_command("workflow", &model, &sample).args(["--test-command", command, "Fix it"]))
            .await
            .assert_exit(2, &[expected]);
    }
    assert_eq!(
        (model.request_count(), sample.run_shell("git for-each-ref --format='%(refname)'")),
        (0, "refs/heads/main".into())
    );
}

#[tokio::test]
async fn a_test_timeout_requests_a_revision() {
    let model = ScriptedModel::start_with_script(|request| match get_role(request) {
        Role::Worker if request.get_user_texts().len() == 1 => {
            reply_after_command(request, "echo 'echo waiting >&2; sleep 1000' >add.sh", "Done.")
        }
        Role::BuildTest if request.get_last_user_text().contains("It failed") => Reply::from_text("VERDICT: DECLINED"),
        _ => reply_as_agent(request),
    });
    let (sample, model) = (SampleRepository::new(), model.await);
    let flags = ["--test-command", TEST_COMMAND, "--test-timeout", "5", "Fix it"];
    CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags))
        .await
        .assert_exit(0, &["Worker, round 2"]);
    let revision_prompt = get_last_prompt(&model, Role::Worker);
    assert!(revision_prompt.contains("timed out") && revision_prompt.contains("waiting"), "{revision_prompt}");
}

#[tokio::test]
async fn a_hanging_test_is_a_failure_even_if_build_test_repeats_it() {
    let model = start_model_with(Role::BuildTest, |_| build_command_reply("sleep 1000")).await;
    let (sample, limits) =
        (SampleRepository::new(), TurnLimits { total_time: Duration::from_secs(1), ..TurnLimits::default() });
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let workflow = Workflow::new(create_run_config(&model), branch)
        .with_profile(AgentProfile::for_role(Role::BuildTest).with_limits(limits))
        .with_test_command("sleep 1000")
        .with_max_revisions(0);
    assert_eq!(workflow.run(&start_pool(&[]), ALWAYS_FAILING_TASK).await.unwrap().status, Status::BlockedByBuild);
}

/// A pool during a rolling upgrade: each test run gets the host at `old_host_url`.
struct MixedVersionPool {
    current_hosts: LocalPool,
    old_host_url: Url,
}

#[async_trait]
impl Pool for MixedVersionPool {
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error> {
        if config.purpose != Purpose::AssemblyBuildTest {
            return self.current_hosts.acquire(config).await;
        }
        Ok(testkit::host::connect_run(self.old_host_url.clone(), config.run_id, Secret::random()))
    }

    async fn attach(&self, run_id: &RunId) -> Result<Run, Error> {
        self.current_hosts.attach(run_id).await
    }
}

#[tokio::test]
async fn a_host_that_cannot_run_the_command_leaves_the_work_not_tested() {
    let old_card_route = axum::routing::get(axum::Json(json!({"skills": [{"id": "turn"}]})));
    let model =
        ScriptedModel::start_with_routes(axum::Router::new().route("/a2a/agent/card", old_card_route), reply_as_agent)
            .await;
    let old_host_url = format!("http://{}", model.address()).parse().unwrap();
    let (sample, pool) = (SampleRepository::new(), MixedVersionPool { current_hosts: start_pool(&[]), old_host_url });
    let branch = sample.open_repository().branch_from("main", "work").await.unwrap();
    let workflow = Workflow::new(create_run_config(&model), branch).with_test_command(TEST_COMMAND);
    let report = workflow.run(&pool, REVISED_ONCE_TASK).await.unwrap();
    assert_eq!((report.status, report.not_tested_cause), (Status::NotTested, Some(NotTestedCause::UnsupportedHost)));
}
