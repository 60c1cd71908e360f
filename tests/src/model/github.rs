//! The part of GitHub's service that the Copilot runtime calls in addition to the model API.

use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

/// The one token that [`build_github_routes`] rejects.
pub const REVOKED_TOKEN: &str = "gho_revoked_0123456789";
/// The models that [`build_github_routes`] lists.
pub const COPILOT_MODELS: [&str; 2] = ["gpt-5.4", "gpt-5-mini"];

/// For [`super::ScriptedModel::start_with_routes`]. Point the runtime's `COPILOT_API_URL` and
/// `COPILOT_DEBUG_GITHUB_API_URL` at that server.
pub fn build_github_routes() -> Router {
    let handle_user_request = async |headers: HeaderMap| {
        if headers["authorization"].to_str().unwrap().contains(REVOKED_TOKEN) {
            return (StatusCode::UNAUTHORIZED, Json(json!({"message": "Bad credentials"})));
        }
        let url = format!("http://{}", headers["host"].to_str().unwrap());
        let endpoints = json!({"api": url, "telemetry": url});
        (StatusCode::OK, Json(json!({"login": "tester", "copilot_plan": "individual_pro", "endpoints": endpoints})))
    };
    let capabilities = json!({"supports": {"tool_calls": true, "streaming": true},
        "limits": {"max_context_window_tokens": 1_000_000}});
    let models = COPILOT_MODELS
        .map(|id| json!({"id": id, "name": id, "model_picker_enabled": true, "capabilities": capabilities}));
    Router::new()
        .route("/copilot_internal/user", get(handle_user_request))
        .route("/models", get(Json(json!({"data": models}))))
}
