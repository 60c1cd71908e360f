//! Providers through `worker-proxy run`, with default settings.

use serde_json::json;
use testkit::get_binary_path;
use testkit::model::{API_KEY, Reply, ScriptedModel, WireFormatKind};
use tokio::process::Command;

use crate::fixture::{assert_contains, build_read_file_call};

/// Runs a task on `model_name` with only the environment `variables`, and returns standard output and standard error.
async fn run_task(model_name: &str, variables: &[(&str, &str)]) -> String {
    let workspace = tempfile::tempdir().unwrap();
    std::fs::write(workspace.path().join("a.txt"), "alpha").unwrap();
    let mut command = Command::new(get_binary_path("worker-proxy"));
    command.args(["run", "--model", model_name, "Work"]).current_dir(workspace.path());
    let output = command.env_clear().envs(variables.iter().copied()).output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

#[tokio::test]
async fn a_current_gpt_model_needs_no_flag() {
    let model = ScriptedModel::start_with_script(|request| match request.get_wire_format() {
        WireFormatKind::Responses => Reply::from_text("Answered on Responses"),
        _ => Reply::from_error(400, "Function tools are not supported"),
    })
    .await;
    for (key_variable, url_variable) in
        [("OPENAI_API_KEY", "OPENAI_BASE_URL"), ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT")]
    {
        let output = run_task("gpt-6.2-sol", &[(key_variable, API_KEY), (url_variable, &model.base_url())]).await;
        assert_contains(&output, "Answered on Responses");
    }
}

#[tokio::test]
async fn the_summary_line_distinguishes_unknown_and_partial_usage() {
    let chunk = json!({"choices": [{"delta": {"content": "Done"}, "finish_reason": "stop"}]});
    let reply_without_usage = Reply::from_raw_bytes(format!("data: {chunk}\n\n"));
    let model =
        ScriptedModel::start([reply_without_usage.clone(), build_read_file_call("a.txt"), reply_without_usage]).await;
    for expected in ["token usage unknown", "at least 10 tokens in, 5 out"] {
        assert_contains(&run_task("m", &[("OPENAI_BASE_URL", &model.base_url())]).await, expected);
    }
}
