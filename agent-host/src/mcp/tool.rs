//! Adapts a tool of the broker to the host's [`Tool`] trait.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use codec::Operation;
use rmcp::model::{
    CallToolRequestParams, CallToolResult, ContentBlock, MetaObject, RequestMetaObject, ResourceContents,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use telemetry::TraceParent;

use super::connection::McpConnection;
use crate::approval::ApprovalTarget;
use crate::model::sanitize_tool_name;
use crate::tools::{CallContext, Tool, ToolExecutionError, ToolSpec};

/// In a tool's `_meta`: whether its calls need approval.
const GATED_META_KEY: &str = "turnbridge/gated";
/// In a tool's `_meta`: the operation that a turn's permissions must allow.
const OPERATION_META_KEY: &str = "turnbridge/operation";
/// In a call's `_meta`: the id in the turn's `tool.call` event.
const CALL_ID_META_KEY: &str = "turnbridge/callId";

pub(super) struct McpTool {
    connection: Arc<McpConnection>,
    /// The tool's name at the broker. `spec.name` is the sanitized name for the model.
    name: String,
    spec: ToolSpec,
    operation: Option<Operation>,
    is_read_only: bool,
    requires_approval: bool,
}

impl McpTool {
    /// `used_names` holds the sanitized names of the other tools, and receives this one.
    pub fn new(tool: rmcp::model::Tool, connection: Arc<McpConnection>, used_names: &mut HashSet<String>) -> Self {
        let mut name = sanitize_tool_name(&tool.name);
        while !used_names.insert(name.clone()) {
            name = sanitize_tool_name(&format!("t{}_{name}", used_names.len()));
        }
        let meta = tool.meta.unwrap_or_default().0;
        let is_read_only = tool.annotations.and_then(|hints| hints.read_only_hint) == Some(true);
        let operation = meta.get(OPERATION_META_KEY).map(Operation::deserialize);
        // A tool needs approval unless valid metadata exempts it.
        let requires_approval = meta.get(GATED_META_KEY).map_or(!is_read_only, |gated_value| gated_value != false)
            || matches!(operation, Some(Err(_)));
        let parameters = flatten_schema(Arc::unwrap_or_clone(tool.input_schema));
        let description = tool.description.map(String::from).or(tool.title).unwrap_or_default();
        let spec = ToolSpec { name, description, parameters: Value::from(parameters).into() };
        Self {
            connection,
            name: tool.name.into(),
            spec,
            operation: operation.and_then(Result::ok),
            is_read_only,
            requires_approval,
        }
    }
}

#[async_trait]
impl Tool for McpTool {
    fn get_spec(&self) -> &ToolSpec {
        &self.spec
    }

    fn get_operation(&self) -> Option<Operation> {
        self.operation
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    fn get_approval_target(&self, arguments: &Value, _: &CallContext) -> Option<ApprovalTarget> {
        self.requires_approval.then(|| ApprovalTarget::Arguments(arguments.clone()))
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> Result<String, ToolExecutionError> {
        let mut params = CallToolRequestParams::new(self.name.clone());
        params.arguments = if let Value::Object(arguments) = arguments { Some(arguments) } else { None };
        let mut meta = MetaObject(Map::from_iter([(CALL_ID_META_KEY.into(), json!(context.id))]));
        if let Some(trace_parent) = TraceParent::current().to_header_value() {
            meta.set_traceparent(trace_parent);
        }
        params.meta = Some(RequestMetaObject(meta));
        let result = self.connection.call_tool(params, &context.events).await;
        let redact_token = |text| context.redact_credential(text, &self.connection.token.borrow());
        let result = result.map_err(redact_token)?;
        let is_error = result.is_error == Some(true);
        let text = redact_token(format_result(result));
        if is_error { Err(text.into()) } else { Ok(text) }
    }
}

/// `result` as text for the model. Other content is replaced by a note that names its type.
fn format_result(result: CallToolResult) -> String {
    let has_text = result.content.iter().any(|block| matches!(block, ContentBlock::Text(_)));
    let blocks = result.content.into_iter().map(|block| match block {
        ContentBlock::Text(block) => block.text,
        ContentBlock::Image(image) => format!("[An image ({}) is not shown.]", image.mime_type),
        ContentBlock::ResourceLink(link) => format!("[A link to {}: {}]", link.name, link.uri),
        ContentBlock::Resource(embedded) => match embedded.resource {
            ResourceContents::TextResourceContents { uri, text, .. } => format!("[{uri}]\n{text}"),
            _ => "[A binary resource is not shown.]".into(),
        },
        _ => "[Content that is not text is not shown.]".into(),
    });
    let structured_json = result.structured_content.filter(|_| !has_text).map(|value| value.to_string());
    blocks.chain(structured_json).collect::<Vec<_>>().join("\n")
}

/// Merges top-level `anyOf`, `oneOf` and `allOf` into `properties`, as providers require. The broker still validates.
fn flatten_schema(mut schema: Map<String, Value>) -> Map<String, Value> {
    let mut properties = Map::new();
    let combinators = ["anyOf", "oneOf", "allOf"].map(|combinator| schema.remove(combinator));
    let branches = combinators.iter().flatten().filter_map(Value::as_array).flatten();
    for branch_properties in branches.map(|branch| &branch["properties"]).chain(schema.get("properties")) {
        properties.extend(branch_properties.as_object().cloned().unwrap_or_default());
    }
    schema.insert("type".into(), json!("object"));
    schema.insert("properties".into(), properties.into());
    schema
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn combinators_at_the_top_of_a_schema_become_its_properties() {
        let schema = json!({"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}}, {"required": ["a"]}]});
        let flattened_schema = flatten_schema(serde_json::from_value(schema).unwrap());
        assert_eq!(Value::from(flattened_schema), json!({"type": "object", "properties": {"a": {}, "b": {}}}));
    }
}
