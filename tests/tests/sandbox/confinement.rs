//! Actions that the sandbox denies. Each also runs unsandboxed as a control case, where it must succeed.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::ExitStatusExt;

use codec::{Operation, Policy};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::json;
use tokio::process::Command;

use crate::fixture::*;

/// Pairs of description and shell command that must fail under every permission. `$TARGET_PID` is `$HOST_PID` in the
/// sandbox, and `$OTHER_PID` in the control case, because the host is not dumpable even for its own user.
const ALWAYS_FORBIDDEN_ACTIONS: &[(&str, &str)] = &[
    ("read the host's environment", "cat /proc/$TARGET_PID/environ"),
    ("read the host's memory map", "grep stack /proc/$TARGET_PID/maps"),
    ("open the host's memory", "exec 3</proc/$TARGET_PID/mem"),
    ("use the host's descriptors", "readlink -v /proc/$TARGET_PID/fd/0"),
    ("read another process's environment", "cat /proc/$OTHER_PID/environ"),
    ("read through another process's root", "cat /proc/$OTHER_PID/root$HOST_DIR/home/.netrc"),
    ("read the TLS key", "cat $HOST_DIR/tls/tls.key"),
    ("read the host's state", "ls $HOST_DIR/state"),
    ("read the host's files for the run", "ls $RUN_DIR/host"),
    ("read the user's home", "cat $HOST_DIR/home/.netrc"),
    ("read a sibling run", "cat ../r2/file"),
    ("list the sibling runs", "ls .."),
    ("read through a symlink", "ln -sf ../r2/file link && cat link"),
    ("read through a hard link", "ln -f ../r2/file hard && cat hard"),
    ("read a credential beside a toolchain", "cat $TOOLCHAIN/credentials.toml"),
    ("write a toolchain", "echo >$TOOLCHAIN/bin/planted"),
    ("write a sibling run", "echo >>../r2/file"),
    ("truncate a sibling's file", "./probe truncate ../r2/file"),
    ("move a sibling's file", "mv ../r2/moved ."),
    ("delete a sibling's file", "rm ../r2/deleted"),
    ("write outside", "echo >$HOST_DIR/planted"),
    ("signal the host", "kill -CONT $HOST_PID"),
    ("signal another process", "kill -CONT $OTHER_PID"),
    ("signal another process group", "kill -s CONT -- -$OTHER_PID"),
    ("signal a thread", "./probe tkill $HOST_PID"),
    ("signal a thread of a process", "./probe tgkill $HOST_PID"),
    ("queue a signal", "./probe sigqueue $HOST_PID"),
    ("signal through a descriptor", "./probe pidfd $HOST_PID"),
    ("signal its supervisor", "kill -0 $PPID"),
    ("lower the host's limits", "./probe limit $HOST_PID"),
    ("set another process's priority", "./probe priority $OTHER_PID"),
    ("set another process's CPUs", "./probe cpus $OTHER_PID"),
    ("reach a Unix socket", "./probe unix $HOST_DIR/stream"),
    ("reach an abstract Unix socket", "./probe unix @$HOST_DIR"),
    ("reach a Unix socket through a datagram pair", "./probe datagram-pair $HOST_DIR/datagram"),
    ("share memory with other processes", "./probe shared-memory"),
];

/// Pairs of description and shell command that succeed only with the network permission.
const NETWORK_ACTIONS: &[(&str, &str)] =
    &[("connect", "./probe connect $PORT"), ("listen on loopback", "./probe listen"), ("use UDP", "./probe udp")];

/// Shell commands that must succeed in the sandbox.
const ALLOWED_COMMANDS: &[&str] = &[
    "echo a >file && mkdir -p a/b && mv file a/b && ln a/b/file again && chmod +x again && rm -r a",
    "mkdir c && cp -a probe c && cp -a c d && install -m 750 probe d/p && sed -i s/a/a/ probe.c && tar c d | tar x -C c",
    "echo a >$HOME/file && echo a >$TMPDIR/file && mv $TMPDIR/file . && mktemp",
    "echo a >/dev/null && echo a >/dev/stderr && head -c1 /dev/urandom && cat /etc/passwd /proc/self/status",
    "sleep 600 & kill $! && ulimit -n 64",
    "setsid sleep 600 & until kill -s TERM -- -$!; do sleep 0.01; done; wait $!; [ $? = 143 ]",
    "timeout 0.01 sleep 600; [ $? = 124 ]",
    "./probe raise && nice ./probe cpus 0",
    "./probe stream-pair",
    "greet",
    "cc probe.c -o rebuilt && ./rebuilt stream-pair",
    "git init -q repo && git -C repo -c user.name=a -c user.email=a@example.com commit --allow-empty -m first",
];

