//! The `AGENT_HOST_*` variables that `worker-proxy run` passes to a local host.

use serde_json::json;
use testkit::git::SampleRepository;
use testkit::model::{Reply, ScriptedModel};

use crate::fixture::{
    CliOutput, build_base_cli_command, build_cli_command, build_command_reply, start_model_with_command,
};

#[tokio::test]
async fn commands_get_configured_variables_and_toolchains_in_addition_to_path() {
    let sample = SampleRepository::new();
    sample.run_shell(
        r"for name in first second found; do mkdir -p ../$name/bin
        printf '#!/bin/sh\necho %s\n' $name >../$name/bin/$name; chmod +x ../$name/bin/$name; done",
    );
    let [first_toolchain, second_toolchain, path_directory] =
        ["first", "second", "found/bin"].map(|name| sample.get_sibling_path(name).display().to_string());
    let model = start_model_with_command("echo $ONE; echo $TWO; first; second; found").await;
    let mut command = build_cli_command("run", &model, &sample);
    command.env("PATH", format!("{path_directory}:{}", std::env::var("PATH").unwrap()));
    command
        .env("AGENT_HOST_TOOLCHAIN", format!("{first_toolchain}:{second_toolchain}"))
        .env("AGENT_HOST_COMMAND_ENV", "ONE=1\r\nTWO=a=b c\n");
    CliOutput::capture(command.arg("Go")).await.assert_exit(0, &[]);
    assert_eq!(model.get_last_request().get_tool_results(), ["1\na=b c\nfirst\nsecond\nfound\n[exit code 0]"]);
}

#[tokio::test]
async fn the_log_level_applies_and_a_plain_http_setting_is_ignored() {
    let (sample, model) = (SampleRepository::new(), start_model_with_command("true").await);
    let mut command = build_cli_command("run", &model, &sample);
    command.env("AGENT_HOST_ALLOW_PLAIN_HTTP", "true").env("AGENT_HOST_LOG", "info");
    let output = CliOutput::capture(command.arg("Go")).await.assert_exit(0, &["Done."]);
    assert!(output.stderr.contains("INFO"), "{}", output.stderr);
}

#[tokio::test]
async fn hints_name_the_variable_and_only_flags_that_run_accepts() {
    let sample = SampleRepository::new();
    let help_text = CliOutput::capture(build_base_cli_command(&sample).args(["run", "--help"])).await.stdout;
    let build_read_file_call = || Reply::from_tool_call("read_file", json!({"path": "add.sh"})).with_usage(900, 900);
    for (variable, value, replies) in [
        ("AGENT_HOST_MAX_STEPS", "1", vec![build_read_file_call(), build_read_file_call()]),
        ("AGENT_HOST_MAX_TURN_TOKENS", "1000", vec![build_read_file_call(), build_read_file_call()]),
        ("AGENT_HOST_TURN_SECONDS", "0.1", vec![Reply::wait_for_disconnect()]),
        ("AGENT_HOST_IDLE_SECONDS", "0.1", vec![Reply::wait_for_disconnect()]),
        ("AGENT_HOST_PROVIDER_STALL_SECONDS", "1", vec![Reply::wait_for_disconnect()]),
        ("AGENT_HOST_MIN_FREE_MIB", "999999999999", vec![]),
        ("AGENT_HOST_TOOLCHAIN", "relative", vec![build_command_reply("true")]),
        ("AGENT_HOST_COMMAND_WRITABLE", "relative", vec![]),
        ("AGENT_HOST_COMMAND_ENV", "no value", vec![]),
        ("AGENT_HOST_COMMAND_SECONDS", "soon", vec![]),
    ] {
        let model = ScriptedModel::start(replies).await;
        let mut command = build_cli_command("run", &model, &sample);
        command.env("AGENT_HOST_PROVIDER_RETRIES", "0").env(variable, value).arg("Go");
        let output = CliOutput::capture(&mut command).await.assert_exit(1, &[variable]);
        let combined_output = output.stdout + &output.stderr;
        let words = combined_output.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        for flag in words.filter(|word| word.starts_with("--")) {
            assert!(help_text.contains(flag), "{variable}: {combined_output}");
        }
    }
}
