//! Fixtures: local hosts, a writable checkout, and the `worker-proxy` program.

use std::ffi::OsStr;
use std::process::Stdio;
use std::sync::Arc;

use codec::WriteBack;
use serde_json::json;
use testkit::agents::create_run_config;
use testkit::git::SampleRepository;
use testkit::model::{Reply, ScriptedModel};
use tokio::process::Command;
use worker_proxy::{Decision, Error, LocalPool, LocalSettings, Pool, RemoteAgentProxy, Repository, Run, RunBranch};

/// Starts a pool of real hosts with these additional `flags`.
pub fn start_pool(flags: &[&OsStr]) -> LocalPool {
    let mut settings =
        LocalSettings { warm: 0, program: Some(testkit::get_binary_path("agent-host")), ..LocalSettings::default() };
    settings.arguments.extend(flags.iter().map(Into::into));
    LocalPool::start(settings).unwrap()
}

pub fn build_command_reply(script: &str) -> Reply {
    Reply::from_tool_call("run_command", json!({"command": script}))
}

/// Starts a model that runs `script` as a command and then answers `Done.`.
pub async fn start_model_with_command(script: &str) -> ScriptedModel {
    ScriptedModel::start([build_command_reply(script), Reply::from_text("Done.")]).await
}

/// A host with a writable checkout of the branch `work`, and an agent that runs each prompt as a shell script.
pub struct CheckoutFixture {
    pub branch: RunBranch,
    pub run: Run,
    _model: ScriptedModel,
    _pool: LocalPool,
}

impl CheckoutFixture {
    pub async fn new(sample: &SampleRepository) -> Self {
        Self::with_repository(start_pool(&[]), sample.open_repository()).await
    }

    pub async fn with_repository(pool: LocalPool, repository: Repository) -> Self {
        Self::with_branch(pool, repository.branch_from("main", "work").await.unwrap()).await
    }

    pub async fn with_branch(pool: LocalPool, branch: RunBranch) -> Self {
        let model = ScriptedModel::start_with_script(|request| match request.get_tool_results().pop() {
            None => build_command_reply(&format!("set -e\n{}", request.get_last_user_text())),
            Some(result) => Reply::from_text(result),
        });
        let model = model.await;
        let run = pool.acquire(branch.writable(create_run_config(&model)).await.unwrap()).await.unwrap();
        Self { branch, run, _model: model, _pool: pool }
    }

    /// Runs `script` as the agent's command, which must exit with 0. Returns its output and the unapplied write-back.
    pub async fn run_script(&self, script: &str) -> Result<(String, WriteBack), Error> {
        let agent = RemoteAgentProxy::new(&self.run).with_approver(Arc::new(Decision::APPROVE));
        let outcome = agent.turn(script).await?.finish().await?;
        let output = outcome.answer.strip_suffix("[exit code 0]").unwrap_or_else(|| panic!("{}", outcome.answer));
        Ok((output.trim_end().to_owned(), outcome.write_back.unwrap()))
    }

    pub async fn apply_write_back(&self, write_back: &WriteBack) -> Result<u64, Error> {
        self.branch.apply(self.run.id(), Some(write_back)).await
    }

    /// Runs `script` and applies its write-back. Returns the number of changed paths.
    pub async fn commit_script(&self, script: &str) -> u64 {
        self.apply_write_back(&self.run_script(script).await.unwrap().1).await.unwrap()
    }
}

/// Builds `worker-proxy SUBCOMMAND` for `model`, in `sample`, with `PATH` as its only environment variable.
pub fn build_cli_command(subcommand: &str, model: &ScriptedModel, sample: &SampleRepository) -> Command {
    let mut command = build_base_cli_command(sample);
    command.args([subcommand, "--base-url", &model.base_url(), "--model", "scripted"]);
    command
}

pub fn build_base_cli_command(sample: &SampleRepository) -> Command {
    let mut command = Command::new(testkit::get_binary_path("worker-proxy"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(sample.path());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// The exit code and the output of a command.
#[derive(Debug)]
pub struct CliOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CliOutput {
    pub async fn capture(command: &mut Command) -> Self {
        Self::wait_for(command.spawn().unwrap()).await
    }

    pub async fn wait_for(child: tokio::process::Child) -> Self {
        let output = tokio::time::timeout(testkit::TEST_TIMEOUT, child.wait_with_output()).await.unwrap().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { exit_code: output.status.code(), stdout, stderr }
    }

    /// Asserts the exit code, and that each of `phrases` was printed.
    #[track_caller]
    pub fn assert_exit(self, exit_code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.exit_code, Some(exit_code), "{}\n{}", self.stdout, self.stderr);
        for phrase in phrases {
            assert!(
                self.stdout.contains(phrase) || self.stderr.contains(phrase),
                "no {phrase:?} in\n{}\n{}",
                self.stdout,
                self.stderr
            );
        }
        self
    }
}
