//! Runs a git subprocess with a controlled environment, a timeout and output size limits.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

/// The timeout of one git command.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);
/// The maximum standard output of one git command, enough for the names of a few million files.
const MAX_STDOUT_BYTES: usize = 256 << 20;
const MAX_STDERR_BYTES: usize = 2048;

/// Configuration that stops git from starting other programs or background maintenance.
pub(crate) const SAFE_CONFIG: [&str; 8] = [
    "core.alternateRefsCommand=true",
    "core.askPass=",
    "credential.helper=",
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "maintenance.auto=false",
    "gc.auto=0",
    "submodule.recurse=false",
];

/// The error of a git command.
#[derive(Debug, thiserror::Error)]
pub enum GitError {
    /// Git is not installed, or I/O on its pipes failed.
    #[error("cannot run git: {0}")]
    Io(#[from] io::Error),
    /// Git ran and failed.
    #[error("git {command} failed: {message}")]
    Failed {
        /// The subcommand.
        command: &'static str,
        /// Git's standard error, or the limit that was exceeded.
        message: String,
    },
    /// [`Staging::max_bytes`](crate::Staging::max_bytes) was exceeded.
    #[error("its files hold over {} MiB", limit >> 20)]
    TooLarge {
        /// The limit, in bytes.
        limit: u64,
    },
}

/// One git command, ready to run.
pub struct GitCommand {
    pub(crate) subcommand: &'static str,
    command: Command,
    config_count: usize,
    input: Vec<u8>,
}

impl GitCommand {
    /// A command that sees no system or user configuration, and of the environment only `PATH` and the proxy.
    pub fn new_isolated(directory: &Path, subcommand: &'static str) -> Self {
        let mut command = Command::new("git");
        let inherited_variables = ["PATH", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
        command
            .env_clear()
            .envs(inherited_variables.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_ATTR_NOSYSTEM", "1");
        // Without `HOME`, git fails in a source repository whose configuration has a path that begins with `~/`.
        command.env("HOME", "/dev/null");
        Self::new(command, directory, subcommand)
    }

    /// A command in the user's own repository, which uses their configuration for ignore rules and line endings.
    pub fn as_user(directory: &Path, subcommand: &'static str) -> Self {
        let mut command = Command::new("git");
        // Git sets these for its hooks and aliases, and they would select a different repository than `directory`.
        for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"] {
            command.env_remove(variable);
        }
        Self::new(command, directory, subcommand)
    }

    fn new(mut command: Command, directory: &Path, subcommand: &'static str) -> Self {
        command.arg("-C").arg(directory).args(SAFE_CONFIG.iter().flat_map(|setting| ["-c", setting])).arg(subcommand);
        command.env("GIT_TERMINAL_PROMPT", "0").env("GIT_NO_REPLACE_OBJECTS", "1").env("LC_ALL", "C");
        // Otherwise a missing object would be fetched, by whatever command the repository's configuration names.
        command.env("GIT_ALLOW_PROTOCOL", "none").env("GIT_NO_LAZY_FETCH", "1");
        Self { subcommand, command, config_count: 0, input: Vec::new() }
    }

    /// Adds arguments.
    #[must_use]
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    /// Sets an environment variable.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the configuration `key`. It is passed in the environment, because other users can read arguments.
    #[must_use]
    pub fn with_config(self, key: &str, value: &str) -> Self {
        let index = self.config_count;
        let git = Self { config_count: index + 1, ..self }.env("GIT_CONFIG_COUNT", (index + 1).to_string());
        git.env(&format!("GIT_CONFIG_KEY_{index}"), key).env(&format!("GIT_CONFIG_VALUE_{index}"), value)
    }

    /// Sets the command's standard input.
    #[must_use]
    pub fn with_input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Sets the author and the committer.
    #[must_use]
    pub fn with_author(self, name: &str, email: &str) -> Self {
        let command = self.env("GIT_AUTHOR_NAME", name).env("GIT_COMMITTER_NAME", name);
        command.env("GIT_AUTHOR_EMAIL", email).env("GIT_COMMITTER_EMAIL", email)
    }

    /// The process that will run, for a caller that confines it.
    pub fn command_mut(&mut self) -> &mut Command {
        &mut self.command
    }

    /// Runs the command and returns its standard output, without trailing newlines.
    pub async fn read_text(self) -> Result<String, GitError> {
        Ok(String::from_utf8_lossy(&self.read_bytes().await?).trim_end_matches('\n').to_owned())
    }

    /// Runs the command and returns its standard output. Dropping the future kills it.
    pub async fn read_bytes(self) -> Result<Vec<u8>, GitError> {
        let command = self.subcommand;
        let output = self.read_prefix(MAX_STDOUT_BYTES + 1).await?;
        if output.len() > MAX_STDOUT_BYTES {
            return Err(GitError::Failed {
                command,
                message: format!("it printed over {} MiB", MAX_STDOUT_BYTES >> 20),
            });
        }
        Ok(output)
    }

    /// Runs the command until it exits or has written `limit` bytes, and returns them.
    pub async fn read_prefix(mut self, limit: usize) -> Result<Vec<u8>, GitError> {
        let create_error = |message| GitError::Failed { command: self.subcommand, message };
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = self.command.spawn()?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::Error::other("its pipes are missing").into());
        };
        let input = self.input;
        // A git that stops reading early has failed, and reports the cause on standard error.
        let write_stdin = async move { stdin.write_all(&input).await.ok() };
        let io_future = async { tokio::join!(write_stdin, read_head(stdout, limit), read_tail(stderr), child.wait()) };
        let Ok((_, output, message, status)) = tokio::time::timeout(COMMAND_TIMEOUT, io_future).await else {
            return Err(create_error(format!("it took over {} s", COMMAND_TIMEOUT.as_secs())));
        };
        let (output, status) = (output?, status?);
        if status.success() || output.len() == limit {
            return Ok(output);
        }
        Err(create_error(format_stderr(&String::from_utf8_lossy(&message?)).unwrap_or_else(|| status.to_string())))
    }
}

async fn read_head(pipe: impl AsyncRead + Unpin, limit: usize) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    pipe.take(limit as u64).read_to_end(&mut head).await?;
    Ok(head)
}

/// Reads the last `MAX_STDERR_BYTES` of `pipe`, because git prints the cause of a failure after its warnings.
async fn read_tail(mut pipe: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut tail = Vec::with_capacity(2 * MAX_STDERR_BYTES);
    while pipe.read_buf(&mut tail).await? > 0 {
        tail.drain(..tail.len().saturating_sub(MAX_STDERR_BYTES));
    }
    Ok(tail)
}

fn format_stderr(message: &str) -> Option<String> {
    // Git answers a 401 by trying to ask for a user name, and reports only that it could not.
    if message.contains("could not read Username") {
        return Some("the git server wants a repository token, or refused the one given".to_owned());
    }
    let lines: Vec<_> = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    (!lines.is_empty()).then(|| lines.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_tail_of_a_long_stderr_is_kept() {
        let message = "warning: CRLF will be replaced\n".repeat(1000) + "fatal: the cause";
        let tail = read_tail(message.as_bytes()).await.unwrap();
        assert!(tail.len() == MAX_STDERR_BYTES && tail.ends_with(b"fatal: the cause"));
    }
}
