//! The unauthenticated routes: agent cards, and the public keys that verify them.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    response::{IntoResponse, Response},
};
use http::{HeaderMap, StatusCode, header};

use super::{response::ResponseEnvelope, state::ApiState};
use crate::{error::ApiError, name::AgentId};

/// `max-age` is short, because it bounds how long a withdrawn release's card stays cached.
const CACHE_CONTROL: &str = "public, max-age=60";

pub(super) async fn get_jwks(State(api): State<Arc<ApiState>>) -> Response {
    ([(header::CACHE_CONTROL, CACHE_CONTROL)], Json(api.signing_keys.get_public_keys())).into_response()
}

pub(super) async fn get_agent_card(
    State(api): State<Arc<ApiState>>,
    Path((tenant, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> Response {
    let Some(published_release) =
        AgentId::parse(&tenant, &name).ok().and_then(|agent| api.run_control.catalog.get(&agent))
    else {
        return ResponseEnvelope::default().build_error_response(&ApiError::NotFound);
    };
    let card = &published_release.card;
    let cache_headers = [
        (header::CACHE_CONTROL, CACHE_CONTROL.to_owned()),
        (header::ETAG, card.etag.clone()),
        (header::LAST_MODIFIED, published_release.published_at.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string()),
    ];
    let client_etags = headers.get(header::IF_NONE_MATCH).and_then(|tags| tags.to_str().ok()).unwrap_or_default();
    if client_etags == "*" || client_etags.contains(card.etag.trim_start_matches("W/")) {
        return (StatusCode::NOT_MODIFIED, cache_headers).into_response();
    }
    (cache_headers, [(header::CONTENT_TYPE, "application/json")], card.body.clone()).into_response()
}
