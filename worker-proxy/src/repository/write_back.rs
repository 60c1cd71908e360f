//! Verifies a write-back that a host reports, and only then moves the branch.

use codec::{ErrorCode, RunId, WriteBack};
use git::{Change, GitError, TreeEntryKind, format_write_back_prefix};

use super::git_repository::{RefTarget, Repository, format_branch_ref};
use crate::error::Error;

/// Verifies `write_back` and fast-forwards `branch` to it. Returns the number of changed paths.
pub(super) async fn apply_write_back(
    repository: &Repository,
    branch: &str,
    run_id: &RunId,
    write_back: &WriteBack,
) -> Result<u64, Error> {
    let Some(pushed_ref) = verify_fields(write_back, run_id, branch)? else {
        return Ok(0);
    };
    let (base_commit, tip) = (&write_back.base_commit_sha, repository.read_branch_tip(branch).await?);
    let is_applied = tip.tree == write_back.result_tree_sha
        || (tip.commit != *base_commit && is_ancestor(repository, &write_back.result_commit_sha, &tip.commit).await);
    if !is_applied {
        verify_commit(repository, write_back, pushed_ref).await?;
    }
    let diff = read_raw_diff(repository, base_commit, &write_back.result_tree_sha).await?;
    let changes: Vec<_> = Change::parse(&diff).collect();
    if !is_applied {
        verify_changes(&changes, write_back)?;
        move_branch(repository, branch, &tip, write_back, pushed_ref).await?;
    }
    report_changed_submodules(&changes).map(|()| write_back.changed_path_count)
}

/// Applies the base commit of `next_write_back`, if the host pushed it and the worker never received its report. That
/// happens when a turn completes after the worker has stopped reading it. Returns the number of changed paths.
pub(super) async fn apply_unreported_write_back(
    repository: &Repository,
    branch: &str,
    run_id: &RunId,
    next_write_back: &WriteBack,
) -> Result<u64, Error> {
    verify_fields(next_write_back, run_id, branch)?;
    let (commit, tip) = (&next_write_back.base_commit_sha, repository.read_branch_tip(branch).await?);
    if tip.commit == *commit {
        return Ok(0);
    }
    let pattern = format_write_back_prefix(run_id) + "*";
    repository.fetch_ref(&pattern, &pattern).await?;
    let list_refs = repository.build_git_command("for-each-ref").args(["--count=1", "--format=%(refname) %(tree)"]);
    let output = list_refs.args(["--points-at", commit, &pattern]).read_text().await?;
    let Some((pushed_ref, tree)) = output.split_once(' ') else { return Ok(0) };
    let diff = read_raw_diff(repository, &tip.commit, commit).await?;
    let unreported_write_back = WriteBack {
        writeback_ref: Some(pushed_ref.to_owned()),
        base_commit_sha: tip.commit,
        result_commit_sha: commit.clone(),
        result_tree_sha: tree.to_owned(),
        changed_path_count: Change::parse(&diff).count() as u64,
        has_changes: true,
        ..next_write_back.clone()
    };
    apply_write_back(repository, branch, run_id, &unreported_write_back).await
}

async fn move_branch(
    repository: &Repository,
    branch: &str,
    tip: &RefTarget,
    write_back: &WriteBack,
    pushed_ref: &str,
) -> Result<(), Error> {
    let (base_commit, result_commit) = (&write_back.base_commit_sha, &write_back.result_commit_sha);
    let build_error = |code, cause: &str| {
        let recovery = format!("The turn's work is kept as the commit {result_commit}, at {pushed_ref}");
        Error::permanent(code, format!("the branch {branch} {cause}. {recovery}"))
    };
    if tip.commit != *base_commit {
        return Err(build_error(ErrorCode::WritebackBaseMismatch, "has moved since the turn began"));
    }
    if !tip.worktree_path.is_empty() {
        return Err(build_error(ErrorCode::WritebackBranchInUse, &format!("is checked out in {}", tip.worktree_path)));
    }
    let reference = format_branch_ref(branch);
    if let Err(error) = repository.push_ref(&reference, base_commit, result_commit).await {
        let has_moved = error.to_string().contains("(stale info)");
        let code = if has_moved { ErrorCode::WritebackBaseMismatch } else { ErrorCode::WorkspaceGitFailed };
        return Err(build_error(code, &format!("could not be moved on the server: {error}")));
    }
    let transaction =
        format!("update {reference} {result_commit} {base_commit}\ndelete {pushed_ref} {result_commit}\n");
    repository.build_git_command("update-ref").args(["--stdin"]).with_input(transaction).read_bytes().await?;
    if let Err(error) = repository.push_ref(pushed_ref, result_commit, "").await {
        let run_id = &write_back.run_id;
        tracing::warn!(run_id, %error, "could not delete an applied write-back's ref from the server");
    }
    Ok(())
}

