//! `worker-proxy doctor`: checks each prerequisite of a run, and says how to fix the ones that fail.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use git::GitCommand;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use worker_proxy::codec::event::SandboxSelected;
use worker_proxy::codec::{Binding, Policy};
use worker_proxy::engine::{HostTurn, LogStore, TurnLog, drive_run, drive_turn};
use worker_proxy::kubernetes::{self, Check, KubernetesPool, KubernetesSettings};
use worker_proxy::{Error, Event, LocalPool, Outcome, Pool, RemoteAgentProxy, Run, RunConfig, RunEvent, RunId};
use worker_proxy::{TurnLimits, TurnRequest};

use crate::hosts;
use crate::provider::ProviderArgs;
use crate::renderer::{FAILURE_STYLE, OutputStream, PLAIN_STYLE, SUCCESS_STYLE};
use crate::scripted_model::{ScriptedModel, ScriptedReply};

const HELP_EXAMPLES: &str = "\
The provider is checked with one short request to the model, from a real host: with --pool, from one of its pods.

Examples:
  worker-proxy doctor --model gpt-6.2-sol
  worker-proxy doctor --model gpt-6.2-sol --pool turnbridge --credentials-dir ./worker";

/// The first git version that reads configuration from the environment, which keeps tokens out of process lists.
const MIN_GIT_VERSION: [u32; 2] = [2, 31];
const TEST_TURN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(after_help = HELP_EXAMPLES)]
pub struct DoctorArgs {
    #[command(flatten)]
    provider: ProviderArgs,

    #[command(flatten)]
    kubernetes: KubernetesSettings,
}

struct CheckPrinter {
    output: OutputStream,
    failure_count: usize,
}

impl CheckPrinter {
    fn print_result(&mut self, name: &str, result: Result<String>) -> Result<()> {
        self.failure_count += usize::from(result.is_err());
        let (style, label, text) = match result {
            Ok(detail) => (SUCCESS_STYLE, "ok  ", detail),
            Err(error) => (FAILURE_STYLE, "FAIL", format!("{error:#}")),
        };
        self.output.write_text(style, label)?;
        self.output.write_text(PLAIN_STYLE, &format!("  {name}: {}\n", text.replace('\n', "\n      ")))?;
        Ok(self.output.flush()?)
    }

    fn print_check(&mut self, check: &Check) -> Result<()> {
        self.print_result(&check.name, check.outcome.clone().map_err(|error| anyhow!(error)))
    }
}

impl DoctorArgs {
    pub async fn execute_command(self) -> Result<()> {
        let mut printer = CheckPrinter { output: OutputStream::new(std::io::stdout()), failure_count: 0 };
        printer.print_result("git", check_git().await)?;
        if self.kubernetes.pool.is_some() {
            self.check_cluster(&mut printer).await?;
        } else {
            let pool = LocalPool::start(hosts::get_local_settings())?;
            printer.print_result("sandbox", check_local_sandbox(&pool).await)?;
            let test_turn = self.run_provider_test_turn(&pool, async |_| ()).await;
            printer.print_result("provider", test_turn.and_then(TestTurnResult::check_provider))?;
        }
        ensure!(printer.failure_count == 0, "{} of the checks failed", printer.failure_count);
        Ok(())
    }

    async fn check_cluster(&self, printer: &mut CheckPrinter) -> Result<()> {
        let checks = kubernetes::run_checks(&self.kubernetes).await;
        for check in &checks {
            printer.print_check(check)?;
        }
        if checks.iter().any(|check| check.blocks_claims) {
            return printer.print_result("sandbox and provider", Err(anyhow!("not tried, since they need a pod")));
        }
        let (pool, mut host_check) = (KubernetesPool::connect(self.kubernetes.clone()).await?, None);
        let test_turn =
            self.run_provider_test_turn(&pool, async |run| host_check = Some(pool.check_host(run).await)).await;
        // Without a standby host, only the test turn's host has a certificate to check.
        if let Some(check) =
            host_check.filter(|check| checks.iter().all(|earlier_check| earlier_check.name != check.name))
        {
            printer.print_check(&check)?;
        }
        match test_turn {
            Ok(test_turn) => {
                printer.print_result("sandbox", test_turn.check_sandbox())?;
                printer.print_result("provider", test_turn.check_provider())
            }
            Err(error) => printer.print_result("sandbox and provider", Err(error)),
        }
    }

