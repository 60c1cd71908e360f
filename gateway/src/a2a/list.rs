//! `ListTasks`, on one agent or across a tenant's.

use codec::{a2a::TaskState, protojson::Integer};
use serde_json::json;
use worker_proxy::engine::sql::{RunState, StoreError};

use super::{
    requests::{ListTasksRequest, PageToken, parse_history_length},
    response::MethodOutput,
    view::{self, TaskDetail},
};
use crate::message;
use crate::store::PageCursor;
use crate::{
    error::ApiError,
    identity::Caller,
    name::Name,
    policy::APPROVE_SCOPE,
    run::{ListQuery, RunControl},
};

const DEFAULT_PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 100;
/// A page ends with the first task that makes it exceed this size.
const MAX_PAGE_BYTES: usize = 4 << 20;

pub(super) async fn list_tasks(
    run_control: &RunControl,
    caller: &Caller,
    agent: Option<&Name>,
    request: ListTasksRequest,
) -> Result<MethodOutput, ApiError> {
    let page_size = match request.page_size {
        None | Some(Integer(0)) => DEFAULT_PAGE_SIZE,
        Some(Integer(size)) => {
            u32::try_from(size).map_err(|_| ApiError::invalid("pageSize is negative"))?.min(MAX_PAGE_SIZE)
        }
    };
    message::validate_id("contextId", &request.context_id)?;
    let detail = TaskDetail {
        includes_artifacts: request.include_artifacts,
        max_history_length: parse_history_length(request.history_length, 0)?,
        includes_approval_details: caller.scope.contains(APPROVE_SCOPE),
    };
    let query = ListQuery {
        agent,
        context_id: Some(request.context_id.as_str()).filter(|id| !id.is_empty()),
        state: RunState::from_task_state(request.status),
        updated_since: request.status_timestamp_after.map(|time| time.as_millisecond()),
    };
    let token = PageToken::decode(&request.page_token)?;
    // The extra row shows whether there is a next page.
    let runs = run_control.list_runs(caller, &query, token.map(|token| token.before), page_size + 1);
    let (runs, total_run_count) = match token {
        // `request.status` is an A2A state that no run can have.
        _ if query.state.is_none() && request.status != TaskState::Unspecified => (Vec::new(), 0),
        Some(token) => (runs.await?, token.total_run_count),
        None => tokio::try_join!(runs, run_control.count_runs(caller, &query))?,
    };
    // Each task is written as soon as it is read, so that only one is held at a time.
    let (mut page, mut next_page_token) = (Vec::from(r#"{"tasks":["#), String::new());
    for (count, run) in (1..).zip(&runs) {
        if count > 1 {
            page.push(b',');
        }
        let access_level = caller.get_access_level(run).ok_or(ApiError::TaskNotFound)?;
        let task = view::read_task(&run_control.store, run, detail.restrict_to(access_level)).await?;
        serde_json::to_writer(&mut page, &task).map_err(StoreError::from)?;
        if count < runs.len() && (count == page_size as usize || page.len() >= MAX_PAGE_BYTES) {
            next_page_token = PageToken { before: PageCursor::from_run(run), total_run_count }.encode();
            break;
        }
    }
    page.extend(
        format!(
            r#"],"nextPageToken":{},"pageSize":{page_size},"totalSize":{total_run_count}}}"#,
            json!(next_page_token)
        )
        .bytes(),
    );
    Ok(MethodOutput::Json(page))
}
