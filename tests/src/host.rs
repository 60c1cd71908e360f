//! A real `agent-host` process on loopback.

use crate::model::ScriptedModel;
use crate::{TEST_TIMEOUT, get_binary_path};
use codec::{ByokProvider, RunConfig, RunId, Secret, WorkspaceSpec};
use reqwest::{Method, RequestBuilder, Response};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use url::Url;
use worker_proxy::{Claim, Error, HostAddress, HostClient, Run, TokenKey};

/// The run id in [`TestHost::build_config`].
pub const RUN_ID: &str = "r1";

/// The key that [`TestHost::get_turn_token`] derives from, so that a `FixedPool` with it can attach.
pub fn create_token_key() -> TokenKey {
    TokenKey::new("a key for tests, of at least 32 bytes").unwrap()
}

/// Builds an HTTP client that ignores proxy variables and loads no certificates.
pub fn build_http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// A host with an empty environment and its own directories. It is killed on drop, and exits with the test process.
pub struct TestHost {
    pub url: Url,
    child: Child,
    _stdin: Option<ChildStdin>,
    flags: Vec<String>,
    directory: TempDir,
    http: reqwest::Client,
}

impl TestHost {
    /// Starts a standby host without TLS.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a standby host with additional `flags`, which override the defaults of this module.
    pub async fn start_with(flags: &[&str]) -> Self {
        Self::start_with_env(&[], flags).await
    }

    /// Starts a standby host with additional `flags` and the environment `variables`, which a restart does not keep.
    pub async fn start_with_env(variables: &[(&str, &str)], flags: &[&str]) -> Self {
        let directory = tempfile::Builder::new().prefix("turnbridge-test-").tempdir().unwrap();
        for name in ["workspace/r1", "scratch", "state"] {
            std::fs::create_dir_all(directory.path().join(name)).unwrap();
        }
        let flags: Vec<_> = flags.iter().map(|flag| flag.to_string()).collect();
        let (mut child, url) = spawn_host(directory.path(), "127.0.0.1:0", variables, &flags).await;
        Self { url, _stdin: child.stdin.take(), child, flags, directory, http: build_http_client() }
    }

    /// Starts a host and configures it for `model` with [`Self::build_config`]. Returns the host and its run.
    pub async fn start_configured(model: &ScriptedModel, flags: &[&str]) -> (Self, Run) {
        let host = Self::start_with(flags).await;
        let run = host.configure_run(&host.build_config(model)).await.unwrap();
        (host, run)
    }

    /// Kills the process and starts another with the same address and directories.
    pub async fn restart(&mut self) {
        self.child.kill().await.unwrap();
        self.child = spawn_host(self.directory.path(), self.url.authority(), &[], &self.flags).await.0;
        self._stdin = self.child.stdin.take();
    }

    /// The directory that holds `workspace` (the workspace root), `scratch` and `state`.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The shared workspace of [`Self::build_config`].
    pub fn get_workspace_path(&self) -> PathBuf {
        self.directory().join("workspace").join(RUN_ID)
    }

    /// The turn token of the run [`RUN_ID`] on this host.
    pub fn get_turn_token(&self) -> Secret {
        create_token_key().derive_token(&RUN_ID.parse().unwrap(), self.url.as_str())
    }

    /// Builds the configuration of a run on `model`, in [`Self::get_workspace_path`].
    pub fn build_config(&self, model: &ScriptedModel) -> RunConfig {
        let provider: ByokProvider = serde_json::from_value(model.build_provider_config()).unwrap();
        RunConfig {
            workspace: WorkspaceSpec::Shared(self.get_workspace_path()),
            ..RunConfig::new(RUN_ID.parse().unwrap(), provider)
        }
    }

    /// The minimal `/configure` body that is equivalent to [`Self::build_config`].
    pub fn build_config_json(&self, model: &ScriptedModel) -> Value {
        json!({
            "runId": RUN_ID,
            "turnBearerToken": self.get_turn_token().expose(),
            "sharedWorkingDirectory": self.get_workspace_path(),
            "byokProviderConfiguration": model.build_provider_config(),
        })
    }

    /// Configures the host through the worker's own client.
    pub async fn configure_run(&self, config: &RunConfig) -> Result<Run, Error> {
        let run = self.connect_run(self.url.clone(), config.run_id.clone());
        build_host_client(self.url.clone(), self.get_turn_token()).configure(config).await.map(|_| run)
    }

    /// Connects to this host's run through `url`, such as a relay's URL.
    pub fn connect_run(&self, url: Url, run_id: RunId) -> Run {
        connect_run(url, run_id, self.get_turn_token())
    }

    /// Posts a `/configure` body unchanged.
    pub async fn post_configure(&self, body: &Value) -> Response {
        self.build_anonymous_request(Method::POST, "/configure").json(body).send().await.unwrap()
    }

    /// Builds a request without credentials.
    pub fn build_anonymous_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, self.url.join(path).unwrap())
    }

    /// Builds a request with the turn token and the A2A version.
    pub fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.build_anonymous_request(method, path)
            .bearer_auth(self.get_turn_token().expose())
            .header("A2A-Version", "1.0")
    }

    /// Returns the host's standard error output.
    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.directory().join("log")).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        tokio::time::timeout(TEST_TIMEOUT, self.child.wait()).await.expect("the host did not exit").unwrap()
    }

    /// See [`read_memory_bytes`].
    pub fn read_memory_bytes(&self, field: &str) -> usize {
        read_memory_bytes(self.pid(), field)
    }
}

impl Drop for TestHost {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The host's log:\n{}", self.read_log());
        }
    }
}

async fn spawn_host(directory: &Path, address: &str, variables: &[(&str, &str)], flags: &[String]) -> (Child, Url) {
    let mut command = Command::new(get_binary_path("agent-host"));
    let directories = [("--workspace-root", "workspace"), ("--scratch-root", "scratch"), ("--state-dir", "state")];
    for (flag, name) in directories.into_iter().chain([("--ephemeral", "unused")]) {
        command.arg(flag).arg(directory.join(name));
    }
    command.args(["--listen", address]).args(flags).env_clear().envs(variables.iter().copied()).kill_on_drop(true);
    let log = std::fs::File::options().create(true).append(true).open(directory.join("log")).unwrap();
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).await.unwrap();
    let url = line.split_whitespace().last().and_then(|url| url.parse().ok());
    let url =
        url.unwrap_or_else(|| panic!("the host did not start: {:?}", std::fs::read_to_string(directory.join("log"))));
    (child, url)
}

fn build_host_client(url: Url, token: Secret) -> HostClient {
    HostClient::new(HostAddress { url, tls: None, pod_uid: None }, token).unwrap()
}

/// Connects to a run on the server at `url`, without a pool.
pub fn connect_run(url: Url, run_id: RunId, token: Secret) -> Run {
    Run::new(run_id, build_host_client(url, token), NoClaim)
}

/// Reads `field` from `/proc/PID/status`, such as `VmHWM` or `RssAnon`, in bytes.
pub fn read_memory_bytes(pid: u32, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
}

/// The claim of a run that has no pool.
pub struct NoClaim;

#[async_trait::async_trait]
impl Claim for NoClaim {
    async fn release(&self) -> Result<(), Error> {
        Ok(())
    }
}
