//! The chart's monitoring objects, and a real Prometheus that scrapes a gateway and its host.

use std::process::Stdio;

use serde_json::{Value, json};
use telemetry::metrics;
use testkit::TestHost;
use testkit::observability::MetricsEndpoint;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::harness::*;

const CHART_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/turnbridge");

fn read_chart_file(name: &str) -> String {
    std::fs::read_to_string(format!("{CHART_DIRECTORY}/files/{name}")).unwrap()
}

fn read_dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read_chart_file("dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

fn find_metric_names(text: &str) -> Vec<&str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words.filter(|word| word.starts_with("turnbridge_")).map(|name| name.trim_end_matches("_bucket")).collect()
}

#[test]
fn queries_name_metrics_that_exist_and_the_manual_lists_them_all() {
    let groups = [metrics::COMMON, metrics::WORKER, metrics::MANAGER, metrics::HOST, metrics::GATEWAY];
    let known_names: Vec<_> = groups.concat().iter().map(|metric| metric.name).collect();
    for query in read_dashboard_queries().into_iter().chain([read_chart_file("alerts.yaml")]) {
        let names = find_metric_names(&query);
        assert!(!names.is_empty() && names.iter().all(|name| known_names.contains(name)), "{query}");
    }
    let manual = std::fs::read_to_string(format!("{CHART_DIRECTORY}/../../docs/observability.md")).unwrap();
    let documented_names: Vec<_> =
        manual.lines().filter(|line| line.starts_with("| `turnbridge_")).flat_map(find_metric_names).collect();
    assert_eq!(documented_names, known_names);
}

fn build_tool_command(command_line: &str) -> Command {
    let mut words = command_line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env_clear().env("PATH", std::env::var("TURNBRIDGE_TOOLS").unwrap()).kill_on_drop(true);
    command
}

/// Runs `command` with `input` on standard input. Returns its standard output, or on failure both outputs.
async fn run_with_input(command: &mut Command, input: &str) -> Result<String, String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
}

async fn render_chart(monitoring: Value) -> Result<Vec<Value>, String> {
    let workloads = json!([{"subject": "system:serviceaccount:a:b", "tenant": "acme", "scope": ["runs:submit"]}]);
    let gateway = json!({"enabled": true, "serviceAccountTokens": {"workloads": workloads}});
    let values = json!({"monitoring": monitoring, "gateway": gateway}).to_string();
    let yaml = run_with_input(
        build_tool_command("helm template turnbridge --namespace agents --values -").arg(CHART_DIRECTORY),
        &values,
    )
    .await?;
    Ok(yaml.split("\n---\n").map(|object| serde_saphyr::from_str(object).unwrap()).collect())
}

fn find_object<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name).expect(name)
}

#[tokio::test]
#[ignore = "run by tests/e2e observability"]
async fn the_chart_opens_the_ports_that_are_scraped() {
    let peers = json!([{"podSelector": {"matchLabels": {"app": "collector"}}}]);
    let traces = json!({"endpoint": "http://collector:4318", "collector": peers});
    let objects =
        render_chart(json!({"enabled": true, "hosts": true, "traces": traces, "labels": {"release": "kps"}})).await;
    let objects = objects.unwrap();
    let monitor = find_object(&objects, "PodMonitor", "turnbridge");
    assert_eq!(monitor["metadata"]["labels"]["release"], "kps");
    let port = json!({"name": monitor["spec"]["podMetricsEndpoints"][0]["port"], "containerPort": 9464});
    for name in ["turnbridge", "turnbridge-manager", "turnbridge-gateway"] {
        let pod = &find_object(&objects, "Deployment", name)["spec"]["template"];
        let selector = monitor["spec"]["selector"]["matchLabels"].as_object().unwrap();
        assert!(selector.iter().all(|(label, value)| pod["metadata"]["labels"][label] == *value), "{pod}");
        let container_list_contains =
            |list: &str, item: &Value| pod["spec"]["containers"][0][list].as_array().unwrap().contains(item);
        assert!(
            container_list_contains("ports", &port)
                && container_list_contains("args", &json!("--metrics-listen=0.0.0.0:9464")),
            "{pod}"
        );
        assert!(container_list_contains("args", &json!("--otlp-endpoint=http://collector:4318")), "{pod}");
    }
    let build_ports = |port: u16| json!([{"port": port, "protocol": "TCP"}]);
    assert_eq!(
        find_object(&objects, "NetworkPolicy", "turnbridge-metrics")["spec"]["ingress"][0]["ports"],
        build_ports(9464)
    );
    let egress = &find_object(&objects, "NetworkPolicy", "turnbridge-traces")["spec"]["egress"];
    assert_eq!(*egress, json!([{"ports": build_ports(4318), "to": peers}]));
    let dashboard = find_object(&objects, "ConfigMap", "turnbridge-dashboard");
    assert_eq!(dashboard["data"]["turnbridge.json"], read_chart_file("dashboard.json"));

    assert!(!json!(render_chart(json!({})).await.unwrap()).to_string().contains("--metrics-listen"));
    let render_error = render_chart(json!({"traces": {"endpoint": "http://collector:4318"}})).await.unwrap_err();
    assert!(render_error.contains("monitoring.traces.collector"), "{render_error}");
}

