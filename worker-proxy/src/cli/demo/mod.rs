//! `worker-proxy demo`: an end-to-end run on a sample project, with a scripted model.

mod script;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use git::GitCommand;
use worker_proxy::codec::event::ApprovalRequired;
use worker_proxy::{Approver, Decision, LocalPool, Repository, RunConfig, RunId};

use crate::renderer::{Layout, TerminalRenderer};
use crate::scripted_model::ScriptedModel;
use crate::session::Session;
use crate::workspace_target::{WorkspaceTarget, format_default_branch};
use crate::{exit, hosts, run};

const SAMPLE_FILES: [(&str, &str); 3] = [
    ("slug.sh", include_str!("sample/slug.sh")),
    ("test.sh", include_str!("sample/test.sh")),
    (".gitignore", "out/\n"),
];
const WORD_DELAY: Duration = Duration::from_millis(35);

const INTRODUCTION_MESSAGE: &str = "\
The model in this demo is scripted, and so are the approvals. The rest is real:
an agent host in its own process, mutual TLS, the tools, the sandbox and git.";
const NEXT_STEP_MESSAGE: &str = "
To use a real model, go to a repository of yours and run:
  OPENAI_API_KEY=... worker-proxy run --model MODEL \"your task\"";

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  worker-proxy demo\n  worker-proxy demo --json --keep")]
pub struct DemoArgs {
    /// Print one JSON event a line, and nothing else, on standard output
    #[arg(long)]
    json: bool,

    /// Keep the sample repository, to look at the branch afterwards
    #[arg(long)]
    keep: bool,
}

/// Approves every call but `git push`, instead of asking the user.
struct DenyPushApprover;

#[async_trait]
impl Approver for DenyPushApprover {
    async fn decide(&self, request: &ApprovalRequired) -> Decision {
        let is_push = request.command.as_ref().is_some_and(|command| command.contains("git push"));
        if is_push { Decision::Deny } else { Decision::APPROVE }
    }
}

impl DemoArgs {
    pub async fn execute_command(self) -> Result<()> {
        let cancellation = exit::install_signal_handlers()?;
        let directory = tempfile::Builder::new().prefix("turnbridge-demo-").disable_cleanup(self.keep).tempdir()?;
        let (project_directory, secret_file) = (directory.path().join("slug"), directory.path().join("deploy.key"));
        std::fs::write(&secret_file, "not for the agent\n")?;
        let repository =
            create_sample_repository(&project_directory).await.context("could not make the sample repository")?;

        let word_delay = if std::io::stdout().is_terminal() && !self.json { WORD_DELAY } else { Duration::ZERO };
        let model =
            ScriptedModel::start(word_delay, move |results| script::get_next_reply(&secret_file, results)).await?;
        let config = RunConfig::new(RunId::random(), model.provider.clone());
        let branch = repository.branch_from_working_tree(&format_default_branch(&config.run_id)).await?;
        let target = WorkspaceTarget::Branch(branch.clone().into(), PathBuf::new());
        let renderer = Arc::new(TerminalRenderer::new(Layout::Turn, self.json));
        let session = Session {
            task: script::TASK.to_owned(),
            config,
            model: None,
            turn_limits: hosts::get_turn_limits(),
            pool: Box::new(LocalPool::start(hosts::get_local_settings())?),
            renderer: renderer.clone(),
            approver: Arc::new(DenyPushApprover),
            cancellation,
        };

        renderer.print_note(INTRODUCTION_MESSAGE);
        renderer.print_message(&format!("\nTask: {}\n", script::TASK));
        let answer = run::run_turn(&session, &target).await?.answer;
        ensure!(
            answer.ends_with(script::SUCCESS_ANSWER) || answer == script::UNTESTED_ANSWER,
            "the demo did not go as scripted"
        );

        if self.keep {
            target.deliver_result(&renderer, true).await?;
        } else {
            renderer.print_message(&format!(
                "\nThe worker checked the host's commit, and put it on the branch {}:",
                branch.name()
            ));
            let patch = branch.read_patch(1 << 16).await?;
            renderer.print_patch(&patch[patch.find("--- a/").context("the branch holds no change")?..]);
        }
        renderer.print_note(NEXT_STEP_MESSAGE);
        Ok(())
    }
}

async fn create_sample_repository(project_directory: &Path) -> Result<Repository> {
    std::fs::create_dir(project_directory)?;
    for (name, content) in SAMPLE_FILES {
        std::fs::write(project_directory.join(name), content)?;
    }
    let git_command =
        |name| GitCommand::new_isolated(project_directory, name).with_author("Turnbridge", "turnbridge@localhost");
    git_command("init").args(["--quiet", "--initial-branch=main"]).read_bytes().await?;
    git_command("add").args(["--all"]).read_bytes().await?;
    git_command("commit").args(["--quiet", "--message=Add slug.sh and its tests"]).read_bytes().await?;
    Ok(Repository::open(project_directory)?)
}
