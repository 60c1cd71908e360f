//! The `worker-proxy` command line, without a terminal.

use std::process::Stdio;

use codec::RunEvent;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use testkit::TestHost;
use testkit::agents::{self, ALWAYS_FAILING_TASK, REVISED_ONCE_TASK};
use testkit::git::{GIT_TOKEN, HttpsGitServer, SampleRepository};
use testkit::model::{Reply, ScriptedModel, WireFormatKind};
use worker_proxy::Certificates;

use crate::fixture::{CliOutput, build_base_cli_command, build_cli_command, build_command_reply};

async fn start_bug_fix_model() -> ScriptedModel {
    let fix_reply = build_command_reply("echo 'echo $(($1 + $2))' >add.sh; ls");
    ScriptedModel::start([fix_reply, Reply::from_deltas(["It ", "adds now."]).with_usage(1200, 30)]).await
}

async fn start_echo_model() -> ScriptedModel {
    ScriptedModel::start_with_script(|request| Reply::from_text(request.get_last_user_text())).await
}

fn parse_event_kinds(lines: &str) -> Vec<String> {
    lines.lines().map(|line| serde_json::from_str::<RunEvent>(line).unwrap().event.kind().to_owned()).collect()
}

#[tokio::test]
async fn run_creates_a_branch_and_prints_working_commands() {
    for setup_script in ["true", "echo mine >notes; echo '# mine' >>add.sh"] {
        let (sample, model) = (SampleRepository::new(), start_bug_fix_model().await);
        let initial_state = sample.run_shell(&format!("{setup_script}; cat add.sh; git status --short"));
        let expected_phrases =
            ["› run_command echo", "It adds now.", "1,210 tokens in, 35 out", "on the branch turnbridge/"];
        let output = CliOutput::capture(build_cli_command("run", &model, &sample).arg("Fix it"))
            .await
            .assert_exit(0, &expected_phrases);
        assert!(!output.stdout.contains('\x1b') && output.stderr.is_empty(), "{output:?}");
        assert_eq!(model.get_last_request().get_tool_results()[0].contains("notes"), setup_script != "true");
        assert_eq!(sample.run_shell("cat add.sh; git status --short"), initial_state);

        let get_command = |label| output.stdout.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap();
        assert!(sample.run_shell(get_command("See it:")).contains("+echo $(($1 + $2))"));
        sample.run_shell(get_command("Take it:"));
        assert_eq!(sample.run_shell("sh test.sh"), "tests pass");
    }
}

#[tokio::test]
async fn run_with_in_place_edits_the_working_tree() {
    let sample = SampleRepository::new();
    CliOutput::capture(build_cli_command("run", &start_bug_fix_model().await, &sample).args(["--in-place", "Fix it"]))
        .await
        .assert_exit(0, &["in place"]);
    assert_eq!(sample.run_shell("sh test.sh; git branch"), "tests pass\n* main");
}

#[tokio::test]
async fn run_uses_a_given_host_or_a_git_server() {
    let sample = SampleRepository::new();
    let host = TestHost::start_with(&["--workspace-root", sample.path().to_str().unwrap()]).await;
    let host_flags = ["--host", host.url.as_str(), "--branch", "on-host", "Fix it"];
    CliOutput::capture(build_cli_command("run", &start_bug_fix_model().await, &sample).args(host_flags))
        .await
        .assert_exit(0, &["on-host\n  1 file changed"]);

    let (server, model) = (HttpsGitServer::start(&sample).await, start_bug_fix_model().await);
    sample.run_shell("echo key >untracked; echo 1 >added; git add added");
    let mut command = build_cli_command("run", &model, &sample);
    command.args(["--git-server", &server.url, "-b", "served", "Fix it", "--git-ca-file"]).arg(server.ca_file());
    CliOutput::capture(&mut command).await.assert_exit(1, &["wants a repository token"]);
    CliOutput::capture(command.env("TURNBRIDGE_GIT_TOKEN", GIT_TOKEN)).await.assert_exit(0, &[]);
    assert_eq!(server.run_shell("git show served:add.sh"), "echo $(($1 + $2))");
    assert_eq!(server.run_shell("git diff --name-only main served"), "add.sh\nadded");
}

#[tokio::test]
async fn run_connects_to_a_host_over_mutual_tls() {
    let (sample, Certificates { host, worker }) = (SampleRepository::new(), Certificates::generate().unwrap());
    host.write(&sample.get_sibling_path("host")).unwrap();
    worker.write(&sample.get_sibling_path("worker")).unwrap();
    let [root, tls_directory] =
        [sample.path(), sample.get_sibling_path("host")].map(|directory| directory.display().to_string());
    let host = TestHost::start_with(&["--workspace-root", &root, "--tls-dir", &tls_directory]).await;
    for (directory, exit_code, expected_phrase) in [("../host", 1, "tls_rejected"), ("../worker", 0, "1 file changed")]
    {
        let flags = ["--host", host.url.as_str(), "--tls-dir", directory, "Fix it"];
        CliOutput::capture(build_cli_command("run", &start_bug_fix_model().await, &sample).args(flags))
            .await
            .assert_exit(exit_code, &[expected_phrase]);
    }
}

