//! Workspaces, the workflow agents and the command line, on real hosts and real git.

mod assistant;
mod bench;
mod changed_paths;
mod checkout;
mod cli;
mod directory;
mod fixture;
mod graph;
mod host_settings;
mod in_place;
mod interruption;
mod output;
mod rerun;
mod terminal;
mod test_command;
mod write_back;
