//! Adapts the host's own tools, which take typed arguments, to [`Tool`].

use std::sync::Arc;

use async_trait::async_trait;
use codec::{Operation, Permissions};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::arguments::{generate_schema, parse_arguments};
use super::tool::{CallContext, Tool, ToolExecutionError, ToolSpec};
use crate::approval::ApprovalTarget;

/// A [`Tool`] whose schema is generated from `Arguments`. Descriptions are short, because every request repeats them.
pub(super) trait BuiltinTool: Send + Sync + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const OPERATION: Operation;
    const IS_READ_ONLY: bool = false;
    /// Whether the tool is offered only to turns whose commands have network access.
    const REQUIRES_NETWORK: bool = false;
    type Arguments: DeserializeOwned + JsonSchema + Send;

    fn build_description(&self) -> String {
        Self::DESCRIPTION.into()
    }

    fn get_approval_target(&self, _: Self::Arguments, _: &CallContext) -> Option<ApprovalTarget> {
        None
    }

    fn call(
        &self,
        arguments: Self::Arguments,
        context: &CallContext,
    ) -> impl Future<Output = Result<String, ToolExecutionError>> + Send;
}

pub(super) fn into_tool<T: BuiltinTool>(tool: T) -> Arc<dyn Tool> {
    let parameters = generate_schema::<T::Arguments>().into();
    let spec = ToolSpec { name: T::NAME.into(), description: tool.build_description(), parameters };
    Arc::new(BuiltinAdapter { spec, tool })
}

struct BuiltinAdapter<T> {
    spec: ToolSpec,
    tool: T,
}

#[async_trait]
impl<T: BuiltinTool> Tool for BuiltinAdapter<T> {
    fn get_spec(&self) -> &ToolSpec {
        &self.spec
    }

    fn get_operation(&self) -> Option<Operation> {
        Some(T::OPERATION)
    }

    fn is_allowed(&self, permissions: &Permissions) -> bool {
        permissions.allows_operation(T::OPERATION) && (!T::REQUIRES_NETWORK || permissions.allows_command_network())
    }

    fn is_read_only(&self) -> bool {
        T::IS_READ_ONLY
    }

    fn get_approval_target(&self, arguments: &Value, context: &CallContext) -> Option<ApprovalTarget> {
        // Invalid arguments need no approval, because `call` rejects them too.
        self.tool.get_approval_target(parse_arguments(&self.spec, arguments.clone()).ok()?, context)
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> Result<String, ToolExecutionError> {
        self.tool.call(parse_arguments(&self.spec, arguments)?, context).await
    }
}
