//! A server on the official Rust SDK, with its default handler and in-memory store.

use std::sync::Arc;

use a2a::{
    A2AError, Artifact, Part, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus,
    TaskStatusUpdateEvent,
};
use a2a_server::{AgentExecutor, DefaultRequestHandler, ExecutorContext, InMemoryTaskStore, rest::rest_router};
use futures::stream::{self, BoxStream, StreamExt};
use serde_json::json;

use crate::workload::{self, DELTA_TYPE, EVENT_MEDIA_TYPE, Workload};

type ResponseStream = BoxStream<'static, Result<StreamResponse, A2AError>>;

struct WorkloadExecutor {
    append: bool,
}

pub fn build_router(append: bool) -> axum::Router {
    rest_router(Arc::new(DefaultRequestHandler::new(WorkloadExecutor { append }, InMemoryTaskStore::new())))
}

fn build_status(state: TaskState) -> TaskStatus {
    TaskStatus { state, message: None, timestamp: None }
}

fn build_status_update(context: &ExecutorContext, state: TaskState) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
        task_id,
        context_id,
        status: build_status(state),
        metadata: None,
    })
}

fn build_delta_update(context: &ExecutorContext, sequence: u64, append: bool) -> StreamResponse {
    let (task_id, context_id) = context.task_info();
    let data =
        json!({"sequence": sequence, "type": DELTA_TYPE, "payload": {"delta": workload::format_delta(sequence)}});
    let artifact = Artifact {
        artifact_id: "events".into(),
        name: None,
        description: None,
        parts: vec![Part::data(data).with_media_type(EVENT_MEDIA_TYPE)],
        metadata: None,
        extensions: None,
    };
    let append = (append && sequence > 1).then_some(true);
    let update = TaskArtifactUpdateEvent { task_id, context_id, artifact, append, last_chunk: None, metadata: None };
    StreamResponse::ArtifactUpdate(update)
}

impl AgentExecutor for WorkloadExecutor {
    fn execute(&self, context: ExecutorContext) -> ResponseStream {
        let Some(workload) = context.message.as_ref().and_then(|message| Workload::from_prompt(message.text()?)) else {
            return stream::iter([Err(A2AError::internal("the prompt is DELTAS GAP_MS"))]).boxed();
        };
        let (id, context_id) = context.task_info();
        let status = build_status(TaskState::Working);
        let first_response =
            StreamResponse::Task(Task { id, context_id, status, artifacts: None, history: None, metadata: None });
        let (last_response, append) = (build_status_update(&context, TaskState::Completed), self.append);
        let events = workload
            .stream_delta_numbers()
            .map(move |number| build_delta_update(&context, number, append))
            .then(move |event| async move {
                // The SDK buffers 32 events, and fails the stream if a burst overruns them.
                if workload.gap_ms == 0 && workload.deltas > 16 {
                    tokio::task::yield_now().await;
                }
                event
            });
        stream::iter([first_response]).chain(events).chain(stream::iter([last_response])).map(Ok).boxed()
    }

    fn cancel(&self, context: ExecutorContext) -> ResponseStream {
        stream::iter([Ok(build_status_update(&context, TaskState::Canceled))]).boxed()
    }
}
