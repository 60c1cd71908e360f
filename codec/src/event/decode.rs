//! Reads an event in one pass, straight into its typed payload.

use super::{Event, RunEvent};
use crate::json::{BorrowedString, Json};
use crate::protojson::Integer;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use std::fmt;

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum RunEventField {
    Sequence,
    Type,
    Payload,
    #[serde(other)]
    Unknown,
}

struct PayloadSeed<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for PayloadSeed<'_> {
    type Value = Event;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Event, D::Error> {
        Event::from_payload(self.0, deserializer)
    }
}

struct RunEventVisitor;

impl<'de> Visitor<'de> for RunEventVisitor {
    type Value = RunEvent;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a run event")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<RunEvent, A::Error> {
        let (mut sequence, mut kind, mut event) = (None, None::<BorrowedString<'de>>, None);
        // Buffers a `payload` that precedes its `type`.
        let mut early_payload = None::<Json>;
        while let Some(field) = map.next_key()? {
            match (field, &kind) {
                (RunEventField::Sequence, _) => sequence = Some(map.next_value::<Integer<u64>>()?.0),
                (RunEventField::Type, None) => kind = Some(map.next_value()?),
                (RunEventField::Type, Some(_)) => return Err(Error::duplicate_field("type")),
                (RunEventField::Payload, Some(kind)) => event = Some(map.next_value_seed(PayloadSeed(&kind.0))?),
                (RunEventField::Payload, None) => early_payload = Some(map.next_value()?),
                (RunEventField::Unknown, _) => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        let sequence = sequence.ok_or_else(|| Error::missing_field("sequence"))?;
        let event = match event {
            Some(event) => event,
            None => {
                let kind = kind.ok_or_else(|| Error::missing_field("type"))?;
                let mut payload = serde_json::Deserializer::from_str(early_payload.as_ref().map_or("{}", Json::get));
                Event::from_payload(&kind.0, &mut payload).map_err(Error::custom)?
            }
        };
        Ok(RunEvent { sequence, event })
    }
}

impl<'de> Deserialize<'de> for RunEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RunEventVisitor)
    }
}