async fn is_ancestor(repository: &Repository, ancestor: &str, descendant: &str) -> bool {
    repository.build_git_command("merge-base").args(["--is-ancestor", ancestor, descendant]).read_bytes().await.is_ok()
}

async fn read_raw_diff(repository: &Repository, old_tree: &str, new_tree: &str) -> Result<Vec<u8>, GitError> {
    repository
        .build_git_command("diff-tree")
        .args(Change::DIFF_OPTIONS)
        .args(["-r", old_tree, new_tree, "--"])
        .read_bytes()
        .await
}

/// Runs the checks that need no git, so that git receives only well-formed names. Returns the pushed ref, or `None`
/// if nothing changed.
fn verify_fields<'a>(write_back: &'a WriteBack, run_id: &RunId, branch: &str) -> Result<Option<&'a str>, Error> {
    let WriteBack { base_commit_sha, result_commit_sha, result_tree_sha, writeback_ref, .. } = write_back;
    let is_hex = |text: &str| text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let object_ids = [base_commit_sha, result_commit_sha, result_tree_sha];
    ensure_valid(write_back.run_id == run_id.as_str(), "it names another run")?;
    ensure_valid(write_back.source_ref == format_branch_ref(branch), "it names another branch")?;
    ensure_valid(object_ids.iter().all(|id| matches!(id.len(), 40 | 64) && is_hex(id)), "an object id is malformed")?;

    let change_flags =
        [writeback_ref.is_some(), write_back.changed_path_count > 0, result_commit_sha != base_commit_sha];
    ensure_valid(change_flags == [write_back.has_changes; 3], "its fields disagree on whether anything changed")?;
    if let Some(reference) = writeback_ref {
        let name = reference.strip_prefix(&format_write_back_prefix(run_id));
        ensure_valid(name.is_some_and(|name| name.len() == 32 && is_hex(name)), "its ref is not one of this run's")?;
    }
    Ok(writeback_ref.as_deref())
}

async fn verify_commit(repository: &Repository, write_back: &WriteBack, pushed_ref: &str) -> Result<(), Error> {
    repository.fetch_ref(pushed_ref, pushed_ref).await?;
    let pushed_target =
        repository.read_ref(pushed_ref).await?.ok_or_else(|| create_invalid_error("its ref was never pushed"))?;
    ensure_valid(pushed_target.commit == write_back.result_commit_sha, "its ref holds another commit")?;
    ensure_valid(pushed_target.tree == write_back.result_tree_sha, "its commit has another tree")?;
    ensure_valid(pushed_target.parents == write_back.base_commit_sha, "it is not one commit on its base")
}

fn verify_changes(changes: &[Change<'_>], write_back: &WriteBack) -> Result<(), Error> {
    let is_reserved = |name: &[u8]| name == b".." || name.eq_ignore_ascii_case(b".git");
    for change in changes {
        ensure_valid(change.kind_after != TreeEntryKind::Submodule, "it adds or moves a submodule")?;
        ensure_valid(!change.path.split(|byte| *byte == b'/').any(is_reserved), "it holds a path that git reserves")?;
    }
    ensure_valid(changes.len() as u64 == write_back.changed_path_count, "it miscounts its changes")
}

/// Fails if `changes` replace a submodule with plain files, which is how a host commits edits inside one.
fn report_changed_submodules(changes: &[Change<'_>]) -> Result<(), Error> {
    let has_gitmodules_change = changes.iter().any(|change| change.path == b".gitmodules");
    let is_removal = |submodule: &Change<'_>| {
        let is_inside = |path: &[u8]| path.strip_prefix(submodule.path).is_some_and(|suffix| suffix.starts_with(b"/"));
        has_gitmodules_change && !changes.iter().any(|change| is_inside(change.path))
    };
    let replaced_submodules =
        changes.iter().filter(|change| change.kind_before == TreeEntryKind::Submodule && !is_removal(change));
    let names: Vec<_> =
        replaced_submodules.map(|change| format!("{:?}", String::from_utf8_lossy(change.path))).collect();
    if names.is_empty() {
        return Ok(());
    }
    let message = format!(
        "the agent changed the submodule {}, which is another repository. All its work is kept, with plain files \
         instead of the submodule, so do not merge that as it is. To change a submodule, start a run in it",
        names.join(" and ")
    );
    Err(Error::permanent(ErrorCode::WritebackSubmoduleChanged, message))
}

fn ensure_valid(condition: bool, reason: &str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(create_invalid_error(reason)) }
}

fn create_invalid_error(reason: &str) -> Error {
    Error::permanent(ErrorCode::WritebackInvalid, format!("the write-back is refused: {reason}"))
}
