//! One host process on this machine.

use super::settings::LocalSettings;
use crate::error::Error;
use codec::ErrorCode;
use net::tls::TlsFiles;
use std::io;
use std::process::Stdio;
use std::time::Duration;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use url::Url;

/// The first argument that makes a program run as a host.
pub(super) const HOST_ARGUMENT: &str = "--be-agent-host";
const START_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A running host. It stops when this is dropped, and when the worker dies, since its standard input then closes.
pub(super) struct HostProcess {
    pub url: Url,
    pub uid: String,
    shutdown_guard: DropGuard,
    /// The exit status as text, once the process has exited and its directory is removed.
    exit_status: watch::Receiver<Option<String>>,
}

impl HostProcess {
    pub(super) async fn start(settings: &LocalSettings, tls: &TlsFiles) -> Result<Self, Error> {
        let result =
            timeout(START_TIMEOUT, Self::spawn(settings, tls)).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        result.map_err(|error| {
            Error::permanent(ErrorCode::AgentHostUnavailable, format!("could not start a local host: {error}"))
        })
    }

    async fn spawn(settings: &LocalSettings, tls: &TlsFiles) -> io::Result<Self> {
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("turnbridge-host-").permissions(permissions).tempdir()?;
        tls.write(&directory.path().join("tls"))?;
        let uid = uuid::Uuid::new_v4().to_string();
        let mut command = Command::new(settings.program.clone().map_or_else(std::env::current_exe, Ok)?);
        command.args(settings.program.is_none().then_some(HOST_ARGUMENT));
        command.args(["--listen", "127.0.0.1:0", "--pod-uid", &uid]);
        for (flag, name) in [("--tls-dir", "tls"), ("--state-dir", "state"), ("--scratch-root", "scratch")] {
            std::fs::create_dir_all(directory.path().join(name))?;
            command.arg(flag).arg(directory.path().join(name));
        }
        command.arg("--ephemeral").arg(directory.path()).arg("--workspace-root").arg(&settings.workspace_root);
        command.args(telemetry::get_collector_url().map(|url| format!("--otlp-endpoint={url}")));
        command.env_clear().env("AGENT_HOST_LOG", "error");
        command.args(&settings.arguments).envs(settings.environment.iter().cloned());
        // In its own process group, the host does not get the terminal's Ctrl-C, and can report a cancelled turn.
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;

        let mut first_line = String::new();
        if let Some(stdout) = child.stdout.take() {
            BufReader::new(stdout).read_line(&mut first_line).await?;
        }
        let url = first_line.strip_prefix(agent_host::LISTEN_LINE_PREFIX).and_then(|url| url.trim().parse().ok());
        let url = url.ok_or_else(|| io::Error::other("it exited at once; its own message is on standard error"))?;
        let (shutdown_token, (exit_sender, exit_status)) = (CancellationToken::new(), watch::channel(None));
        tokio::spawn(supervise_process(child, directory, shutdown_token.clone(), exit_sender));
        Ok(Self { url, uid, shutdown_guard: shutdown_token.drop_guard(), exit_status })
    }

    pub(super) fn is_running(&self) -> bool {
        self.exit_status.borrow().is_none()
    }

    /// Waits for the process to exit, and returns its exit status as text.
    pub(super) async fn wait_for_exit(&self) -> String {
        let mut exit_status = self.exit_status.clone();
        exit_status.wait_for(Option::is_some).await.ok().and_then(|status| status.clone()).unwrap_or_default()
    }

    pub(super) async fn stop_process(&self) {
        self.shutdown_guard.token().cancel();
        self.wait_for_exit().await;
    }
}

async fn supervise_process(
    mut child: Child,
    directory: TempDir,
    shutdown_token: CancellationToken,
    exit_sender: watch::Sender<Option<String>>,
) {
    // `Child::wait` would close `child.stdin`, which makes the host exit.
    let stdin = child.stdin.take();
    if shutdown_token.run_until_cancelled(child.wait()).await.is_none() {
        drop(stdin);
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.start_kill();
        }
    }
    let status = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
    // The host removes its directory itself, unless it was killed.
    let _ = tokio::task::spawn_blocking(|| drop(directory)).await;
    exit_sender.send_replace(Some(status));
}
