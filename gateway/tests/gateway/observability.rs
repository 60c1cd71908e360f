//! The traces, metrics and logs of one run.

use serde_json::json;
use testkit::TestHost;
use testkit::model::{API_KEY, Reply};
use testkit::observability::{CALLER_SPAN_ID, Collector, MetricsEndpoint, TRACE_ID, TRACEPARENT, find_log_line};

use crate::harness::*;

const PROMPT: &str = "a confidential prompt";
const TELEMETRY_FLAGS: &str = "--log-format json --metrics-listen 127.0.0.1:0";

/// Sends a message with `TRACEPARENT` and returns its task. The run makes two model requests and one tool call.
async fn send_traced_message(deployment: &Deployment, gateway: &Gateway) -> serde_json::Value {
    let tool_call = Reply::from_tool_call("report_intent", json!({"intent": "a confidential argument"}));
    deployment.model.push([
        tool_call.with_usage(100, 7),
        Reply::from_text("a confidential answer").with_usage(120, 5).with_cached_tokens(90),
    ]);
    let request =
        deployment.create_client(gateway, "me", ALL_SCOPES).await.build_request("SendMessage", &build_message(PROMPT));
    let response = request.header("traceparent", TRACEPARENT).send().await.unwrap();
    let task = response.json::<serde_json::Value>().await.unwrap()["task"].take();
    assert_eq!(get_answer(&task), "a confidential answer");
    task
}

#[tokio::test]
async fn one_trace_spans_caller_gateway_host_and_model() {
    let (deployment, collector) = (Deployment::new().await, Collector::start().await);
    let gateway = deployment.start_dev(&format!("{TELEMETRY_FLAGS} --otlp-endpoint {}", collector.url)).await;
    let task = send_traced_message(&deployment, &gateway).await;

    let run_span = collector.wait_for_span("a2a-gateway: run").await;
    collector.wait_for_span("a2a-gateway: SendMessage").await;
    let host_turn_span = collector.wait_for_span("agent-host: invoke_agent").await;
    let expected_span_tree = [
        "a2a-gateway: SendMessage",
        "  a2a-gateway: run",
        "    a2a-gateway: claim",
        "      agent-host: configure",
        "    a2a-gateway: invoke_agent",
        "      agent-host: invoke_agent",
        "        agent-host: chat private-model",
        "        agent-host: execute_tool report_intent",
        "        agent-host: chat private-model",
    ];
    assert_eq!(collector.format_span_tree(CALLER_SPAN_ID), expected_span_tree);
    assert_eq!(collector.get_spans().len(), expected_span_tree.len());

    let chat_span = collector.wait_for_span("agent-host: chat private-model").await;
    assert_eq!(
        deployment.model.get_requests()[0].get_header("traceparent"),
        Some(&*format!("00-{TRACE_ID}-{}-01", chat_span.id))
    );
    let attributes = ["operation.name", "provider.name", "request.model", "usage.input_tokens", "usage.output_tokens"];
    let attributes = attributes.map(|name| &chat_span.attributes[&format!("gen_ai.{name}")]);
    assert_eq!(attributes, ["chat", "openai", "private-model", "100", "7"]);
    let gateway_turn_span = collector.wait_for_span("a2a-gateway: invoke_agent").await;
    assert!(
        gateway_turn_span.time_range_nanos.start < chat_span.time_range_nanos.start
            && chat_span.time_range_nanos.end < gateway_turn_span.time_range_nanos.end,
        "{gateway_turn_span:?} {chat_span:?}"
    );
    assert_eq!([&run_span, &host_turn_span].map(|span| &span.attributes["turnbridge.run.id"]), [get_task_id(&task); 2]);

    let log_line = find_log_line(&gateway.read_log(), "claimed a host");
    let logged_ids = ["run_id", "trace_id", "pod_uid"].map(|field| &log_line[field]);
    assert_eq!(logged_ids, [get_task_id(&task), TRACE_ID, &host_turn_span.attributes["k8s.pod.uid"]]);

    let metrics_port = MetricsEndpoint::from_log(&gateway.read_log());
    let expected_metrics = [
        r#"gateway_calls_total{outcome="ok"} 1"#,
        r#"gateway_runs_total{outcome="completed"} 1"#,
        r#"claims_total{outcome="ok"} 1"#,
        r#"turns_total{outcome="completed"} 1"#,
        r#"tokens_total{type="input"} 220"#,
        r#"tokens_total{type="cached"} 90"#,
        r#"tokens_total{type="output"} 12"#,
        r#"tool_calls_total{outcome="ok"} 1"#,
        "claim_duration_seconds_count 1",
        "time_to_first_token_seconds_count 1",
        "open_turns 0",
    ];
    metrics_port.wait_for_metrics(&expected_metrics).await;
    let exported_text = collector.get_raw_text() + &gateway.read_log() + &metrics_port.scrape_metrics().await;
    assert!(!exported_text.contains("confidential") && !exported_text.contains(API_KEY), "{exported_text}");
}

#[tokio::test]
async fn a_gateway_that_adopts_a_run_continues_its_trace() {
    let (deployment, collector, host) = (Deployment::new().await, Collector::start().await, TestHost::start().await);
    let flags = format!(
        "{TELEMETRY_FLAGS} --otlp-endpoint {} {}",
        collector.url,
        deployment.configure_fixed_pool(host.url.as_str())
    );
    let (first_gateway, gate) = (deployment.start_dev(&flags).await, testkit::model::Gate::new());
    deployment.model.push([Reply::wait_for_gate(&gate).then(Reply::from_text("done"))]);
    let client = deployment.create_client(&first_gateway, "me", ALL_SCOPES).await;
    let request =
        client.build_request("SendStreamingMessage", &build_message(PROMPT)).header("traceparent", TRACEPARENT);
    let _stream = client.open_stream(request).await;
    deployment.model.wait_for_requests(1).await;
    first_gateway.stop().await;

    let second_gateway = deployment.start_dev(&flags).await;
    gate.open();
    second_gateway.wait_for_log("run ended").await;
    assert_eq!(find_log_line(&second_gateway.read_log(), "run ended")["trace_id"], TRACE_ID);
    second_gateway.stop().await;
    let span_tree = collector.format_span_tree(CALLER_SPAN_ID);
    assert_eq!(span_tree.iter().filter(|log_line| *log_line == "  a2a-gateway: run").count(), 2, "{span_tree:#?}");
}

#[tokio::test]
async fn a_call_without_a_token_is_counted_and_not_traced() {
    let (deployment, collector) = (Deployment::new().await, Collector::start().await);
    let gateway = deployment.start_dev(&format!("{TELEMETRY_FLAGS} --otlp-endpoint {}", collector.url)).await;
    assert_eq!(
        gateway.build_client("acme/helper", "wrong").expect_error_reason("SendMessage", build_message(PROMPT)).await,
        "UNAUTHENTICATED"
    );
    MetricsEndpoint::from_log(&gateway.read_log())
        .wait_for_metrics(&[r#"gateway_calls_total{outcome="denied"} 1"#])
        .await;
    gateway.stop().await;
    assert_eq!(collector.get_raw_text(), "");
}
