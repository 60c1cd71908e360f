//! A host whose scripted model makes the tool calls that a test specifies.

use std::path::{Path, PathBuf};
use std::process::Command;

use codec::{Binding, Event, Operation, Policy, RunConfig, RunEvent};
use reqwest::Method;
use serde_json::{Value, json};
use testkit::host::RUN_ID;
use testkit::model::{Reply, ScriptedModel};
use testkit::{TestHost, collect_turn, wait_until};
use worker_proxy::{RemoteAgentProxy, Run, Turn};

/// A call's result, or its error.
pub type CallResult = Result<String, String>;

pub struct TestAgent {
    pub host: TestHost,
    pub model: ScriptedModel,
    pub run: Run,
    pub proxy: RemoteAgentProxy,
}

pub fn build_binding(operations: &[Operation], policy: Policy) -> Binding {
    Binding::new(&RUN_ID.parse().unwrap(), operations.iter().copied(), policy)
}

/// Sets `config.binding` to the default operations plus `NetworkAccess` and `PreviewManage`.
pub fn allow_network_and_previews(config: &mut RunConfig) {
    let operations = [Operation::DEFAULT, &[Operation::NetworkAccess, Operation::PreviewManage]].concat();
    config.binding = Some(build_binding(&operations, Policy { network_enabled: true, ..Policy::default() }));
}

impl TestAgent {
    pub async fn start() -> Self {
        Self::start_with(&[], |_| {}).await
    }

    pub async fn start_with(flags: &[&str], configure: impl FnOnce(&mut RunConfig)) -> Self {
        Self::configure_host(TestHost::start_with(flags).await, configure).await
    }

    /// Starts a host to which the kernel reports the Landlock version `abi`.
    pub async fn start_with_landlock_abi(abi: u8, flags: &[&str], configure: impl FnOnce(&mut RunConfig)) -> Self {
        let directory = tempfile::tempdir().unwrap();
        compile_c_source(directory.path(), "old", include_str!("old_landlock.c"), &["-shared", "-fPIC", "-ldl"]);
        let (library, abi) = (directory.path().join("old"), abi.to_string());
        let variables = [("LD_PRELOAD", library.to_str().unwrap()), ("LANDLOCK_ABI", &abi)];
        Self::configure_host(TestHost::start_with_env(&variables, flags).await, configure).await
    }

    async fn configure_host(host: TestHost, configure: impl FnOnce(&mut RunConfig)) -> Self {
        let model = ScriptedModel::start_with_script(|_| Reply::from_text("Done.")).await;
        let mut config = host.build_config(&model);
        configure(&mut config);
        let run = host.configure_run(&config).await.unwrap();
        Self { proxy: RemoteAgentProxy::new(&run), host, model, run }
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.host.get_workspace_path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        write_file(&self.resolve_path(name), content);
    }

    pub fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.resolve_path(name)).unwrap()
    }

    /// Starts a turn in which the model makes `calls` in one step.
    pub async fn start_turn(&self, calls: &[(&str, Value)]) -> Turn {
        self.model.push(
            calls.iter().map(|(name, arguments)| Reply::from_tool_call(name, arguments.clone())).reduce(Reply::then),
        );
        self.proxy.turn("Go on.").await.unwrap()
    }

    pub async fn call_tool(&self, name: &str, arguments: Value) -> CallResult {
        finish_turn(self.start_turn(&[(name, arguments)]).await).await.1.remove(0)
    }

    /// Returns the result of the latest call as the model received it, without the redaction of events.
    pub fn get_model_tool_result(&self) -> String {
        self.model.get_last_request().get_tool_results().pop().unwrap()
    }

    pub async fn run_command(&self, command: &str) -> String {
        self.call_tool("run_command", json!({ "command": command })).await.unwrap()
    }

    pub async fn send_json(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let response = self.host.build_request(method, path).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub async fn post_json(&self, path: &str, body: Value) -> (u16, Value) {
        self.send_json(Method::POST, path, body).await
    }

    /// Builds `probe.c` as `./probe` in the workspace.
    pub fn build_probe(&self) {
        compile_c_source(&self.resolve_path(""), "probe", include_str!("probe.c"), &[]);
    }

    /// Waits until commands have written `count` pids to the file `pids`, and returns their `/proc` directories.
    pub async fn wait_for_processes(&self, count: usize) -> Vec<PathBuf> {
        let read_pids = || std::fs::read_to_string(self.resolve_path("pids")).unwrap_or_default();
        wait_until("the processes have started", async || read_pids().matches('\n').count() == count).await;
        read_pids().lines().map(|pid| Path::new("/proc").join(pid)).collect()
    }
}

