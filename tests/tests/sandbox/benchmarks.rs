//! Compares a sandboxed command with a bare spawn and with bubblewrap, which must be on `PATH`. The measurements are
//! interleaved, and their medians are compared.

use std::path::Path;
use std::time::Instant;

use serde_json::json;
use tokio::process::Command;

use crate::fixture::{TestAgent, finish_turn};

#[derive(Default)]
struct DurationSamples(Vec<f64>);

impl DurationSamples {
    async fn measure_duration<T>(&mut self, future: impl Future<Output = T>) -> T {
        let start_time = Instant::now();
        let output = future.await;
        self.0.push(start_time.elapsed().as_secs_f64() * 1000.0);
        output
    }

    fn get_median_ms(mut self) -> f64 {
        self.0.sort_by(f64::total_cmp);
        self.0[self.0.len() / 2]
    }
}

async fn run_program(arguments: &[&str], directory: &Path) -> String {
    let mut command = Command::new(arguments[0]);
    let output = command.args(&arguments[1..]).current_dir(directory).stdin(std::process::Stdio::null()).output().await;
    let output = output.unwrap_or_else(|error| panic!("cannot run {}: {error}", arguments[0]));
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
#[ignore = "a benchmark, which needs bubblewrap"]
async fn a_sandboxed_command_beside_a_bare_spawn_and_bubblewrap() {
    const CALL_COUNT: usize = 200;
    let agent = TestAgent::start().await;
    let (workspace, calls) = (agent.resolve_path(""), vec![("run_command", json!({"command": "true"})); CALL_COUNT]);
    let (directory, shell_command) = (workspace.to_str().unwrap(), ["/bin/bash", "-c", "true"]);
    let bubblewrap_command =
        ["bwrap", "--ro-bind", "/", "/", "--bind", directory, directory, "--unshare-net", "--unshare-pid"];
    let run_repeatedly = async |command: &[&str]| {
        for _ in 0..CALL_COUNT {
            run_program(command, &workspace).await;
        }
    };
    let [mut full_call, mut rejected_call, mut unsandboxed_spawn, mut bubblewrap_spawn]: [DurationSamples; 4] =
        Default::default();
    for _ in 0..7 {
        let (_, results) =
            full_call.measure_duration(async { finish_turn(agent.start_turn(&calls).await).await }).await;
        assert_eq!(results, vec![Ok("[exit code 0]".into()); CALL_COUNT]);
        // Calls without a command include the model request, permission check and events, but spawn no process.
        let invalid_calls = vec![("run_command", json!({})); CALL_COUNT];
        rejected_call.measure_duration(async { finish_turn(agent.start_turn(&invalid_calls).await).await }).await;
        unsandboxed_spawn.measure_duration(run_repeatedly(&shell_command)).await;
    }
    // Measured last, because the kernel is still removing its namespaces after it has exited.
    bubblewrap_spawn.measure_duration(run_repeatedly(&[&bubblewrap_command[..], &shell_command].concat())).await;
    let [full_call, rejected_call, unsandboxed_spawn, bubblewrap_spawn] =
        [full_call, rejected_call, unsandboxed_spawn, bubblewrap_spawn]
            .map(|samples| samples.get_median_ms() / CALL_COUNT as f64);
    let sandboxed_spawn = full_call - rejected_call;
    let (unsandboxed_spawn_ratio, bubblewrap_ratio) =
        (sandboxed_spawn / unsandboxed_spawn, sandboxed_spawn / bubblewrap_spawn);
    println!(
        "bash -c true: {sandboxed_spawn:.2} ms, {unsandboxed_spawn_ratio:.2}x a bare spawn ({unsandboxed_spawn:.2} ms), {bubblewrap_ratio:.2}x bubblewrap ({bubblewrap_spawn:.2} ms)"
    );
    println!("the whole run_command call: {full_call:.2} ms");
}
