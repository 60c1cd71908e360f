//! The HTTP+JSON binding: from a route to a method and its parameters.

use bytes::Bytes;
use codec::a2a::{self, Metadata};
use serde_json::Value;

use super::requests::{self, Method, QueryParameters};
use crate::error::ApiError;

pub(super) fn parse_request(
    http_method: &http::Method,
    route: &str,
    query: &QueryParameters,
    body: Bytes,
) -> Result<(Method, Bytes), ApiError> {
    let (path, action) = match route.rsplit_once(':') {
        Some((path, action @ ("send" | "stream" | "cancel" | "subscribe"))) => (path, action),
        _ => (route, ""),
    };
    let segments: Vec<_> = path.splitn(4, '/').collect();
    let (method, ids) = match (http_method.as_str(), segments.as_slice(), action) {
        ("POST", ["message"], "send") => return Ok((Method::SendMessage, body)),
        ("POST", ["message"], "stream") => return Ok((Method::SendStreamingMessage, body)),
        ("GET", ["tasks"], "") => (Method::ListTasks, vec![]),
        ("GET", ["tasks", id], "") => (Method::GetTask, vec![("id", *id)]),
        ("POST", ["tasks", id], "cancel") => (Method::CancelTask, vec![("id", *id)]),
        // The A2A proto file specifies GET, and the specification's text specifies POST.
        ("GET" | "POST", ["tasks", id], "subscribe") => (Method::SubscribeToTask, vec![("id", *id)]),
        ("POST", ["tasks", task, WEBHOOKS_SEGMENT], "") => {
            (Method::CreateTaskPushNotificationConfig, vec![("taskId", *task)])
        }
        ("GET", ["tasks", task, WEBHOOKS_SEGMENT], "") => {
            (Method::ListTaskPushNotificationConfigs, vec![("taskId", *task)])
        }
        ("GET", ["tasks", task, WEBHOOKS_SEGMENT, id], "") => {
            (Method::GetTaskPushNotificationConfig, vec![("taskId", *task), ("id", *id)])
        }
        ("DELETE", ["tasks", task, WEBHOOKS_SEGMENT, id], "") => {
            (Method::DeleteTaskPushNotificationConfig, vec![("taskId", *task), ("id", *id)])
        }
        ("GET", ["extendedAgentCard"], "") => (Method::GetExtendedAgentCard, vec![]),
        (_, ["message"], "send" | "stream") | (_, ["tasks"] | ["tasks", _] | ["tasks", _, WEBHOOKS_SEGMENT, ..], _) => {
            return Err(a2a::Error::custom(
                405,
                "METHOD_NOT_ALLOWED",
                format!("this route does not take {http_method}"),
            )
            .into());
        }
        _ => return Err(ApiError::NotFound),
    };
    let mut params = if body.trim_ascii().is_empty() {
        convert_query_to_json(query)
    } else {
        requests::parse_params::<Metadata>(&body)?.into()
    };
    // Ids in the path override those in the body, including the snake_case `task_id`.
    params.as_object_mut().map(|fields| fields.remove("task_id"));
    for (name, id) in ids {
        params[name] = id.into();
    }
    Ok((method, params.to_string().into()))
}

const WEBHOOKS_SEGMENT: &str = "pushNotificationConfigs";

/// A query as JSON. ProtoJSON reads numbers from strings, but not booleans or the numbers of enums.
pub(super) fn convert_query_to_json(query: &QueryParameters) -> Value {
    let parse_typed_value = |name: &str, text: &str| match name {
        "includeArtifacts" | "include_artifacts" | "status" => text.to_ascii_lowercase().parse().ok(),
        _ => None,
    };
    let non_empty_parameters = query.iter().filter(|(_, text)| !text.is_empty());
    non_empty_parameters
        .map(|(name, text)| (name.clone(), parse_typed_value(name, text).unwrap_or_else(|| Value::from(text.as_str()))))
        .collect()
}
