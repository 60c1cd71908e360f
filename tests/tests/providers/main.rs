//! Model providers and the MCP broker, through real host processes.

mod all_backends;
mod cli;
mod connection;
mod copilot;
mod failures;
mod fixture;
mod long_turns;
mod mcp;
mod overflow;
mod profiles;
mod quirks;
mod real_model;
mod requests;
