//! The log, metrics and traces of the host and the worker's program. The gateway's tests follow a whole run.

use serde_json::json;
use std::process::Stdio;
use testkit::model::{API_KEY, Gate, Reply, ScriptedModel};
use testkit::observability::{CALLER_SPAN_ID, Collector, MetricsEndpoint, TRACEPARENT, find_log_line};
use testkit::relay::{Direction, Fault, FaultKind, Relay};
use testkit::{TestHost, collect_turn, get_binary_path, wait_until};
use tokio::net::TcpListener;
use tokio::process::Command;
use worker_proxy::RemoteAgentProxy;

/// Builds a `worker-proxy run` command with `TRACEPARENT` set.
fn build_run_command(model: &ScriptedModel, directory: &tempfile::TempDir) -> Command {
    let mut command = Command::new(get_binary_path("worker-proxy"));
    command.args(["run", "--provider", "openai", "--model", "m", "--base-url", &model.base_url(), "Say hello"]);
    command.env_clear().envs([("PATH", "/usr/bin:/bin"), ("OPENAI_API_KEY", API_KEY), ("TRACEPARENT", TRACEPARENT)]);
    command.env("TMPDIR", directory.path()).arg("--workspace").arg(directory.path().join("workspace"));
    std::fs::create_dir(directory.path().join("workspace")).unwrap();
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn run_successfully(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

#[tokio::test]
async fn a_command_and_its_host_send_their_spans_before_it_exits() {
    let (model, collector) = (ScriptedModel::start([Reply::from_text("hello")]).await, Collector::start().await);
    let directory = tempfile::tempdir().unwrap();
    run_successfully(build_run_command(&model, &directory).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)).await;
    let expected_span_tree = [
        "worker-proxy: worker-proxy run",
        "  worker-proxy: claim",
        "    agent-host: configure",
        "  worker-proxy: invoke_agent",
        "    agent-host: invoke_agent",
        "      agent-host: chat m",
    ];
    assert_eq!(collector.format_span_tree(CALLER_SPAN_ID), expected_span_tree);
}

#[tokio::test]
async fn without_a_collector_nothing_is_traced() {
    let (model, directory) = (ScriptedModel::start([Reply::from_text("hello")]).await, tempfile::tempdir().unwrap());
    run_successfully(&mut build_run_command(&model, &directory)).await;
    assert_eq!(model.get_last_request().get_header("traceparent"), None);
}

#[tokio::test]
async fn a_collector_that_never_answers_fails_no_turn() {
    let (model, directory) = (ScriptedModel::start([Reply::from_text("hello")]).await, tempfile::tempdir().unwrap());
    let unresponsive_collector = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let flag = format!("--otlp-endpoint=http://{}", unresponsive_collector.local_addr().unwrap());
    let stderr = run_successfully(build_run_command(&model, &directory).arg(flag)).await;
    assert!(stderr.contains("collector"), "{stderr}");
}

#[tokio::test]
async fn spans_that_a_collector_refuses_are_counted_and_reported() {
    let (model, collector) = (ScriptedModel::start([]).await, Collector::start().await);
    let invalid_endpoint = format!("{}/wrong", collector.url);
    let (host, _run) =
        TestHost::start_configured(&model, &["--metrics-listen=127.0.0.1:0", "--otlp-endpoint", &invalid_endpoint])
            .await;
    MetricsEndpoint::from_log(&host.read_log()).wait_for_metrics(&["spans_lost_total 1"]).await;
    wait_until("the cause is logged", async || host.read_log().contains("404")).await;
}

#[tokio::test]
async fn a_broken_stream_is_counted_as_a_reconnect() {
    let (gate, directory) = (Gate::new(), tempfile::tempdir().unwrap());
    let model = ScriptedModel::start([Reply::from_text("word ".repeat(4000)).then(Reply::wait_for_gate(&gate))]).await;
    let host = TestHost::start_with(&["--workspace-root", directory.path().to_str().unwrap()]).await;
    // Only the turn's stream reaches `offset`. It uses the first connection, after `/configure`, or the second.
    let reset_fault = Fault { kind: FaultKind::Reset, direction: Direction::Reply, offset: 10_000 };
    let mut connection_faults = [reset_fault; 2].into_iter();
    let relay = Relay::start(&host.url, move || connection_faults.next()).await;

    let (mut command, log) = (build_run_command(&model, &directory), directory.path().join("log"));
    command.args(["--host", relay.url.as_str(), "--metrics-listen=127.0.0.1:0", "--log=info"]);
    let mut worker = command.stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    model.wait_for_requests(1).await;
    let log = std::fs::read_to_string(log).unwrap();
    let metrics_endpoint = MetricsEndpoint::from_log(log.lines().next().unwrap());
    wait_until("each reset is counted", async || {
        let reset_count = relay.count_faults(Direction::Reply, FaultKind::Reset);
        reset_count > 0
            && metrics_endpoint
                .scrape_metrics()
                .await
                .contains(&format!("\nturnbridge_reconnects_total {reset_count}\n"))
    })
    .await;
    gate.open();
    assert!(worker.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_failed_turn_is_reported_with_its_ids_and_code_but_without_its_text() {
    let unknown_tool = Reply::from_tool_call("confidential_name", json!({}));
    let model = ScriptedModel::start([unknown_tool, Reply::from_error(400, &format!("confidential {API_KEY}"))]).await;
    let collector = Collector::start().await;
    let flags = ["--metrics-listen=127.0.0.1:0", "--pod-uid=pod-7", "--otlp-endpoint", &collector.url];
    let (host, run) = TestHost::start_configured(&model, &flags).await;
    let turn = RemoteAgentProxy::new(&run).turn("a confidential prompt").await.unwrap();
    let task_id = codec::TaskId::from_message_id(&turn.handle().message_id).to_string();
    let code = collect_turn(turn).await.1.unwrap_err().code.to_string();

    let span = collector.wait_for_span("agent-host: invoke_agent").await;
    assert!(span.has_failed && collector.wait_for_span("agent-host: execute_tool unknown").await.has_failed);
    assert_eq!(span.attributes["error.type"], code);
    let log_line = find_log_line(&host.read_log(), "turn failed");
    let fields = ["run_id", "task_id", "pod_uid", "trace_id", "code", "level"].map(|field| &log_line[field]);
    assert_eq!(fields, ["r1", &task_id, "pod-7", &span.trace_id, &code, "INFO"]);
    let expected_metrics = [
        r#"host_turns_total{outcome="failed"} 1"#,
        r#"host_model_requests_total{outcome="ok"} 1"#,
        r#"host_model_requests_total{outcome="error"} 1"#,
    ];
    MetricsEndpoint::from_log(&host.read_log()).wait_for_metrics(&expected_metrics).await;
    let exported_text = collector.get_raw_text() + &host.read_log();
    assert!(!exported_text.contains("confidential") && !exported_text.contains(API_KEY), "{exported_text}");
}

#[tokio::test]
async fn invalid_flags_stop_a_program_with_their_cause() {
    let occupied_port_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (flag, cause) in [
        (
            format!("--metrics-listen={}", occupied_port_listener.local_addr().unwrap()),
            "cannot serve metrics on 127.0.0.1",
        ),
        ("--otlp-endpoint=localhost:4318".into(), "write it like http://localhost:4318"),
        ("--log=verbose".into(), "\"verbose\" is neither"),
    ] {
        let output = Command::new(get_binary_path("agent-host")).env_clear().arg(&flag).output().await.unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{flag}: {message}");
    }
}
