//! Where the agent works, and how its result is delivered to the user.

use std::path::{Path, PathBuf};

use anyhow::Result;
use worker_proxy::codec::{ErrorCode, WorkspaceSpec};
use worker_proxy::{Error, GitServer, Repository, RunBranch, RunConfig, RunId, Secret};

use crate::directory_copy::DirectoryCopy;
use crate::exit::create_usage_error;
use crate::hosts::HostLocation;
use crate::provider::read_env_variable;
use crate::renderer::TerminalRenderer;
use crate::shell::quote_word;

const SUBMODULES_NOTICE: &str = "Submodules are empty in this copy, and must not be changed.";

#[derive(clap::Args)]
#[command(next_help_heading = "Workspace")]
pub struct WorkspaceArgs {
    /// The directory to work on [default: the current one; with --pool, an empty one in the pod]
    #[arg(long, short, value_name = "DIR")]
    workspace: Option<PathBuf>,

    /// Name the new branch that holds the result [default: turnbridge/ and the run's id]
    #[arg(long, short, value_name = "NAME")]
    branch: Option<String>,

    /// Pass the branch through this HTTPS repository, for hosts that cannot see the directory. Uncommitted changes to
    /// tracked files are pushed there too. The token comes from TURNBRIDGE_GIT_TOKEN
    #[arg(long, value_name = "URL")]
    git_server: Option<String>,

    /// A PEM file with that server's certificate authority
    #[arg(long, value_name = "FILE", requires = "git_server")]
    pub git_ca_file: Option<PathBuf>,
}

pub enum WorkspaceTarget {
    /// An empty directory, which is deleted with the host.
    Empty,
    /// The user's own directory.
    InPlace(PathBuf),
    /// A checkout of a directory that is not in git.
    Copy(Box<DirectoryCopy>),
    /// A checkout of a branch, and the directory that the user named, relative to the repository's root.
    Branch(Box<RunBranch>, PathBuf),
}

impl WorkspaceArgs {
    /// Creates the target of `run`: a branch or a copy, unless `in_place` is set.
    pub async fn create_target(
        &self,
        run_id: &RunId,
        in_place: bool,
        location: HostLocation,
    ) -> Result<WorkspaceTarget> {
        let needs_git = self.branch.is_some() || self.git_server.is_some();
        match &self.workspace {
            None if location == HostLocation::Cluster && !in_place && !needs_git => return Ok(WorkspaceTarget::Empty),
            // Only the host can check whether it has this directory.
            Some(directory) if location != HostLocation::Local && directory.is_absolute() && !directory.exists() => {
                let advice = "is not on this machine. If the host has it, add --in-place";
                let create_error = || create_usage_error(format!("--workspace {} {advice}", directory.display()));
                return in_place.then(|| WorkspaceTarget::InPlace(directory.clone())).ok_or_else(create_error);
            }
            _ => {}
        }
        let directory = self.resolve_directory()?;
        if in_place {
            return Ok(WorkspaceTarget::InPlace(directory));
        }
        if needs_git || Repository::discover(&directory).await?.is_some() {
            let (branch, subdirectory) = self.create_run_branch(run_id, Repository::branch_from_working_tree).await?;
            return Ok(WorkspaceTarget::Branch(branch.into(), subdirectory));
        }
        let path = directory.display();
        if location == HostLocation::Cluster {
            let advice = "a pod can have no copy of it. Make it a repository, or add --in-place";
            return Err(create_usage_error(format!("git tracks nothing in {path}, so {advice}")));
        }
        let temp_directory = std::env::temp_dir().canonicalize()?;
        if contains_home(&directory) || temp_directory.starts_with(&directory) {
            let advice = "run this in a project's directory, or name one with --workspace";
            return Err(create_usage_error(format!("the agent could read and change all of {path}: {advice}")));
        }
        let repository_parent = if location == HostLocation::Local { &temp_directory } else { &directory };
        let copy = DirectoryCopy::create(&directory, repository_parent).await;
        let context = format!("cannot copy {path} for the agent, which --in-place would not need");
        Ok(WorkspaceTarget::Copy(copy.map_err(|error| error.context(context))?.into()))
    }

    /// Calls `open_branch` with the repository and the branch's name. Also returns the directory that the user named,
    /// relative to the repository's root.
    pub async fn create_run_branch(
        &self,
        run_id: &RunId,
        open_branch: impl AsyncFnOnce(&Repository, &str) -> Result<RunBranch, Error>,
    ) -> Result<(RunBranch, PathBuf)> {
        let directory = self.resolve_directory()?;
        let create_untracked_error =
            || create_usage_error(format!("git tracks nothing in {}, so there can be no branch", directory.display()));
        let mut repository = Repository::discover(&directory).await?.ok_or_else(create_untracked_error)?;
        if contains_home(repository.directory()) {
            let advice = "which is too much to copy for an agent: use `run --in-place` in one directory of it";
            return Err(create_usage_error(format!(
                "the repository is all of {}, {advice}",
                repository.directory().display()
            )));
        }
        if let Some(url) = &self.git_server {
            let server = GitServer::new(url).map_err(|error| create_usage_error(format!("--git-server {error}")))?;
            let server = server.with_ca_file(self.git_ca_file.as_ref().map(std::path::absolute).transpose()?);
            repository =
                repository.through(server.with_token(read_env_variable("TURNBRIDGE_GIT_TOKEN").map(Secret::new)));
        }
        let name = self.branch.clone().unwrap_or_else(|| format_default_branch(run_id));
        let branch = open_branch(&repository, &name).await.map_err(|error| match error.code {
            ErrorCode::WorkspaceBranchExists | ErrorCode::WorkspaceSourceRefInvalid => {
                create_usage_error(error.message)
            }
            _ => error.into(),
        })?;
        Ok((branch, directory.strip_prefix(repository.directory())?.to_owned()))
    }

