//! Systems other than Linux: nothing confines a command, and only its process group can be killed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process_group, setrlimit};
use tokio::net::unix::pipe;

use super::grants::PathGrants;
use super::isolation::{CommandAccess, Isolation};
use super::process::{ProcessExit, SupervisorHandles};

/// Keeps the host's secrets out of core files.
pub(crate) fn harden_process() -> anyhow::Result<()> {
    Ok(setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?)
}

pub(super) fn find_missing_support() -> Option<String> {
    Some(format!("Landlock and seccomp need Linux, and this is {}", std::env::consts::OS))
}

pub(crate) fn list_listening_addresses(_root_pid: u32) -> io::Result<Vec<SocketAddr>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "finding a process's ports needs Linux"))
}

pub(super) fn confine_files(_: &mut tokio::process::Command, _: &PathGrants) -> io::Result<()> {
    Ok(())
}

pub(super) struct Launcher;

impl Launcher {
    pub(super) fn new(_: PathGrants, _: &Isolation) -> Self {
        Self
    }

    pub(super) fn launch_command(
        &self,
        arguments: &[&str],
        environment: &BTreeMap<String, OsString>,
        directory: &Path,
        _: CommandAccess,
        handles: SupervisorHandles,
    ) -> io::Result<()> {
        let SupervisorHandles { output, stop_pipe, pid_sender, exit_sender, tracker_token } = handles;
        let (program, arguments) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let stop_pipe = pipe::Receiver::from_owned_fd(stop_pipe.into())?;
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().envs(environment).current_dir(directory).process_group(0);
        let mut child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed())).ok_or(io::ErrorKind::NotFound)?;
        let _ = pid_sender.send(Ok(group.as_raw_pid().cast_unsigned()));
        tokio::spawn(async move {
            let has_ended = tokio::select! {
                _ = child.wait() => true,
                _ = stop_pipe.readable() => false,
            };
            let had_leftover_processes = kill_process_group(group, Signal::KILL).is_ok() && has_ended;
            let _ = exit_sender.send(child.wait().await.map(|status| ProcessExit { status, had_leftover_processes }));
            drop(tracker_token);
        });
        Ok(())
    }
}
