//! A repository's own settings: `turnbridge.toml`, and defaults from its manifests.
//!
//! Both are read from a branch's base commit, so an agent's edits cannot change them.

mod config;
mod manifest;
mod test_command;

pub use test_command::TestCommand;