#[tokio::test]
async fn a_local_host_uses_the_git_on_the_users_path() {
    let sample = SampleRepository::new();
    sample.run_shell(
        r#"mkdir ../bin; printf '#!/bin/sh\ncase "$*" in *" fetch "*) echo mine >&2; exit 1;; esac
        exec %s "$@"\n' "$(command -v git)" >../bin/git; chmod +x ../bin/git"#,
    );
    let mut command = build_cli_command("run", &start_echo_model().await, &sample);
    CliOutput::capture(command.env("PATH", sample.get_sibling_path("bin")).arg("Go"))
        .await
        .assert_exit(1, &["git fetch failed: mine"]);
}

#[tokio::test]
async fn json_output_contains_only_one_event_per_line() {
    let output = CliOutput::capture(
        build_cli_command("run", &start_bug_fix_model().await, &SampleRepository::new()).args(["--json", "Fix it"]),
    )
    .await
    .assert_exit(0, &[]);
    let mut kinds = parse_event_kinds(&output.stdout);
    kinds.retain(|kind| !kind.starts_with("agent.message") && !kind.contains("heartbeat") && !kind.contains("pending"));
    assert_eq!(
        kinds,
        ["sandbox.selected", "tool.call", "tool.result", "agent.turn.usage", "agent.turn.end", "run.finished"]
    );
    assert!(output.stderr.contains("on the branch"));
}

#[tokio::test]
async fn control_characters_from_the_model_are_escaped() {
    let escape_sequences = "a\x1b]0;title\x07\x1b[2J\rb\u{9b}1A\u{202e}c";
    let build_tool_calls = || {
        [
            build_command_reply(&format!("echo '{escape_sequences}'")),
            Reply::from_tool_call("read_file", json!({"path": escape_sequences})),
        ]
    };
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start([]).await);
    for (flags, last_reply, exit_code) in [
        (&[][..], Reply::from_text(escape_sequences), 0),
        (&["--json"], Reply::from_text(escape_sequences), 0),
        (&[], Reply::from_error(400, escape_sequences), 1),
    ] {
        model.push(build_tool_calls().into_iter().chain([last_reply]));
        let output = CliOutput::capture(build_cli_command("run", &model, &sample).args(flags).arg("Talk"))
            .await
            .assert_exit(exit_code, &["]0;title"]);
        let combined_output = output.stdout + &output.stderr;
        assert!(
            !combined_output.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'),
            "{combined_output:?}"
        );
    }
}

#[tokio::test]
async fn without_a_terminal_gated_calls_are_denied_unless_allowed_beforehand() {
    let sample = SampleRepository::new();
    for (flags, expected_phrase, has_run) in
        [(&[][..], "no terminal", false), (&["--approve", "ALL"], "approved", true)]
    {
        let question_reply = Reply::from_tool_call("ask_question", json!({"question": "Which?"}));
        let model =
            ScriptedModel::start([question_reply, build_command_reply("touch ran"), Reply::from_text("Ok")]).await;
        let mut command = build_cli_command("run", &model, &sample);
        CliOutput::capture(command.args(["--in-place", "--confirm-commands", "Go"]).args(flags))
            .await
            .assert_exit(0, &[expected_phrase]);
        assert_eq!(sample.path().join("ran").exists(), has_run);
    }
}

#[tokio::test]
async fn ctrl_c_cancels_the_turn_and_leaves_no_branch() {
    let (sample, model) = (
        SampleRepository::new(),
        ScriptedModel::start([Reply::from_text("Thinking").then(Reply::wait_for_disconnect())]).await,
    );
    let child = build_cli_command("run", &model, &sample).args(["--json", "Wait"]).spawn().unwrap();
    model.wait_for_requests(1).await;
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    let output = CliOutput::wait_for(child).await.assert_exit(130, &["turn_cancelled", "Cancelled."]);
    assert_eq!(parse_event_kinds(&output.stdout).last().unwrap(), "run.failed");
    model.wait_for_disconnects(1).await;
    assert_eq!(sample.run_shell("git branch"), "* main");
}

#[tokio::test]
async fn a_closed_stdout_stops_the_turn() {
    let (sample, model) = (
        SampleRepository::new(),
        ScriptedModel::start([Reply::from_text("Words").then(Reply::wait_for_disconnect())]).await,
    );
    let mut child = build_cli_command("run", &model, &sample).arg("Talk").spawn().unwrap();
    drop(child.stdout.take());
    CliOutput::wait_for(child).await.assert_exit(1, &["cannot write to standard output"]);
}

