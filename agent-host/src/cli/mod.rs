//! The `agent-host` program: its command line, start-up and shutdown.

mod arguments;
mod program;
#[cfg(test)]
mod tests;

pub use program::{LISTEN_LINE_PREFIX, main, main_with_runtime};
