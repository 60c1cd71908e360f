//! The command line.

mod command;
mod data_dir;
mod flags;
mod hosts;
mod runs;
mod serve;
mod service;
mod token;

pub use self::command::main;
