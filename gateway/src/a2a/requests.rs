//! The A2A method names, and the parameter types that `codec` does not have.

use std::collections::BTreeMap;

use codec::{a2a::TaskState, proto_message, protojson::Integer};
use serde::Deserialize;

use crate::error::ApiError;
use crate::store::PageCursor;

pub(super) type QueryParameters = BTreeMap<String, String>;

/// The variants are named as in JSON-RPC.
#[derive(Debug, Clone, Copy, Deserialize)]
pub(super) enum Method {
    SendMessage,
    SendStreamingMessage,
    GetTask,
    ListTasks,
    CancelTask,
    SubscribeToTask,
    CreateTaskPushNotificationConfig,
    GetTaskPushNotificationConfig,
    ListTaskPushNotificationConfigs,
    DeleteTaskPushNotificationConfig,
    GetExtendedAgentCard,
}

proto_message! {
    /// The parameters of `GetTask`, `CancelTask` and `SubscribeToTask`.
    pub struct TaskRequest {
        pub id: String,
        #[serde(alias = "history_length")]
        pub history_length: Option<Integer<i32>>,
    }
}

proto_message! {
    pub struct ListTasksRequest {
        #[serde(alias = "context_id")]
        pub context_id: String,
        pub status: TaskState,
        #[serde(alias = "page_size")]
        pub page_size: Option<Integer<i32>>,
        #[serde(alias = "page_token")]
        pub page_token: String,
        #[serde(alias = "history_length")]
        pub history_length: Option<Integer<i32>>,
        #[serde(alias = "status_timestamp_after")]
        pub status_timestamp_after: Option<jiff::Timestamp>,
        #[serde(alias = "include_artifacts")]
        pub include_artifacts: bool,
    }
}

proto_message! {
    /// For getting, listing and deleting push notification configurations.
    pub struct WebhookRequest {
        #[serde(alias = "task_id")]
        pub task_id: String,
        pub id: String,
        #[serde(alias = "page_size")]
        pub page_size: Integer<u32>,
        #[serde(alias = "page_token")]
        pub page_token: String,
    }
}

pub(super) fn parse_params<'a, T: Deserialize<'a>>(params: &'a [u8]) -> Result<T, ApiError> {
    codec::from_json(params).map_err(ApiError::invalid)
}

pub(super) fn require_field<'a>(field: &str, value: &'a str) -> Result<&'a str, ApiError> {
    if value.is_empty() { Err(ApiError::invalid(format!("{field} is required"))) } else { Ok(value) }
}

pub(super) fn parse_history_length(requested_length: Option<Integer<i32>>, default: usize) -> Result<usize, ApiError> {
    requested_length.map_or(Ok(default), |Integer(length)| {
        length.try_into().map_err(|_| ApiError::invalid("historyLength is negative"))
    })
}

/// The position of the next page. It carries the first page's `total_run_count`, so that the runs are counted once.
#[derive(Clone, Copy)]
pub(super) struct PageToken {
    pub before: PageCursor,
    pub total_run_count: i64,
}

impl PageToken {
    pub(super) fn encode(self) -> String {
        format!("{}.{}.{}", self.before.updated_at, self.before.id, self.total_run_count)
    }

    /// `None` for the first page.
    pub(super) fn decode(text: &str) -> Result<Option<Self>, ApiError> {
        let parse_token = || {
            let [time, id, total_run_count] = text.split('.').collect::<Vec<_>>()[..] else { return None };
            let before = PageCursor { updated_at: time.parse().ok()?, id: id.parse().ok()? };
            Some(Self { before, total_run_count: total_run_count.parse().ok()? })
        };
        match parse_token() {
            None if !text.is_empty() => Err(ApiError::invalid("pageToken is not one that a list returned")),
            token => Ok(token),
        }
    }
}