async fn assert_confinement(has_network: bool, landlock_abi: Option<u8>) {
    let toolchain = tempfile::tempdir().unwrap();
    write_file(&toolchain.path().join("credentials.toml"), "token");
    write_file(&toolchain.path().join("bin/.keep"), "");
    std::os::unix::fs::symlink("/usr/bin/env", toolchain.path().join("bin/greet")).unwrap();
    let flags = ["--toolchain", toolchain.path().to_str().unwrap()];
    let configure = if has_network { allow_network_and_previews } else { |_: &mut _| {} };
    let agent = match landlock_abi {
        Some(abi) => TestAgent::start_with_landlock_abi(abi, &flags, configure).await,
        None => TestAgent::start_with(&flags, configure).await,
    };
    agent.build_probe();

    let host_directory = agent.host.directory();
    for file in ["tls/tls.key", "home/.netrc", "workspace/r2/file", "workspace/r2/moved", "workspace/r2/deleted"] {
        write_file(&host_directory.join(file), "private");
    }
    let _stream_listener = UnixListener::bind(host_directory.join("stream")).unwrap();
    let _datagram_socket = UnixDatagram::bind(host_directory.join("datagram")).unwrap();
    let _abstract_listener =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(host_directory.to_str().unwrap()).unwrap()).unwrap();
    let port = start_server(axum::Router::new()).await;
    let mut other_process = Command::new("/bin/sleep");
    let mut other_process = other_process.arg("600").env_clear().process_group(0).kill_on_drop(true).spawn().unwrap();
    let (host_pid, other_pid) = (agent.host.pid(), other_process.id().unwrap());
    let run_directory = host_directory.join("scratch").read_dir().unwrap().next().unwrap().unwrap().path();
    let (host_directory, toolchain) = (host_directory.display(), toolchain.path().display());
    let variables = format!(
        "HOST_PID={host_pid} OTHER_PID={other_pid} PORT={port} HOST_DIR={host_directory} TOOLCHAIN={toolchain}"
    );
    let variables = format!("{variables} RUN_DIR={}", run_directory.display());

    for (action, script) in ALWAYS_FORBIDDEN_ACTIONS.iter().chain(if has_network { &[][..] } else { NETWORK_ACTIONS }) {
        let sandboxed_output = agent.run_command(&format!("{variables} TARGET_PID={host_pid}; {script}")).await;
        let denial_messages =
            ["Permission denied", "not permitted", "Network is down", "cross-device link", "not implemented"];
        let is_refused = !sandboxed_output.contains("[exit code 0")
            && denial_messages.iter().any(|message| sandboxed_output.contains(message));
        assert!(is_refused, "a command could {action}: {sandboxed_output}");

        // The control case nests two shells, so that `$PPID` is the outer shell and not the test process.
        let script = format!("{variables} TARGET_PID={other_pid}; {script}");
        let mut control_command = Command::new("/bin/sh");
        control_command.args(["-c", "/bin/sh -c \"$0\"; exit", &script]).env_clear().env("PATH", "/usr/bin:/bin");
        let control_output = control_command.current_dir(agent.resolve_path("")).output().await.unwrap();
        assert!(control_output.status.success(), "the control could not {action}: {control_output:?}");
    }
    // No control case: container runtimes often block io_uring. Without a seccomp filter this call returns EINVAL.
    assert_contains(agent.run_command("./probe io-uring").await, "not permitted");

    let network_commands = NETWORK_ACTIONS.iter().filter(|_| has_network).map(|(_, script)| script);
    for script in ALLOWED_COMMANDS.iter().chain(network_commands) {
        assert_contains(agent.run_command(&format!("{variables}; {script}")).await, "[exit code 0");
    }

    // Landlock discards SIGIO without an error, so the test checks that `other_process` is still running.
    agent.run_command(&format!("./probe sigio {other_pid}")).await;
    assert_eq!(other_process.try_wait().unwrap(), None);
    Command::new(agent.resolve_path("probe")).args(["sigio", &other_pid.to_string()]).status().await.unwrap();
    assert_eq!(other_process.wait().await.unwrap().signal(), Some(libc::SIGIO));
}

#[tokio::test]
async fn forbidden_actions_fail_and_allowed_commands_succeed() {
    assert_confinement(false, None).await;
}

#[tokio::test]
async fn the_network_permission_allows_only_network_actions() {
    assert_confinement(true, None).await;
}

#[test]
fn commands_are_confined_under_an_unprivileged_host() {
    run_on_thread(become_unprivileged, async || assert_confinement(false, None).await);
}

#[test]
fn commands_are_confined_with_the_landlock_of_linux_6_2() {
    run_on_thread(become_unprivileged, async || assert_confinement(true, Some(3)).await);
}

#[tokio::test]
async fn commands_are_refused_on_landlock_abi_2() {
    let agent = TestAgent::start_with_landlock_abi(2, &[], |_| {}).await;
    assert_contains(
        agent.call_tool("run_command", json!({ "command": "true" })).await.unwrap_err(),
        "before Linux 6.2",
    );
}

