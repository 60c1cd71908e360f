//! A turn's stream: SSE frames that carry items.
//!
//! The items are, in order: the task, each event, the answer and the write-back if there are any, and the terminal
//! status. A frame's SSE `id` is the number of items up to and including its last, so the cursor after the event
//! with sequence `n` is `n + 1`.

use crate::a2a::TaskState;
use crate::data_part::{PartForm, PartItem};
use crate::failure::Failure;
use crate::ids::TaskId;
use crate::json::{self, JsonError};
use crate::write_back::WriteBack;
use serde::Deserialize;

pub use crate::item::TurnStreamItem;

/// An SSE comment, sent to show that an idle connection is alive.
pub const KEEP_ALIVE_COMMENT: &[u8] = b": keep-alive\n\n";

/// Returns the stream cursor after the event with `sequence`. The `task` frame is item 1.
pub fn get_cursor_after_event(sequence: u64) -> u64 {
    sequence + 1
}

/// Writes the frames of one turn.
#[derive(Debug)]
pub struct FrameWriter {
    /// `"<task id>","contextId":"<context id>",`: every kind of frame has these after its first key.
    id_fields_json: Vec<u8>,
}

impl FrameWriter {
    /// A writer for this task.
    pub fn new(task: TaskId, context_id: &str) -> Self {
        let mut id_fields_json = format!(r#""{task}","contextId":"#).into_bytes();
        json::append_json(&mut id_fields_json, context_id);
        id_fields_json.push(b',');
        Self { id_fields_json }
    }

    fn begin_frame(&self, cursor: u64, json_prefix: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(b"id: ");
        out.extend_from_slice(itoa::Buffer::new().format(cursor).as_bytes());
        out.extend_from_slice(b"\ndata: ");
        out.extend_from_slice(json_prefix);
        out.extend_from_slice(&self.id_fields_json);
    }

    fn append_artifact(&self, cursor: u64, fields: &[u8], out: &mut Vec<u8>, write_parts: impl FnOnce(&mut Vec<u8>)) {
        self.begin_frame(cursor, br#"{"artifactUpdate":{"taskId":"#, out);
        out.extend_from_slice(fields);
        write_parts(out);
        out.extend_from_slice(b"]}}}\n\n");
    }

    /// Appends the opening frame.
    pub fn append_task(&self, out: &mut Vec<u8>) {
        self.begin_frame(1, br#"{"task":{"id":"#, out);
        out.extend_from_slice(b"\"status\":{\"state\":\"TASK_STATE_WORKING\"}}}\n\n");
    }

    /// Appends a frame of the events `first_sequence..=last_sequence`. `parts` is their comma-separated JSON.
    pub fn append_events(&self, first_sequence: u64, last_sequence: u64, parts: &[u8], out: &mut Vec<u8>) {
        let fields: &[u8] = match first_sequence {
            1 => br#""artifact":{"artifactId":"events","parts":["#,
            _ => br#""append":true,"artifact":{"artifactId":"events","parts":["#,
        };
        self.append_artifact(get_cursor_after_event(last_sequence), fields, out, |out| out.extend_from_slice(parts));
    }

    /// Appends the answer's frame.
    pub fn append_answer(&self, cursor: u64, answer: &str, out: &mut Vec<u8>) {
        self.append_artifact(cursor, br#""lastChunk":true,"artifact":{"artifactId":"answer","parts":["#, out, |out| {
            out.extend_from_slice(br#"{"text":"#);
            json::append_json(out, answer);
            out.push(b'}');
        });
    }

    /// Appends the write-back's frame.
    pub fn append_write_back(&self, cursor: u64, form: PartForm, write_back: &WriteBack, out: &mut Vec<u8>) {
        self.append_artifact(
            cursor,
            br#""lastChunk":true,"artifact":{"artifactId":"write-back","parts":["#,
            out,
            |out| {
                form.write_part(WriteBack::MEDIA_TYPE, out, |out| json::append_json(out, write_back));
            },
        );
    }

    /// Appends the terminal frame. A failure's message is repeated in it, for clients that read no events.
    pub fn append_status(&self, cursor: u64, state: TaskState, failure: Option<&Failure>, out: &mut Vec<u8>) {
        self.begin_frame(cursor, br#"{"statusUpdate":{"taskId":"#, out);
        out.extend_from_slice(br#""status":{"state":"#);
        json::append_json(out, &state);
        if let Some(failure) = failure {
            out.extend_from_slice(br#","message":{"taskId":"#);
            out.extend_from_slice(&self.id_fields_json);
            out.extend_from_slice(br#""messageId":"failure","role":"ROLE_AGENT","parts":[{"text":"#);
            json::append_json(out, &failure.message);
            out.extend_from_slice(b"}]}");
        }
        out.extend_from_slice(b"}}}\n\n");
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frame {
    task: Option<serde::de::IgnoredAny>,
    #[serde(alias = "artifact_update")]
    artifact_update: Option<ArtifactUpdate>,
    #[serde(alias = "status_update")]
    status_update: Option<StatusUpdate>,
}

#[derive(Deserialize)]
struct ArtifactUpdate {
    artifact: Artifact,
}

#[derive(Deserialize)]
struct Artifact {
    #[serde(deserialize_with = "deserialize_parts")]
    parts: Vec<TurnStreamItem>,
}

#[derive(Deserialize)]
struct StatusUpdate {
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    state: TaskState,
}

/// The maximum number of parts in a frame. A decoded part can be far larger than its JSON, so the frame's size limit
/// does not bound memory.
pub const MAX_FRAME_PARTS: usize = 16_384;

fn deserialize_parts<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<TurnStreamItem>, D::Error> {
    struct PartsVisitor;

    impl<'de> serde::de::Visitor<'de> for PartsVisitor {
        type Value = Vec<TurnStreamItem>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "at most {MAX_FRAME_PARTS} parts")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut parts: A) -> Result<Vec<TurnStreamItem>, A::Error> {
            let mut items = Vec::new();
            while let Some(PartItem(item)) = parts.next_element()? {
                if items.len() == MAX_FRAME_PARTS {
                    return Err(serde::de::Error::invalid_length(MAX_FRAME_PARTS + 1, &self));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    deserializer.deserialize_seq(PartsVisitor)
}

/// Reads the items in one frame's data.
pub fn decode_items(data: &str) -> Result<Vec<TurnStreamItem>, JsonError> {
    let frame: Frame = serde_json::from_str(data).map_err(|error| JsonError(error.to_string()))?;
    match (frame.task, frame.artifact_update, frame.status_update) {
        (Some(_), None, None) => Ok(vec![TurnStreamItem::Task]),
        (None, Some(update), None) => Ok(update.artifact.parts),
        (None, None, Some(update)) => Ok(vec![TurnStreamItem::Status(update.status.state)]),
        _ => Err(JsonError("a frame has exactly one of task, artifactUpdate and statusUpdate".into())),
    }
}
