//! Runs git for the host and the worker: without hooks or prompts, and with a credential only where one is passed.

mod change;
mod command;
mod modified;
mod names;
mod remote;
mod stage;

pub use change::{Change, TreeEntryKind};
pub use command::{GitCommand, GitError};
pub use modified::ModifiedFiles;
pub use names::{format_write_back_prefix, hash_run_id};
pub use remote::{GitServer, Remote};
pub use stage::Staging;
