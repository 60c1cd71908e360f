//! Converts a run to A2A types. Callers receive only the fields that this module copies.

use codec::a2a::{
    Artifact, Content, Message, Metadata, Part, Role, StreamResponse, Task, TaskArtifactUpdateEvent, TaskStatus,
    TaskStatusUpdateEvent,
};
use serde_json::{Value, json};
use worker_proxy::engine::sql::{InputRequest, InputRequestKind, RunOutput, RunStatus, StoreError};

use crate::run::AccessLevel;
use crate::store::{RunRecord, Store};

const ANSWER_ARTIFACT_ID: &str = "answer";

/// Selects the optional fields of a `Task` in a response.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct TaskDetail {
    pub includes_artifacts: bool,
    /// The maximum number of history messages.
    pub max_history_length: usize,
    /// Whether to include `requestedBy` and `waitingFor` in the metadata. Requires the scope `runs:approve`.
    pub includes_approval_details: bool,
}

impl TaskDetail {
    /// Removes history and artifacts unless the caller owns the run.
    pub(super) fn restrict_to(self, access_level: AccessLevel) -> Self {
        match access_level {
            AccessLevel::Owner => self,
            AccessLevel::Approver => Self { includes_artifacts: false, max_history_length: 0, ..self },
        }
    }
}

pub(super) async fn read_task(store: &Store, run: &RunRecord, detail: TaskDetail) -> Result<Task, StoreError> {
    let mut metadata = Metadata::from_iter([
        ("agent".into(), run.agent.name.as_str().into()),
        ("releaseHash".into(), run.release_hash.as_str().into()),
    ]);
    if detail.includes_approval_details && !run.status.waiting_for.is_empty() {
        metadata.insert("requestedBy".into(), json!(run.origin.identity));
        metadata.insert("waitingFor".into(), json!(run.status.waiting_for));
    }
    let mut task = Task {
        id: run.id.to_string(),
        context_id: run.context_id.clone(),
        status: build_status(run, &run.status),
        metadata: Some(metadata),
        ..Task::default()
    };
    if detail.includes_artifacts && run.progress.task_bytes > 0 {
        task.artifacts = build_artifacts(store.read_output(run.id, run.last_seq).await?);
    }
    if detail.max_history_length > 0 {
        task.history = store.list_messages(run.id, run.last_seq).await?;
        task.history.drain(..task.history.len().saturating_sub(detail.max_history_length));
    }
    Ok(task)
}

pub(super) fn build_artifacts(answer: RunOutput) -> Vec<Artifact> {
    let text = (!answer.text.is_empty()).then(|| build_answer_artifact(answer.text));
    text.into_iter().chain(answer.artifacts).collect()
}

pub(super) fn build_answer_artifact(text: String) -> Artifact {
    Artifact { artifact_id: ANSWER_ARTIFACT_ID.into(), parts: vec![Part::text(text)], ..Artifact::default() }
}

pub(super) fn build_artifact_update(
    run: &RunRecord,
    artifact: Artifact,
    append: bool,
    last_chunk: bool,
) -> StreamResponse {
    let (task_id, context_id) = (run.id.to_string(), run.context_id.clone());
    StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
        task_id,
        context_id,
        artifact,
        append,
        last_chunk,
        metadata: None,
    })
}

pub(super) fn build_status_update(run: &RunRecord, status: &RunStatus) -> StreamResponse {
    let (task_id, context_id) = (run.id.to_string(), run.context_id.clone());
    StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
        task_id,
        context_id,
        status: build_status(run, status),
        metadata: None,
    })
}

fn build_status(run: &RunRecord, status: &RunStatus) -> TaskStatus {
    let build_data_part = |value| Part::new(Content::Data(value), "application/json");
    // `failure.message` can name providers and hosts, so it is omitted.
    let failure = status.failure.iter().map(|failure| {
        (
            format!("The run failed: {}.", failure.code),
            json!({"errorCode": failure.code, "retryable": failure.retryable}),
        )
    });
    let descriptions = status.waiting_for.iter().map(describe_request).chain(failure);
    let parts: Vec<_> = descriptions.flat_map(|(text, value)| [Part::text(text), build_data_part(value)]).collect();
    let message = (!parts.is_empty()).then(|| Message {
        message_id: format!("{}-{}", run.id, status.seq),
        context_id: run.context_id.clone(),
        task_id: run.id.to_string(),
        role: Role::Agent,
        parts,
        ..Message::default()
    });
    TaskStatus { state: status.state.to_task_state(), message, timestamp: Some(status.at) }
}

/// Returns the text part and the data part that describe `request`.
fn describe_request(request: &InputRequest) -> (String, Value) {
    match &request.kind {
        InputRequestKind::Approval { tool, detail: _ } => (
            format!(
                "The agent needs approval to call {tool}. Reply \"approve\" or \"deny\", with the scope runs:approve."
            ),
            json!({"requestId": request.id, "kind": "approval", "tool": tool}),
        ),
        InputRequestKind::Question { question } => {
            (question.clone(), json!({"requestId": request.id, "kind": "question"}))
        }
    }
}