    /// The canonical path of `--workspace`, or of the current directory.
    pub fn resolve_directory(&self) -> Result<PathBuf> {
        let path = self.workspace.as_deref().unwrap_or(Path::new("."));
        let directory = path.canonicalize().ok().filter(|directory| directory.is_dir());
        directory.ok_or_else(|| create_usage_error(format!("--workspace {} is not a directory", path.display())))
    }
}

/// Whether `directory` is or contains the user's home directory, which holds their credentials.
fn contains_home(directory: &Path) -> bool {
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    directory.parent().is_none() || home.is_some_and(|home| home.starts_with(directory))
}

pub fn format_default_branch(run_id: &RunId) -> String {
    format!("turnbridge/{:.8}", run_id.as_str())
}

impl WorkspaceTarget {
    /// The branch that receives the agent's changes, if it works on a checkout.
    pub fn get_branch(&self) -> Option<&RunBranch> {
        match self {
            Self::Empty | Self::InPlace(_) => None,
            Self::Copy(copy) => Some(&copy.branch),
            Self::Branch(branch, _) => Some(branch),
        }
    }

    /// Sets the workspace of `config` to this target.
    pub async fn configure_run(&self, config: RunConfig) -> Result<RunConfig, Error> {
        match self {
            Self::Empty => Ok(config),
            Self::InPlace(directory) => Ok(RunConfig { workspace: WorkspaceSpec::Shared(directory.clone()), ..config }),
            Self::Copy(copy) => copy.branch.writable(config).await,
            Self::Branch(branch, _) => branch.writable(config).await,
        }
    }

    pub fn print_location(&self, renderer: &TerminalRenderer) {
        renderer.print_note(&match self {
            Self::Empty => "Working in an empty directory in the pod. Its files are not kept.".to_owned(),
            Self::InPlace(directory) => format!("Working in place, in {}", directory.display()),
            Self::Copy(copy) => format!("Working on a copy of {}", copy.directory.display()),
            Self::Branch(branch, _) => {
                let changes = if branch.snapshot_commit().is_some() { ", with your uncommitted changes" } else { "" };
                format!("Working on a copy of {}{changes}", branch.repository().directory().display())
            }
        });
        if self.has_submodules() {
            renderer.print_message(SUBMODULES_NOTICE);
        }
    }

    fn has_submodules(&self) -> bool {
        matches!(self, Self::Branch(branch, _) if branch.repository().directory().join(".gitmodules").exists())
    }

    /// Appends to `task` how the agent's workspace differs from the user's directory.
    pub fn build_prompt(&self, task: &str) -> String {
        let mut prompt = task.to_owned();
        if let Self::Branch(_, subdirectory) = self
            && !subdirectory.as_os_str().is_empty()
        {
            prompt += &format!("\n\n(This was asked from the directory {}/ of the workspace.)", subdirectory.display());
        }
        if self.has_submodules() {
            prompt += &format!("\n\n({SUBMODULES_NOTICE})");
        }
        if matches!(self, Self::Copy(copy) if copy.has_ignore_rules) {
            prompt += "\n\n(Files that a .gitignore names are not in this copy, and any that you write are not kept.)";
        }
        prompt
    }

    /// With `--json`, prints the `run.finished` line, if there is an `answer` or a changed file.
    pub async fn print_json_result(&self, renderer: &TerminalRenderer, answer: Option<&str>) -> Result<()> {
        let changed_files = match self.get_branch() {
            Some(branch) if renderer.is_json() => branch.list_changed_files().await?,
            _ => Vec::new(),
        };
        let branch = match self {
            Self::Branch(branch, _) if !changed_files.is_empty() => Some(branch.name()),
            _ => None,
        };
        if answer.is_some() || !changed_files.is_empty() {
            renderer.print_run_finished(branch, answer, &changed_files)?;
        }
        Ok(())
    }

    /// Prints the changed files and how to view them, or deletes a branch that has no change. Changes are applied, or
    /// offered for merging, only if `is_success`.
    pub async fn deliver_result(self, renderer: &TerminalRenderer, is_success: bool) -> Result<()> {
        let branch = match self {
            Self::Empty | Self::InPlace(_) => return Ok(()),
            Self::Copy(copy) => return copy.deliver_result(renderer, is_success).await,
            Self::Branch(branch, _) => branch,
        };
        if branch.delete_if_unchanged().await? {
            renderer.print_note("No change was kept, so there is no branch.");
            return Ok(());
        }
        renderer.print_changes(&format!("The result is on the branch {}", branch.name()), &branch).await?;

        let root = branch.repository().directory();
        let git = match std::env::current_dir() {
            Ok(current_directory) if current_directory == root => "git".to_owned(),
            _ => format!("git -C {}", quote_word(root)),
        };
        let name = quote_word(branch.name());
        renderer.print_message(&format!("  See it:   {git} diff {:.12} {name}", branch.base_commit()));
        if is_success {
            renderer.print_message(&match branch.snapshot_commit() {
                // `git merge` would refuse to overwrite the uncommitted changes that the snapshot holds.
                Some(snapshot) => {
                    format!("  Take it:  {git} diff-tree -p --binary {snapshot:.12} {name} | {git} apply")
                }
                None => format!("  Take it:  {git} merge {name}"),
            });
        }
        Ok(())
    }
}
