//! GitHub Copilot's runtime, driven through its SDK and given only the host's tools.
//!
//! A session is open only while a turn runs. Each turn resumes it from the runtime's files with its own prompt, tools,
//! model and token, so a conversation also survives a crash of the runtime.

mod conversation;
mod error;
mod process;
mod session;
mod turn;

pub(super) use conversation::CopilotRuntime;
