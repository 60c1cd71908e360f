//! The bodies of the preview routes. Requests are in camel case and replies in snake case, as in Agentweaver.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The route that starts a preview. The routes of a session are under `{PROCESSES_PATH}/{session_id}`.
pub const PROCESSES_PATH: &str = "/preview-runner/processes";
/// The maximum `timeoutSeconds` of `observe-bound-port`.
pub const MAX_OBSERVE_SECONDS: u64 = 600;

/// The body of `POST /preview-runner/processes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct StartRequest {
    /// A shell command that keeps running, in the foreground.
    pub command: String,
    /// A directory in the workspace. By default its root.
    pub cwd: Option<String>,
    /// If given, it must name the host's run.
    pub run_id: Option<String>,
    /// An idempotency key: a second request with this id starts nothing, and gets the same reply.
    pub request_id: Option<String>,
}

/// A preview that was started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Started"))]
pub struct StartResponse {
    /// The preview's id in the other routes.
    pub session_id: String,
    /// The process at the root of its tree, in the pod.
    pub pid: u32,
    /// When it was started.
    #[cfg_attr(feature = "schema", schemars(with = "crate::schema::TimestampSchema"))]
    pub started_at: Timestamp,
    /// The command's working directory.
    pub working_directory: String,
}

/// The body of `POST .../observe-bound-port`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ObserveRequest {
    /// How long to wait for a healthy port. By default 60.
    pub timeout_seconds: Option<u64>,
    /// The path to request from each port. By default `/`.
    pub health_path: Option<String>,
}

/// The port that a preview listens on, or why none is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Observed"))]
pub struct ObserveResponse {
    /// The preview's id.
    pub session_id: String,
    /// The port, or 0 if it listens on none.
    pub port: u16,
    /// Always equal to `port`, because no proxy is in front of the preview.
    pub app_port: u16,
    /// The address that it listens on, or else its output.
    pub evidence: String,
    /// Whether the port passed the health check.
    pub healthy: bool,
    /// A description of the health check's result.
    pub health_evidence: String,
    /// If it is not healthy: `process_exited`, `no_listening_port` or `health_check_failed`.
    pub reason: Option<String>,
}

/// The body of `POST .../health-check`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct HealthRequest {
    /// A port that the preview listens on.
    pub port: u16,
    /// The path to request. By default `/`.
    pub path: Option<String>,
}

/// The result of one HTTP request to a preview.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Health"))]
pub struct HealthResponse {
    /// The preview's id.
    pub session_id: String,
    /// The port.
    pub port: u16,
    /// The path that was requested.
    pub path: String,
    /// Whether the status was from 200 to 399.
    pub healthy: bool,
    /// The status, if there was a response.
    pub status_code: Option<u16>,
    /// A description of the result.
    pub evidence: String,
}

/// The reply of `DELETE .../{session}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Stopped"))]
pub struct StopResponse {
    /// The preview's id.
    pub session_id: String,
    /// Whether all its processes have exited.
    pub stopped: bool,
    /// The reason that the caller gave.
    pub reason: String,
}
