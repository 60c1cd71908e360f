//! `worker-proxy run`: runs one task as a single turn.

use anyhow::Result;
use worker_proxy::engine::{HostTurn, LogStore, TurnReport, drive_run, drive_turn};
use worker_proxy::{Outcome, RemoteAgentProxy, TurnRequest};

use crate::external_git_dir::ExternalGitDir;
use crate::hosts::HostLocation;
use crate::renderer::Layout;
use crate::session::{Session, SessionArgs};
use crate::workspace_target::WorkspaceTarget;

const HELP_EXAMPLES: &str = "\
In a git repository the agent works on a copy of the working tree, uncommitted changes included, and the result is \
left as a new branch. In any other directory it works on a copy too, and its changes are applied when the turn has \
succeeded.

Examples:
  OPENAI_API_KEY=... worker-proxy run --model gpt-6.2-sol \"Make the failing test pass\"
  worker-proxy run --base-url http://127.0.0.1:11434/v1 --model qwen3 \"What does src/main.rs do?\"
  worker-proxy run --provider anthropic --model claude-sonnet-5-5 --json <task.md
  worker-proxy run --pool turnbridge --git-server https://git.example/app.git -m gpt-6.2-sol -f task.md";

#[derive(clap::Args)]
#[command(after_help = HELP_EXAMPLES)]
pub struct RunArgs {
    #[command(flatten)]
    session: SessionArgs,

    /// Change the directory itself, not a copy. The agent can then also write .git, whose settings git executes
    #[arg(long, conflicts_with_all = ["branch", "git_server"], help_heading = "Workspace")]
    in_place: bool,
}

impl RunArgs {
    pub async fn execute_command(self) -> Result<()> {
        let location = self.session.hosts.get_location();
        let git_dir = match self.session.workspace.resolve_directory() {
            Ok(directory) if self.in_place => ExternalGitDir::find_for_workspace(&directory).await,
            _ => None,
        };
        let granted_git_dir = git_dir.as_ref().filter(|dir| dir.is_grantable && location == HostLocation::Local);
        let session = self.session.open_session(Layout::Turn, granted_git_dir.map(|dir| dir.path.as_path())).await?;
        let target = self.session.workspace.create_target(&session.config.run_id, self.in_place, location).await?;
        target.print_location(&session.renderer);
        if let Some(git_dir) = &git_dir {
            session.renderer.print_note(&git_dir.describe_access(granted_git_dir.is_some()));
        }

        let outcome = run_turn(&session, &target).await;
        let answer = outcome.as_ref().ok().map(|outcome| outcome.answer.as_str());
        let print_result = target.print_json_result(&session.renderer, answer).await;
        let delivery_result = target.deliver_result(&session.renderer, outcome.is_ok()).await;
        session.pool.settle().await;
        outcome.and(delivery_result).and(print_result)
    }
}

/// Runs the session's task on `target` as one turn of the engine.
pub async fn run_turn(session: &Session, target: &WorkspaceTarget) -> Result<Outcome> {
    let Session { task, config, model, turn_limits, pool, renderer, approver, cancellation } = session;
    let mut request = TurnRequest::new(target.build_prompt(task));
    if let Some(model) = model {
        request = request.with_model(model.trim());
    }
    let store = &LogStore::new(renderer.as_ref(), cancellation);
    let report = drive_run(pool.as_ref(), &config.run_id, target.configure_run(config.clone()), store, async |run| {
        let agent = RemoteAgentProxy::new(&run).with_approver(approver.clone()).with_limits(*turn_limits);
        Ok(drive_turn(&HostTurn::new(agent, request).with_write_back(target.get_branch()), store).await)
    });
    let TurnReport { outcome, write_back } = report.await?;
    renderer.flush_line();
    match (&outcome, write_back) {
        (Ok(_), _) | (_, Ok(0)) => {}
        (Err(_), Ok(_)) => {
            renderer.print_message("The turn did not finish. Its edits are kept, and may be incomplete.")
        }
        // The outcome holds the same error as the write-back, and the caller prints it.
        (Err(turn_error), Err(error)) if *turn_error == error => {}
        (Err(_), Err(error)) => renderer.print_message(&format!("The unfinished turn's edits may be lost: {error}")),
    }
    Ok(outcome?)
}
