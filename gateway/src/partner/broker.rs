//! The MCP server from which a run's host gets its partner tools. A token is valid for one run, until it ends.

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
};
use http::StatusCode;
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ListToolsResult, PaginatedRequestParams,
        ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::{Value, json};
use worker_proxy::engine::sql::is_valid_id;

use super::calls::{PartnerService, format_tool_name};
use crate::store::{CallOutcome, RunRecord};
use crate::{
    digest, identity::get_bearer_token, name::Name, outbound_connection::OutboundConnection,
    policy::ApprovalRequirement, release::PARTNER_OPERATION,
};

const CALL_ID_KEY: &str = "turnbridge/callId";

pub(crate) fn build_broker_router(partners: Arc<PartnerService>) -> Router {
    // Stateless, so that any replica can serve any request. The token replaces the check of the `Host` header.
    let config = StreamableHttpServerConfig::default().with_legacy_session_mode(false).disable_allowed_hosts();
    let broker = PartnerBroker(partners.clone());
    let service =
        StreamableHttpService::new(move || Ok(broker.clone()), Arc::new(NeverSessionManager::default()), config);
    Router::new().route_service("/mcp", service).layer(middleware::from_fn_with_state(partners, authenticate))
}

async fn authenticate(
    State(partners): State<Arc<PartnerService>>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let token = get_bearer_token(request.headers()).ok_or(StatusCode::UNAUTHORIZED)?;
    let id = token.split_once('.').and_then(|(id, _)| id.parse().ok()).ok_or(StatusCode::UNAUTHORIZED)?;
    let run = partners
        .store
        .find_run_by_broker_token(id, &digest::hash_bytes(token))
        .await
        .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    request.extensions_mut().insert(Arc::new(run.ok_or(StatusCode::UNAUTHORIZED)?));
    Ok(next.run(request).await)
}

#[derive(Clone)]
struct PartnerBroker(Arc<PartnerService>);

impl ServerHandler for PartnerBroker {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let run = get_run(&context)?;
        let partners = self.0.list_partners(&run).await.map_err(to_internal_error)?;
        let tools = partners.iter().map(|(name, partner)| serde_json::from_value(describe_tool(name, partner)));
        Ok(ListToolsResult::with_all_items(tools.collect::<Result<_, _>>().map_err(to_internal_error)?))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (partners, run) = (self.0.clone(), get_run(&context)?);
        let call_id = context.meta.get(CALL_ID_KEY).and_then(Value::as_str).filter(|id| is_valid_id(id));
        let call_id =
            call_id.ok_or_else(|| ErrorData::invalid_params(format!("_meta needs a {CALL_ID_KEY}"), None))?.to_owned();
        let arguments = Value::from(request.arguments.unwrap_or_default());
        // Spawned, so that the receipt is completed even if the host disconnects.
        let call_task =
            tokio::spawn(async move { partners.call_partner(&run, &request.name, &call_id, &arguments).await });
        let result = match call_task.await.map_err(to_internal_error)? {
            Ok(receipt) if matches!(receipt.outcome, CallOutcome::Completed | CallOutcome::InputRequired) => {
                CallToolResult::success(vec![ContentBlock::text(receipt.result)])
            }
            Ok(receipt) => CallToolResult::error(vec![ContentBlock::text(receipt.result)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(error.to_string())]),
        };
        Ok(result.into())
    }
}

fn describe_tool(connection: &Name, partner: &OutboundConnection) -> Value {
    json!({
        "name": format_tool_name(connection),
        "description": format!("Sends a message to another organisation's agent and returns its answer. {}", partner.settings.description),
        "inputSchema": {
            "type": "object",
            "properties": {
                "message": {"type": "string", "description": "The whole request. The partner sees nothing else."},
                "taskId": {"type": "string", "description": "To answer or follow up a task that an earlier call returned."},
            },
            "required": ["message"],
        },
        "annotations": {"readOnlyHint": false, "idempotentHint": false, "openWorldHint": true},
        "_meta": {
            "turnbridge/sideEffect": "external",
            "turnbridge/operation": PARTNER_OPERATION,
            "turnbridge/gated": partner.settings.approval == ApprovalRequirement::Required,
        },
    })
}

fn get_run(context: &RequestContext<RoleServer>) -> Result<Arc<RunRecord>, ErrorData> {
    let head = context.extensions.get::<http::request::Parts>();
    head.and_then(|head| head.extensions.get().cloned()).ok_or_else(|| to_internal_error("the request has no run"))
}

fn to_internal_error(cause: impl std::fmt::Display) -> ErrorData {
    tracing::error!(%cause, "the broker failed");
    ErrorData::internal_error("the gateway failed", None)
}