#[tokio::test]
async fn a_task_file_is_decoded_from_any_supported_encoding_and_line_ending() {
    let (sample, model, task) = (SampleRepository::new(), start_echo_model().await, "Répare ça\nvite");
    let (file, file_content) = (sample.get_sibling_path("task.txt"), "\u{feff}Répare ça\r\nvite\r\n");
    let utf16_encodings = [u16::to_le_bytes, u16::to_be_bytes]
        .map(|encode_code_unit| file_content.encode_utf16().flat_map(encode_code_unit).collect());
    for bytes in [file_content.into(), task.replace('\n', "\r").into_bytes()].into_iter().chain(utf16_encodings) {
        std::fs::write(&file, bytes).unwrap();
        CliOutput::capture(build_cli_command("run", &model, &sample).arg("--task-file").arg(&file))
            .await
            .assert_exit(0, &["no branch"]);
        assert_eq!(model.get_last_request().get_last_user_text(), task);
    }
    let task_stdin = Stdio::from(std::fs::File::open(&file).unwrap());
    CliOutput::capture(build_cli_command("run", &model, &sample).stdin(task_stdin)).await.assert_exit(0, &[task]);

    for (bytes, cause) in [(&b"R\xe9pare"[..], "not UTF-8"), (b"G\0o\0", "NUL")] {
        std::fs::write(&file, bytes).unwrap();
        CliOutput::capture(build_cli_command("run", &model, &sample).arg("-f").arg(&file))
            .await
            .assert_exit(2, &["task.txt", cause]);
    }
    CliOutput::capture(build_cli_command("run", &model, &sample).arg(" ")).await.assert_exit(2, &["there is no task"]);
}

#[tokio::test]
async fn each_provider_is_detected_from_its_environment_variables() {
    let (sample, model, key) = (SampleRepository::new(), start_echo_model().await, "sk-test-0123456789abcdef");
    let (origin, base_url) = (format!("http://{}", model.address()), model.base_url());
    let bearer = format!("Bearer {key}");
    for (variables, url, flags, expected_format, expected_header) in [
        (["OPENAI_API_KEY", "OPENAI_BASE_URL"], &base_url, &[][..], WireFormatKind::Chat, ("authorization", &*bearer)),
        (
            ["OPENAI_API_KEY", "OPENAI_BASE_URL"],
            &base_url,
            &["--wire-api", "Responses"],
            WireFormatKind::Responses,
            ("authorization", &bearer),
        ),
        (["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"], &origin, &[], WireFormatKind::Anthropic, ("x-api-key", key)),
        (["AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT"], &origin, &[], WireFormatKind::Chat, ("api-key", key)),
        (
            ["TEAM_KEY", "OPENAI_BASE_URL"],
            &base_url,
            &["--header", "X-Team=TEAM_KEY"],
            WireFormatKind::Chat,
            ("x-team", key),
        ),
    ] {
        let mut command = build_base_cli_command(&sample);
        command.env(variables[0], format!("{key}\r")).env(variables[1], url).env("TURNBRIDGE_MODEL", "m");
        CliOutput::capture(command.args(["run", "--in-place", "Hello"]).args(flags)).await.assert_exit(0, &["Hello"]);
        let request = model.get_last_request();
        assert_eq!(
            (request.get_wire_format(), request.get_header(expected_header.0)),
            (expected_format, Some(expected_header.1)),
            "{variables:?}"
        );
    }
}

