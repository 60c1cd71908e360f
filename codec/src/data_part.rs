//! RunEvents as A2A parts.

use crate::event::{Event, RunEvent};
use crate::item::TurnStreamItem;
use crate::json::{self, BorrowedString, Json, JsonError, from_json};
use crate::protojson::decode_base64;
use crate::write_back::WriteBack;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use std::fmt;

/// How JSON is encoded in a part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum PartForm {
    /// Inline, in a `data` part.
    #[default]
    Data,
    /// In base64, in a `raw` part. .NET workers read nothing else.
    Raw,
}

impl PartForm {
    /// Appends a part whose JSON `write_json` appends.
    #[inline]
    pub(crate) fn write_part(self, media_type: &str, out: &mut Vec<u8>, write_json: impl FnOnce(&mut Vec<u8>)) {
        // The media type goes first, so that a reader knows the type of the data when it reaches it.
        out.extend_from_slice(br#"{"mediaType":""#);
        out.extend_from_slice(media_type.as_bytes());
        match self {
            Self::Data => {
                out.extend_from_slice(br#"","data":"#);
                write_json(out);
                out.push(b'}');
            }
            Self::Raw => {
                out.extend_from_slice(br#"","raw":""#);
                let start = out.len();
                write_json(out);
                let base64_text = BASE64_STANDARD.encode(&out[start..]);
                out.truncate(start);
                out.extend_from_slice(base64_text.as_bytes());
                out.extend_from_slice(br#""}"#);
            }
        }
    }
}

/// Writes RunEvents as parts of one form, straight into a buffer, and reads both forms.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunEventDataPartCodec(pub PartForm);

impl RunEventDataPartCodec {
    /// The media type of an event's part.
    pub const MEDIA_TYPE: &str = "application/x-agentweaver-run-event+json";

    /// Appends an event's part.
    pub fn encode(self, sequence: u64, event: &Event, out: &mut Vec<u8>) {
        self.write_event(sequence, out, |out| {
            json::append_json(out, event.kind());
            out.extend_from_slice(br#","payload":"#);
            json::append_json(out, event);
        });
    }

    /// Appends the part of an `agent.message.delta`, without owning its text. It is the most frequent event type.
    pub fn encode_delta(self, sequence: u64, delta: &str, out: &mut Vec<u8>) {
        self.write_event(sequence, out, |out| {
            out.extend_from_slice(br#""agent.message.delta","payload":{"delta":"#);
            json::append_json(out, delta);
            out.push(b'}');
        });
    }

    #[inline]
    fn write_event(self, sequence: u64, out: &mut Vec<u8>, write_type_and_payload: impl FnOnce(&mut Vec<u8>)) {
        self.0.write_part(Self::MEDIA_TYPE, out, |out| {
            out.extend_from_slice(br#"{"sequence":"#);
            out.extend_from_slice(itoa::Buffer::new().format(sequence).as_bytes());
            out.extend_from_slice(br#","type":"#);
            write_type_and_payload(out);
            out.push(b'}');
        });
    }

    /// Reads one part's JSON. A part that is not an event gives `None`; an event that is malformed is an error.
    pub fn decode(part: &[u8]) -> Result<Option<RunEvent>, JsonError> {
        Ok(match from_json::<PartItem>(part)?.0 {
            TurnStreamItem::Event(event) => Some(event),
            _ => None,
        })
    }
}

/// A part of a turn's stream, read by its media type.
pub(crate) struct PartItem(pub TurnStreamItem);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum PartField {
    #[serde(alias = "media_type")]
    MediaType,
    Data,
    Raw,
    Text,
    #[serde(other)]
    Unknown,
}

struct PartVisitor;

impl<'de> Visitor<'de> for PartVisitor {
    type Value = TurnStreamItem;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an A2A part")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<TurnStreamItem, A::Error> {
        let mut media_type = None::<BorrowedString<'de>>;
        let (mut item, mut unparsed_json) = (None, None::<Vec<u8>>);
        while let Some(field) = map.next_key()? {
            match field {
                PartField::MediaType => media_type = map.next_value()?,
                PartField::Data
                    if media_type.as_ref().is_some_and(|name| name.0 == RunEventDataPartCodec::MEDIA_TYPE) =>
                {
                    item = map.next_value::<Option<_>>()?.map(TurnStreamItem::Event).or(item);
                }
                PartField::Data => {
                    unparsed_json = map.next_value::<Option<Json>>()?.map(|json| json.get().into()).or(unparsed_json)
                }
                PartField::Raw => {
                    if let Some(raw) = map.next_value::<Option<BorrowedString<'de>>>()? {
                        unparsed_json = Some(decode_base64(&raw.0).map_err(Error::custom)?);
                    }
                }
                PartField::Text => item = map.next_value::<Option<_>>()?.map(TurnStreamItem::Text).or(item),
                PartField::Unknown => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        if let Some(item) = item {
            return Ok(item);
        }
        let json = unparsed_json.unwrap_or_default();
        match media_type.as_ref().map(|name| &*name.0) {
            Some(RunEventDataPartCodec::MEDIA_TYPE) => {
                from_json(&json).map(TurnStreamItem::Event).map_err(Error::custom)
            }
            Some(WriteBack::MEDIA_TYPE) => from_json(&json).map(TurnStreamItem::WriteBack).map_err(Error::custom),
            _ => Ok(TurnStreamItem::Unknown),
        }
    }
}

impl<'de> Deserialize<'de> for PartItem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(PartVisitor).map(Self)
    }
}
