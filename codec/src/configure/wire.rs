//! The flat JSON form of a configuration.

use super::provider::{ByokProvider, CopilotCredential, Provider};
use super::purpose::Purpose;
use super::run_config::{RunConfig, create_invalid_error};
use super::workspace::{CheckoutSpec, CommitAuthor, WorkspaceSpec};
use crate::binding::Binding;
use crate::error_code::ErrorCode;
use crate::failure::Failure;
use crate::ids::RunId;
use crate::json::{self, from_json};
use crate::lenient::{LenientDeserializer, is_blank};
use crate::secret::Secret;
use crate::string_enum::string_enum;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::PathBuf;
use url::Url;

/// The minimum length of `turnBearerToken`, in characters.
pub(super) const MIN_TOKEN_LENGTH: usize = 32;

string_enum! {
        pub enum WorkspaceMode {
        Shared = "Shared",
        LocalReadOnly = "LocalReadOnly",
        LocalWritable = "LocalWritable",
    }
}

/// A credential that is serialized in clear text.
#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(inline, description = "A credential."))]
struct ExposedSecret(#[serde(serialize_with = "Secret::serialize_exposed")] Secret);

#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "ConfigureRequest", transform = add_required_fields))]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ConfigureBody {
    run_id: Option<RunId>,
    turn_bearer_token: Option<ExposedSecret>,
    purpose: Purpose,
    copilot_credential: Option<CopilotCredential>,
    byok_provider_configuration: Option<ByokProvider>,
    effective_permission_binding: Option<Binding>,
    auto_approve_tools: bool,
    repository_access_token: Option<ExposedSecret>,
    preview_runner_credential: Option<ExposedSecret>,
    mcp_broker_token: Option<ExposedSecret>,
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    mcp_endpoint: Option<Url>,
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    tool_approval_api_base_url: Option<Url>,
    model_provider_key: Option<String>,
    #[cfg_attr(feature = "schema", schemars(with = "Option<WorkspaceMode>"))]
    workspace_mode: Option<String>,
    shared_working_directory: Option<PathBuf>,
    working_directory: Option<PathBuf>,
    source_repository_path: Option<String>,
    source_ref: Option<String>,
    base_commit_sha: Option<String>,
    expected_tree_hash: Option<String>,
    scratch_root: Option<PathBuf>,
    /// Lines in `.gitignore` syntax. A write-back leaves out the new files that they match.
    #[serde(skip_serializing_if = "Option::is_none")]
    git_exclude_patterns: Option<Vec<String>>,
    commit_author_name: Option<String>,
    commit_author_email: Option<String>,
}

/// Adds to `schema` the requirements that `parse_body` checks after deserializing.
#[cfg(feature = "schema")]
fn add_required_fields(schema: &mut schemars::Schema) {
    use serde_json::json;
    let require_object = |field: &str| json!({"required": [field], "properties": {field: {"type": "object"}}});
    schema.insert("required".into(), json!(["runId", "turnBearerToken"]));
    schema.insert("oneOf".into(), json!(["byokProviderConfiguration", "copilotCredential"].map(require_object)));
    if let Some(fields) = schema.get_mut("properties") {
        fields["runId"] = json!({"type": "string", "minLength": 1});
        fields["turnBearerToken"] = json!({"type": "string", "format": "password", "minLength": MIN_TOKEN_LENGTH});
    }
}

/// Returns the configuration and the turn token, neither yet validated.
pub(super) fn parse_body(bytes: &[u8]) -> Result<(RunConfig, Secret), Failure> {
    let Value::Object(mut fields) = from_json(bytes).map_err(|error| create_invalid_error(error.0))? else {
        return Err(create_invalid_error("the body must be a JSON object"));
    };
    // .NET sends "" for some absent values.
    fields.retain(|_, value| !is_blank(value));
    let mut body: ConfigureBody = json::deserialize_with_path(LenientDeserializer(Value::Object(fields)))
        .map_err(|error| create_invalid_error(remove_quoted_value(&error.0)))?;
    let run_id = body.run_id.take().ok_or_else(|| create_invalid_error("runId is required"))?;
    let turn_token =
        body.turn_bearer_token.take().ok_or_else(|| create_invalid_error("turnBearerToken is required"))?.0;
    let provider = match (body.byok_provider_configuration.take(), body.copilot_credential.take()) {
        (Some(byok), None) => Provider::Byok(byok),
        (None, Some(copilot)) => Provider::Copilot(copilot),
        _ => return Err(create_invalid_error("send exactly one of byokProviderConfiguration and copilotCredential")),
    };
    let config = RunConfig {
        run_id,
        provider,
        workspace: take_workspace(&mut body)?,
        purpose: body.purpose,
        binding: body.effective_permission_binding,
        auto_approve_tools: body.auto_approve_tools,
        repository_access_token: body.repository_access_token.map(|token| token.0),
        preview_runner_credential: body.preview_runner_credential.map(|token| token.0),
        mcp_broker_token: body.mcp_broker_token.map(|token| token.0),
        mcp_endpoint: body.mcp_endpoint,
        tool_approval_api_base_url: body.tool_approval_api_base_url,
        model_provider_key: body.model_provider_key,
    };
    Ok((config, turn_token))
}