#[tokio::test]
#[ignore = "run by tests/e2e observability"]
async fn prometheus_accepts_the_metrics_rules_and_dashboard_queries() {
    // A host exits when the gateway releases it, so this test scrapes a separate host with its own run.
    let deployment = Deployment::new().await;
    let (host, run) = TestHost::start_configured(&deployment.model, &["--metrics-listen=127.0.0.1:0"]).await;
    worker_proxy::RemoteAgentProxy::new(&run).turn("hi").await.unwrap().finish().await.unwrap();
    let gateway = deployment.start_dev("--log-format json --metrics-listen 127.0.0.1:0").await;
    assert_eq!(
        get_answer(
            &deployment.create_client(&gateway, "me", ALL_SCOPES).await.send_and_wait(build_message("hi")).await
        ),
        "You said: hi"
    );
    let ports = [gateway.read_log(), host.read_log()].map(|log| MetricsEndpoint::from_log(&log));
    for port in &ports {
        run_with_input(&mut build_tool_command("promtool check metrics"), &port.scrape_metrics().await).await.unwrap();
    }

    let objects = render_chart(json!({"enabled": true})).await.unwrap();
    let rules = find_object(&objects, "PrometheusRule", "turnbridge")["spec"].to_string();
    assert!(rules.contains(r#"turnbridge_turns_total{namespace=\"agents\", job=\"turnbridge\""#), "{rules}");
    deployment.write_file("rules.yaml", rules);
    run_with_input(build_tool_command("promtool check rules").arg(deployment.resolve_path("rules.yaml")), "")
        .await
        .unwrap();

    let targets = json!([{"targets": ports.map(|port| port.address), "labels": {"namespace": "agents"}}]);
    let job = json!({"job_name": "turnbridge", "scrape_interval": "1s", "static_configs": targets});
    deployment.write_file("prometheus.yml", json!({"rule_files": ["rules.yaml"], "scrape_configs": [job]}).to_string());
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let server_command =
        format!("prometheus --config.file=prometheus.yml --storage.tsdb.path=tsdb --web.listen-address={address}");
    let _server = build_tool_command(&format!("{server_command} --log.level=warn"))
        .current_dir(deployment.resolve_path(""))
        .spawn()
        .unwrap();

    for query in read_dashboard_queries() {
        let query =
            query.replace("$namespace", "agents").replace("$job", "turnbridge").replace("$__rate_interval", "1m");
        // A manager needs a cluster, so its queries are only parsed here.
        let needs_manager = query.contains("turnbridge_pool_");
        println!("{query}");
        wait_until(async || {
            let request = testkit::host::build_http_client()
                .get(format!("http://{address}/api/v1/query"))
                .query(&[("query", &query)]);
            let reply: Value = request.send().await.ok()?.json().await.ok()?;
            assert_eq!(reply["status"], "success", "{reply}");
            (needs_manager || reply["data"]["result"] != json!([])).then_some(())
        })
        .await;
    }
}
