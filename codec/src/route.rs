//! The host's routes, headers and size limits, shared by `agent-host` and `worker-proxy`.

/// The readiness probe. It is the only route that requires no authentication.
pub const HEALTH: &str = "/healthz";
/// Assigns a run to a standby host. A host accepts one such request.
pub const CONFIGURE: &str = "/configure";
/// The prefix of the A2A routes. Each route is also served under `/a2a/agent/v1`.
pub const A2A: &str = "/a2a/agent";
/// Renews the MCP broker token.
pub const MCP_TOKEN: &str = "/configure/mcp-token";
/// Renews the Copilot credential.
pub const COPILOT_CREDENTIAL: &str = "/configure/copilot-credential";
/// Commits and pushes the changes in the checkout after a failed or cancelled turn.
pub const WRITE_BACK: &str = "/write-back";
/// Terminates the run's turns, commands and previews immediately. The host then exits.
pub const RELEASE: &str = "/release";
/// Approves a tool call that requires approval.
pub const TOOL_APPROVALS: &str = "/tool-approvals";
/// Denies a tool call that requires approval.
pub const TOOL_DENIALS: &str = "/tool-denials";
/// Answers the agent's question.
pub const QUESTION_ANSWERS: &str = "/question-answers";
/// Lists the pending approval requests and questions of the turn in the `taskId` query parameter.
pub const PENDING_REQUESTS: &str = "/pending-requests";
/// The prefix of the preview routes, which also accept the preview credential.
pub const PREVIEW_RUNNER: &str = "/preview-runner/";

/// The UID of the pod that the worker expects. Pod IPs are reused, so a host with another UID responds with 421.
pub const POD_UID_HEADER: &str = "turnbridge-pod-uid";
/// The cursor after which a turn's stream resumes.
pub const LAST_EVENT_ID_HEADER: &str = "last-event-id";

/// The largest request body that a host reads.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;
/// The largest SSE frame that a host sends and a worker reads.
pub const MAX_FRAME_BYTES: usize = 64 << 20;
