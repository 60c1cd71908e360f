//! One preview process: its output, its listening ports and its health checks.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use codec::preview::{
    HealthRequest, HealthResponse, MAX_OBSERVE_SECONDS, ObserveRequest, ObserveResponse, StartResponse, StopResponse,
};
use net::http_client::{HttpClientSettings, TrustRoots, format_causes};
use parking_lot::Mutex;
use reqwest::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, SetOnce};
use tokio_util::sync::CancellationToken;

use crate::redact::Redactor;
use crate::sandbox::{SandboxedProcess, list_listening_addresses};
use crate::truncate::HeadTailBuffer;

const MAX_OUTPUT_BYTES: usize = 8 << 10;
const DEFAULT_OBSERVE_SECONDS: u64 = 60;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct PreviewSession {
    pub(super) start_response: StartResponse,
    output: Mutex<HeadTailBuffer>,
    stop_token: CancellationToken,
    /// Set when all processes of the preview have been reaped.
    exit_description: SetOnce<String>,
}

impl PreviewSession {
    /// Collects the output of `process` until it exits or `stop_token` is cancelled, and then releases `permit`.
    pub(super) fn monitor_process(
        start_response: StartResponse,
        process: SandboxedProcess,
        permit: OwnedSemaphorePermit,
        stop_token: CancellationToken,
    ) -> Arc<Self> {
        let output = Mutex::new(HeadTailBuffer::new(MAX_OUTPUT_BYTES));
        let session = Arc::new(Self { start_response, output, stop_token, exit_description: SetOnce::new() });
        let monitored_session = session.clone();
        tokio::spawn(async move {
            let on_output = |bytes: &[u8]| monitored_session.output.lock().push_bytes(bytes);
            let (exit, _) = process.run_until(monitored_session.stop_token.cancelled(), on_output).await;
            drop(permit);
            let _ = monitored_session
                .exit_description
                .set(exit.map_or_else(|error| error.to_string(), |exit| exit.to_string()));
        });
        session
    }

    pub(super) fn is_running(&self) -> bool {
        !self.exit_description.initialized()
    }

    /// Kills the preview's processes, and waits until they are reaped.
    pub(crate) async fn stop_process(&self, reason: String) -> StopResponse {
        self.stop_token.cancel();
        self.exit_description.wait().await;
        StopResponse { session_id: self.start_response.session_id.clone(), stopped: true, reason }
    }

    async fn list_addresses(&self) -> Vec<SocketAddr> {
        // After the exit, the kernel may have given the pid to another process.
        let Some(pid) = self.is_running().then_some(self.start_response.pid) else { return Vec::new() };
        let addresses = tokio::task::spawn_blocking(move || list_listening_addresses(pid)).await;
        addresses
            .map_err(std::io::Error::from)
            .flatten()
            .inspect_err(|error| tracing::warn!(%error, "cannot list a preview's ports"))
            .unwrap_or_default()
    }

    /// Waits until a port of the preview is healthy, the preview exits, or `request.timeout_seconds` have passed.
    pub(crate) async fn observe_bound_port(&self, request: ObserveRequest) -> ObserveResponse {
        let timeout_seconds = request.timeout_seconds.unwrap_or(DEFAULT_OBSERVE_SECONDS).clamp(1, MAX_OBSERVE_SECONDS);
        let path = normalize_path(request.health_path);
        let mut last_probe: Option<(SocketAddr, HealthResponse)> = None;
        let poll_until_healthy = async {
            loop {
                for address in self.list_addresses().await {
                    let timeout_response = HealthResponse {
                        evidence: format!("GET {path} got no answer in time"),
                        ..HealthResponse::default()
                    };
                    last_probe.get_or_insert((address, timeout_response));
                    if last_probe.insert((address, self.probe_address(address, &path).await)).1.healthy {
                        return;
                    }
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = poll_until_healthy => {}
            _ = self.exit_description.wait() => {}
            () = tokio::time::sleep(Duration::from_secs(timeout_seconds)) => {}
        }

        let (reason, summary) = match (self.exit_description.get(), &last_probe) {
            (Some(exit), _) => (Some("process_exited"), format!("The process ended: {exit}.")),
            (None, None) => (Some("no_listening_port"), format!("Nothing listened within {timeout_seconds} s.")),
            (None, Some((address, health))) => {
                ((!health.healthy).then_some("health_check_failed"), format!("It listens on {address}."))
            }
        };
        let last_probe = last_probe.filter(|_| self.is_running());
        let (port, health) = last_probe.map(|(address, health)| (address.port(), health)).unwrap_or_default();
        ObserveResponse {
            session_id: self.start_response.session_id.clone(),
            port,
            app_port: port,
            evidence: if reason.is_none() { summary } else { self.append_output(&summary) },
            healthy: reason.is_none(),
            health_evidence: health.evidence,
            reason: reason.map(str::to_owned),
        }
    }

    /// Probes `port` only if the preview listens on it, so that the host relays no request to another server.
    pub(crate) async fn check_health(&self, HealthRequest { port, path }: HealthRequest) -> HealthResponse {
        let path = normalize_path(path);
        if let Some(address) = self.list_addresses().await.into_iter().find(|address| address.port() == port) {
            return self.probe_address(address, &path).await;
        }
        let evidence = match self.exit_description.get() {
            Some(exit) => self.append_output(&format!("The process ended: {exit}.")),
            None => format!("The preview does not listen on port {port}."),
        };
        HealthResponse {
            session_id: self.start_response.session_id.clone(),
            port,
            path,
            healthy: false,
            status_code: None,
            evidence,
        }
    }

    fn append_output(&self, summary: &str) -> String {
        format!("{summary} Its output:\n{}", self.output.lock().to_text(&Redactor::default()))
    }

    async fn probe_address(&self, address: SocketAddr, path: &str) -> HealthResponse {
        let status = fetch_status(address, path).await;
        HealthResponse {
            session_id: self.start_response.session_id.clone(),
            port: address.port(),
            path: path.to_owned(),
            healthy: status.as_ref().is_ok_and(|status| status.is_success() || status.is_redirection()),
            status_code: status.as_ref().ok().map(StatusCode::as_u16),
            evidence: match status {
                Ok(status) => format!("GET {path} answered {status}"),
                Err(error) => format!("GET {path} failed: {error}"),
            },
        }
    }
}

/// Returns `path` with exactly one leading slash, so that it cannot change the host of a URL.
fn normalize_path(path: Option<String>) -> String {
    format!("/{}", path.unwrap_or_default().trim_start_matches('/'))
}

async fn fetch_status(mut address: SocketAddr, path: &str) -> Result<StatusCode, String> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let settings =
        HttpClientSettings { trust_roots: TrustRoots::Empty, timeout: Some(HEALTH_CHECK_TIMEOUT), bypass_proxy: true };
    let client = settings.build_client().map_err(|error| error.to_string())?;
    let response = client.get(format!("http://{address}{path}")).send().await;
    response.map(|response| response.status()).map_err(|error| format_causes(&error))
}
