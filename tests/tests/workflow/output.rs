//! What `worker-proxy run` reports about a turn's result.

use serde_json::{Value, json};
use testkit::git::SampleRepository;
use testkit::model::{Reply, ScriptedModel};

use crate::fixture::{CliOutput, build_cli_command, build_command_reply, start_model_with_command};

const EDIT_SCRIPT: &str = "echo 1 >>add.sh; echo 2 >'né w'; rm test.sh";

#[tokio::test]
async fn the_changed_file_list_excludes_the_users_uncommitted_files() {
    let (sample, model) = (SampleRepository::new(), start_model_with_command(EDIT_SCRIPT).await);
    sample.run_shell("echo mine >notes");
    let expected = "deletion(-)\n    modified  add.sh\n    added     né w\n    deleted   test.sh\n  See it";
    CliOutput::capture(build_cli_command("run", &model, &sample).arg("Go")).await.assert_exit(0, &[expected]);
}

#[tokio::test]
async fn json_ends_with_the_branch_and_the_answer() {
    let changed_files = json!([
        {"path": "add.sh", "status": "modified"},
        {"path": "né w", "status": "added"},
        {"path": "test.sh", "status": "deleted"},
    ]);
    for (script, last_reply, exit_code, expected) in [
        (
            EDIT_SCRIPT,
            Reply::from_text("Done."),
            0,
            json!({"branch": "work", "answer": "Done.", "changedFiles": changed_files}),
        ),
        (
            EDIT_SCRIPT,
            Reply::from_error(400, "no"),
            1,
            json!({"branch": "work", "answer": null, "changedFiles": changed_files}),
        ),
        ("true", Reply::from_text("Done."), 0, json!({"branch": null, "answer": "Done.", "changedFiles": []})),
    ] {
        let (sample, model) =
            (SampleRepository::new(), ScriptedModel::start([build_command_reply(script), last_reply]).await);
        let mut command = build_cli_command("run", &model, &sample);
        let output = CliOutput::capture(command.args(["--json", "-b", "work", "Go"])).await.assert_exit(exit_code, &[]);
        let lines: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(
            lines.last().unwrap(),
            &json!({"sequence": lines.len(), "type": "run.finished", "payload": expected})
        );
    }
}
