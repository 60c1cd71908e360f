//! What the chart renders, for the parts that this cluster cannot run or enforce.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::helm_release::{get_repository_root, run_program, try_run_program};

const CHART_PATH: &str = "charts/turnbridge";

fn try_render_chart(values: &Value) -> Result<Vec<Value>, String> {
    let yaml = try_run_program("helm", &["template", "turnbridge", CHART_PATH, "--values=-"], &values.to_string())?;
    Ok(serde_saphyr::from_multiple(&yaml).unwrap())
}

fn find_object(objects: &[Value], kind: &str, name: &str) -> Value {
    let matching_object = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    matching_object.unwrap_or_else(|| panic!("no {kind} {name}")).clone()
}

/// Builds chart values that enable the gateway with `settings`. The default policy has one inbound partner.
fn build_gateway_values(mut settings: Value) -> Value {
    settings["enabled"] = json!(true);
    if settings["policy"].is_null() {
        let inbound = json!({"tokenEnv": "GLOBEX_TOKEN", "scope": ["observe"]});
        settings["policy"] = json!({"tenants": {"acme": {"connections": {"globex": {"inbound": inbound}}}}});
    }
    json!({"gateway": settings})
}

fn iterate_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn the_plain_manifests_match_the_chart() {
    run_program("helm", &["lint", "--strict", CHART_PATH], "");
    let committed_manifests = std::fs::read_to_string(get_repository_root().join("deploy/manifests.yaml")).unwrap();
    assert!(
        run_program("deploy/render-manifests", &[], "") == committed_manifests,
        "run deploy/render-manifests >deploy/manifests.yaml"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn misspelt_and_contradictory_values_are_refused() {
    for (values, expected_message) in [
        (json!({"hosts": {}}), "hosts"),
        (json!({"pools": {"big": {"wram": {}}}}), "wram"),
        (json!({"pools": {"manager": {}}}), "manager"),
        (json!({"pools": {"default": null}}), "name at least one"),
        (json!({"host": {"warm": {"min": 11}}}), "above warm.max"),
        (json!({"host": {"podLabels": {"turnbridge/worker": "turnbridge"}}}), "turnbridge/worker"),
        (json!({"tls": {"mode": "existing", "hostSecret": "a", "workerSecret": "a"}}), "two different Secrets"),
        (json!({"gateway": {"enabled": true, "replicas": 2}}), "needs PostgreSQL"),
        (json!({"gateway": {"enabled": true}}), "nobody could call"),
        (
            build_gateway_values(json!({"policy": {"tenants": {"a": {"connections": {"b": {"outbound": {}}}}}}})),
            "nobody could call",
        ),
        (json!({"host": {"sharedVolumeClaim": "work"}, "gateway": {"enabled": true}}), "must not share a volume"),
        (build_gateway_values(json!({"internalTlsSecret": "a"})), "go together"),
        (build_gateway_values(json!({"internalCaSecret": "a"})), "go together"),
        (build_gateway_values(json!({"internalTlsSecret": "a", "internalCaSecret": "a"})), "must differ"),
    ] {
        let error = try_render_chart(&values).expect_err(expected_message);
        assert!(error.contains(expected_message), "{values}: {error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn hosts_admit_only_workers_and_reach_only_public_https() {
    let values = json!({"networkPolicy": {"extraPrivateRanges": ["203.0.113.0/24", "2001:db8:1::/48", "fd00::/8"]}});
    let policy = &find_object(&try_render_chart(&values).unwrap(), "NetworkPolicy", "turnbridge-host")["spec"];
    assert_eq!(policy["policyTypes"], json!(["Ingress", "Egress"]));
    let worker_peers = json!([{"podSelector": {"matchLabels": {"turnbridge/worker": "turnbridge"}}}]);
    assert_eq!(policy["ingress"], json!([{"from": worker_peers, "ports": [{"port": 8088, "protocol": "TCP"}]}]));
    // A rule without `to` or `ports` would allow every peer or every port.
    assert!(
        iterate_array(&policy["egress"])
            .all(|rule| iterate_array(&rule["to"]).count() * iterate_array(&rule["ports"]).count() > 0)
    );

    let is_allowed = |address: &str, port: u16| {
        let address: IpAddr = address.parse().unwrap();
        let contains_address =
            |range: &Value| range.as_str().is_some_and(|cidr| cidr.parse::<IpNet>().unwrap().contains(&address));
        iterate_array(&policy["egress"])
            .filter(|rule| iterate_array(&rule["ports"]).any(|entry| entry["port"] == port))
            .flat_map(|rule| iterate_array(&rule["to"]))
            .any(|peer| {
                contains_address(&peer["ipBlock"]["cidr"])
                    && !iterate_array(&peer["ipBlock"]["except"]).any(contains_address)
            })
    };
    for public_address in ["198.51.100.7", "2001:db8:2::1"] {
        assert!(
            is_allowed(public_address, 443) && !is_allowed(public_address, 80) && !is_allowed(public_address, 53),
            "{public_address}"
        );
    }
    let extra_private_addresses = ["203.0.113.9", "2001:db8:1::1"];
    let private_addresses =
        ["10.96.0.1", "172.31.0.1", "192.168.1.1", "100.64.0.1", "169.254.1.1", "fd00::1", "fe80::1"];
    for address in private_addresses.into_iter().chain(extra_private_addresses) {
        assert!(!is_allowed(address, 443), "{address}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn a_pool_overrides_the_shared_settings_and_gets_no_ambient_credential() {
    let big_pool =
        json!({"warm": {"min": 0}, "runtimeClassName": "", "nodeSelector": {"size": "big"}, "copilot": true});
    let objects =
        try_render_chart(&json!({"host": {"runtimeClassName": "gvisor"}, "pools": {"big": big_pool}})).unwrap();
    let get_spec = |name| find_object(&objects, "Deployment", name)["spec"].clone();
    let (default_pool, big_pool) = (get_spec("turnbridge"), get_spec("turnbridge-big"));
    assert_eq!(find_object(&objects, "ConfigMap", "turnbridge-big")["data"]["minWarm"], "0");
    assert_eq!(default_pool["template"]["spec"]["runtimeClassName"], "gvisor");
    assert_eq!(big_pool["template"]["spec"].get("runtimeClassName"), None);
    assert_eq!(big_pool["template"]["spec"]["nodeSelector"], json!({"size": "big"}));
    assert_eq!(big_pool["template"]["spec"]["containers"][0]["image"], "turnbridge-host-copilot:0.1.0");
    for deployment in [default_pool, big_pool] {
        let pod = &deployment["template"]["spec"];
        assert_eq!(deployment.get("replicas"), None);
        assert_eq!([&pod["automountServiceAccountToken"], &pod["enableServiceLinks"]], [false, false]);
        assert_eq!(pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn with_cert_manager_each_side_trusts_the_other_and_hosts_mount_no_worker_key() {
    let objects = try_render_chart(&json!({"tls": {"mode": "cert-manager"}})).unwrap();
    let list_issuers = |pod: &Value| -> Vec<(Value, Value)> {
        let sources = iterate_array(&pod["spec"]["volumes"][0]["projected"]["sources"]).take(2);
        let specs = sources.map(|source| {
            find_object(&objects, "Certificate", source["secret"]["name"].as_str().unwrap())["spec"].clone()
        });
        specs.map(|spec| (spec["issuerRef"]["name"].clone(), spec["usages"][1].clone())).collect()
    };
    let build_issuer_and_usage = |issuer: &str, usage: &str| (json!(issuer), json!(usage));
    assert_eq!(
        list_issuers(&find_object(&objects, "Deployment", "turnbridge")["spec"]["template"]),
        [
            build_issuer_and_usage("turnbridge-host", "server auth"),
            build_issuer_and_usage("turnbridge-worker", "server auth")
        ]
    );
    assert_eq!(
        list_issuers(&find_object(&objects, "Pod", "turnbridge-test")),
        [
            build_issuer_and_usage("turnbridge-worker", "client auth"),
            build_issuer_and_usage("turnbridge-host", "server auth")
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn the_gateway_has_its_own_account_and_a_disruption_budget_and_hosts_never_mount_its_key() {
    let objects =
        try_render_chart(&build_gateway_values(json!({"replicas": 2, "database": {"existingSecret": "postgres"}})))
            .unwrap();
    let spec = find_object(&objects, "Deployment", "turnbridge-gateway")["spec"].clone();
    assert_eq!(spec["template"]["spec"]["serviceAccountName"], "turnbridge-gateway");
    assert_eq!(
        find_object(&objects, "PodDisruptionBudget", "turnbridge-gateway")["spec"]["selector"],
        spec["selector"]
    );
    let host = find_object(&objects, "Deployment", "turnbridge").to_string();
    assert!(host.contains("turnbridge-gateway-trust") && !host.contains("turnbridge-gateway-tls"), "{host}");
    let ca_certificate = find_object(&objects, "Secret", "turnbridge-gateway-tls")["data"]["ca.crt"].clone();
    assert_eq!(find_object(&objects, "Secret", "turnbridge-gateway-trust")["data"], json!({"ca.crt": ca_certificate}));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "run by tests/e2e cluster"]
async fn cert_manager_issues_the_gateways_certificate_with_its_public_name() {
    let mut values = build_gateway_values(json!({"publicUrl": "https://agents.example.com:8443"}));
    values["tls"] = json!({"mode": "cert-manager"});
    let objects = try_render_chart(&values).unwrap();
    let get_spec = |name| find_object(&objects, "Certificate", name)["spec"].clone();
    let (certificate, trust_certificate) = (get_spec("turnbridge-gateway-tls"), get_spec("turnbridge-gateway-trust"));
    assert!(iterate_array(&certificate["dnsNames"]).any(|name| name == "agents.example.com"), "{certificate}");
    assert_eq!(certificate["issuerRef"], trust_certificate["issuerRef"]);
    assert!(
        !objects
            .iter()
            .any(|object| object["kind"] == "Secret" && object["metadata"]["name"] == certificate["secretName"])
    );
}
