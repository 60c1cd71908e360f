//! `worker-proxy`: delegates a task to a sandboxed agent host, from a terminal or a script.

mod approver;
mod cluster;
mod demo;
mod directory_copy;
mod doctor;
mod exit;
mod external_git_dir;
mod file_backup;
mod hosts;
mod provider;
mod renderer;
mod run;
mod sanitize;
mod scripted_model;
mod session;
mod shell;
mod task;
mod workflow;
mod workspace_target;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use telemetry::{TraceParent, TraceSpan, metrics};
use worker_proxy::LocalPool;

const HELP_EXAMPLES: &str = "\
Examples:
  worker-proxy demo
  worker-proxy run --model gpt-6.2-sol \"Make the failing test pass\"
  worker-proxy workflow --model gpt-6.2-sol --task-file task.md
  worker-proxy doctor --model gpt-6.2-sol

Exit codes: 0 done, 1 failed or blocked, 2 wrong usage, 130 cancelled.";

/// Delegates a coding task to an agent in a sandboxed host, on this machine or in Kubernetes.
#[derive(Parser)]
#[command(name = "worker-proxy", version, after_help = HELP_EXAMPLES, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    telemetry: telemetry::TelemetryFlags<WorkerProxy>,
}

struct WorkerProxy;

impl telemetry::Program for WorkerProxy {
    const NAME: &str = "worker-proxy";
    const ENV_PREFIX: &str = "TURNBRIDGE";
    const DEFAULT_LOG_FILTER: &str = "warn,kube=off";

    fn list_metric_groups() -> Vec<metrics::MetricGroup> {
        vec![metrics::WORKER, metrics::MANAGER]
    }
}

#[derive(Subcommand)]
enum Command {
    /// Watch an agent fix a sample project. Needs no key and no cluster
    Demo(demo::DemoArgs),
    /// Give one task to an agent
    Run(run::RunArgs),
    /// Give a task to a worker, and have the result reviewed, built, tested and summed up
    Workflow(workflow::WorkflowArgs),
    /// Check git, the sandbox, the model provider and the cluster, and say how to fix what is wrong
    Doctor(doctor::DoctorArgs),
    #[command(flatten)]
    Cluster(cluster::ClusterCommand),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(worker-proxy completions bash)")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    LocalPool::become_host_if_asked();
    exit::report_result(run_with_telemetry(Cli::parse()))
}

#[tokio::main(worker_threads = 2)]
async fn run_with_telemetry(Cli { command, telemetry }: Cli) -> Result<()> {
    let exporters = telemetry.start().await?;
    let result = dispatch_command(command).await;
    exporters.flush_spans().await;
    result
}

/// Runs `command` in a span called `name`, which is a child of `TRACEPARENT` if that is set.
async fn run_in_trace(name: &str, command: impl Future<Output = Result<()>>) -> Result<()> {
    let span =
        TraceParent::parse(std::env::var("TRACEPARENT").ok().as_deref()).in_scope(|| TraceSpan::for_command(name));
    span.run_in_span(Box::pin(command)).await.inspect_err(|_| span.set_error("command_failed"))
}

async fn dispatch_command(command: Command) -> Result<()> {
    match command {
        Command::Demo(demo) => run_in_trace("demo", demo.execute_command()).await,
        Command::Run(run) => run_in_trace("run", run.execute_command()).await,
        Command::Workflow(workflow) => run_in_trace("workflow", workflow.execute_command()).await,
        Command::Doctor(doctor) => doctor.execute_command().await,
        Command::Cluster(command) => command.execute_command().await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "worker-proxy", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}
