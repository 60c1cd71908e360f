//! `/configure`, renewals, write-back and release. Statuses and bodies are the ones that Agentweaver workers expect.

use super::error::ErrorResponse;
use super::guard;
use super::settings::ServerSettings;
use crate::lifecycle::{ConfigureError, Host};
use crate::run::ConfiguredRun;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use codec::configure::{ConfigureRequest, ConfigureResponse};
use codec::control::McpTokenRenewal;
use codec::{ErrorCode, Failure, from_json, route};
use serde::de::DeserializeOwned;
use serde_json::json;
use std::sync::Arc;
use telemetry::{TraceParent, TraceSpan};

pub(super) async fn configure_host(settings: &ServerSettings, host: &Arc<Host>, request: Request) -> Response {
    let request = match guard::read_body(settings, request).await {
        Ok(request) => request,
        Err(error) => return ErrorResponse(error).into_response(),
    };
    let result = match ConfigureRequest::from_json(request.body()) {
        Ok(body) => {
            let span = TraceParent::from_headers(request.headers())
                .in_scope(|| TraceSpan::for_configure(body.config.run_id.as_str()));
            host.configure(body).await.inspect_err(|error| span.set_error(error.get_code()))
        }
        Err(failure) => Err(ConfigureError::Rejected(failure)),
    };
    match result {
        Ok(run) => Json(ConfigureResponse {
            configured: true,
            run_id: run.request.config.run_id.clone(),
            effective_working_directory: run.get_working_directory(),
        })
        .into_response(),
        Err(ConfigureError::Rejected(failure)) if failure.code == ErrorCode::InvalidConfiguration => {
            (StatusCode::BAD_REQUEST, Json(failure.message)).into_response()
        }
        Err(ConfigureError::Rejected(failure)) if failure.code.as_str().starts_with("workspace_") => {
            build_failure_response(StatusCode::UNPROCESSABLE_ENTITY, &failure)
        }
        Err(ConfigureError::Rejected(failure)) => build_failure_response(StatusCode::BAD_REQUEST, &failure),
        Err(ConfigureError::AlreadyConfigured) => (StatusCode::CONFLICT, Json("Already configured")).into_response(),
        Err(ConfigureError::Spent(reason)) => build_failure_response(
            StatusCode::CONFLICT,
            &Failure::retryable(ErrorCode::HostSpent, reason.get_message()),
        ),
        Err(ConfigureError::Failed(failure)) => {
            let status = match failure.code {
                ErrorCode::InsufficientEphemeralStorage => StatusCode::INSUFFICIENT_STORAGE,
                ErrorCode::AgenthostConfigureCopilotUnauthorized => StatusCode::UNAUTHORIZED,
                ErrorCode::AgenthostConfigureUnexpectedException => StatusCode::INTERNAL_SERVER_ERROR,
                _ => StatusCode::CONFLICT,
            };
            build_failure_response(status, &failure)
        }
    }
}

fn build_failure_response(status: StatusCode, failure: &Failure) -> Response {
    let body = json!({"error": failure.code, "message": failure.message, "retryable": failure.retryable});
    (status, Json(body)).into_response()
}

pub(super) fn build_router() -> Router<Arc<ConfiguredRun>> {
    type RunExtractor = State<Arc<ConfiguredRun>>;
    let renew_mcp_token = async |run: RunExtractor, body| {
        renew_credential(body, |renewal: McpTokenRenewal| run.renew_mcp_token(renewal.mcp_broker_token))
    };
    let renew_copilot_credential =
        async |run: RunExtractor, body| renew_credential(body, |credential| run.renew_copilot_credential(credential));
    let write_back = async |run: RunExtractor| {
        run.write_back().await.map(Json).map_err(|failure| build_failure_response(StatusCode::CONFLICT, &failure))
    };
    let release = async |run: RunExtractor| {
        run.release().await;
        StatusCode::NO_CONTENT
    };
    Router::new()
        .route(route::MCP_TOKEN, post(renew_mcp_token))
        .route(route::COPILOT_CREDENTIAL, post(renew_copilot_credential))
        .route(route::WRITE_BACK, post(write_back))
        .route(route::RELEASE, post(release))
}

fn renew_credential<T: DeserializeOwned>(body: Bytes, apply: impl FnOnce(T) -> Result<(), Failure>) -> Response {
    match from_json(&body).map_err(|error| Failure::permanent(ErrorCode::InvalidConfiguration, error.0)).and_then(apply)
    {
        Ok(()) => StatusCode::NO_CONTENT.into_response(),
        Err(failure) => build_failure_response(StatusCode::BAD_REQUEST, &failure),
    }
}
