//! The HTTP routes through which the worker manages previews.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, post};
use axum::{Json, Router};
use codec::preview::{
    HealthRequest, HealthResponse, ObserveRequest, ObserveResponse, PROCESSES_PATH, StartRequest, StartResponse,
    StopResponse,
};
use codec::route::PREVIEW_RUNNER;
use serde::Deserialize;

use super::error::PreviewError;
use super::manager::PreviewManager;
use crate::json_body::{INVALID_REQUEST, JsonBody, build_error_response};

type ManagerExtractor = State<Arc<PreviewManager>>;
type JsonResult<T> = Result<Json<T>, PreviewError>;

impl IntoResponse for PreviewError {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Self::NotAllowed => (StatusCode::FORBIDDEN, "preview_not_allowed"),
            Self::InvalidRequest(_) => (StatusCode::BAD_REQUEST, INVALID_REQUEST),
            Self::RunMismatch => (StatusCode::CONFLICT, "run_mismatch"),
            Self::NotFound => (StatusCode::NOT_FOUND, "preview_not_found"),
            Self::LimitReached(_) => (StatusCode::CONFLICT, "too_many_previews"),
            Self::StartFailed(_) => (StatusCode::CONFLICT, "preview_not_started"),
        };
        build_error_response(status, code, self.to_string())
    }
}

/// `manager` is `None` for a run without a workspace, whose routes all answer `preview_not_allowed`.
pub(crate) fn build_routes(manager: Option<Arc<PreviewManager>>) -> Router {
    let Some(manager) = manager else {
        return Router::new().route(&format!("{PREVIEW_RUNNER}{{*any}}"), any(async || PreviewError::NotAllowed));
    };
    Router::new()
        .route(PROCESSES_PATH, post(start_preview))
        .route(&format!("{PROCESSES_PATH}/{{id}}"), delete(stop_preview))
        .route(&format!("{PROCESSES_PATH}/{{id}}/observe-bound-port"), post(observe_bound_port))
        .route(&format!("{PROCESSES_PATH}/{{id}}/health-check"), post(check_health))
        .route(&format!("{PROCESSES_PATH}/{{id}}/retain"), post(retain_preview))
        .with_state(manager)
}

async fn start_preview(
    State(manager): ManagerExtractor,
    JsonBody(request): JsonBody<StartRequest>,
) -> JsonResult<StartResponse> {
    manager.start_preview(request, &manager.run_permissions).await.map(Json)
}

async fn observe_bound_port(
    State(manager): ManagerExtractor,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<ObserveRequest>,
) -> JsonResult<ObserveResponse> {
    Ok(Json(manager.get_session(&id)?.observe_bound_port(request).await))
}

async fn check_health(
    State(manager): ManagerExtractor,
    Path(id): Path<String>,
    JsonBody(request): JsonBody<HealthRequest>,
) -> JsonResult<HealthResponse> {
    Ok(Json(manager.get_session(&id)?.check_health(request).await))
}

/// Only validates `id`, because every preview is retained until it is stopped or the run ends.
async fn retain_preview(State(manager): ManagerExtractor, Path(id): Path<String>) -> Result<(), PreviewError> {
    manager.get_session(&id).map(drop)
}

#[derive(Deserialize)]
struct StopQuery {
    reason: Option<String>,
}

async fn stop_preview(
    State(manager): ManagerExtractor,
    Path(id): Path<String>,
    Query(query): Query<StopQuery>,
) -> JsonResult<StopResponse> {
    Ok(Json(manager.get_session(&id)?.stop_process(query.reason.unwrap_or_else(|| "api_stop".into())).await))
}
