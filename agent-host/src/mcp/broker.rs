//! A run's MCP broker and its tools.

use std::collections::HashSet;
use std::sync::Arc;

use codec::{Failure, RunConfig, Secret};

use super::connection::McpConnection;
use super::settings::McpSettings;
use super::tool::McpTool;
use crate::tools::Tool;

/// A session with the broker, and the tools that it listed when the session began.
pub(crate) struct McpBroker {
    connection: Arc<McpConnection>,
    tools: Vec<Arc<dyn Tool>>,
}

impl McpBroker {
    /// Connects, if the run holds a broker token.
    pub async fn connect(settings: &McpSettings, config: &RunConfig) -> Result<Option<Self>, Failure> {
        let Some((url, token)) = settings.resolve_broker(config)? else { return Ok(None) };
        let (connection, listed_tools) = McpConnection::open_session(settings, url, token).await?;
        let connection = Arc::new(connection);
        let mut used_names = HashSet::new();
        let tools = listed_tools
            .into_iter()
            .map(|tool| Arc::new(McpTool::new(tool, connection.clone(), &mut used_names)) as _)
            .collect();
        Ok(Some(Self { connection, tools }))
    }

    /// The broker's tools.
    pub fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        self.tools.clone()
    }

    /// Uses `token` from now on, and wakes the calls that wait for it.
    pub fn renew_token(&self, token: Secret) {
        self.connection.token.send_replace(token);
    }
}