    async fn run_provider_test_turn(
        &self,
        pool: &dyn Pool,
        inspect_run: impl AsyncFnOnce(&Run),
    ) -> Result<TestTurnResult> {
        let mut config = self.provider.create_run_config()?;
        config.binding = Some(Binding::new(&config.run_id, [], Policy::default()));
        let mut request = TurnRequest::new("Reply with the one word OK.");
        if let Some(model) = &self.provider.model {
            request = request.with_model(model.trim());
        }
        run_test_turn(pool, config, request, inspect_run).await
    }
}

async fn check_git() -> Result<String> {
    let version = GitCommand::new_isolated(Path::new("/"), "version").read_text().await;
    let version = version.context("install git, and put it on PATH")?;
    let version_numbers: Vec<u32> = version.split([' ', '.']).filter_map(|part| part.parse().ok()).collect();
    let [major, minor] = MIN_GIT_VERSION;
    ensure!(version_numbers[..] >= MIN_GIT_VERSION[..], "{version} is too old: install {major}.{minor} or later");
    Ok(version)
}

/// Runs the command `true` on a host from `pool`.
async fn check_local_sandbox(pool: &dyn Pool) -> Result<String> {
    let model = ScriptedModel::start(Duration::ZERO, |results| match results {
        [] => ScriptedReply { text: String::new(), tool_call: Some(("run_command", json!({"command": "true"}))) },
        [result, ..] => ScriptedReply { text: (*result).to_owned(), tool_call: None },
    });
    let model = model.await?;
    let config = RunConfig::new(RunId::random(), model.provider.clone());
    let test_turn = run_test_turn(pool, config, "Run it.".into(), async |_| ()).await?;
    let sandbox = test_turn.check_sandbox()?;
    let answer = test_turn.outcome?.answer;
    ensure!(answer.ends_with("[exit code 0]"), "the command `true` did not run: {answer}");
    Ok(sandbox)
}

/// Runs `request` on a host from `pool`, after calling `inspect_run` with its run.
async fn run_test_turn(
    pool: &dyn Pool,
    config: RunConfig,
    request: TurnRequest,
    inspect_run: impl AsyncFnOnce(&Run),
) -> Result<TestTurnResult> {
    let (log, run_id) = (TestTurnLog::default(), config.run_id.clone());
    let store = LogStore::new(&log, &log.cancellation);
    let report = drive_run(pool, &run_id, async { Ok(config) }, &store, async |run| {
        inspect_run(&run).await;
        let limits = TurnLimits { total_time: TEST_TURN_TIMEOUT, ..TurnLimits::default() };
        Ok(drive_turn(&HostTurn::new(RemoteAgentProxy::new(&run).with_limits(limits), request), &store).await)
    });
    let outcome = report.await?.outcome;
    let outcome = outcome.map_err(|error| log.retry_reason.into_inner().map_or(error.into(), |reason| anyhow!(reason)));
    Ok(TestTurnResult { sandbox: log.sandbox.into_inner(), outcome })
}

/// Records a test turn's sandbox, and cancels the turn at its first retry, whose reason is the diagnosis.
#[derive(Default)]
struct TestTurnLog {
    sandbox: OnceLock<SandboxSelected>,
    retry_reason: OnceLock<String>,
    cancellation: CancellationToken,
}

#[async_trait]
impl TurnLog for TestTurnLog {
    async fn append_events(&self, events: &[RunEvent]) -> Result<(), Error> {
        for event in events {
            match &event.event {
                Event::SandboxSelected(sandbox) => drop(self.sandbox.set(sandbox.clone())),
                Event::ModelRetry(retry) => {
                    let _ = self.retry_reason.set(retry.reason.clone());
                    self.cancellation.cancel();
                }
                _ => {}
            }
        }
        Ok(())
    }
}

struct TestTurnResult {
    sandbox: Option<SandboxSelected>,
    outcome: Result<Outcome>,
}

impl TestTurnResult {
    fn check_sandbox(&self) -> Result<String> {
        let sandbox = self.sandbox.as_ref().context("the host did not say how it confines commands")?;
        ensure!(sandbox.backend != "none", "{}", sandbox.reason);
        Ok(format!("{} ({})", sandbox.backend, sandbox.reason))
    }

    fn check_provider(self) -> Result<String> {
        let usage = self.outcome?.usage;
        Ok(format!("{} answered in {} ms", usage.model_id.as_deref().unwrap_or("the model"), usage.duration_ms))
    }
}
