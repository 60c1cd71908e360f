//! Tasks, and the frames of a task stream.

use super::message::{Message, Metadata, Part};
use crate::proto_message;
use crate::protojson::proto_enum;
use serde::{Deserialize, Serialize};

proto_enum! {
    pub enum TaskState {
        #[default]
        Unspecified = 0 "TASK_STATE_UNSPECIFIED",
        Submitted = 1 "TASK_STATE_SUBMITTED",
        Working = 2 "TASK_STATE_WORKING",
        Completed = 3 "TASK_STATE_COMPLETED",
        Failed = 4 "TASK_STATE_FAILED",
        Canceled = 5 "TASK_STATE_CANCELED",
        InputRequired = 6 "TASK_STATE_INPUT_REQUIRED",
        Rejected = 7 "TASK_STATE_REJECTED",
        AuthRequired = 8 "TASK_STATE_AUTH_REQUIRED",
    }
}

impl TaskState {
    /// Whether the task can no longer change.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled | Self::Rejected)
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct TaskStatus {
        pub state: TaskState,
        pub message: Option<Message>,
        #[cfg_attr(feature = "schema", schemars(with = "Option<crate::schema::TimestampSchema>"))]
        pub timestamp: Option<jiff::Timestamp>,
    }
}

impl From<TaskState> for TaskStatus {
    fn from(state: TaskState) -> Self {
        Self { state, ..Self::default() }
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct Task {
        pub id: String,
        #[serde(alias = "context_id")]
        pub context_id: String,
        pub status: TaskStatus,
        pub artifacts: Vec<Artifact>,
        pub history: Vec<Message>,
        pub metadata: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct Artifact {
        #[serde(alias = "artifact_id")]
        pub artifact_id: String,
        pub name: String,
        pub description: String,
        pub parts: Vec<Part>,
        pub metadata: Option<Metadata>,
        pub extensions: Vec<String>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct TaskStatusUpdateEvent {
        #[serde(alias = "task_id")]
        pub task_id: String,
        #[serde(alias = "context_id")]
        pub context_id: String,
        pub status: TaskStatus,
        pub metadata: Option<Metadata>,
    }
}

proto_message! {
    #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
    pub struct TaskArtifactUpdateEvent {
        #[serde(alias = "task_id")]
        pub task_id: String,
        #[serde(alias = "context_id")]
        pub context_id: String,
        pub artifact: Artifact,
        pub append: bool,
        #[serde(alias = "last_chunk")]
        pub last_chunk: bool,
        pub metadata: Option<Metadata>,
    }
}

/// One frame of a stream. A `SendMessageResponse` is its first two cases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(!try_from))]
#[serde(rename_all = "camelCase", try_from = "StreamFields")]
pub enum StreamResponse {
    Task(Task),
    Message(Message),
    StatusUpdate(TaskStatusUpdateEvent),
    ArtifactUpdate(TaskArtifactUpdateEvent),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StreamFields {
    task: Option<Task>,
    message: Option<Message>,
    #[serde(alias = "status_update")]
    status_update: Option<TaskStatusUpdateEvent>,
    #[serde(alias = "artifact_update")]
    artifact_update: Option<TaskArtifactUpdateEvent>,
}

impl TryFrom<StreamFields> for StreamResponse {
    type Error = &'static str;

    fn try_from(fields: StreamFields) -> Result<Self, Self::Error> {
        match (fields.task, fields.message, fields.status_update, fields.artifact_update) {
            (Some(task), None, None, None) => Ok(Self::Task(task)),
            (None, Some(message), None, None) => Ok(Self::Message(message)),
            (None, None, Some(update), None) => Ok(Self::StatusUpdate(update)),
            (None, None, None, Some(update)) => Ok(Self::ArtifactUpdate(update)),
            _ => Err("a frame has exactly one of task, message, statusUpdate and artifactUpdate"),
        }
    }
}
