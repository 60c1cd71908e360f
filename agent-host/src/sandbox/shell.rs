//! Spawns a run's shell commands in the sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use codec::{Operation, Permissions};
use tokio_util::task::TaskTracker;

use super::grants::PathGrants;
use super::isolation::{CommandAccess, Isolation, POD_IS_SANDBOX_HINT};
#[cfg(target_os = "linux")]
use super::linux as platform;
#[cfg(not(target_os = "linux"))]
use super::portable as platform;
use super::process::{CommandError, SandboxedProcess};
use super::settings::SandboxSettings;
use super::toolchains::find_toolchains;

/// Restricts `command`, one of the host's own programs, to `writable_directories` and the system directories, as far as
/// the kernel supports it.
///
/// It protects a program that reads the workspace by path while a sandboxed command may be creating symlinks in it.
pub(crate) fn confine_files(command: &mut tokio::process::Command, writable_directories: &[&Path]) -> io::Result<()> {
    let (_, toolchains) = find_toolchains(|name| std::env::var_os(name));
    let (first_directory, other_directories) = writable_directories.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    platform::confine_files(
        command,
        &PathGrants::new(&toolchains, &[], first_directory, other_directories.iter().map(PathBuf::from)),
    )
}

/// One run's sandbox. It costs no thread or process until the first command.
pub(crate) struct Sandbox {
    isolation: Isolation,
    launcher: platform::Launcher,
    environment: BTreeMap<String, OsString>,
    workspace: PathBuf,
    /// Whether the workspace is discarded after the run. Commands may then always write it, as builds need to.
    is_workspace_disposable: bool,
    shell: &'static str,
}

impl Sandbox {
    /// Creates a sandbox for `workspace`, and the commands' home and temporary directories in `scratch_directory`.
    pub fn new(
        settings: &SandboxSettings,
        workspace: &Path,
        scratch_directory: &Path,
        is_workspace_disposable: bool,
    ) -> io::Result<Self> {
        let (home_directory, temp_directory) = (scratch_directory.join("home"), scratch_directory.join("tmp"));
        for directory in [&home_directory, &temp_directory] {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        }
        let isolation = match platform::find_missing_support() {
            None => Isolation::Kernel,
            Some(missing_support) if settings.pod_is_sandbox => Isolation::Pod(missing_support),
            Some(missing_support) => Isolation::Unavailable(format!(
                "Commands cannot be confined on this machine: {missing_support}. {POD_IS_SANDBOX_HINT}"
            )),
        };
        Ok(Self {
            environment: settings.build_environment(&home_directory, &temp_directory),
            launcher: platform::Launcher::new(
                PathGrants::new(
                    &settings.toolchain,
                    &settings.command_writable,
                    workspace,
                    [home_directory, temp_directory],
                ),
                &isolation,
            ),
            isolation,
            workspace: workspace.to_owned(),
            is_workspace_disposable,
            // Models write bash, so use it where the image has it.
            shell: if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" },
        })
    }

    pub fn get_isolation(&self) -> &Isolation {
        &self.isolation
    }

    /// Starts `command` in the shell, in `directory`, which is relative to the workspace.
    ///
    /// `tracker` counts the command until it and all its descendants have been reaped.
    pub async fn spawn_command(
        &self,
        command: &str,
        directory: &Path,
        permissions: &Permissions,
        tracker: &TaskTracker,
    ) -> Result<SandboxedProcess, CommandError> {
        if let Isolation::Unavailable(reason) = &self.isolation {
            return Err(CommandError::NoIsolation(reason.clone()));
        }
        let access = CommandAccess {
            can_write_workspace: self.is_workspace_disposable
                || permissions.allows_operation(Operation::WorkspaceWrite),
            can_use_network: permissions.allows_command_network(),
        };
        let (arguments, directory) = ([self.shell, "-c", command], self.workspace.join(directory));
        SandboxedProcess::spawn_with(tracker, |handles| {
            self.launcher.launch_command(&arguments, &self.environment, &directory, access, handles)
        })
        .await
    }
}
