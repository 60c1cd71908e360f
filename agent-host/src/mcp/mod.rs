//! Tools from the run's MCP broker, over streamable HTTP.

mod broker;
mod connection;
mod settings;
mod tool;
mod transport;

pub(crate) use broker::McpBroker;
pub(crate) use settings::McpSettings;
