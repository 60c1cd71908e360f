//! The JSON Schemas that cannot be derived, because their types have custom serialization.

use crate::json::Json;
use crate::protojson::Integer;
use crate::secret::Secret;
use schemars::json_schema;
use serde_json::Value;

/// The schema of a `Timestamp`, for `#[schemars(with)]`.
pub(crate) struct TimestampSchema;

macro_rules! inline_schema {
    ($type:ty, $schema:expr) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                $schema(generator)
            }
        }
    };
}

pub(crate) use inline_schema;

inline_schema!(TimestampSchema, |_| json_schema!({"type": "string", "format": "date-time"}));
inline_schema!(Secret, |_| json_schema!({"type": "string", "format": "password"}));
inline_schema!(Json, Value::json_schema);
inline_schema!(Integer<i32>, i32::json_schema);
