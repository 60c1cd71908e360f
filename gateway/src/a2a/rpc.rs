//! The JSON-RPC binding: from an envelope to a method and its parameters.

use bytes::Bytes;
use codec::a2a::ErrorKind;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{requests::Method, response::ResponseEnvelope};
use crate::error::ApiError;

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;

#[derive(Deserialize)]
struct RpcRequest<'a> {
    #[serde(default)]
    jsonrpc: Value,
    #[serde(default)]
    id: Value,
    #[serde(default)]
    method: Value,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

/// Puts the request's id into `envelope` as soon as it is known, so that errors carry it too.
pub(super) fn parse_request(
    body: Bytes,
    content_type: Option<&str>,
    envelope: &mut ResponseEnvelope,
) -> Result<(Method, Bytes), ApiError> {
    let build_error = |code, message: &str| ApiError::JsonRpc { code, message: message.into() };
    let document: &RawValue = codec::from_json(&body).map_err(|error| match content_type {
        Some(media_type) if !media_type.contains("json") => {
            ApiError::new(ErrorKind::ContentTypeNotSupported, format!("send JSON, not {media_type}"))
        }
        _ => build_error(PARSE_ERROR, &error.0),
    })?;
    if !document.get().starts_with('{') {
        return Err(build_error(INVALID_REQUEST, "a request is one JSON object; batches are not supported"));
    }
    let request: RpcRequest =
        codec::from_json(document.get().as_bytes()).map_err(|error| build_error(INVALID_REQUEST, &error.0))?;
    if !matches!(request.id, Value::Null | Value::Number(_) | Value::String(_)) {
        return Err(build_error(INVALID_REQUEST, "id must be a string or a number"));
    }
    *envelope = ResponseEnvelope::Rpc(request.id);
    if request.jsonrpc != "2.0" || !request.method.is_string() {
        return Err(build_error(INVALID_REQUEST, "a request needs \"jsonrpc\": \"2.0\" and a method"));
    }
    let method = Method::deserialize(&request.method)
        .map_err(|error| build_error(METHOD_NOT_FOUND, &format!("method: {error}")))?;
    match request.params.map(RawValue::get) {
        None => Ok((method, Bytes::from_static(b"{}"))),
        Some(params) if params.starts_with('{') => Ok((method, body.slice_ref(params.as_bytes()))),
        Some(_) => Err(ApiError::invalid("params must be an object")),
    }
}
