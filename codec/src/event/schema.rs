//! The JSON Schema of an event: one case for each known `type`, and one for all others.

use super::{RunEvent, generate_payload_schemas};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::json;
use std::borrow::Cow;

impl JsonSchema for RunEvent {
    fn schema_name() -> Cow<'static, str> {
        "RunEvent".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let payload_schemas = generate_payload_schemas(generator);
        let kinds: Vec<_> = payload_schemas.iter().map(|(kind, _)| kind).collect();
        let unknown_type_schema = json!({
            "description": "A type that this version does not know. Forward it unchanged.",
            "properties": {"type": {"not": {"enum": kinds}}},
        });
        let cases = payload_schemas
            .iter()
            .map(|(kind, payload)| json!({"properties": {"type": {"const": kind}, "payload": payload}}));
        json_schema!({
            "description": "An event, with its sequence number in the turn.",
            "type": "object",
            "required": ["sequence", "type", "payload"],
            "properties": {
                "sequence": {"description": "From 1, with no gaps.", "type": "integer", "minimum": 1},
                "type": {"type": "string"},
                "payload": true,
            },
            "oneOf": cases.chain([unknown_type_schema]).collect::<Vec<_>>(),
        })
    }
}
