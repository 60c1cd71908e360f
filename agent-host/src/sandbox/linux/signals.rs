//! Keeps a command's signals inside its own tree where Landlock cannot, before Linux 6.12.
//!
//! A static filter cannot list the pids to protect: every thread of the host has one, as do the user's other processes.
//! So seccomp forwards each such system call to the supervisor, which looks up the target. This code runs in the
//! supervisor, so it must not allocate, lock or panic.
#![expect(unsafe_code, reason = "seccompiler cannot hand calls to a supervisor")]

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use seccompiler::sock_filter;

use super::errno::check_return_value;

/// A process with more ancestors than this cannot be signalled by the command.
const MAX_ANCESTOR_DEPTH: usize = 256;

/// Installs `filter` on the calling process, and returns the descriptor that receives its notifications.
pub(super) fn install_notify_filter(filter: &[sock_filter]) -> Result<RawFd, Errno> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // Without the second flag, a signal's own effects could restart the call that sent it.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: both `sock_filter`s have the kernel's layout, and the kernel only copies the program.
    check_return_value(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    } as RawFd)
}

/// Responds to the notification that is pending on `listener`, unless its caller has exited.
pub(super) fn handle_notification(listener: BorrowedFd<'_>) {
    // SAFETY: the structure is plain integers, and the kernel wants it zeroed.
    let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: the request writes one `seccomp_notif`.
    if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification) } < 0 {
        return;
    }
    let (flags, error) = match authorize_signal(&notification) {
        Ok(SignalOutcome::ContinueSyscall) => (libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32, 0),
        Ok(SignalOutcome::SentBySupervisor) => (0, 0),
        Err(error) => (0, -error.raw_os_error()),
    };
    let reply = libc::seccomp_notif_resp { id: notification.id, val: 0, error, flags };
    // SAFETY: the request reads one `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply) };
}

enum SignalOutcome {
    ContinueSyscall,
    SentBySupervisor,
}

fn authorize_signal(notification: &libc::seccomp_notif) -> Result<SignalOutcome, Errno> {
    let (caller_pid, target_pid, signal) =
        (notification.pid.cast_signed(), notification.data.args[0] as i32, notification.data.args[1] as i32);
    match notification.data.nr.into() {
        // Programs then fall back on `kill`.
        libc::SYS_pidfd_send_signal => Err(Errno::NOSYS),
        libc::SYS_fcntl | libc::SYS_ioctl => Err(Errno::PERM),
        // While the caller is blocked, its own pid and tgid cannot be reused.
        _ if target_pid == caller_pid || target_pid == read_status_field(caller_pid, b"\nTgid:")? => {
            Ok(SignalOutcome::ContinueSyscall)
        }
        // Another pid can be reused, and a caller can delay itself until it is, so the supervisor sends the signal
        // immediately. A process group lies within one session, and the command shares no session with an outside
        // process.
        libc::SYS_kill if target_pid != -1 && is_descendant(target_pid.saturating_abs())? => {
            // SAFETY: the call takes no pointer.
            check_return_value(unsafe { libc::kill(target_pid, signal) }).map(|_| SignalOutcome::SentBySupervisor)
        }
        _ => Err(Errno::PERM),
    }
}

fn is_descendant(mut pid: i32) -> Result<bool, Errno> {
    let supervisor_pid = rustix::process::getpid().as_raw_pid();
    for _ in 0..MAX_ANCESTOR_DEPTH {
        pid = read_status_field(pid, b"\nPPid:")?;
        if pid == supervisor_pid || pid == 0 {
            break;
        }
    }
    Ok(pid == supervisor_pid)
}

/// Reads the number after `field` in `/proc/{pid}/status`. A process cannot forge a line there, because its name is
/// escaped.
fn read_status_field(pid: i32, field: &[u8]) -> Result<i32, Errno> {
    let (mut path, mut text) = ([0; 32], [0; 512]);
    write!(&mut path[..], "/proc/{pid}/status").map_err(|_| Errno::SRCH)?;
    let path = CStr::from_bytes_until_nul(&path).map_err(|_| Errno::SRCH)?;
    let file = rustix::fs::open(path, OFlags::RDONLY, Mode::empty()).map_err(|_| Errno::SRCH)?;
    rustix::io::read(file, &mut text)?;
    let parse_number = || {
        let start = text.windows(field.len()).position(|window| window == field)? + field.len();
        str::from_utf8(text.get(start..)?.split(|&byte| byte == b'\n').next()?).ok()?.trim().parse().ok()
    };
    parse_number().ok_or(Errno::SRCH)
}
