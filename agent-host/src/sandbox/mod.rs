//! Confines the model's commands and file access, on the assumption that each is hostile.
//!
//! A command gets a fresh environment, no capabilities, Landlock rules for files, signals and Unix sockets, and a
//! seccomp filter for other system calls. None of this needs privileges or namespaces.

mod grants;
mod isolation;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;
mod process;
mod settings;
mod shell;
mod toolchains;
mod workspace_root;

pub(crate) use self::isolation::Isolation;
#[cfg(target_os = "linux")]
pub(crate) use self::linux::{harden_process, list_listening_addresses};
#[cfg(not(target_os = "linux"))]
pub(crate) use self::portable::{harden_process, list_listening_addresses};
pub(crate) use self::process::{CommandError, SandboxedProcess};
pub(crate) use self::settings::SandboxSettings;
pub(crate) use self::shell::{Sandbox, confine_files};
pub use self::toolchains::build_toolchain_flags;
pub(crate) use self::workspace_root::{
    FileContent, MAX_FILE_BYTES, WorkspaceEditor, WorkspaceFileError, WorkspaceRoot, read_file_bounded,
};
