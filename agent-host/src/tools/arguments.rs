//! Generates the JSON Schema of a tool's arguments, and parses the arguments as models write them.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::tool::{ToolExecutionError, ToolSpec};

/// Generates the schema of `T`, a struct of scalar fields whose doc comments are the descriptions.
///
/// It keeps only `type`, `description` and `required`. Some providers reject `format`, `default` or a list of types,
/// and every request repeats the schema.
pub(super) fn generate_schema<T: JsonSchema>() -> Value {
    let schema = schemars::schema_for!(T).to_value();
    let mut properties = Map::new();
    for (name, field) in iterate_properties(&schema) {
        // The type of an `Option` is `[TYPE, "null"]`.
        let mut property = json!({ "type": field["type"].get(0).unwrap_or(&field["type"]) });
        if let Some(description) = field.get("description") {
            property["description"] = description.clone();
        }
        properties.insert(name.clone(), property);
    }
    json!({ "type": "object", "properties": properties, "required": schema.get("required").unwrap_or(&json!([])) })
}

fn iterate_properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// Parses the `arguments` of the tool `spec`. `null` means absent, and numbers and booleans may be quoted.
pub(super) fn parse_arguments<T: DeserializeOwned>(
    spec: &ToolSpec,
    mut arguments: Value,
) -> Result<T, ToolExecutionError> {
    if let Some(arguments) = arguments.as_object_mut() {
        arguments.retain(|_, value| !value.is_null());
        for (name, _) in iterate_properties(&spec.parameters).filter(|(_, property)| property["type"] != "string") {
            if let Some(value) = arguments.get_mut(name)
                && let Some(unquoted_value) = value.as_str().and_then(|text| text.to_ascii_lowercase().parse().ok())
            {
                *value = unquoted_value;
                convert_whole_floats(value);
            }
        }
    }
    serde_json::from_value(arguments)
        .map_err(|error| format!("Invalid arguments: {error}. Call {}.", format_signature(spec)).into())
}

/// Formats `spec` as `name(required: type, optional?: type)`.
fn format_signature(spec: &ToolSpec) -> String {
    let is_required =
        |name: &str| spec.parameters["required"].as_array().is_some_and(|names| names.contains(&name.into()));
    let parameters = iterate_properties(&spec.parameters).map(|(name, property)| {
        let suffix = if is_required(name) { "" } else { "?" };
        format!("{name}{suffix}: {}", property["type"].as_str().unwrap_or_default())
    });
    format!("{}({})", spec.name, parameters.collect::<Vec<_>>().join(", "))
}

/// Rewrites each number such as `2.0` in `value` as `2`. JSON Schema counts both as integers, but typed parsers do not.
pub(super) fn convert_whole_floats(value: &mut Value) {
    const MAX_EXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Number(number) if number.is_f64() => {
            if let Some(float) =
                number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= MAX_EXACT_INTEGER)
            {
                *number = (float as i64).into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(convert_whole_floats),
        Value::Object(fields) => fields.values_mut().for_each(convert_whole_floats),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_floats_become_integers_at_any_depth() {
        let mut value = json!({"a": 2.0, "b": [{"c": -1e3}, 2.5, "2.0", 1e300], "d": u64::MAX});
        convert_whole_floats(&mut value);
        assert_eq!(value, json!({"a": 2, "b": [{"c": -1000}, 2.5, "2.0", 1e300], "d": u64::MAX}));
    }
}
