//! Hardens the host process before it receives a secret.
#![expect(unsafe_code, reason = "fork and signal masks have no safe interface")]

use std::mem::MaybeUninit;
use std::{io, ptr};

use anyhow::Context;
use rustix::process::{DumpableBehavior, Pid, WaitOptions};

/// Makes the host's memory and environment inaccessible to other processes of its user, and disables core files.
///
/// As PID 1 it also forks, and the parent stays behind to reap orphans: a reaper inside the host would take the
/// exit statuses of the host's own children. So call this before any thread is started.
pub(crate) fn harden_process() -> anyhow::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot make the host undumpable")?;
    if rustix::process::getpid().is_init() {
        let thread_count = std::fs::read_dir("/proc/self/task").context("cannot count the host's threads")?.count();
        anyhow::ensure!(thread_count == 1, "the host must be hardened before it starts a thread");
        let previous_mask = set_signal_mask(&build_full_signal_set());
        // SAFETY: the process has one thread, so the child inherits no lock that another holds.
        let child_pid = unsafe { libc::fork() };
        anyhow::ensure!(child_pid >= 0, "cannot fork the host from PID 1: {}", io::Error::last_os_error());
        if let Some(host_pid) = Pid::from_raw(child_pid) {
            reap_children_until_host_exits(host_pid);
        }
        set_signal_mask(&previous_mask);
    }
    Ok(())
}

fn reap_children_until_host_exits(host_pid: Pid) -> ! {
    loop {
        // SAFETY: the set is initialised, and the signal's details are not asked for.
        let signal = unsafe { libc::sigwaitinfo(&build_full_signal_set(), ptr::null_mut()) };
        if signal > 0 && signal != libc::SIGCHLD {
            // SAFETY: `kill` takes no pointer, and `host_pid` is a child that has not been reaped.
            unsafe { libc::kill(host_pid.as_raw_pid(), signal) };
        }
        while let Ok(Some((child, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if child == host_pid {
                std::process::exit(
                    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1),
                );
            }
        }
    }
}

pub(super) fn build_full_signal_set() -> libc::sigset_t {
    let mut signal_set = MaybeUninit::zeroed();
    // SAFETY: a zeroed set is a valid one, and `sigfillset` only writes to it.
    unsafe {
        libc::sigfillset(signal_set.as_mut_ptr());
        signal_set.assume_init()
    }
}

pub(super) fn build_empty_signal_set() -> libc::sigset_t {
    // SAFETY: a set is a plain bit field, and with no bit set it is empty.
    unsafe { std::mem::zeroed() }
}

/// Blocks exactly these signals in the calling thread, and returns those that were blocked.
pub(super) fn set_signal_mask(blocked_signals: &libc::sigset_t) -> libc::sigset_t {
    let mut previous_mask = build_empty_signal_set();
    // SAFETY: both sets are valid for the call.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, blocked_signals, &raw mut previous_mask) };
    previous_mask
}
