//! Parses the command line and runs the subcommand.

use std::{io::Write, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use telemetry::metrics;

use super::{runs, serve, token};
use crate::{policy::GatewayPolicy, release::read_directory, run::TurnFactory};

/// Opens published Turnbridge agents to outside callers over A2A 1.0.
#[derive(Parser)]
#[command(
    name = "a2a-gateway",
    version,
    after_help = "\
Examples:
  a2a-gateway dev --data .gateway --releases releases
  a2a-gateway token --data .gateway --tenant acme --subject me --scope 'runs:submit observe'
  a2a-gateway runs --data .gateway"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    telemetry: telemetry::TelemetryFlags<GatewayProgram>,
}

struct GatewayProgram;

impl telemetry::Program for GatewayProgram {
    const NAME: &str = "a2a-gateway";
    const ENV_PREFIX: &str = "A2A_GATEWAY";
    const DEFAULT_LOG_FILTER: &str = "info,rmcp=warn,sqlx=warn";

    fn list_metric_groups() -> Vec<metrics::MetricGroup> {
        vec![metrics::GATEWAY, metrics::WORKER]
    }
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve in production
    #[command(after_help = "\
Example:
  A2A_GATEWAY_DATABASE=postgres://gateway@db/gateway a2a-gateway serve \\
    --public-url https://agents.example.com --tls-dir tls --signing-key key.pem \\
    --policy policy.yaml --releases releases --pool turnbridge")]
    Serve(Box<serve::ServeArgs>),
    /// Serve on this machine: SQLite, local hosts, and a signing key kept in a directory
    #[command(after_help = "\
Example:
  a2a-gateway dev --listen 127.0.0.1:8080 --data .gateway --releases releases
  curl http://127.0.0.1:8080/agents/acme/reviewer/.well-known/agent-card.json")]
    Dev(Box<serve::DevArgs>),
    /// Print a bearer token for `dev`
    #[command(after_help = "\
Example:
  a2a-gateway token --data .gateway --tenant acme --subject me --scope 'runs:submit runs:approve'")]
    Token(token::TokenArgs),
    /// List runs, or show one with its origin, states and receipts
    #[command(after_help = "\
Examples:
  a2a-gateway runs --data .gateway --state waiting-for-approval
  a2a-gateway runs --database /var/lib/turnbridge/gateway.db --json --events RUN_ID")]
    Runs(runs::RunsArgs),
    /// Check release files, and print each release with its content hash
    #[command(after_help = "\
Example:
  a2a-gateway check --policy policy.yaml releases")]
    Check {
        /// A release file, or a directory of them
        releases: PathBuf,
        /// Also check this policy file, and the releases against it
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
    },
    /// Print a completion script for a shell
    #[command(after_help = "\
Example:
  a2a-gateway completions bash > ~/.local/share/bash-completion/completions/a2a-gateway")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Runs the program. With a `turn_factory`, `serve` and `dev` use its turns in place of agent hosts.
pub fn main(turn_factory: Option<TurnFactory>) -> ExitCode {
    let Cli { command, telemetry } = Cli::parse();
    let main_future = async {
        let exporters = telemetry.start().await?;
        let outcome = command.run_subcommand(turn_factory).await;
        exporters.flush_spans().await;
        outcome
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| runtime.block_on(main_future));
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of standard output, such as `head`, has exited.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run_subcommand(self, turn_factory: Option<TurnFactory>) -> anyhow::Result<()> {
        let out = &mut std::io::stdout();
        match self {
            Self::Serve(flags) => flags.into_service()?.serve_until_shutdown(turn_factory).await?,
            Self::Dev(flags) => flags.into_service()?.serve_until_shutdown(turn_factory).await?,
            Self::Token(flags) => writeln!(out, "{}", flags.sign_token()?)?,
            Self::Runs(flags) => flags.print_runs(out).await?,
            Self::Check { releases, policy } => {
                let policy = policy.as_deref().map(GatewayPolicy::read).transpose()?;
                for file in read_directory(&releases, policy.as_ref())? {
                    let release = &file.release;
                    writeln!(out, "{} {} {:?} {}", release.get_agent_id(), release.version, release.status, file.hash)?;
                }
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "a2a-gateway", &mut script);
                out.write_all(&script)?;
            }
        }
        Ok(())
    }
}
