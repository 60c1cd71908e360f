//! A branch's base commit: reading its files, and recording it until a workflow approves the branch.
//!
//! The record is a ref in the worker's repository, so it outlives a worker that is killed.

use super::branch::RunBranch;
use super::git_repository::Repository;
use super::snapshot::SNAPSHOT_SUBJECT;
use crate::error::Error;

const UNAPPROVED_REF_PREFIX: &str = "refs/turnbridge/unapproved/";

impl RunBranch {
    /// Returns the contents of the file at `path` in the base commit, or `None` if there is no such file. Symbolic
    /// links within the repository are followed.
    pub(crate) async fn read_base_file(&self, path: &str) -> Result<Option<Vec<u8>>, Error> {
        let git = self.repository().build_git_command("cat-file").args(["--batch=%(objecttype)", "--follow-symlinks"]);
        let output = git.with_input(format!("{}:{path}\n", self.base_commit())).read_bytes().await?;
        Ok(output.strip_prefix(b"blob\n").and_then(|contents| contents.strip_suffix(b"\n")).map(<[u8]>::to_vec))
    }

    /// Returns the names of the files and directories at the root of the base commit.
    pub(crate) async fn list_base_entries(&self) -> Result<Vec<String>, Error> {
        let names = self
            .repository()
            .build_git_command("ls-tree")
            .args(["--name-only", "-z", self.base_commit()])
            .read_text()
            .await?;
        Ok(names.split_terminator('\0').map(str::to_owned).collect())
    }

    /// Records that no workflow has approved the commits after the base commit.
    pub(crate) async fn mark_unapproved(&self) -> Result<(), Error> {
        let arguments = [&format_unapproved_ref(self.name()), self.base_commit()];
        self.repository().build_git_command("update-ref").args(arguments).read_bytes().await?;
        Ok(())
    }

    /// Reverts [`Self::mark_unapproved`], for this branch, and for the one that it continues if that has the same tree.
    pub(crate) async fn unmark_unapproved(&self) -> Result<(), Error> {
        let read_tree = async |name| self.repository().read_branch_tip(name).await.ok().map(|tip| tip.tree);
        let mut names = vec![self.name()];
        if let Some(continued_branch) = self.continued_branch.as_deref()
            && read_tree(continued_branch).await == read_tree(self.name()).await
        {
            names.push(continued_branch);
        }
        for name in names {
            self.repository()
                .build_git_command("update-ref")
                .args(["-d", &format_unapproved_ref(name)])
                .read_bytes()
                .await?;
        }
        Ok(())
    }
}

impl Repository {
    /// Opens the existing branch `name`, for a worker that takes a run over. Its base commit is its tip, or the
    /// original base commit if a workflow on this repository left it unapproved.
    pub async fn existing_branch(&self, name: &str) -> Result<RunBranch, Error> {
        let reference = self.validate_branch_name(name).await?;
        self.fetch_ref(&reference, &reference).await?;
        let Some(base_commit) = self.find_unapproved_base(name).await? else {
            return Ok(RunBranch::new(self.clone(), name, &self.resolve_commit(&reference).await?, false));
        };
        let subject =
            self.build_git_command("log").args(["-1", "--no-show-signature", "--format=%s", &base_commit, "--"]);
        Ok(RunBranch::new(self.clone(), name, &base_commit, subject.read_text().await? == SNAPSHOT_SUBJECT))
    }

    /// Returns the branch `name` for a workflow, such that work which no earlier workflow approved is reviewed too.
    ///
    /// If an earlier workflow left `name` unapproved, this is [`Self::existing_branch`]. Otherwise it is
    /// [`Self::branch_from_working_tree`]; if `HEAD` is the tip of an unapproved branch, the new one has its base commit.
    pub async fn open_workflow_branch(&self, name: &str) -> Result<RunBranch, Error> {
        if self.find_unapproved_base(name).await?.is_some() {
            return self.existing_branch(name).await;
        }
        let continued_branch = self.find_unapproved_branch_at_head().await?;
        let mut branch = self.branch_from_working_tree(name).await?;
        if let Some((continued_name, base_commit)) = continued_branch {
            (branch.base_commit, branch.continued_branch) = (base_commit, Some(continued_name));
        }
        Ok(branch)
    }

    /// Returns the name and the base commit of a branch that has unapproved commits and whose tip is `HEAD`.
    async fn find_unapproved_branch_at_head(&self) -> Result<Option<(String, String)>, Error> {
        let arguments = ["--points-at=HEAD", "--format=%(objectname) %(refname:lstrip=2)", "refs/heads/"];
        // The command fails in a repository without commits, which has no such branch.
        let branches = self.build_git_command("for-each-ref").args(arguments).read_text().await.unwrap_or_default();
        for (tip, name) in branches.lines().filter_map(|line| line.split_once(' ')) {
            if let Some(base_commit) = self.find_unapproved_base(name).await?.filter(|base_commit| base_commit != tip) {
                return Ok(Some((name.to_owned(), base_commit)));
            }
        }
        Ok(None)
    }

    /// Returns the base commit that [`RunBranch::mark_unapproved`] recorded for the branch `name`, unless the branch
    /// has since been deleted or rewritten without that commit.
    async fn find_unapproved_base(&self, name: &str) -> Result<Option<String>, Error> {
        let git =
            self.build_git_command("for-each-ref").args(["--format=%(refname) %(objectname)", UNAPPROVED_REF_PREFIX]);
        let (refs, expected_ref) = (git.read_text().await?, format_unapproved_ref(name));
        let Some(base_commit) = refs.lines().find_map(|line| line.strip_prefix(&expected_ref)?.strip_prefix(' '))
        else {
            return Ok(None);
        };
        let git =
            self.build_git_command("merge-base").args(["--is-ancestor", base_commit, &format!("refs/heads/{name}")]);
        Ok(git.read_bytes().await.is_ok().then(|| base_commit.to_owned()))
    }
}

/// Percent-encodes slashes, so that the ref of a deleted branch `a` cannot conflict with that of a branch `a/b`.
fn format_unapproved_ref(branch_name: &str) -> String {
    format!("{UNAPPROVED_REF_PREFIX}{}", branch_name.replace('%', "%25").replace('/', "%2F"))
}