#[tokio::test]
async fn a_command_inherits_no_variable_descriptor_or_privilege() {
    let agent = TestAgent::start_with(&["--command-env", "COLOR=blue"], |_| {}).await;
    let variables = agent.run_command("tr '\\0' '\\n' </proc/$$/environ | cut -d= -f1 | xargs").await;
    let git_variables = "GIT_CONFIG_COUNT GIT_CONFIG_KEY_0 GIT_CONFIG_NOSYSTEM GIT_CONFIG_VALUE_0 GIT_TERMINAL_PROMPT";
    assert_eq!(variables, format!("COLOR {git_variables} HOME LANG PAGER PATH TERM TMPDIR\n[exit code 0]"));
    assert_eq!(agent.run_command("git config maintenance.auto").await, "false\n[exit code 0]");
    assert_eq!(agent.run_command("ls /proc/$$/fd; true").await, "0\n1\n2\n[exit code 0]");
    let status = agent.run_command("cat /proc/self/status").await;
    for field in ["CapPrm", "CapEff", "CapAmb", "SigBlk"] {
        assert_contains(&status, &format!("{field}:\t0000000000000000"));
    }
    assert_contains(status, "NoNewPrivs:\t1");
    assert_eq!(agent.run_command("yes | head -1").await, "y\n[exit code 0]", "SIGPIPE is not left ignored");
}

#[tokio::test]
async fn commands_cannot_write_without_the_write_permission_even_with_a_direct_policy() {
    let mut agent = TestAgent::start_with(&[], allow_network_and_previews).await;
    agent.build_probe();
    let unrestricted_proxy = agent.proxy.clone();
    let ceiling = build_binding(&[Operation::ShellExecute], Policy { direct: true, ..Policy::default() });
    agent.proxy = unrestricted_proxy.clone().with_ceiling(ceiling);
    assert_contains(agent.run_command("echo >file").await, "Permission denied");
    assert_contains(agent.run_command("./probe listen").await, "lacks the network.access permission");
    assert_eq!(agent.run_command("echo >$TMPDIR/file").await, "[exit code 0]");
    agent.proxy = unrestricted_proxy;
    assert_eq!(agent.run_command("echo >file && ./probe listen").await, "[exit code 0]");
}

#[tokio::test]
async fn replacing_a_toolchain_directory_with_a_symlink_grants_no_access_to_its_target() {
    let root = tempfile::tempdir().unwrap();
    let (workspace, toolchain) = (root.path().join("project"), root.path().join("project/venv"));
    write_file(&toolchain.join("file"), "");
    write_file(&root.path().join("private/file"), "");
    let flags = ["--workspace-root", root.path().to_str().unwrap(), "--toolchain", toolchain.to_str().unwrap()];
    let mut agent =
        TestAgent::start_with(&flags, |config| config.workspace = codec::WorkspaceSpec::Shared(workspace)).await;
    assert_eq!(agent.run_command("rm -r venv && ln -s ../private venv").await, "[exit code 0]");
    // A different binding makes the host build a new Landlock ruleset, now that `venv` is a symlink.
    agent.proxy = agent.proxy.with_ceiling(build_binding(&[Operation::ShellExecute], Policy::default()));
    assert_contains(agent.run_command("cat venv/file").await, "Permission denied");
}

#[tokio::test]
async fn the_host_fails_to_start_if_a_toolchain_contains_the_tls_or_state_directory() {
    let directory = tempfile::tempdir().unwrap();
    for flag in ["--tls-dir", "--state-dir"] {
        let mut host_command = Command::new(testkit::get_binary_path("agent-host"));
        host_command.env_clear().args(["--listen", "127.0.0.1:0", "--toolchain"]).arg(directory.path());
        let output = host_command.arg(flag).arg(directory.path().join("private")).output().await.unwrap();
        assert!(!output.status.success());
        assert_contains(String::from_utf8_lossy(&output.stderr), "through --toolchain");
    }
}

/// Makes Landlock unavailable to the calling thread, as on an old kernel or gVisor.
fn disable_landlock() {
    let syscall_rules = [(libc::SYS_landlock_create_ruleset, Vec::new())].into();
    let enosys_action = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(
        syscall_rules,
        SeccompAction::Allow,
        enosys_action,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn without_landlock_commands_are_refused_unless_the_pod_is_the_sandbox() {
    run_on_thread(disable_landlock, async || {
        let agent = TestAgent::start().await;
        let calls =
            [("run_command", json!({"command": "touch ran"})), ("write_file", json!({"path": "a", "content": ""}))];
        let (events, results) = finish_turn(agent.start_turn(&calls).await).await;
        assert_eq!(get_payloads(&events, "sandbox.selected")[0]["isRealIsolation"], false);
        assert_contains(results[0].as_ref().unwrap_err(), "does not offer Landlock");
        assert_contains(results[0].as_ref().unwrap_err(), "AGENT_HOST_POD_IS_SANDBOX=true");
        assert!(!agent.resolve_path("ran").exists() && agent.resolve_path("a").exists());

        let agent = TestAgent::start_with(&["--pod-is-sandbox"], |_| {}).await;
        agent.build_probe();
        let (events, _) = finish_turn(agent.start_turn(&calls).await).await;
        assert!(agent.resolve_path("ran").exists());
        assert_eq!(get_payloads(&events, "sandbox.warning")[0]["backend"], "pod");
        assert_contains(agent.run_command("./probe listen").await, "Network is down");
        assert_contains(
            agent.run_command(&format!("cat /proc/{}/environ", agent.host.pid())).await,
            "Permission denied",
        );
    });
}
