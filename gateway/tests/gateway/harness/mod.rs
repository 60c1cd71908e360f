//! Gateway processes in a temporary directory, and an A2A client for them.

mod client;
mod wait;

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::{Output, Stdio},
};

use serde_json::Value;
use testkit::model::{API_KEY, Reply, ScriptedModel};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

pub use self::{client::*, wait::*};

pub const ALL_SCOPES: &str =
    "runs:submit runs:approve observe workspace.read workspace.write shell.execute network.access human.interaction";

/// The files and the model of a gateway, which outlive its processes. The agent `acme/helper` is published.
pub struct Deployment {
    directory: tempfile::TempDir,
    pub model: ScriptedModel,
    /// The environment variables of every spawned process. No others are inherited.
    pub env: Vec<(&'static str, String)>,
}

impl Deployment {
    /// Unless replies are pushed to it, the model echoes the prompt, or the tool results if there are any.
    pub async fn new() -> Self {
        let model = ScriptedModel::start_with_script(|request| match request.get_tool_results().as_slice() {
            [] => Reply::from_deltas(["You said: ".to_owned(), request.get_last_user_text()]),
            results => Reply::from_text(results.join("\n")),
        });
        let env = vec![("MODEL_KEY", API_KEY.to_owned()), ("PATH", "/usr/bin:/bin".to_owned())];
        let deployment = Self { directory: tempfile::tempdir().unwrap(), model: model.await, env };
        std::fs::create_dir(deployment.resolve_path("releases")).unwrap();
        deployment.write_file("releases/helper.yaml", deployment.render_release("helper"));
        deployment
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Replaces the file `name` atomically.
    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.resolve_path("staged"), content).unwrap();
        std::fs::rename(self.resolve_path("staged"), self.resolve_path(name)).unwrap();
    }

    pub fn render_release(&self, name: &str) -> String {
        format!(
            "tenant: acme\nname: {name}\nversion: 1.0.0\nstatus: Published\ndescription: Helps.\n\
             skills: [{{id: help, name: Help, description: Helps out., tags: [general]}}]\n\
             instructions: Private instructions.\n\
             provider: {{type: openai, baseUrl: \"{}\", model: private-model, apiKeyEnv: MODEL_KEY}}\n\
             operations: [observe, workspace.read, workspace.write, shell.execute, network.access, human.interaction]\n",
            self.model.base_url()
        )
    }

    /// Builds an `a2a-gateway` command. `arguments` are separated by spaces.
    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(testkit::get_binary_path("a2a-gateway"));
        command.args(arguments.split_whitespace()).current_dir(&self.directory).env_clear().envs(self.env.clone());
        command.env("A2A_GATEWAY_LOG_FORMAT", "text");
        command.env("TMPDIR", self.directory.path()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub async fn run_command(&self, arguments: &str) -> String {
        expect_success(self.build_command(arguments).output().await.unwrap())
    }

    /// Asserts that the command fails, and returns its standard error.
    pub async fn run_failing_command(&self, arguments: &str) -> String {
        let output = with_timeout(self.build_command(arguments).output()).await.unwrap();
        assert!(!output.status.success(), "{arguments} succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    pub async fn issue_token(&self, tenant: &str, subject: &str, scope: &str) -> String {
        let mut command =
            self.build_command(&format!("token --data data --tenant {tenant} --subject {subject} --scope"));
        expect_success(command.arg(scope).output().await.unwrap()).trim().to_owned()
    }

    /// Returns the output of `runs --json --events` for `task`, from the database of `dev`.
    pub async fn read_run_record(&self, task: &Value) -> Value {
        serde_json::from_str(
            &self.run_command(&format!("runs --data data --json --events {}", get_task_id(task))).await,
        )
        .unwrap()
    }

    /// Writes the token key and returns the flags for a pool of hosts at the comma-separated `urls`.
    pub fn configure_fixed_pool(&self, urls: &str) -> String {
        self.write_file("token-key", "a-key-that-all-gateways-of-a-test-share");
        format!("--host {urls} --credentials-dir .")
    }

    pub async fn start_dev(&self, flags: &str) -> Gateway {
        self.start_gateway(&format!("dev --data data {flags}")).await
    }

    /// Starts `serve` with `policy.yaml`, and the database and signing key that `dev` or `token` created.
    pub async fn start_serve(&self) -> Gateway {
        let file_flags = "--database data/gateway.db --policy policy.yaml --signing-key data/signing-key.pem";
        self.start_gateway(&format!("serve --public-url https://agents.test --local-hosts {file_flags}")).await
    }

    pub async fn start_gateway(&self, arguments: &str) -> Gateway {
        let log_path = self.resolve_path(&format!("{}.log", uuid::Uuid::new_v4()));
        let mut command = self.build_command(&format!("{arguments} --listen 127.0.0.1:0 --releases releases"));
        let mut process =
            command.stdout(Stdio::piped()).stderr(std::fs::File::create(&log_path).unwrap()).spawn().unwrap();
        let line = read_first_line(&mut process).await;
        let url = line
            .unwrap_or_else(|| panic!("the gateway did not start: {}", std::fs::read_to_string(&log_path).unwrap()));
        Gateway { url: url.rsplit(' ').next().unwrap().to_owned(), process, log_path }
    }

    /// Creates a client of `acme/helper`, with a new token for `subject` and `scope`.
    pub async fn create_client(&self, gateway: &Gateway, subject: &str, scope: &str) -> Client {
        gateway.build_client("acme/helper", &self.issue_token("acme", subject, scope).await)
    }
}

pub async fn read_first_line(process: &mut Child) -> Option<String> {
    with_timeout(BufReader::new(process.stdout.take().unwrap()).lines().next_line()).await.unwrap()
}

pub fn expect_success(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Gateway {
    pub url: String,
    process: Child,
    log_path: PathBuf,
}

impl Gateway {
    pub fn build_client(&self, agent: &str, token: &str) -> Client {
        Client {
            base_url: format!("{}/agents/{agent}", self.url),
            token: token.to_owned(),
            binding: ProtocolBinding::Rest,
        }
    }

    pub async fn fetch_card(&self, agent: &str) -> reqwest::Response {
        HTTP_CLIENT
            .with(|http| http.get(format!("{}/agents/{agent}/.well-known/agent-card.json", self.url)))
            .send()
            .await
            .unwrap()
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log_path).unwrap_or_default()
    }

    pub async fn wait_for_log(&self, text: &str) {
        wait_until(async || self.read_log().contains(text).then_some(())).await;
    }

    pub fn get_pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub fn send_signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_raw(self.get_pid() as i32).unwrap(), signal).unwrap();
    }

    pub async fn kill(mut self) {
        self.process.kill().await.unwrap();
    }

    pub async fn stop(mut self) {
        self.send_signal(rustix::process::Signal::TERM);
        assert!(with_timeout(self.process.wait()).await.unwrap().success());
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the gateway's log ---\n{}", self.read_log());
        }
    }
}

/// Serves on a loopback port until the test ends. `build_router` receives the bound address.
pub async fn spawn_server(build_router: impl FnOnce(SocketAddr) -> axum::Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, build_router(address)).into_future());
    address
}

/// Creates an empty database on the server that `tests/suites/postgres/run` started, and returns its URL.
pub async fn create_postgres_database() -> String {
    let mut url: url::Url = std::env::var("TURNBRIDGE_POSTGRES").expect("a PostgreSQL URL").parse().unwrap();
    let name = format!("gateway_{}", uuid::Uuid::new_v4().simple());
    let server = sqlx::PgPool::connect(url.as_str()).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&server).await.unwrap();
    url.set_path(&name);
    url.into()
}
