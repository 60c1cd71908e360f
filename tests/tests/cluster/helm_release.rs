//! The chart, installed in its own namespace, and helpers that inspect it.

use std::{
    collections::BTreeMap,
    env,
    fmt::Debug,
    io::Write,
    net::IpAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use codec::RunId;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{coordination::v1::Lease, core::v1::Pod},
};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use worker_proxy::kubernetes::{ClusterSettings, KubernetesPool, KubernetesSettings};

pub const CLUSTER_TIMEOUT: Duration = Duration::from_secs(180);
pub const POOL: &str = "turnbridge";

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Panics unless `KUBECONFIG` is that of the local cluster in `K8S_NODE_DIR`.
fn require_local_cluster() {
    let (node_directory, config) = (env::var_os("K8S_NODE_DIR"), env::var_os("KUBECONFIG"));
    let suite_config =
        node_directory.map(|node_directory| PathBuf::from(node_directory).join("k8s-state/pki/admin.conf"));
    assert!(suite_config.is_some() && suite_config == config.map(PathBuf::from), "run this with `tests/e2e cluster`");
}

/// Runs a program from the repository's root. Returns its stdout, or on failure its stdout and stderr.
pub fn try_run_program(program: &str, args: &[&str], input: &str) -> Result<String, String> {
    require_local_cluster();
    let program = if program.starts_with("deploy/") { get_repository_root().join(program) } else { program.into() };
    let mut command = Command::new(program);
    command
        .args(args)
        .current_dir(get_repository_root())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    // Keeps the test's own tasks, such as renewals, running meanwhile.
    let output = tokio::task::block_in_place(|| child.wait_with_output().unwrap());
    let stdout = String::from_utf8(output.stdout).unwrap();
    if output.status.success() { Ok(stdout) } else { Err(stdout + &String::from_utf8_lossy(&output.stderr)) }
}

#[track_caller]
pub fn run_program(program: &str, args: &[&str], input: &str) -> String {
    try_run_program(program, args, input).unwrap_or_else(|output| panic!("{program} {args:?} failed:\n{output}"))
}

