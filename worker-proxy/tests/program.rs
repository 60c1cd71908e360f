//! Tests of the commands that need only git and a shell: the demo, the help and the completions.

#![expect(clippy::unwrap_used, reason = "in tests a panic is how failure is reported")]

use std::path::Path;
use std::process::Command;

/// Runs the program with only `PATH` and `TMPDIR` in its environment, and returns its standard output.
fn run_worker_proxy(arguments: &[&str], temp_directory: &Path) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker-proxy"));
    command.args(arguments).env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("TMPDIR", temp_directory);
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{stdout}\n{stderr}");
    stdout
}

#[test]
fn the_demo_fixes_the_test_and_deletes_its_temporary_files() {
    let temp_directory = tempfile::tempdir().unwrap();
    let transcript = run_worker_proxy(&["demo"], temp_directory.path());
    let mut remaining_text = transcript.as_str();
    for phrase in [
        "is scripted",
        "FAIL  Warm Pods Answer Fast",
        "approved",
        "ok    Warm Pods Answer Fast",
        "Permission denied",
        "denied",
        "on the branch turnbridge/",
        "sed 's/ /-/g'",
    ] {
        assert!(remaining_text.contains(phrase), "no {phrase:?} in order in\n{transcript}");
        remaining_text = remaining_text.split_once(phrase).unwrap().1;
    }
    assert_eq!(temp_directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn every_command_has_help_with_an_example_and_a_shell_completion() {
    let run_program = |arguments: &[&str]| run_worker_proxy(arguments, &std::env::temp_dir());
    assert_eq!(run_program(&["--version"]), concat!("worker-proxy ", env!("CARGO_PKG_VERSION"), "\n"));
    let completions = run_program(&["completions", "bash"]);
    for command in ["demo", "run", "workflow", "doctor", "manage", "status", "self-test", "completions"] {
        assert!(
            run_program(&[command, "--help"])
                .split_once("Example")
                .unwrap()
                .1
                .contains(&format!("worker-proxy {command}"))
        );
        assert!(completions.contains(command));
    }
}
