//! A directory that is not in git: the agent works on a copy, and its changes are checked before they are applied.
//!
//! With direct access, the agent could add a `.git/config` whose commands the user's next `git status` would run.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use git::{Change, GitCommand, Staging};
use tempfile::TempDir;
use worker_proxy::{Repository, RunBranch};

use crate::file_backup::FileBackup;
use crate::renderer::TerminalRenderer;
use crate::shell::quote_word;

const MAX_COPY_BYTES: u64 = 1 << 30;
const TEMP_REPOSITORY_PREFIX: &str = ".turnbridge-copy-";
const WORK_BRANCH_NAME: &str = "work";
const IGNORED_FILES_NOTICE: &str =
    "Any file that the agent wrote where a .gitignore applies was not kept. --in-place keeps those.";
/// Directories from which a version control system reads commands to run.
const VCS_DIRECTORIES: [&str; 6] = [".git", ".hg", ".jj", ".sl", ".svn", ".bzr"];
/// Overrides the user's global configuration, which applies to the worker's git and to the printed `git apply`.
const REPOSITORY_CONFIG: &str = "\
[core]
\tautocrlf = false
\teol = lf
\tattributesFile = /dev/null
\texcludesFile = /dev/null
[apply]
\twhitespace = nowarn
";
/// Keeps a command line below the system's size limit.
const MAX_PATHS_PER_COMMAND: usize = 200;

pub struct DirectoryCopy {
    pub directory: PathBuf,
    pub branch: RunBranch,
    pub has_ignore_rules: bool,
    /// Deleted after the run, unless it holds changes that were not applied.
    temp_repository: TempDir,
}

fn build_git_command(directory: &Path, temp_repository: &TempDir, name: &'static str) -> GitCommand {
    let git_dir = temp_repository.path().join(".git");
    GitCommand::new_isolated(directory, name).env("GIT_DIR", git_dir).env("GIT_WORK_TREE", directory)
}

/// Formats a quoted `.gitattributes` pattern that matches only `path`.
fn format_literal_pattern(path: &[u8]) -> String {
    let escaped_bytes = path.iter().map(|&byte| match byte {
        b'/' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).into(),
        _ => format!(r"\\\{byte:03o}"),
    });
    format!("\"/{}\"", escaped_bytes.collect::<String>())
}

impl DirectoryCopy {
    /// Commits the files of `directory` to a new repository in `repository_parent`, which the host must be able to read.
    pub async fn create(directory: &Path, repository_parent: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(TEMP_REPOSITORY_PREFIX).permissions(Permissions::from_mode(0o700));
        let temp_repository = builder.tempdir_in(repository_parent)?;
        let (root, git_dir) = (temp_repository.path(), temp_repository.path().join(".git"));
        GitCommand::new_isolated(root, "init")
            .args(["--quiet", "--template=", "--initial-branch=none"])
            .read_bytes()
            .await?;
        File::options().append(true).open(git_dir.join("config"))?.write_all(REPOSITORY_CONFIG.as_bytes())?;
        fs::create_dir(git_dir.join("info"))?;
        fs::write(git_dir.join("info/exclude"), format!("{TEMP_REPOSITORY_PREFIX}*/\n"))?;

        let git_command = |name| build_git_command(directory, &temp_repository, name);
        Staging {
            root: directory,
            include_untracked: true,
            max_bytes: Some(MAX_COPY_BYTES),
            create_git_command: &|name| Ok(git_command(name)),
        }
        .stage_changes()
        .await?;
        let has_ignore_rules = !git_command("ls-files").args([":(glob)**/.gitignore"]).read_prefix(1).await?.is_empty();
        let tree = git_command("write-tree").read_text().await?;
        let commit = git_command("commit-tree").with_author("Turnbridge", "turnbridge@localhost");
        let commit = commit.args(["-m", "The directory", &tree]).read_text().await?;
        git_command("update-ref").args([format!("refs/heads/{WORK_BRANCH_NAME}"), commit]).read_bytes().await?;
        let branch = Repository::open(root)?.existing_branch(WORK_BRANCH_NAME).await?;
        Ok(Self { directory: directory.to_owned(), branch, has_ignore_rules, temp_repository })
    }

    /// Applies the agent's changes to the directory if `is_success`. Changes that are not applied are kept as a patch.
    pub async fn deliver_result(mut self, renderer: &TerminalRenderer, is_success: bool) -> Result<()> {
        self.temp_repository.disable_cleanup(true);
        let diff = self.run_diff(Change::DIFF_OPTIONS).await?;
        let paths: Vec<_> = Change::parse(&diff).map(|change| Path::new(OsStr::from_bytes(change.path))).collect();
        if self.has_ignore_rules || paths.iter().any(|path| path.ends_with(".gitignore")) {
            renderer.print_message(IGNORED_FILES_NOTICE);
        }
        if !paths.is_empty() {
            let patch = self.temp_repository.path().join("changes.patch");
            self.run_diff(["--patch".as_ref(), "--binary".as_ref(), "--output".as_ref(), patch.as_os_str()]).await?;
            let mut result = self.preserve_line_endings(&paths).await;
            if is_success && result.is_ok() {
                result = self.apply_patch(&patch, &paths).await;
            }
            if !is_success || result.is_err() {
                self.print_apply_command(&patch, renderer).await?;
                return result.context("the changes were not applied");
            }
            renderer.print_changes(&format!("Applied to {}", self.directory.display()), &self.branch).await?;
        }
        self.temp_repository.disable_cleanup(false);
        Ok(())
    }

