//! The failures of the Copilot runtime.

use codec::{ErrorCode, Failure};

pub(super) fn build_auth_required_error(cause: &str) -> Failure {
    let advice = "Renew the run's copilotCredential with a token whose user has Copilot";
    let message = format!("The Copilot credential is not accepted: {cause}. {advice}.");
    Failure::permanent(ErrorCode::GithubCopilotAuthRequired, message)
}

pub(super) fn build_runtime_failed_error(cause: impl std::fmt::Display) -> Failure {
    let message = format!("The Copilot runtime failed: {cause}. Try the turn again.");
    Failure::retryable(ErrorCode::CopilotRuntimeFailed, message)
}
