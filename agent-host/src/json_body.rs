//! JSON request bodies and error responses for the approval and preview routes.

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::de::DeserializeOwned;

pub(crate) const INVALID_REQUEST: &str = "invalid_request";

/// A JSON request body. An empty body is read as `{}`, and an invalid one gets a 400 that names the field.
pub(crate) struct JsonBody<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|rejection| build_error_response(rejection.status(), INVALID_REQUEST, rejection.body_text()))?;
        let json = if bytes.is_empty() { b"{}" } else { &*bytes };
        codec::from_json(json)
            .map(Self)
            .map_err(|error| build_error_response(StatusCode::BAD_REQUEST, INVALID_REQUEST, error.0))
    }
}

pub(crate) fn build_error_response(status: StatusCode, code: &str, message: String) -> Response {
    (status, Json(serde_json::json!({ "error": code, "message": message }))).into_response()
}