    /// A git command in a process group of its own, so that a terminal's Ctrl-C cannot leave a patch half applied.
    fn build_git_command(&self, name: &'static str) -> GitCommand {
        let mut command = build_git_command(&self.directory, &self.temp_repository, name);
        command.command_mut().process_group(0);
        command
    }

    async fn run_diff(&self, options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Vec<u8>> {
        let diff = self.build_git_command("diff-tree").args(options).args([
            "-r",
            self.branch.base_commit(),
            WORK_BRANCH_NAME,
            "--",
        ]);
        let repository = self.temp_repository.path().display();
        diff.read_bytes()
            .await
            .with_context(|| format!("the changes are only on the branch {WORK_BRANCH_NAME} of {repository}"))
    }

    /// Configures the repository so that `git apply` keeps the line endings that each of `paths` has on disk. Under a
    /// `.gitattributes` file, git would otherwise rewrite a patched file with the endings that its attributes name.
    async fn preserve_line_endings(&self, paths: &[&Path]) -> Result<()> {
        let mut listing = Vec::new();
        for chunk in paths.chunks(MAX_PATHS_PER_COMMAND) {
            let ls_files = self.build_git_command("ls-files").env("GIT_LITERAL_PATHSPECS", "1");
            listing.extend(ls_files.args(["-z", "--eol", "--"]).args(chunk).read_bytes().await?);
        }
        let (mut attributes, mut has_mixed_endings) = (HashMap::new(), false);
        for entry in listing.split(|byte| *byte == 0) {
            let Some(tab_index) = entry.iter().position(|byte| *byte == b'\t') else { continue };
            let columns: Vec<_> = str::from_utf8(&entry[..tab_index])?.split_whitespace().take(2).collect();
            has_mixed_endings |= columns == ["i/lf", "w/mixed"];
            let attribute = match columns[..] {
                ["i/lf", "w/crlf"] => "eol=crlf",
                [_, "w/lf" | "w/crlf" | "w/mixed"] => "-text",
                _ => continue,
            };
            attributes.insert(&entry[tab_index + 1..], attribute);
        }
        let renames = self.run_diff(["-M", "--diff-filter=R", "--name-status", "-z"]).await?;
        for rename in renames.split(|byte| *byte == 0).collect::<Vec<_>>().chunks_exact(3) {
            attributes.extend(attributes.get(rename[1]).map(|attribute| (rename[2], *attribute)));
        }
        let rules =
            attributes.iter().map(|(path, attribute)| format!("{} {attribute}\n", format_literal_pattern(path)));
        fs::write(self.temp_repository.path().join(".git/info/attributes"), rules.collect::<String>())?;
        // The patch has LF throughout, and must match the CRLF lines of such a file without converting them.
        let ignore_whitespace = if has_mixed_endings { "change" } else { "no" };
        self.build_git_command("config").args(["apply.ignoreWhitespace", ignore_whitespace]).read_bytes().await?;
        Ok(())
    }

    /// Applies all of `patch`, or none of it if it conflicts with the user's own edits.
    async fn apply_patch(&self, patch: &Path, paths: &[&Path]) -> Result<()> {
        if let Some(path) = paths.iter().find(|path| self.affects_repository(path)) {
            bail!(
                "{} makes or changes a repository, from which a version control tool would run commands",
                path.display()
            );
        }
        let backup_directory = self.temp_repository.path().join("originals");
        let backup = FileBackup::create(&self.directory, paths, &backup_directory)?;
        let Err(error) = self.build_git_command("apply").args([patch]).read_bytes().await else {
            return Ok(backup.restore_modes()?);
        };
        let format_context =
            || format!("{error}, and some of your files are left only in {}", backup_directory.display());
        backup.restore_files().with_context(format_context)?;
        Err(error.into())
    }

    /// Git treats any directory that has a `HEAD` and a few more files as a repository, whatever its name.
    fn affects_repository(&self, path: &Path) -> bool {
        let is_repository =
            |directory: &Path| [".git", "HEAD"].iter().any(|name| self.directory.join(directory).join(name).exists());
        path.iter().any(|name| VCS_DIRECTORIES.iter().any(|vcs_name| name.eq_ignore_ascii_case(vcs_name)))
            || path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("HEAD"))
            || path.ancestors().skip(1).any(is_repository)
    }

    async fn print_apply_command(&self, patch: &Path, renderer: &TerminalRenderer) -> Result<()> {
        let git_dir = self.temp_repository.path().join(".git");
        let [directory, git_dir, patch] = [self.directory.as_path(), &git_dir, patch].map(quote_word);
        renderer.print_changes(&format!("The changes are kept in {patch}"), &self.branch).await?;
        renderer.print_message(&format!(
            "  Once you have read them:  git -C {directory} --git-dir {git_dir} apply {patch}"
        ));
        Ok(())
    }
}
