//! `run_command`: its output, its timeout, and the termination of its processes.

use codec::{Operation, Policy};
use rustix::process::Signal;
use serde_json::json;
use testkit::{collect_turn, read_until, wait_until};

use crate::fixture::*;

#[tokio::test]
async fn output_is_interleaved_and_ends_with_the_status() {
    let agent = TestAgent::start().await;
    assert_eq!(
        agent.run_command("echo a; echo b >&2; printf 'c\\377'; cat; exit 3").await,
        "a\nb\nc\u{fffd}\n[exit code 3]"
    );
    assert_eq!(agent.run_command("kill -KILL $$").await, "[killed by signal 9]");
    let unrelated_output = "unused binding in connect_socket of network.rs";
    assert_eq!(
        agent.run_command(&format!("echo {unrelated_output}; false")).await,
        format!("{unrelated_output}\n[exit code 1]")
    );
    assert_contains(agent.run_command("pwd").await, agent.host.get_workspace_path().to_str().unwrap());
    for (command, cause) in [("a\0b".to_owned(), "nul byte"), (" ".repeat(3 << 20), "over 128 KiB")] {
        assert_contains(agent.call_tool("run_command", json!({ "command": command })).await.unwrap_err(), cause);
    }
}

#[tokio::test]
async fn long_output_keeps_its_head_and_tail_within_the_policys_cap() {
    let policy = Policy { max_output_bytes: 2000, ..Policy::default() };
    let agent =
        TestAgent::start_with(&[], |config| config.binding = Some(build_binding(Operation::DEFAULT, policy))).await;
    let output = agent.run_command("echo first; yes | head -c 50000000; echo last").await;
    assert!(
        output.starts_with("first\n") && output.ends_with("last\n[exit code 0]") && output.len() <= 2000,
        "{output}"
    );
    assert_eq!(output.matches("bytes omitted").count(), 1);
    assert!(agent.host.read_memory_bytes("RssAnon") < 25_000_000);
}

#[tokio::test]
async fn leftover_processes_are_killed_and_reaped() {
    let agent = TestAgent::start().await;
    assert_contains(agent.run_command(SPAWN_DETACHED_PROCESSES).await, "left running were killed");
    assert!(are_reaped(&agent.wait_for_processes(3).await));
    let spawn_script = "rm pids; for i in $(seq 700); do setsid sleep 600 & echo $! >>pids; done";
    assert_contains(agent.run_command(spawn_script).await, "left running were killed");
    assert!(are_reaped(&agent.wait_for_processes(700).await));
}

#[tokio::test]
async fn a_timeout_kills_every_descendant_and_is_never_below_the_minimum() {
    let agent = TestAgent::start_with(&["--min-command-seconds", "9"], |_| {}).await;
    let arguments =
        json!({ "command": format!("{SPAWN_DETACHED_PROCESSES}; echo begun; sleep 600"), "timeout_ms": "1" });
    let (events, results) = finish_turn(agent.start_turn(&[("run_command", arguments)]).await).await;
    assert_eq!(results, [Err("begun\n[timed out after 9s, and was killed]".into())]);
    assert!(get_payloads(&events, "tool.execution_pending")[0]["deadlineUtc"].is_string());
    assert!(are_reaped(&agent.wait_for_processes(3).await));
}

#[tokio::test]
async fn command_seconds_caps_a_missing_or_longer_timeout() {
    let agent = TestAgent::start_with(&["--command-seconds", "0.1"], |_| {}).await;
    for timeout in [json!(null), json!(u64::MAX)] {
        let result = agent.call_tool("run_command", json!({ "command": "kill -STOP $$", "timeout_ms": timeout })).await;
        assert_contains(result.unwrap_err(), "timed out after 100ms");
    }
}

#[tokio::test]
async fn a_cancelled_turn_reaps_its_processes_and_does_not_affect_other_turns() {
    let mut agent = TestAgent::start().await;
    let mut concurrent_turn =
        agent.start_turn(&[("run_command", json!({ "command": "until [ -e go ]; do sleep 0.02; done" }))]).await;
    read_until(&mut concurrent_turn, "tool.call").await;
    agent.proxy = agent.proxy.with_context("second");
    let turn = agent
        .start_turn(&[("run_command", json!({ "command": format!("{SPAWN_DETACHED_PROCESSES}; sleep 600") }))])
        .await;
    let processes = agent.wait_for_processes(3).await;
    turn.cancel().await.unwrap();
    assert!(collect_turn(turn).await.1.is_err());
    assert!(are_reaped(&processes));
    agent.write_file("go", "");
    assert_eq!(finish_turn(concurrent_turn).await.1, [Ok("[exit code 0]".into())]);
}

#[tokio::test]
async fn commands_die_with_a_host_that_is_killed() {
    let agent = TestAgent::start().await;
    let _turn = agent
        .start_turn(&[("run_command", json!({ "command": format!("{SPAWN_DETACHED_PROCESSES}; sleep 600") }))])
        .await;
    let processes = agent.wait_for_processes(3).await;
    agent.host.send_signal(Signal::KILL);
    wait_until("the processes are gone", async || are_reaped(&processes)).await;
}

#[tokio::test]
async fn a_release_ends_the_commands_and_then_the_host() {
    let mut agent = TestAgent::start().await;
    let turn = agent
        .start_turn(&[("run_command", json!({ "command": format!("{SPAWN_DETACHED_PROCESSES}; sleep 600") }))])
        .await;
    let processes = agent.wait_for_processes(3).await;
    assert_eq!(agent.post_json("/release", json!({})).await.0, 204);
    assert!(are_reaped(&processes));
    let (events, _) = collect_turn(turn).await;
    assert_eq!(get_payloads(&events, "run.failed")[0]["errorCode"], "agent_host_shutting_down");
    assert!(agent.host.wait_for_exit().await.success());
    assert_eq!(agent.host.directory().join("scratch").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_tool_description_names_the_restrictions_of_the_sandbox() {
    let get_tool_definitions = async |agent: TestAgent| {
        agent.run_command("true").await;
        agent.model.get_last_request().body()["tools"].to_string()
    };
    let restricted_tools = get_tool_definitions(TestAgent::start().await).await;
    let unrestricted_tools =
        get_tool_definitions(TestAgent::start_with(&["--command-writable=/dev/shm"], allow_network_and_previews).await)
            .await;
    for restriction in ["no network", "no /dev/shm", "AGENT_HOST_COMMAND_WRITABLE"] {
        assert_contains(&restricted_tools, restriction);
        assert!(!unrestricted_tools.contains(restriction), "{unrestricted_tools}");
    }
    assert_contains(unrestricted_tools, "no pseudo-terminals");
}
