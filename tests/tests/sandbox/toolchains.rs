//! Tests that need more than a C toolchain on the machine.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use testkit::wait_until;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::fixture::*;

#[tokio::test]
#[ignore = "run by tests/e2e sandbox"]
async fn the_toolchains_on_this_machines_path_work_in_the_sandbox() {
    let flags = agent_host::build_toolchain_flags(|name| std::env::var_os(name));
    let mut flags: Vec<_> = flags.iter().map(|flag| flag.to_str().unwrap()).collect();
    let agent = TestAgent::start_with(&flags, |_| {}).await;
    agent.write_file("Makefile", "all: a b\n\t./a\na b: main.c\n\tcc main.c -o $@\n");
    agent.write_file("main.c", "int main(void) { return 0; }\n");
    agent
        .write_file("a.test.js", "require('node:test')('spawns', () => { require('child_process').execSync('true') })");
    agent.write_file(
        "test_a.py",
        "import asyncio, ssl, subprocess, tempfile, unittest\nclass A(unittest.TestCase):\n  def test_a(self):\n    \
         asyncio.run(asyncio.sleep(0)); tempfile.TemporaryFile().close(); subprocess.run(['true'], check=True)\n",
    );
    for (command, expected) in [
        ("make -j2", "./a"),
        ("cargo new -q --lib sample && cd sample && cargo test", "1 passed"),
        ("python3 -m unittest", "Ran 1 test"),
        ("python3 -c 'import shutil; print(shutil.copy2(\"main.c\", \"copy.c\"))'", "copy.c"),
        ("node --test a.test.js", "pass 1"),
        ("git init -q && git add main.c && git status --short main.c", "A  main.c"),
    ] {
        let output = agent.run_command(command).await;
        assert_contains(&output, "[exit code 0");
        assert_contains(&output, expected);
    }
    for python_code in ["import multiprocessing; multiprocessing.Lock()", "import pty; pty.openpty()"] {
        assert_contains(agent.run_command(&format!("python3 -c '{python_code}'")).await, "[exit code 1]");
    }
    for listen_command in
        ["python3 -m http.server 0 --bind 127.0.0.1", "node -e 'net.createServer().listen(0, \"127.0.0.1\")'"]
    {
        assert_contains(agent.run_command(listen_command).await, "not even to listen on loopback");
    }
    flags.push("--command-writable=/dev/shm");
    let multiprocessing_command =
        "python3 -c 'import multiprocessing; print(multiprocessing.Pool(2).map(abs, [-1, -2]))'";
    assert_contains(TestAgent::start_with(&flags, |_| {}).await.run_command(multiprocessing_command).await, "[1, 2]");
}

#[tokio::test]
#[ignore = "run by tests/e2e sandbox"]
async fn as_pid_1_the_host_reaps_orphans_and_forwards_signals() {
    let mut unshare = tokio::process::Command::new("unshare");
    unshare.args(["--map-root-user", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]);
    unshare.arg("(sleep 600 &); exec \"$0\" --listen 127.0.0.1:0").arg(testkit::get_binary_path("agent-host"));
    let mut unshare = unshare.env_clear().stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let first_line = BufReader::new(unshare.stdout.take().unwrap()).lines().next_line().await.unwrap();
    assert_contains(first_line.unwrap(), "listening");

    let list_children = |pid: i32| -> Vec<i32> {
        let child_pids = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        child_pids.split_whitespace().map(|child| child.parse().unwrap()).collect()
    };
    let init_pid = list_children(unshare.id().unwrap() as i32)[0];
    let [orphan_pid, host_pid] = list_children(init_pid)[..] else { panic!("{:?}", list_children(init_pid)) };
    kill_process(Pid::from_raw(orphan_pid).unwrap(), Signal::KILL).unwrap();
    wait_until("the orphan is reaped", async || list_children(init_pid) == [host_pid]).await;
    kill_process(Pid::from_raw(init_pid).unwrap(), Signal::TERM).unwrap();
    assert!(unshare.wait().await.unwrap().success());
}
