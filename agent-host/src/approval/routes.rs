//! The HTTP routes through which the worker decides approval requests and answers questions.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use codec::control::{AnswerRequest, DecisionReply, DecisionRequest, DecisionState, PendingRequests, ScopeRequest};
use codec::route::{PENDING_REQUESTS, QUESTION_ANSWERS, TOOL_APPROVALS, TOOL_DENIALS};
use serde::Deserialize;
use serde_json::json;

use super::gate::ApprovalGate;
use super::store::{ApprovalStore, GrantState, Resolution};
use crate::json_body::{INVALID_REQUEST, JsonBody, build_error_response};

type GateExtractor = State<Arc<ApprovalGate>>;

pub(crate) fn build_routes(gate: Arc<ApprovalGate>) -> Router {
    Router::new()
        .route(TOOL_APPROVALS, post(approve_request))
        .route(TOOL_DENIALS, post(deny_request))
        .route(&format!("{TOOL_APPROVALS}/{{id}}"), get(get_request_state))
        .route(&format!("{TOOL_APPROVALS}/{{id}}/finalize"), post(finalize_grant))
        .route(&format!("{TOOL_APPROVALS}/{{id}}/rollback"), post(roll_back_grant))
        .route(QUESTION_ANSWERS, post(answer_question))
        .route(PENDING_REQUESTS, get(list_pending_requests))
        .with_state(gate)
}

/// Applies `update`, unless `id` is blank or `run_id` names another run.
fn update_store(
    gate: &ApprovalGate,
    run_id: Option<&str>,
    (field_name, id): (&str, &str),
    update: impl FnOnce(&mut ApprovalStore) -> Response,
) -> Response {
    if id.trim().is_empty() {
        return build_error_response(StatusCode::BAD_REQUEST, INVALID_REQUEST, format!("{field_name} is blank"));
    }
    if run_id.is_some_and(|run_id| !run_id.is_empty() && !gate.run_id.is_same_or_parent_of(run_id)) {
        let state = DecisionState::RunMismatch;
        let body = json!({ "error": state, "message": "runId names another run", "state": state });
        return (StatusCode::CONFLICT, Json(body)).into_response();
    }
    update(&mut gate.store.lock())
}

fn set_grant_state(gate: &ApprovalGate, request_id: &str, scope: &ScopeRequest, new_state: GrantState) -> Response {
    update_store(gate, scope.run_id.as_deref(), ("scopeGrantId", &scope.scope_grant_id), |store| {
        let (status, state) = match (store.set_grant_state(request_id, &scope.scope_grant_id, new_state), new_state) {
            (true, GrantState::Final) => (StatusCode::OK, DecisionState::Finalized),
            (true, _) => (StatusCode::OK, DecisionState::RolledBack),
            (false, _) => (StatusCode::CONFLICT, DecisionState::ScopeNotFound),
        };
        let body = json!({
            "resolved": false,
            "applied": false,
            "state": state,
            "finalized": state == DecisionState::Finalized,
            "rolledBack": state == DecisionState::RolledBack,
        });
        (status, Json(body)).into_response()
    })
}

fn build_response(reply: DecisionReply) -> Response {
    let status = if reply.state == DecisionState::Unknown { StatusCode::NOT_FOUND } else { StatusCode::OK };
    (status, Json(reply)).into_response()
}

async fn approve_request(State(gate): GateExtractor, JsonBody(decision): JsonBody<DecisionRequest>) -> Response {
    update_store(&gate, decision.run_id.as_deref(), ("requestId", &decision.request_id), |store| {
        build_response(store.approve_request(decision.clone()))
    })
}

async fn deny_request(State(gate): GateExtractor, JsonBody(decision): JsonBody<DecisionRequest>) -> Response {
    update_store(&gate, decision.run_id.as_deref(), ("requestId", &decision.request_id), |store| {
        build_response(store.resolve_request(&decision.request_id, Resolution::Denied))
    })
}

async fn answer_question(State(gate): GateExtractor, JsonBody(request): JsonBody<AnswerRequest>) -> Response {
    update_store(&gate, None, ("requestId", &request.request_id), |store| {
        build_response(store.resolve_request(&request.request_id, Resolution::Answered(request.answer)))
    })
}

async fn get_request_state(State(gate): GateExtractor, Path(id): Path<String>) -> Response {
    build_response(gate.store.lock().get_request_state(&id))
}

async fn finalize_grant(State(gate): GateExtractor, Path(id): Path<String>, scope: JsonBody<ScopeRequest>) -> Response {
    set_grant_state(&gate, &id, &scope.0, GrantState::Final)
}

async fn roll_back_grant(
    State(gate): GateExtractor,
    Path(id): Path<String>,
    scope: JsonBody<ScopeRequest>,
) -> Response {
    set_grant_state(&gate, &id, &scope.0, GrantState::RolledBack)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PendingQuery {
    task_id: Option<String>,
}

async fn list_pending_requests(State(gate): GateExtractor, Query(query): Query<PendingQuery>) -> Json<PendingRequests> {
    Json(gate.store.lock().list_pending_requests(query.task_id.as_deref()))
}