#[tokio::test]
async fn usage_errors_name_the_flag_or_variable() {
    let (sample, model) = (SampleRepository::new(), start_echo_model().await);
    for (key_variables, flags, expected_phrase) in [
        (&[][..], &[][..], "OPENAI_API_KEY"),
        (&["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], &[], "choose with --provider"),
        (&["OPENAI_API_KEY"], &[], "--model"),
        (&["AZURE_OPENAI_API_KEY"], &[], "AZURE_OPENAI_ENDPOINT"),
        (&[], &["--provider", "Copilot"], "COPILOT_GITHUB_TOKEN"),
        (&[], &["--base-url", "localhost:1"], "http(s):// URL"),
    ] {
        let mut command = build_base_cli_command(&sample);
        command.env("OPENAI_BASE_URL", if key_variables.is_empty() { String::new() } else { model.base_url() });
        CliOutput::capture(command.envs(key_variables.iter().map(|key| (key, "k"))).args(["run", "Hi"]).args(flags))
            .await
            .assert_exit(2, &[expected_phrase]);
    }
    for (flags, expected_phrase) in [
        (["--workspace", "nowhere"], "not a directory"),
        (["--branch", "main"], "exists"),
        (["--header", "a=b"], "VARIABLE"),
        (["--host", "https://127.0.0.1:1"], "TLS directory"),
    ] {
        CliOutput::capture(build_cli_command("run", &model, &sample).arg("Hi").args(flags))
            .await
            .assert_exit(2, &[expected_phrase]);
    }
    assert_eq!((model.request_count(), sample.run_shell("git branch")), (0, "* main".into()));
}

#[tokio::test]
async fn the_workflow_exit_code_reflects_its_outcome() {
    let (sample, model) = (SampleRepository::new(), ScriptedModel::start_with_script(agents::reply_as_agent).await);
    let expected_phrases =
        ["Rubberduck: REVISE", "Worker, round 2", "Build/Test, round 2", "Outcome: approved", "git merge good"];
    CliOutput::capture(build_cli_command("workflow", &model, &sample).args([
        "--test-command",
        "sh test.sh",
        "-b",
        "good",
        REVISED_ONCE_TASK,
    ]))
    .await
    .assert_exit(0, &expected_phrases);

    let flags = ["--json", "--max-revisions", "0", "--test-command", "sh test.sh", "-b", "bad", ALWAYS_FAILING_TASK];
    let output = CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags))
        .await
        .assert_exit(1, &["the tests fail"]);
    assert!(!output.stderr.contains("Take it"));
    let lines: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["agent"] == "build-test" && line["payload"]["verdict"] == "REQUEST_CHANGES"));
    let last_payload = &lines.last().unwrap()["payload"];
    assert_eq!([&last_payload["status"], &last_payload["branch"]], ["blocked-by-build", "bad"]);
}

#[tokio::test]
async fn workflow_takes_a_charter_from_a_file() {
    let (sample, model) = (SampleRepository::new(), start_echo_model().await);
    sample.run_shell(r"printf '\357\273\277Write\r\nin French.\r\n \r\n' >../charter.md");
    let flags = ["--charter", "Worker=../charter.md", "Hi"];
    CliOutput::capture(build_cli_command("workflow", &model, &sample).args(flags))
        .await
        .assert_exit(0, &["changed nothing", "no branch"]);
    assert!(model.get_requests()[0].get_system_prompt().ends_with("\nWrite\nin French."));
}

#[tokio::test]
async fn doctor_runs_each_check_and_prints_the_fix() {
    let sample = SampleRepository::new();
    let model = ScriptedModel::start([Reply::from_text("OK"), Reply::from_error(401, "bad key")]).await;
    let expected_phrases = ["ok    git", "ok    sandbox: landlock", "ok    provider: scripted answered"];
    CliOutput::capture(&mut build_cli_command("doctor", &model, &sample)).await.assert_exit(0, &expected_phrases);
    CliOutput::capture(&mut build_cli_command("doctor", &model, &sample))
        .await
        .assert_exit(1, &["FAIL  provider", "401"]);
    let mut base_command = build_base_cli_command(&sample);
    CliOutput::capture(base_command.env("PATH", sample.path()).arg("doctor"))
        .await
        .assert_exit(1, &["install git", "OPENAI_API_KEY"]);
}

#[tokio::test]
async fn the_edits_of_a_failed_turn_are_committed_without_a_merge_hint() {
    for subcommand in ["run", "workflow"] {
        let (sample, model) = (
            SampleRepository::new(),
            ScriptedModel::start([build_command_reply("echo 1 >half"), Reply::from_error(400, "no quota")]).await,
        );
        let output = CliOutput::capture(build_cli_command(subcommand, &model, &sample).args(["-b", "cut", "Go"]))
            .await
            .assert_exit(1, &["no quota", "See it"]);
        assert!(!output.stdout.contains("Take it"));
        assert_eq!(sample.run_shell("git show cut:half"), "1");
    }
}

#[tokio::test]
async fn a_change_in_a_submodule_is_committed_without_a_merge_hint() {
    for subcommand in ["run", "workflow"] {
        let (sample, model) = (
            SampleRepository::new(),
            ScriptedModel::start([build_command_reply("echo 1 >sub/a"), Reply::from_text("Ok")]).await,
        );
        sample.run_shell(
            "mkdir sub; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; git commit -qm Sub",
        );
        let output =
            CliOutput::capture(build_cli_command(subcommand, &model, &sample).args(["-b", "work", "Go"])).await;
        assert!(!output.assert_exit(1, &["submodule \"sub\"", "See it"]).stdout.contains("Take it"));
        assert_eq!(sample.run_shell("git show work:sub/a"), "1");
    }
}

#[tokio::test]
async fn a_home_directory_that_is_a_git_repository_is_not_copied() {
    let (sample, model) = (SampleRepository::new(), start_echo_model().await);
    for subcommand in ["run", "workflow"] {
        CliOutput::capture(build_cli_command(subcommand, &model, &sample).env("HOME", sample.path()).arg("Go"))
            .await
            .assert_exit(2, &["too much"]);
    }
}