/// Removes the value from serde's "invalid type" `message`, because it may be a credential.
fn remove_quoted_value(message: &str) -> String {
    match (message.split_once("invalid type: string \""), message.rsplit_once("\", expected")) {
        (Some((path, _)), Some((_, expected))) => format!("{path}found a string, expected{expected}"),
        _ => message.into(),
    }
}

fn take_workspace(body: &mut ConfigureBody) -> Result<WorkspaceSpec, Failure> {
    let mode = body.workspace_mode.as_deref().map_or(Ok(WorkspaceMode::Shared), |mode| mode.trim().parse());
    let mode =
        mode.map_err(|error| Failure::permanent(ErrorCode::WorkspaceModeInvalid, format!("workspaceMode: {error}")))?;
    let take_required_field = |value: &mut Option<String>, field: &str, code: ErrorCode| {
        value.take().ok_or_else(|| Failure::permanent(code, format!("the workspaceMode {mode} needs {field}")))
    };
    if mode == WorkspaceMode::Shared {
        let directory = body.shared_working_directory.take().or(body.working_directory.take());
        return Ok(directory.map_or(WorkspaceSpec::Unspecified, WorkspaceSpec::Shared));
    }
    let checkout = CheckoutSpec {
        source: take_required_field(
            &mut body.source_repository_path,
            "sourceRepositoryPath",
            ErrorCode::WorkspaceConfigurationInvalid,
        )?,
        source_ref: take_required_field(&mut body.source_ref, "sourceRef", ErrorCode::WorkspaceConfigurationInvalid)?,
        base_commit_sha: take_required_field(
            &mut body.base_commit_sha,
            "baseCommitSha",
            ErrorCode::WorkspaceConfigurationInvalid,
        )?,
        expected_tree_hash: take_required_field(
            &mut body.expected_tree_hash,
            "expectedTreeHash",
            ErrorCode::WorkspaceConfigurationInvalid,
        )?,
        scratch_root: body.scratch_root.take(),
        exclude_patterns: body.git_exclude_patterns.take().unwrap_or_default(),
    };
    if mode == WorkspaceMode::LocalReadOnly {
        return Ok(WorkspaceSpec::LocalReadOnly(checkout));
    }
    let author = CommitAuthor {
        name: take_required_field(
            &mut body.commit_author_name,
            "commitAuthorName",
            ErrorCode::WorkspaceCommitIdentityInvalid,
        )?,
        email: take_required_field(
            &mut body.commit_author_email,
            "commitAuthorEmail",
            ErrorCode::WorkspaceCommitIdentityInvalid,
        )?,
    };
    Ok(WorkspaceSpec::LocalWritable(checkout, author))
}

pub(super) fn serialize_body(config: RunConfig, turn_token: &Secret) -> Result<Vec<u8>, Failure> {
    let mut body = ConfigureBody {
        run_id: Some(config.run_id),
        turn_bearer_token: Some(ExposedSecret(turn_token.clone())),
        purpose: config.purpose,
        effective_permission_binding: config.binding,
        auto_approve_tools: config.auto_approve_tools,
        repository_access_token: config.repository_access_token.map(ExposedSecret),
        preview_runner_credential: config.preview_runner_credential.map(ExposedSecret),
        mcp_broker_token: config.mcp_broker_token.map(ExposedSecret),
        mcp_endpoint: config.mcp_endpoint,
        tool_approval_api_base_url: config.tool_approval_api_base_url,
        model_provider_key: config.model_provider_key,
        ..ConfigureBody::default()
    };
    match config.provider {
        Provider::Byok(byok) => body.byok_provider_configuration = Some(byok),
        Provider::Copilot(copilot) => body.copilot_credential = Some(copilot),
    }
    match config.workspace {
        WorkspaceSpec::Unspecified => {}
        WorkspaceSpec::Shared(directory) => body.shared_working_directory = Some(directory),
        WorkspaceSpec::LocalReadOnly(checkout) => {
            set_checkout_fields(&mut body, WorkspaceMode::LocalReadOnly, checkout)
        }
        WorkspaceSpec::LocalWritable(checkout, author) => {
            set_checkout_fields(&mut body, WorkspaceMode::LocalWritable, checkout);
            (body.commit_author_name, body.commit_author_email) = (Some(author.name), Some(author.email));
        }
    }
    serde_json::to_vec(&body).map_err(|error| create_invalid_error(error.to_string()))
}

fn set_checkout_fields(body: &mut ConfigureBody, mode: WorkspaceMode, checkout: CheckoutSpec) {
    body.workspace_mode = Some(mode.to_string());
    body.source_repository_path = Some(checkout.source);
    body.source_ref = Some(checkout.source_ref);
    body.base_commit_sha = Some(checkout.base_commit_sha);
    body.expected_tree_hash = Some(checkout.expected_tree_hash);
    body.scratch_root = checkout.scratch_root;
    body.git_exclude_patterns = Some(checkout.exclude_patterns).filter(|patterns| !patterns.is_empty());
}
