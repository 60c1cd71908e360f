//! The Copilot program as a child process.

use std::ffi::OsString;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use codec::Failure;
use github_copilot_sdk::Client;
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::settings::{RuntimeSettings, build_copilot_unavailable_error};

/// The `copilot` program unpacks itself when it first starts.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The SDK drops events when its reader task gets ahead of its router task, as it does on a full pipe. A buffer of
/// this size makes the reader yield after a few dozen events.
const STDOUT_BUFFER_BYTES: usize = 8 << 10;
/// The only variables that the program inherits from the host.
const INHERITED_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// Starts the Copilot program, and restarts it after it has exited.
pub(super) struct ProcessManager {
    program: PathBuf,
    /// Also its working directory, so that it finds no configuration, hooks or MCP servers in the workspace.
    home_directory: PathBuf,
    environment: Vec<(OsString, OsString)>,
    process: Mutex<Option<Arc<CopilotProcess>>>,
}

impl ProcessManager {
    pub fn new(settings: &RuntimeSettings, private_directory: &Path) -> Result<Self, Failure> {
        let home_directory = private_directory.join("copilot");
        DirBuilder::new().recursive(true).mode(0o700).create(&home_directory).map_err(|error| {
            build_copilot_unavailable_error(format!("{} cannot be created: {error}", home_directory.display()))
        })?;
        let is_inherited = |name: &OsString| {
            INHERITED_VARIABLES.iter().any(|inherited_name| name.eq_ignore_ascii_case(inherited_name))
        };
        let mut environment: Vec<_> = std::env::vars_os().filter(|(name, _)| is_inherited(name)).collect();
        environment.extend(["HOME", "TMPDIR"].map(|name| (name.into(), home_directory.clone().into())));
        environment
            .extend(["COPILOT_DISABLE_KEYTAR", "COPILOT_TELEMETRY_DISABLED"].map(|name| (name.into(), "true".into())));
        environment
            .extend(settings.model.provider_ca_file.iter().map(|file| ("NODE_EXTRA_CA_CERTS".into(), file.into())));
        environment.extend(settings.copilot_env.iter().map(|(name, value)| (name.into(), value.into())));
        Ok(Self {
            program: settings.resolve_copilot_program()?,
            home_directory,
            environment,
            process: Mutex::default(),
        })
    }

    /// The most recently started process, which may have exited.
    pub async fn get_process(&self) -> Option<Arc<CopilotProcess>> {
        self.process.lock().await.clone()
    }

    /// The running process, which is started first if there is none.
    pub async fn ensure_running(&self) -> Result<Arc<CopilotProcess>, Failure> {
        let mut process = self.process.lock().await;
        match &*process {
            Some(running_process) if !running_process.exit_token.is_cancelled() => return Ok(running_process.clone()),
            Some(_) => tracing::warn!("restarting the Copilot runtime"),
            None => {}
        }
        Ok(process.insert(self.spawn_process().await?.into()).clone())
    }

    async fn spawn_process(&self) -> Result<CopilotProcess, Failure> {
        let build_failure = |cause: &dyn std::fmt::Display| {
            build_copilot_unavailable_error(format!(
                "{} does not start as a Copilot runtime: {cause}",
                self.program.display()
            ))
        };
        let mut child = Command::new(&self.program)
            .args(["--server", "--stdio", "--no-auto-update", "--no-auto-login"])
            .env_clear()
            .envs(self.environment.iter().cloned())
            .current_dir(&self.home_directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Its stderr may contain prompts.
            .stderr(Stdio::null())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| build_failure(&error))?;
        let (mut stdout, stdin) =
            child.stdout.take().zip(child.stdin.take()).ok_or_else(|| build_failure(&"it has no pipes"))?;
        let (mut buffer_writer, buffer_reader) = tokio::io::duplex(STDOUT_BUFFER_BYTES);
        let client = Client::from_streams(buffer_reader, stdin, self.home_directory.clone())
            .map_err(|error| build_failure(&error))?;
        let exit_token = CancellationToken::new();
        let (kill_token, exit_guard) = (exit_token.clone(), exit_token.clone().drop_guard());
        let monitor_task = tokio::spawn(async move {
            let _exit_guard = exit_guard;
            let wait_for_exit = async {
                let _ = tokio::io::copy(&mut stdout, &mut buffer_writer).await;
                child.wait().await
            };
            if let Some(status) = kill_token.run_until_cancelled(wait_for_exit).await {
                tracing::warn!(?status, "the Copilot runtime exited");
            }
        });
        let process = CopilotProcess {
            client,
            home_directory: self.home_directory.clone(),
            exit_token,
            _monitor_task: AbortOnDropHandle::new(monitor_task),
        };
        match timeout(START_TIMEOUT, process.exit_token.run_until_cancelled(process.client.verify_protocol_version()))
            .await
        {
            Ok(Some(Ok(()))) => Ok(process),
            Ok(Some(Err(error))) => Err(build_failure(&error)),
            Ok(None) => Err(build_failure(&"it exited")),
            Err(elapsed) => Err(build_failure(&elapsed)),
        }
    }
}

/// Killed when dropped. It also exits when the host dies and its pipes close.
pub(super) struct CopilotProcess {
    pub client: Client,
    pub home_directory: PathBuf,
    /// Cancelled when it exits. Cancelling it kills the process.
    pub exit_token: CancellationToken,
    _monitor_task: AbortOnDropHandle<()>,
}

impl Drop for CopilotProcess {
    fn drop(&mut self) {
        self.client.force_stop();
    }
}
