//! The events of a tool call that is malformed or truncated, and therefore never reaches the tools.

use codec::event;

use crate::events::EventSink;
use crate::tools::ToolInvocation;

/// Emits `tool.call` without the arguments of `call`, then `tool.error` with `error_message`.
pub(super) async fn report_rejected_call(events: &EventSink, call: ToolInvocation, error_message: String) {
    let arguments = serde_json::json!({}).into();
    events.emit(event::ToolCall { call_id: call.id.clone(), tool_name: call.name, arguments }).await;
    events.emit(event::ToolError { call_id: call.id, error_message }).await;
}
