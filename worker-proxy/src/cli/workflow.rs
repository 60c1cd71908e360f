//! `worker-proxy workflow`: a task, two reviews, the tests and a summary.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use worker_proxy::{
    AgentProfile, ErrorCode, NotTestedCause, Report, Repository, Role, RunBranch, Status, TestCommand, Workflow,
};

use crate::exit::create_usage_error;
use crate::renderer::{Layout, TerminalRenderer};
use crate::session::SessionArgs;
use crate::task;
use crate::workspace_target::WorkspaceTarget;

const HELP_EXAMPLES: &str = "\
It needs a git repository, and leaves the result as a new branch. The exit code is 0 only if the tests passed \
on that branch and every reviewer approved it, or if there was nothing to change. To continue a workflow that was \
interrupted or blocked, run it again with --branch and its branch.

Examples:
  worker-proxy workflow --model gpt-6.2-sol \"Add a --quiet flag, with a test\"
  worker-proxy workflow -m gpt-6.2-sol --test-command \"make check\" -f task.md
  worker-proxy workflow -m gpt-6.2-sol --build-network --charter rubberduck=review.md -f task.md";

#[derive(clap::Args)]
#[command(after_help = HELP_EXAMPLES)]
pub struct WorkflowArgs {
    /// How many revisions the reviews and the tests together may request
    #[arg(long, value_name = "COUNT", default_value_t = Workflow::DEFAULT_MAX_REVISIONS)]
    max_revisions: u32,

    /// The shell command that builds and tests the project, and must succeed for an approval [default: `test` in
    /// turnbridge.toml, else the usual command for the project's manifest]
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    test_command: Option<String>,

    /// Kill the test command after this long, and treat that as a failed test [default: 720]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    test_timeout: Option<u32>,

    /// Let the test command and Build/Test use the network, to download dependencies
    #[arg(long)]
    build_network: bool,

    /// Replace the instructions of worker, rai, rubberduck, build-test or scribe. May be repeated
    #[arg(long, value_name = "AGENT=FILE", value_parser = parse_charter)]
    charter: Vec<(Role, PathBuf)>,

    #[command(flatten)]
    session: SessionArgs,
}

fn parse_charter(argument: &str) -> Result<(Role, PathBuf), String> {
    let role_and_file =
        argument.split_once('=').and_then(|(role, file)| Some((Role::from_str(role, true).ok()?, file.into())));
    role_and_file
        .ok_or_else(|| format!("expected AGENT=FILE, where AGENT is one of {}", Role::ALL.map(Role::id).join(", ")))
}

impl WorkflowArgs {
    pub async fn execute_command(self) -> Result<()> {
        let profiles = Role::ALL.into_iter().map(|role| self.build_profile(role)).collect::<Result<Vec<_>>>()?;
        if self.session.hosts.count_fixed_hosts() == Some(1) {
            return Err(create_usage_error(
                "a host serves one run, and each build needs its own: give --host at least twice",
            ));
        }
        let session = self.session.open_session(Layout::Workflow, None).await?;
        let (branch, subdirectory) =
            self.session.workspace.create_run_branch(&session.config.run_id, Repository::open_workflow_branch).await?;
        let target = WorkspaceTarget::Branch(branch.clone().into(), subdirectory);
        target.print_location(&session.renderer);

        let mut workflow = Workflow::new(session.config, branch.clone())
            .with_max_revisions(self.max_revisions)
            .with_approver(session.approver)
            .with_log(session.renderer.clone())
            .with_cancellation_token(session.cancellation);
        for profile in profiles {
            let is_worker = profile.role() == Role::Worker;
            workflow =
                workflow.with_profile(if is_worker { profile.with_limits(session.turn_limits) } else { profile });
        }
        if let Some(model) = session.model {
            workflow = workflow.with_model(model.trim());
        }
        if let Some(command) = &self.test_command {
            workflow = workflow.with_test_command(command);
        }
        if let Some(seconds) = self.test_timeout {
            workflow = workflow.with_test_timeout(Duration::from_secs(seconds.into()));
        }
        let report: Result<Report> = async {
            print_plan(&workflow, &branch, &session.renderer).await?;
            let report = workflow.run(session.pool.as_ref(), &target.build_prompt(&session.task)).await?;
            session.renderer.print_report(&report, branch.name())?;
            Ok(report)
        }
        .await;
        session.pool.settle().await;
        let is_approved = report.as_ref().is_ok_and(|report| report.status == Status::Approved);
        let delivery_result = target.deliver_result(&session.renderer, is_approved).await;
        match report? {
            Report { status: Status::Approved | Status::NoChanges, .. } => delivery_result,
            Report { status, not_tested_cause: Some(cause), .. } => bail!("the work is {status}. {cause}"),
            Report { status, .. } => bail!("the work is {status}"),
        }
    }

    fn build_profile(&self, role: Role) -> Result<AgentProfile> {
        let mut profile = AgentProfile::for_role(role);
        if let Some((_, file)) = self.charter.iter().rfind(|(charter_role, _)| *charter_role == role) {
            profile = profile.with_charter(read_charter(file)?);
        }
        Ok(if role == Role::BuildTest && self.build_network { profile.with_network() } else { profile })
    }
}

/// Prints the test command, and any earlier work that will be reviewed, before the first model request.
async fn print_plan(workflow: &Workflow, branch: &RunBranch, renderer: &TerminalRenderer) -> Result<()> {
    match workflow.find_test_command().await {
        Ok(Some(TestCommand { command, source_file, .. })) => {
            renderer.print_note(&format!("Test command, from {}: {command}", source_file.unwrap_or("--test-command")));
        }
        Ok(None) => renderer.print_message(&format!("No change can be approved. {}.", NotTestedCause::NoTestCommand)),
        Err(error) if error.code == ErrorCode::WorkspaceGitFailed => return Err(error.into()),
        Err(error) => return Err(create_usage_error(error.message)),
    }
    let diffstat = branch.read_diffstat().await?;
    if !diffstat.is_empty() {
        let (name, base_commit) = (branch.name(), branch.base_commit());
        renderer.print_message(&format!(
            "The branch {name} holds unapproved work since {base_commit:.12}, which is reviewed too: {diffstat}"
        ));
    }
    Ok(())
}

fn read_charter(file: &Path) -> Result<String> {
    let charter = Some(task::read_text_file(file)?).filter(|charter| !charter.is_empty());
    charter.ok_or_else(|| create_usage_error(format!("the charter {} is empty", file.display())))
}