/// Starts three processes that killing the process group would miss or not reap, and lists them in `pids`.
pub const SPAWN_DETACHED_PROCESSES: &str = "sleep 600 & echo $! >pids; \
    setsid sleep 600 & echo $! >>pids; (setsid sh -c 'trap \"\" TERM HUP; sleep 600 & echo $! >>pids' &); \
    until [ $(wc -l <pids) = 3 ]; do sleep 0.01; done";

/// Whether none of the `/proc` directories `processes` exists. A zombie still has one.
pub fn are_reaped(processes: &[PathBuf]) -> bool {
    !processes.iter().any(|process| process.exists())
}

fn compile_c_source(directory: &Path, name: &str, source: &str, options: &[&str]) {
    let file = format!("{name}.c");
    write_file(&directory.join(&file), source);
    assert!(
        Command::new("cc").args([&file, "-o", name]).args(options).current_dir(directory).status().unwrap().success()
    );
}

pub fn write_file(path: &Path, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Reads `turn` to its successful end. Returns its events, and its calls' results in order of completion.
pub async fn finish_turn(turn: Turn) -> (Vec<RunEvent>, Vec<CallResult>) {
    let (events, outcome) = collect_turn(turn).await;
    outcome.unwrap();
    let results = events.iter().filter_map(|event| match &event.event {
        Event::ToolResult(result) => Some(Ok(result.content.clone())),
        Event::ToolError(error) => Some(Err(error.error_message.clone())),
        _ => None,
    });
    let results = results.collect();
    (events, results)
}

pub fn get_payloads(events: &[RunEvent], kind: &str) -> Vec<Value> {
    events.iter().filter(|event| event.event.kind() == kind).map(|event| json!(event.event)).collect()
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, substring: &str) {
    assert!(text.as_ref().contains(substring), "{substring:?} is not in {:?}", text.as_ref());
}

/// Serves `routes` on loopback, and returns the port.
pub async fn start_server(routes: axum::Router) -> u16 {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, routes).into_future());
    port
}

/// Runs `test` on a thread that `prepare` has modified. Hosts that it starts inherit the modification.
pub fn run_on_thread(prepare: impl FnOnce() + Send, test: impl AsyncFnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            prepare();
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test());
        });
    });
}

/// If the calling thread is root, switches it to the pod's unprivileged user.
pub fn become_unprivileged() {
    use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};
    if rustix::process::geteuid().is_root() {
        let (user, group) = (Uid::from_raw(65532), Gid::from_raw(65532));
        thread::set_keep_capabilities(true).unwrap();
        thread::set_thread_groups(&[]).unwrap();
        thread::set_thread_res_gid(group, group, group).unwrap();
        thread::set_thread_res_uid(user, user, user).unwrap();
        // The binaries may be in root's home directory. Programs that the thread starts do not keep this capability.
        let read_search_capability = CapabilitySet::DAC_READ_SEARCH;
        let capability_sets = CapabilitySets {
            effective: read_search_capability,
            permitted: read_search_capability,
            inheritable: CapabilitySet::empty(),
        };
        thread::set_capabilities(None, capability_sets).unwrap();
    }
}
