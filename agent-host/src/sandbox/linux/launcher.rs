//! Starts confined commands from launcher threads.
//!
//! Installing a seccomp filter costs a large fraction of a spawn, so it is done once: a launcher thread filters itself
//! and drops its capabilities, and the processes that it starts inherit both. Only the command enters Landlock, because
//! processes that share a Landlock domain can signal each other.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use parking_lot::Mutex;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::supervisor::{CommandJob, Confinement};
use super::{landlock_rules, seccomp_filters};
use crate::sandbox::grants::PathGrants;
use crate::sandbox::isolation::{CommandAccess, Isolation, POD_IS_SANDBOX_HINT};
use crate::sandbox::process::SupervisorHandles;

/// Describes the kernel feature that is missing for full confinement, if any.
pub(in crate::sandbox) fn find_missing_support() -> Option<String> {
    let can_list_children = Path::new("/proc/thread-self/children").exists();
    landlock_rules::find_missing_support().or_else(|| {
        (!can_list_children).then(|| "/proc does not list child processes (CONFIG_PROC_CHILDREN)".to_owned())
    })
}

/// Starts confined commands.
pub(in crate::sandbox) struct Launcher {
    grants: PathGrants,
    is_best_effort: bool,
    /// One for each [`CommandAccess`] value, spawned on first use.
    launcher_threads: Mutex<Vec<LauncherThread>>,
}

struct LauncherThread {
    access: CommandAccess,
    confinement: Arc<Confinement>,
    job_sender: mpsc::Sender<CommandJob>,
}

impl Launcher {
    pub(in crate::sandbox) fn new(grants: PathGrants, isolation: &Isolation) -> Self {
        Self { grants, is_best_effort: matches!(isolation, Isolation::Pod(_)), launcher_threads: Mutex::default() }
    }

    pub(in crate::sandbox) fn launch_command(
        &self,
        arguments: &[&str],
        environment: &BTreeMap<String, OsString>,
        directory: &Path,
        access: CommandAccess,
        handles: SupervisorHandles,
    ) -> io::Result<()> {
        let format_variable =
            |(name, value): (&String, &OsString)| CString::new([name.as_bytes(), value.as_bytes()].join(&b'='));
        let arguments = arguments.iter().map(|&argument| CString::new(argument)).collect::<Result<_, _>>()?;
        let environment = environment.iter().map(format_variable).collect::<Result<_, _>>()?;
        let directory = CString::new(directory.as_os_str().as_bytes())?;

        let mut launcher_threads = self.launcher_threads.lock();
        let launcher_thread = match launcher_threads.iter().find(|launcher_thread| launcher_thread.access == access) {
            Some(launcher_thread) => launcher_thread,
            None => launcher_threads.push_mut(self.spawn_launcher_thread(access)?),
        };
        let job =
            CommandJob { arguments, environment, directory, confinement: launcher_thread.confinement.clone(), handles };
        launcher_thread.job_sender.send(job).map_err(|_| io::Error::other("the sandbox's launcher thread has exited"))
    }

    fn spawn_launcher_thread(&self, access: CommandAccess) -> io::Result<LauncherThread> {
        let ruleset =
            landlock_rules::build_ruleset(&self.grants, access.can_write_workspace).map_err(io::Error::other)?;
        if ruleset.is_none() && !self.is_best_effort {
            return Err(io::Error::other("Landlock made no rule set"));
        }
        let signal_filter = (!landlock_rules::can_scope_signals())
            .then(seccomp_filters::build_signal_filter)
            .transpose()
            .map_err(io::Error::other)?;
        let is_best_effort = self.is_best_effort;
        let (job_sender, job_receiver) = mpsc::channel::<CommandJob>();
        thread::Builder::new().name("sandbox".into()).spawn(move || {
            let confinement_result = confine_thread(access, is_best_effort);
            for job in job_receiver {
                match &confinement_result {
                    // If no thread starts, the job is dropped, which its `Process` reports.
                    Ok(()) => drop(thread::Builder::new().name("command".into()).spawn(|| job.run_to_completion())),
                    Err(reason) => drop(job.handles.pid_sender.send(Err(io::Error::other(reason.clone())))),
                }
            }
        })?;
        Ok(LauncherThread {
            access,
            confinement: Arc::new(Confinement { ruleset, signal_filter, is_best_effort }),
            job_sender,
        })
    }
}

fn confine_thread(access: CommandAccess, is_best_effort: bool) -> Result<(), String> {
    drop_privileges().map_err(|error| format!("cannot drop privileges: {error}"))?;
    match seccomp_filters::restrict_thread(access.can_use_network, landlock_rules::can_restrict_unix_sockets()) {
        Err(error) if !is_best_effort => Err(format!("seccomp cannot confine it ({error}). {POD_IS_SANDBOX_HINT}")),
        _ => Ok(()),
    }
}

/// With no new privileges, not even root gets its capabilities back by executing a program.
fn drop_privileges() -> rustix::io::Result<()> {
    let empty_set = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true)?;
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: empty_set, permitted: empty_set, inheritable: empty_set },
    )
}
