//! `LocalPool` and `FixedPool`, which need no Kubernetes cluster.

use crate::takeover::build_child_test_command;
use codec::{ByokProvider, WorkspaceSpec};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::path::Path;
use tempfile::TempDir;
use testkit::host::create_token_key;
use testkit::model::{Reply, ScriptedModel};
use testkit::relay::{Direction, Fault, FaultKind, Relay};
use testkit::{TestHost, get_binary_path, read_until, wait_until};
use worker_proxy::{ErrorKind, FixedPool, LocalPool, LocalSettings, Pool, RemoteAgentProxy, RunConfig};

fn start_local_pool(workspace_root: &Path, warm_count: usize) -> LocalPool {
    let program = Some(get_binary_path("agent-host"));
    LocalPool::start(LocalSettings {
        warm: warm_count,
        program,
        workspace_root: workspace_root.into(),
        ..LocalSettings::default()
    })
    .unwrap()
}

fn build_run_config(run_id: &str, model: &ScriptedModel) -> RunConfig {
    RunConfig::new(
        run_id.parse().unwrap(),
        serde_json::from_value::<ByokProvider>(model.build_provider_config()).unwrap(),
    )
}

/// Returns the pid and arguments of each process that has `argument` among them.
fn find_processes(argument: impl AsRef<Path>) -> Vec<(Pid, Vec<String>)> {
    let read_process = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let arguments = std::fs::read_to_string(entry.path().join("cmdline")).ok()?;
        Some((pid, arguments.split('\0').map(String::from).collect::<Vec<_>>()))
    };
    let processes = std::fs::read_dir("/proc").unwrap().flatten().filter_map(read_process);
    processes
        .filter(|(_, arguments)| {
            arguments.iter().any(|actual_argument| Path::new(actual_argument) == argument.as_ref())
        })
        .collect()
}

#[tokio::test]
async fn a_local_pool_keeps_hosts_warm_and_gives_each_run_its_own() {
    let (model, workspace_root) =
        (ScriptedModel::start_with_script(|_| Reply::from_text("ok")).await, TempDir::new().unwrap());
    let pool = start_local_pool(workspace_root.path(), 2);
    let wait_for_host_count = async |count| {
        wait_until("the expected number of hosts run", async || find_processes(workspace_root.path()).len() == count)
            .await
    };
    wait_for_host_count(2).await;
    let (run_a, run_a_again, run_b) = tokio::try_join!(
        pool.acquire(build_run_config("a", &model)),
        pool.acquire(build_run_config("a", &model)),
        pool.acquire(build_run_config("b", &model))
    )
    .unwrap();
    assert!(run_a.pod_uid() == run_a_again.pod_uid() && run_a.pod_uid() != run_b.pod_uid());
    assert_eq!(pool.attach(run_b.id()).await.unwrap().pod_uid(), run_b.pod_uid());
    assert_eq!(RemoteAgentProxy::new(&run_a).turn("x").await.unwrap().finish().await.unwrap().answer, "ok");
    wait_for_host_count(4).await;

    run_a.release().await.unwrap();
    assert_eq!(find_processes(run_a_again.pod_uid()), []);
    assert_eq!(pool.attach(run_a_again.id()).await.unwrap_err().code, "run_not_found");
    let config_outside_root =
        RunConfig { workspace: WorkspaceSpec::Shared("/".into()), ..build_run_config("c", &model) };
    assert!(!pool.acquire(config_outside_root).await.unwrap_err().retryable);
    drop((pool, run_b));
    wait_for_host_count(0).await;
}

#[tokio::test]
async fn a_local_host_that_is_killed_fails_its_turn_and_the_run_can_acquire_another() {
    let (model, workspace_root) = (
        ScriptedModel::start([Reply::from_text("x").then(Reply::wait_for_disconnect())]).await,
        TempDir::new().unwrap(),
    );
    let pool = start_local_pool(workspace_root.path(), 0);
    let run = pool.acquire(build_run_config("a", &model)).await.unwrap();
    let mut turn = RemoteAgentProxy::new(&run).turn("x").await.unwrap();
    read_until(&mut turn, "agent.message.delta").await;
    kill_process(find_processes(run.pod_uid())[0].0, Signal::KILL).unwrap();
    let error = turn.finish().await.unwrap_err();
    assert!(error.kind == ErrorKind::HostGone && error.retryable && error.message.contains("SIGKILL"), "{error:?}");
    assert_ne!(pool.acquire(build_run_config("a", &model)).await.unwrap().pod_uid(), run.pod_uid());
}

