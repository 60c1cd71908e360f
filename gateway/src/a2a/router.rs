//! The HTTP routes of the public listener.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Path, Query, Request, State},
    response::Response,
    routing::{any, get},
};
use bytes::Bytes;
use codec::a2a;
use http::request::Parts;
use telemetry::{TraceParent, TraceSpan, metrics};

use super::{
    discovery, list,
    methods::MethodCall,
    requests::{self, QueryParameters},
    response::{MethodOutput, ResponseEnvelope},
    rest, rpc,
    state::ApiState,
};
use crate::{
    error::ApiError,
    identity::{Caller, get_bearer_token},
    name::AgentId,
    policy::{APPROVE_SCOPE, SUBMIT_SCOPE},
    release::{JWKS_PATH, RPC_SEGMENT},
};

const MAX_BODY_BYTES: usize = 2 << 20;

pub(crate) fn build_a2a_router(api: ApiState) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok"))
        .route(JWKS_PATH, get(discovery::get_jwks))
        .route("/agents/{tenant}/{name}/.well-known/agent-card.json", get(discovery::get_agent_card))
        .route("/agents/{tenant}/{name}/{*route}", any(handle_agent_request))
        .route("/tenants/{tenant}/tasks", get(list_tenant_tasks))
        .fallback(async || ResponseEnvelope::default().build_error_response(&ApiError::NotFound))
        .with_state(Arc::new(api))
}

/// Verifies the bearer token and requires one of the `runs:` scopes. Called before the body is read.
async fn authenticate_caller(api: &ApiState, head: &Parts) -> Result<Caller, ApiError> {
    let token = get_bearer_token(&head.headers).ok_or(ApiError::MissingToken)?;
    let caller = api.run_control.policy.get_active().authenticator.authenticate(token).await?;
    caller.require_scope(APPROVE_SCOPE).or_else(|_| caller.require_scope(SUBMIT_SCOPE))?;
    Ok(caller)
}

async fn handle_agent_request(
    State(api): State<Arc<ApiState>>,
    Path((tenant, name, route)): Path<(String, String, String)>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let route = route.trim_end_matches('/');
    let is_rpc = route == RPC_SEGMENT && head.method == http::Method::POST;
    let mut envelope =
        if is_rpc { ResponseEnvelope::Rpc(serde_json::Value::Null) } else { ResponseEnvelope::for_rest(&head.headers) };
    let execution = async {
        let caller = authenticate_caller(&api, &head).await?;
        let agent = AgentId::parse(&tenant, &name).map_err(|_| ApiError::NotFound)?;
        let (query, body) = (parse_query(&head)?, read_body(body).await?);
        let (method, params) = if is_rpc {
            rpc::parse_request(body, get_header(&head, "content-type"), &mut envelope)?
        } else {
            rest::parse_request(&head.method, route, &query, body)?
        };
        check_version(&head, &query)?;
        let last_event_id = get_header(&head, "last-event-id").filter(|id| !id.is_empty());
        // Created after authentication, so that an unauthenticated client cannot make the gateway record a trace.
        let span = TraceParent::from_headers(&head.headers).in_scope(|| TraceSpan::for_gateway_call(&agent, &method));
        let call = MethodCall { api: &api, caller, agent, last_event_id };
        span.run_in_span(call.execute_method(method, &params))
            .await
            .inspect_err(|error| span.set_error(&error.to_wire().reason))
    };
    let result = execution.await;
    finish_request(&api, &envelope, result)
}

/// `ListTasks` across a tenant's agents, so that an approver need not know their names.
async fn list_tenant_tasks(State(api): State<Arc<ApiState>>, Path(tenant): Path<String>, head: Parts) -> Response {
    let execution = async {
        let caller = authenticate_caller(&api, &head).await?;
        if caller.tenant.as_str() != tenant {
            return Err(ApiError::NotFound);
        }
        let request = requests::parse_params(rest::convert_query_to_json(&parse_query(&head)?).to_string().as_bytes())?;
        list::list_tasks(&api.run_control, &caller, None, request).await
    };
    finish_request(&api, &ResponseEnvelope::for_rest(&head.headers), execution.await)
}

/// Counts `result` in the metrics and converts it to a response.
fn finish_request(api: &ApiState, envelope: &ResponseEnvelope, result: Result<MethodOutput, ApiError>) -> Response {
    metrics::GATEWAY_CALLS.increment(match result.as_ref().map_err(|error| error.to_wire().status) {
        Ok(_) => "ok",
        Err(401 | 403) => "denied",
        Err(429) => "over_limit",
        Err(500..) => "error",
        Err(_) => "invalid",
    });
    match result {
        Ok(output) => envelope.build_response(output, api.shutdown.clone()),
        Err(error) => envelope.build_error_response(&error),
    }
}

fn get_header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

fn parse_query(head: &Parts) -> Result<QueryParameters, ApiError> {
    Ok(Query::try_from_uri(&head.uri).map_err(ApiError::invalid)?.0)
}

fn check_version(head: &Parts, query: &QueryParameters) -> Result<(), a2a::Error> {
    let version_parameter = query.iter().find(|(name, _)| name.eq_ignore_ascii_case(a2a::VERSION_HEADER));
    a2a::check_version(get_header(head, a2a::VERSION_HEADER).or(version_parameter.map(|(_, version)| version.as_str())))
}

async fn read_body(body: Body) -> Result<Bytes, a2a::Error> {
    let build_size_error =
        |_| a2a::Error::custom(413, "BODY_TOO_LARGE", format!("a request has at most {} MiB", MAX_BODY_BYTES >> 20));
    axum::body::to_bytes(body, MAX_BODY_BYTES).await.map_err(build_size_error)
}
