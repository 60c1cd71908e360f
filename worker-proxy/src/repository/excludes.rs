//! The ignore rules that are not part of a commit, and that a host's checkout therefore lacks.

use std::path::{Path, PathBuf};

use git::GitError;

use super::git_repository::Repository;

/// Reads the patterns of `core.excludesFile` and then of `.git/info/exclude`. A later pattern takes precedence.
pub(super) async fn read_exclude_patterns(repository: &Repository) -> Result<Vec<String>, GitError> {
    let global_file = repository.build_git_command("config").args(["--type=path", "--default"]);
    let global_file = global_file.args([get_default_excludes_file()]).args(["--get", "core.excludesFile"]);
    let local_file = repository.build_git_command("rev-parse").args(["--git-path", "info/exclude"]);
    let files = tokio::try_join!(global_file.read_text(), local_file.read_text())?;
    Ok([files.0, files.1].iter().flat_map(|file| read_patterns(&repository.directory().join(file))).collect())
}

/// The file that git reads when `core.excludesFile` is not set.
fn get_default_excludes_file() -> PathBuf {
    let get_directory = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let config_home = get_directory("XDG_CONFIG_HOME").or_else(|| Some(get_directory("HOME")?.join(".config")));
    config_home.map_or_else(|| "/dev/null".into(), |directory| directory.join("git/ignore"))
}

/// Like git, treats a `file` that is missing or unreadable as empty.
fn read_patterns(file: &Path) -> Vec<String> {
    let bytes = file.is_file().then(|| std::fs::read(file).ok()).flatten().unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines.filter(|line| !line.trim().is_empty() && !line.starts_with('#')).map(str::to_owned).collect()
}