#[tokio::test]
#[ignore = "a child process of the test of a killed worker's hosts"]
async fn run_pool_owner_process() {
    let (model, workspace_root) =
        (ScriptedModel::start([]).await, std::path::PathBuf::from(std::env::var("ROOT").unwrap()));
    let pool = start_local_pool(&workspace_root, 1);
    let _run = pool.acquire(build_run_config("a", &model)).await.unwrap();
    std::fs::write(workspace_root.join("acquired"), "").unwrap();
    std::future::pending().await
}

#[tokio::test]
async fn a_killed_workers_hosts_end_and_leave_no_files() {
    let (workspace_root, temp_directory) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    // A host that inherited the invalid `AGENT_HOST_TURN_SECONDS` would fail to start.
    let mut command = build_child_test_command("pools::run_pool_owner_process");
    let mut worker = command
        .env("ROOT", workspace_root.path())
        .env("TMPDIR", temp_directory.path())
        .env("AGENT_HOST_TURN_SECONDS", "junk")
        .spawn()
        .unwrap();
    let are_hosts_running =
        async || workspace_root.path().join("acquired").exists() && find_processes(workspace_root.path()).len() == 2;
    wait_until("a configured and a standby host run", are_hosts_running).await;
    worker.kill().await.unwrap();
    wait_until("the hosts have ended", async || find_processes(workspace_root.path()).is_empty()).await;
    assert_eq!(std::fs::read_dir(temp_directory.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_fixed_pool_uses_each_host_once_and_finds_a_run_again() {
    let (model, hosts) = (ScriptedModel::start([]).await, [TestHost::start().await, TestHost::start().await]);
    let create_pool = || FixedPool::new(hosts.iter().map(|host| host.url.clone()), None, create_token_key()).unwrap();
    let (run_a, run_b) = (
        create_pool().acquire(build_run_config("a", &model)).await.unwrap(),
        create_pool().acquire(build_run_config("b", &model)).await.unwrap(),
    );
    assert_ne!(run_a.pod_uid(), run_b.pod_uid());
    assert_eq!(create_pool().attach(run_b.id()).await.unwrap().pod_uid(), run_b.pod_uid());
    assert_eq!(create_pool().acquire(build_run_config("c", &model)).await.unwrap_err().code, "pool_exhausted");
    let remote_pool_result = FixedPool::new(["http://host.invalid:8088".parse().unwrap()], None, create_token_key());
    assert_eq!(remote_pool_result.unwrap_err().code, "host_address_invalid");
}

#[tokio::test]
async fn releasing_a_fixed_host_ends_it_with_its_commands_and_its_files() {
    let command = json!({"command": "echo 1 >made; exec sh -c 'sleep 600; true' \"$PWD/marker\""});
    let (model, mut host) =
        (ScriptedModel::start([Reply::from_tool_call("run_command", command)]).await, TestHost::start().await);
    let run = FixedPool::new([host.url.clone()], None, create_token_key())
        .unwrap()
        .acquire(build_run_config("a", &model))
        .await
        .unwrap();
    let turn = RemoteAgentProxy::new(&run).turn("x").await.unwrap();
    let scratch_directory = host.directory().canonicalize().unwrap().join("scratch");
    let marker_path = scratch_directory.join(git::hash_run_id(run.id())).join("work/marker");
    wait_until("the command runs", async || !find_processes(&marker_path).is_empty()).await;

    run.clone().release().await.unwrap();
    assert_eq!(find_processes(&marker_path), []);
    assert_eq!(scratch_directory.read_dir().unwrap().count(), 0);
    assert!(turn.finish().await.is_err() && host.wait_for_exit().await.success());
    host.restart().await;
    run.release().await.unwrap();
}

#[tokio::test]
async fn a_fixed_pool_configures_no_second_host_while_one_is_unreachable() {
    let (model, hosts) = (ScriptedModel::start([]).await, [TestHost::start().await, TestHost::start().await]);
    let relay =
        Relay::start(&hosts[0].url, || Some(Fault { kind: FaultKind::Reset, direction: Direction::Reply, offset: 0 }))
            .await;
    let pool = FixedPool::new([relay.url.clone(), hosts[1].url.clone()], None, create_token_key()).unwrap();
    assert_eq!(pool.acquire(build_run_config("a", &model)).await.unwrap_err().kind, ErrorKind::Unreachable);
    assert_eq!(crate::raw_client::get_health(&hosts[1]).await.1, "standby");
}