pub async fn wait_for_value<T>(description: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + CLUSTER_TIMEOUT;
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await;
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub fn get_pod_ip(pod: &Pod) -> &str {
    pod.status.as_ref().unwrap().pod_ip.as_deref().unwrap()
}

/// A client with no client certificate, which resolves `name` to `ip` and trusts only `ca_pem`.
pub fn build_https_client(name: &str, ip: &str, ca_pem: &[u8]) -> reqwest::Client {
    let builder = reqwest::Client::builder().no_proxy().tls_info(true).pool_max_idle_per_host(0);
    let builder = builder.resolve(name, (ip.parse::<IpAddr>().unwrap(), 0).into());
    builder.tls_certs_only([reqwest::Certificate::from_pem(ca_pem).unwrap()]).build().unwrap()
}

pub struct HelmRelease {
    pub namespace: &'static str,
    pub client: Client,
    credentials_directory: TempDir,
}

impl HelmRelease {
    /// Creates an empty namespace that enforces the `restricted` Pod Security Standard.
    pub async fn create_namespace(namespace: &'static str) -> Self {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        let object =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}});
        run_program("kubectl", &["create", "--filename=-"], &object.to_string());
        Self { namespace, client: Client::try_default().await.unwrap(), credentials_directory: TempDir::new().unwrap() }
    }

    /// Installs the chart with `values` merged over tests/suites/cluster/values.yaml.
    pub async fn install(namespace: &'static str, values: Value) -> Self {
        let release = Self::create_namespace(namespace).await;
        release.deploy(values);
        release
    }

    /// Runs `helm upgrade --install` with `values`, and returns its output, which includes the chart's notes.
    pub fn deploy(&self, values: Value) -> String {
        let chart_package = env::var("TURNBRIDGE_CHART").unwrap();
        let args =
            ["upgrade", "--install", POOL, &chart_package, "--values=tests/suites/cluster/values.yaml", "--values=-"];
        self.run_helm(&args, &values.to_string())
    }

    #[track_caller]
    pub fn run_helm(&self, args: &[&str], input: &str) -> String {
        run_program("helm", &[args, &["--namespace", self.namespace]].concat(), input)
    }

    #[track_caller]
    pub fn run_kubectl(&self, args: &[&str]) -> String {
        run_program("kubectl", &[&["--namespace", self.namespace], args].concat(), "")
    }

    pub fn create_object(&self, object: Value) {
        run_program("kubectl", &["--namespace", self.namespace, "create", "--filename=-"], &object.to_string());
    }

    /// Creates a pod named `stuck` whose `nodeSelector` matches no node.
    pub fn create_unschedulable_pod(&self, labels: Value) {
        let security_context = json!({
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let container = json!({"name": "host", "image": "localhost/none", "securityContext": security_context});
        let spec = json!({"nodeSelector": {"no": "such"}, "containers": [container]});
        self.create_object(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stuck", "labels": labels}, "spec": spec}),
        );
        self.run_kubectl(&["wait", "pod/stuck", "--for=condition=PodScheduled=False", "--timeout=180s"]);
    }

    /// Creates the PersistentVolumeClaim `claim` on a temporary directory owned by the pods' user.
    pub fn create_volume(&self, claim: &str) -> TempDir {
        let (directory, name) = (TempDir::new().unwrap(), format!("{}-{claim}", self.namespace));
        std::os::unix::fs::chown(&directory, Some(65532), Some(65532)).unwrap();
        let (access_modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
        let spec = json!({"accessModes": access_modes, "capacity": size, "hostPath": {"path": directory.path()}});
        self.create_object(
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
        );
        let spec = json!({"accessModes": access_modes, "resources": {"requests": size}, "volumeName": name});
        self.create_object(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim}, "spec": spec}),
        );
        directory
    }

    pub fn read_secret(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let secret: Value = serde_json::from_str(&self.run_kubectl(&["get", "secret", name, "--output=json"])).unwrap();
        let entries = secret["data"].as_object().unwrap().iter();
        entries.map(|(key, value)| (key.clone(), BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap())).collect()
    }

    /// Writes the files of the Secrets `names` to `directory`, as the kubelet does for a projected volume.
    pub fn copy_secrets(&self, names: &[&str], directory: &Path) {
        for (file, content) in names.iter().flat_map(|name| self.read_secret(name)) {
            std::fs::write(directory.join(file), content).unwrap();
        }
    }

    /// Creates settings that authenticate as the chart's `turnbridge-worker` service account.
    pub fn create_settings(&self) -> KubernetesSettings {
        self.create_settings_for("turnbridge-worker")
    }

    pub fn create_settings_for(&self, account: &str) -> KubernetesSettings {
        self.copy_secrets(&["turnbridge-worker-tls", "turnbridge-token-key"], self.credentials_directory.path());
        let (context, token) =
            (format!("{}-{account}", self.namespace), self.run_kubectl(&["create", "token", account]));
        self.run_kubectl(&["config", "set-credentials", &context, "--token", token.trim()]);
        self.run_kubectl(&["config", "set-context", &context, "--cluster=local", "--user", &context]);
        KubernetesSettings {
            cluster: ClusterSettings { namespace: Some(self.namespace.into()), kube_context: Some(context) },
            credentials_dir: self.credentials_directory.path().into(),
            claim_timeout_seconds: CLUSTER_TIMEOUT.as_secs().try_into().unwrap(),
            ..KubernetesSettings::new(POOL)
        }
    }

    pub async fn connect_pool(&self) -> KubernetesPool {
        KubernetesPool::connect(self.create_settings()).await.unwrap()
    }

    /// Builds a `worker-proxy` command with the settings of [`Self::create_settings`].
    pub fn build_worker_command(&self) -> tokio::process::Command {
        let settings = self.create_settings();
        let mut command = tokio::process::Command::new(testkit::get_binary_path("worker-proxy"));
        command.env_clear().kill_on_drop(true).stdin(Stdio::null());
        command.envs(["KUBECONFIG", "PATH"].map(|name| (name, env::var_os(name).unwrap())));
        command.env("TURNBRIDGE_KUBE_CONTEXT", settings.cluster.kube_context.unwrap());
        command.env("TURNBRIDGE_NAMESPACE", self.namespace).env("TURNBRIDGE_CREDENTIALS_DIR", settings.credentials_dir);
        command
    }

    pub fn get_api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), self.namespace)
    }

    pub async fn list_objects<K>(&self, selector: &str) -> Vec<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        self.get_api().list(&ListParams::default().labels(selector)).await.unwrap().items
    }

    pub async fn list_claimed_pods(&self) -> Vec<Pod> {
        self.list_objects("turnbridge/state=claimed").await
    }

    pub async fn list_leases(&self) -> Vec<Lease> {
        self.list_objects("turnbridge/state").await
    }

    /// Waits until the pool has exactly `count` ready standby pods.
    pub async fn wait_for_warm_pods(&self, count: usize) -> Vec<Pod> {
        wait_for_value(&format!("{count} pods are warm"), async || {
            let pods = self.list_objects("turnbridge/pool=turnbridge,turnbridge/state=standby").await;
            (pods.len() == count && pods.iter().all(is_ready)).then_some(pods)
        })
        .await
    }

    pub async fn get_run_pod(&self, run_id: &RunId) -> Pod {
        let leases = self.list_leases().await;
        let lease = leases.iter().find(|lease| lease.annotations()["turnbridge/run-id"] == run_id.as_str()).unwrap();
        self.get_api().get(&lease.annotations()["turnbridge/pod-name"]).await.unwrap()
    }

    pub async fn wait_until_no_claims(&self) {
        wait_until("no claim is left", async || {
            self.list_leases().await.is_empty() && self.list_claimed_pods().await.is_empty()
        })
        .await;
    }
}

impl Drop for HelmRelease {
    fn drop(&mut self) {
        let try_kubectl = |args: &[&str]| {
            try_run_program("kubectl", &[&["--namespace", self.namespace, "--request-timeout=20s"], args].concat(), "")
        };
        if std::thread::panicking() {
            let logs_args = ["logs", "--selector=app.kubernetes.io/name=turnbridge", "--prefix", "--tail=20"];
            for args in [&["get", "pods,leases"][..], &["get", "events", "--field-selector=type=Warning"], &logs_args] {
                eprintln!("{}", try_kubectl(args).unwrap_or_else(|output| output));
            }
        }
        // Deleting the namespace would leave the pods running for some seconds of the next test.
        _ = try_kubectl(&["delete", "deployments,configmaps", "--all", "--wait=false"]);
        _ = try_kubectl(&["delete", "namespace", self.namespace, "--wait=false"]);
    }
}
