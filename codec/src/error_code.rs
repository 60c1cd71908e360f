//! The stable codes that identify failures.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The cause of a failure, for programs. Its string form is the variant's name in snake case, and it compares equal to
/// that string: `error.code == ErrorCode::TaskNotFound`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, strum::AsRefStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    // A run's configuration.
    /// The configuration is malformed or contradicts itself.
    InvalidConfiguration,
    /// The host has accepted another `/configure`.
    AlreadyConfigured,
    /// The host's set-up failed on an I/O error or a panic.
    AgenthostConfigureUnexpectedException,
    /// The Copilot credential was rejected during set-up.
    AgenthostConfigureCopilotUnauthorized,
    /// The host cannot use a CA file or build an HTTPS client.
    TlsConfigurationInvalid,
    /// Two tools have the same name.
    ToolNameConflict,
    /// The MCP broker rejected its token.
    McpBrokerUnauthorized,
    /// The MCP broker is unreachable or failing.
    McpBrokerUnavailable,
    /// The validation callback reports another provider than the configured one.
    ModelProviderChanged,
    /// The validation callback did not confirm the provider.
    ModelProviderValidationUnavailable,

    // Requests that a host rejects.
    /// The host is in standby.
    NotConfigured,
    /// The host's run has ended, or its set-up failed.
    HostSpent,
    /// The host is shutting down, and starts no turn.
    HostDraining,
    /// The address now belongs to a pod with another UID.
    WrongPod,
    /// The bearer token is missing or wrong.
    Unauthenticated,
    /// The request names another run.
    RunMismatch,
    /// The request's content is invalid.
    InvalidRequest,
    /// The request's body exceeds the size limit.
    RequestTooLarge,
    /// The `messageId` belongs to a different message.
    MessageIdReused,
    /// Another turn is running in the context.
    ContextBusy,
    /// The host has evicted the context's conversation.
    ContextForgotten,
    /// The host is at its limit of concurrent turns.
    TooManyContexts,
    /// The host is at its limit of turns for one run.
    TooManyTurns,
    /// The host's journals are at their memory limit.
    JournalsFull,
    /// The host no longer retains the requested events.
    JournalGone,
    /// The host has no turn with this id.
    TaskNotFound,
    /// The turn has already ended.
    TaskNotCancelable,
    /// The host rejected the request without a code.
    AgentHostRefused,

    // Turns.
    /// The turn was cancelled.
    TurnCancelled,
    /// The turn exceeded the host's total timeout.
    TurnTimeout,
    /// The turn made no progress within the host's idle timeout.
    TurnIdleTimeout,
    /// The turn reached `--max-steps`.
    TurnStepLimit,
    /// The turn reached `--max-turn-tokens`.
    TurnTokenLimit,
    /// The host stopped before the turn had finished.
    AgentHostShuttingDown,
    /// The turn hit a bug in Turnbridge.
    AgentTurnInternalError,
    /// The permissions of a command turn do not allow `shell.execute`.
    CommandNotPermitted,
    /// The host could not run the command of a command turn, for example because it has no sandbox.
    CommandNotStarted,
    /// The host is of a version that runs no command turns.
    CommandTurnUnsupported,

    // Model providers.
    /// No connection to the provider could be made.
    ModelProviderUnreachable,
    /// The provider's TLS certificate is not trusted.
    ModelProviderUntrusted,
    /// The provider is overloaded or failing.
    ModelProviderUnavailable,
    /// The base URL has no streaming model API.
    ModelEndpointNotFound,
    /// The provider answered with a redirect.
    ModelEndpointRedirected,
    /// The provider rejected the credential.
    ModelAuthRejected,
    /// The provider does not serve the model.
    ModelNotFound,
    /// The account has no quota or credit left.
    ModelQuotaExhausted,
    /// The provider's rate limit outlasted the retries.
    ModelRateLimited,
    /// The response ended before it was complete.
    ModelStreamDropped,
    /// The response sent nothing within the idle timeout.
    ModelStreamStalled,
    /// The response is malformed.
    ModelResponseInvalid,
    /// The conversation does not fit the context window.
    ModelContextExceeded,
    /// The provider accepts fewer tools than the run has.
    ModelTooManyTools,
    /// The response reached the output token limit.
    ModelOutputLimit,
    /// The model or its server does not support tool calling.
    ModelToolsUnsupported,
    /// The reply ended with a finish reason that is not known to mean a normal end.
    ModelFinishReasonUnknown,
    /// The model or a content filter refused.
    ModelContentFiltered,
    /// The provider rejected the request for another reason.
    ModelRequestRejected,
    /// The model kept sending invalid tool calls.
    ModelToolCallsInvalid,
    /// The Copilot credential is not accepted.
    GithubCopilotAuthRequired,
    /// The Copilot runtime crashed or did not respond.
    CopilotRuntimeFailed,
    /// The host has no Copilot runtime.
    CopilotUnavailable,

    // Workspaces and write-back.
    /// `workspaceMode` is unknown, or does not fit the purpose.
    WorkspaceModeInvalid,
    /// A workspace field is missing or invalid.
    WorkspaceConfigurationInvalid,
    /// The commit author's name or email is missing or invalid.
    WorkspaceCommitIdentityInvalid,
    /// The ref or branch name is invalid.
    WorkspaceSourceRefInvalid,
    /// The source repository does not exist.
    WorkspaceSourceRepositoryMissing,
    /// The directory is outside the workspace root, or unusable.
    WorkspacePathInvalid,
    /// The directory does not exist.
    WorkspacePathMissing,
    /// The checkout's directory already has files.
    WorkspacePathNotEmpty,
    /// `scratchRoot` differs from the host's.
    WorkspaceScratchRootMismatch,
    /// The ref does not point to `baseCommitSha`.
    WorkspaceBaseCommitMismatch,
    /// The commit's tree is not `expectedTreeHash`.
    WorkspaceTreeMismatch,
    /// A git command failed.
    WorkspaceGitFailed,
    /// The run's branch already exists.
    WorkspaceBranchExists,
    /// The run's branch was deleted.
    WorkspaceBranchMissing,
    /// A changed file needs a git filter that is not run.
    WorkspaceFilterRefused,
    /// The host's scratch volume is too small or full.
    InsufficientEphemeralStorage,
    /// A writable turn ended without a write-back.
    WritebackMissing,
    /// The write-back failed verification.
    WritebackInvalid,
    /// The branch has moved since the turn began.
    WritebackBaseMismatch,
    /// The branch is checked out in a working tree.
    WritebackBranchInUse,
    /// The write-back replaces a submodule.
    WritebackSubmoduleChanged,

    // The worker's connection to a host.
    /// The host no longer exists.
    AgentHostGone,
    /// A local host could not be started.
    AgentHostUnavailable,
    /// The turn's stream ended without a final event.
    AgentHostTurnIncomplete,
    /// The host did not answer within the outage timeout.
    A2aTransportFailure,
    /// The host violated the protocol.
    A2aProtocolError,
    /// The turn exceeded the worker's total timeout.
    A2aTurnTimeout,
    /// The turn made no progress within the worker's idle timeout.
    A2aStreamIdleTimeout,
    /// The turn's stream exceeded the worker's size limit.
    TurnTooLarge,
    /// The TLS handshake with the host failed on a certificate.
    TlsRejected,
    /// The host's URL, token or pod UID is unusable.
    HostAddressInvalid,
    /// A local pool could not create its certificates.
    CertificateFailed,
    /// The preview's session id is malformed.
    PreviewSessionInvalid,

    // Pools.
    /// No host belongs to the run.
    RunNotFound,
    /// Another worker has attached to the run.
    RunTakenOver,
    /// The pool does not exist.
    PoolNotFound,
    /// The pool's definition is invalid.
    PoolInvalid,
    /// No standby host became available in time.
    PoolExhausted,
    /// A resource quota prevents new pods.
    PoolQuotaExceeded,
    /// The pool's pods cannot be scheduled.
    PoolUnschedulable,
    /// The pool's image cannot be pulled.
    PoolImagePullFailed,
    /// The pool's pods cannot be created or started.
    PoolPodFailing,
    /// No cluster or pool is configured.
    KubernetesNotConfigured,
    /// The API server is unreachable or overloaded.
    KubernetesUnavailable,
    /// The API server denied access.
    KubernetesForbidden,
    /// The API server rejected the request for another reason.
    KubernetesRefused,
    /// The worker's TLS files or token keys are unusable.
    WorkerCredentialsInvalid,
    /// The token key is too short.
    TokenKeyInvalid,
    /// The run's token derives from a key that this worker lacks.
    TokenKeyUnknown,
    /// A cluster check failed.
    CheckFailed,

    // Workflows, the command line and the gateway.
    /// A reviewer twice gave no valid verdict line.
    VerdictUnreadable,
    /// `turnbridge.toml` is not valid TOML, or has an unknown key or a wrong value.
    ProjectConfigInvalid,
    /// The test command that a workflow was given is empty.
    TestCommandInvalid,
    /// Standard output cannot be written.
    OutputFailed,
    /// The provider's key is not available to the gateway.
    ProviderKeyUnavailable,
    /// The request was resolved before the reply arrived.
    ReplyTooLate,
    /// The run's stored events exceed the size limit.
    RunTooLarge,
    /// The task's public output exceeds the size limit.
    TaskTooLarge,
    /// The turn's output stopped before its result.
    TurnIncomplete,
    /// The run store cannot be used, or the run has another owner.
    StoreUnavailable,
    /// The run is already in a terminal state.
    RunEnded,

    /// A code that has no variant, such as one from a newer host or a custom pool. Create it with `ErrorCode::from`.
    #[strum(default, transparent)]
    #[non_exhaustive]
    Other(String),
}

impl ErrorCode {
    /// The code as it is on the wire.
    pub fn as_str(&self) -> &str {
        self.as_ref()
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl From<String> for ErrorCode {
    fn from(code: String) -> Self {
        code.as_str().into()
    }
}

impl PartialEq<str> for ErrorCode {
    fn eq(&self, other: &str) -> bool {
        self.as_str() == other
    }
}

impl PartialEq<&str> for ErrorCode {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == *other
    }
}

impl Serialize for ErrorCode {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for ErrorCode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn known_and_unknown_codes_keep_their_wire_strings() {
        for (code, text) in [
            (ErrorCode::TaskNotFound, "task_not_found"),
            (ErrorCode::A2aStreamIdleTimeout, "a2a_stream_idle_timeout"),
            (ErrorCode::WritebackInvalid, "writeback_invalid"),
            (ErrorCode::Other("From_A_Newer_Host".into()), "From_A_Newer_Host"),
            (ErrorCode::Other("other".into()), "other"),
        ] {
            assert_eq!(code, text);
            assert_eq!((code.to_string(), json!(code)), (text.into(), json!(text)));
            assert_eq!(serde_json::from_value::<ErrorCode>(json!(text)).unwrap(), code);
        }
    }
}
