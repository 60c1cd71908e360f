//! The output of a turn or a workflow: a transcript for users, or JSON lines for programs.

mod format;
mod output_stream;
mod terminal;
mod transcript;

pub use output_stream::{FAILURE_STYLE, OutputStream, PLAIN_STYLE, SUCCESS_STYLE};
pub use terminal::TerminalRenderer;
pub use transcript::Layout;
