//! The purpose of a run.

use crate::string_enum::string_enum;

string_enum! {
    /// What a run is for. It decides which credentials the host accepts.
    #[derive(Default)]
    pub enum Purpose {
        /// Any workflow agent.
        #[default]
        Default = "Default",
        /// Building and testing a tree, on a checkout that is discarded.
        AssemblyBuildTest = "AssemblyBuildTest",
        /// Changing a checkout, with the result written back.
        ImplementationTurn = "ImplementationTurn",
        /// A chat with MCP tools and no workspace.
        OperatorAssistant = "OperatorAssistant",
        /// An agent that the gateway publishes.
        PublishedAgent = "PublishedAgent",
    }
}
