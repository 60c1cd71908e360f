//! The supervisor: the parent process of one command.
//!
//! It is a subreaper, so every descendant of the command stays beneath it, whatever `setsid` and double forks
//! do. When the command exits, or the host closes the stop pipe or dies, it kills and reaps them all. It is
//! outside the command's Landlock domain, so the command cannot signal or inspect it.
//!
//! Like the child in `posix_spawn`, it shares the host's memory instead of copying it, so the cost of a spawn does not
//! depend on the host's size. Therefore all code from `supervise_command` down must not allocate, lock or panic. It
//! shares `errno` with the thread that started it, which meanwhile only waits, with all signals blocked.
#![expect(unsafe_code, reason = "clone has no safe interface")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};
use seccompiler::BpfProgram;

use super::errno::{check_return_value, to_errno};
use super::harden::{build_empty_signal_set, build_full_signal_set, set_signal_mask};
use super::{landlock_rules, signals};
use crate::sandbox::process::{ProcessExit, SupervisorHandles};

const STACK_BYTES: usize = 64 * 1024;
/// The supervisor's descriptors, after the three that the command inherits.
const STOP_FD: RawFd = 3;
const RULESET_FD: RawFd = 4;
const FIRST_UNUSED_FD: RawFd = 5;

/// One command to run.
pub(super) struct CommandJob {
    pub(super) arguments: Vec<CString>,
    pub(super) environment: Vec<CString>,
    pub(super) directory: CString,
    pub(super) confinement: Arc<Confinement>,
    pub(super) handles: SupervisorHandles,
}

/// The restrictions that a command applies to itself just before `execve`.
pub(super) struct Confinement {
    pub(super) ruleset: Option<OwnedFd>,
    /// The filter that forwards signals to the supervisor, if Landlock cannot scope them.
    pub(super) signal_filter: Option<BpfProgram>,
    /// Whether a layer that the kernel lacks may be left out.
    pub(super) is_best_effort: bool,
}

/// The supervisor's input and results, in memory that it shares with the host.
struct SupervisorState {
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    directory: CString,
    /// The descriptors that are duplicated to 0 to 4.
    descriptors: [RawFd; FIRST_UNUSED_FD as usize],
    confinement: Arc<Confinement>,
    command_stack: *mut c_void,
    /// The seccomp notification descriptor for the command's signals, or -1.
    signal_listener: AtomicI32,
    errno: AtomicI32,
    status: AtomicI32,
    had_leftover_processes: AtomicBool,
}

impl CommandJob {
    /// Blocks the calling thread, which must be dedicated to this job, until all processes of the command are reaped.
    pub(super) fn run_to_completion(self) {
        let SupervisorHandles { output, stop_pipe, pid_sender, exit_sender, tracker_token } = self.handles;
        let input = match File::open("/dev/null") {
            Ok(input) => input,
            Err(error) => return drop(pid_sender.send(Err(error))),
        };
        let to_pointer_array =
            |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        let ruleset = self.confinement.ruleset.as_ref().map_or(input.as_raw_fd(), AsRawFd::as_raw_fd);
        // `u128` gives the alignment that a stack needs.
        let mut stacks = [(); 2].map(|()| Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>()));
        let [supervisor_stack, command_stack] = stacks.each_mut().map(|stack| stack.as_mut_ptr_range().end.cast());
        let state = SupervisorState {
            arguments: to_pointer_array(&self.arguments),
            environment: to_pointer_array(&self.environment),
            directory: self.directory,
            descriptors: [input.as_raw_fd(), output.as_raw_fd(), output.as_raw_fd(), stop_pipe.as_raw_fd(), ruleset],
            confinement: self.confinement,
            command_stack,
            signal_listener: AtomicI32::new(-1),
            errno: AtomicI32::new(0),
            status: AtomicI32::new(libc::SIGKILL),
            had_leftover_processes: AtomicBool::new(false),
        };
        set_signal_mask(&build_full_signal_set());
        // Without an exit signal, the supervisor is not reaped by other `wait` calls in the host.
        // SAFETY: the stack and `state` outlive the supervisor, because this function waits for it below.
        let supervisor = match unsafe { clone_process(supervise_command, supervisor_stack, 0, &state) } {
            Ok(supervisor) => supervisor,
            Err(error) => return drop(pid_sender.send(Err(error.into()))),
        };
        let _ = pid_sender.send(Ok(supervisor.as_raw_pid().cast_unsigned()));
        let wait_all = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
        let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(supervisor), wait_all));
        let status = ExitStatus::from_raw(state.status.load(SeqCst));
        let _ = exit_sender.send(match state.errno.load(SeqCst) {
            0 => Ok(ProcessExit { status, had_leftover_processes: state.had_leftover_processes.load(SeqCst) }),
            errno => Err(io::Error::from_raw_os_error(errno)),
        });
        drop(tracker_token);
    }
}

type EntryPoint = fn(&SupervisorState) -> Result<(), Errno>;

/// Runs `entry_point` in a new process that shares this one's memory, and records its failure in `state`.
///
/// # Safety
/// `stack` is the top of an unused stack. It and `state` stay valid until the process exits or executes a program.
unsafe fn clone_process(
    entry_point: EntryPoint,
    stack: *mut c_void,
    flags: c_int,
    state: &SupervisorState,
) -> Result<Pid, Errno> {
    extern "C" fn run_entry_point(argument: *mut c_void) -> c_int {
        // SAFETY: this is the pair that was written below, and the caller of `clone_process` keeps `state` alive.
        let (entry_point, state) = unsafe { argument.cast::<(EntryPoint, &SupervisorState)>().read() };
        if let Err(error) = entry_point(state) {
            state.errno.store(error.raw_os_error(), SeqCst);
        }
        0
    }
    // SAFETY: the pair takes the top 16 bytes of the stack, which keeps its alignment; the rest is the new process's.
    let id = unsafe {
        let argument = stack.cast::<(EntryPoint, &SupervisorState)>().sub(1);
        argument.write((entry_point, state));
        libc::clone(run_entry_point, argument.cast(), libc::CLONE_VM | flags, argument.cast())
    };
    Pid::from_raw(check_return_value(id)?).ok_or(Errno::SRCH)
}

fn supervise_command(state: &SupervisorState) -> Result<(), Errno> {
    // In a session of its own, it outlives a signal to the host's process group and can clean up.
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    process::chdir(state.directory.as_c_str())?;
    retain_descriptors(state.descriptors)?;
    let mut sigchld_set = build_empty_signal_set();
    // SAFETY: this process has its own table of handlers, the set is valid, and the descriptors stay open.
    let (stop_pipe, sigchld_fd) = unsafe {
        for signal in 1..=libc::SIGRTMAX() {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigaddset(&raw mut sigchld_set, libc::SIGCHLD);
        let sigchld_fd =
            check_return_value(libc::signalfd(-1, &raw const sigchld_set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        (BorrowedFd::borrow_raw(STOP_FD), BorrowedFd::borrow_raw(sigchld_fd))
    };
    // Until `execve`, the command shares the descriptor table if it must pass a notification descriptor back.
    let file_table_flag = if state.confinement.signal_filter.is_some() { libc::CLONE_FILES } else { 0 };
    // SAFETY: the stack is unused, and `CLONE_VFORK` suspends this process for as long as the command needs it.
    let command = unsafe {
        clone_process(execute_command, state.command_stack, libc::CLONE_VFORK | libc::SIGCHLD | file_table_flag, state)
    }?;
    let listener = Some(state.signal_listener.load(SeqCst)).filter(|&listener| listener >= 0);
    // SAFETY: nothing closes the descriptor.
    let listener = listener.map(|listener| unsafe { BorrowedFd::borrow_raw(listener) });

    let mut tree = ProcessTree { command: Some(command), state };
    while tree.command.is_some() {
        let mut poll_fds = [stop_pipe, sigchld_fd, listener.unwrap_or(stop_pipe)]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        if !matches!(poll(&mut poll_fds, None), Ok(_) | Err(Errno::INTR)) || !poll_fds[0].revents().is_empty() {
            break;
        }
        if let Some(listener) = listener.filter(|_| poll_fds[2].revents().contains(PollFlags::IN)) {
            signals::handle_notification(listener);
        }
        let _ = rustix::io::read(sigchld_fd, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while tree.reap_child(WaitOptions::NOHANG) == Ok(true) {}
    }
    tree.kill_descendants(command)
}

/// Moves `descriptors` to 0, 1, 2 and so on, and closes the copies of all the host's others.
fn retain_descriptors(mut descriptors: [RawFd; FIRST_UNUSED_FD as usize]) -> Result<(), Errno> {
    // SAFETY: this process has its own table of descriptors, and nothing in it uses the ones that are replaced.
    unsafe {
        for descriptor in &mut descriptors {
            *descriptor = check_return_value(libc::fcntl(*descriptor, libc::F_DUPFD, FIRST_UNUSED_FD))?;
        }
        for (target, descriptor) in (0..FIRST_UNUSED_FD).zip(descriptors) {
            check_return_value(libc::dup3(descriptor, target, if target < STOP_FD { 0 } else { libc::O_CLOEXEC }))?;
        }
        // Kernels before 5.9, which only --pod-is-sandbox admits, have no `close_range`.
        if libc::syscall(libc::SYS_close_range, FIRST_UNUSED_FD, u32::MAX, 0) < 0 {
            for descriptor in FIRST_UNUSED_FD..libc::getdtablesize() {
                libc::close(descriptor);
            }
        }
    }
    Ok(())
}

/// Confines the calling process and executes the command. Returns only on failure.
fn execute_command(state: &SupervisorState) -> Result<(), Errno> {
    process::setsid()?;
    set_signal_mask(&build_empty_signal_set());
    let program = *state.arguments.first().ok_or(Errno::INVAL)?;
    if state.confinement.ruleset.is_some() {
        landlock_rules::enforce_ruleset(RULESET_FD).map_err(to_errno)?;
    }
    match state.confinement.signal_filter.as_deref().map(signals::install_notify_filter) {
        Some(Ok(listener)) => state.signal_listener.store(listener, SeqCst),
        Some(Err(error)) if !state.confinement.is_best_effort => return Err(error),
        _ => {}
    }
    // SAFETY: both lists end in a null pointer, and their strings belong to the job, which is still waiting.
    check_return_value(unsafe { libc::execve(program, state.arguments.as_ptr(), state.environment.as_ptr()) }).map(drop)
}

/// The supervisor's descendants.
struct ProcessTree<'a> {
    /// `None` once it has been reaped.
    command: Option<Pid>,
    state: &'a SupervisorState,
}

impl ProcessTree<'_> {
    /// Returns whether a child was reaped. Fails if there are no children.
    fn reap_child(&mut self, options: WaitOptions) -> Result<bool, Errno> {
        let Some((child, status)) = process::wait(options)? else { return Ok(false) };
        if self.command.take_if(|command| *command == child).is_some() {
            self.state.status.store(status.as_raw(), SeqCst);
        }
        Ok(true)
    }

    /// Kills children until none remain. The children of each are reparented to the supervisor when it exits.
    fn kill_descendants(&mut self, group: Pid) -> Result<(), Errno> {
        let has_command_exited = self.command.is_none();
        loop {
            match self.reap_child(WaitOptions::NOHANG) {
                Ok(true) => continue,
                Ok(false) => self.state.had_leftover_processes.store(has_command_exited, SeqCst),
                Err(_) => return Ok(()),
            }
            match kill_children() {
                Ok(true) => drop(self.reap_child(WaitOptions::empty())),
                Ok(false) => {}
                // Without `/proc/thread-self/children`, which only --pod-is-sandbox permits, only the command's group
                // is known.
                Err(_) => return process::kill_process_group(group, Signal::KILL).or(Ok(())),
            }
        }
    }
}

/// Kills the children that one read lists, and tells whether there were any.
fn kill_children() -> Result<bool, Errno> {
    let children_file = rustix::fs::open(c"/proc/thread-self/children", OFlags::RDONLY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let (pid_list, _) = rustix::io::read(&children_file, &mut buffer)?;
    // Every id ends in a space, so one that the buffer cut short is left for the next round.
    let ids = pid_list.split_inclusive(|&byte| byte == b' ').filter_map(|id| id.strip_suffix(b" "));
    let mut has_children = false;
    for child in ids.filter_map(|id| Pid::from_raw(str::from_utf8(id).ok()?.parse().ok()?)) {
        // A signal to a group also stops the forks in progress in it, so a fork loop cannot escape. The group is in a
        // session that the command or a descendant created, so it contains no outside process.
        if let Some(group) = process::getpgid(Some(child)).ok().filter(|&group| group != process::getpid()) {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
        process::kill_process(child, Signal::KILL)?;
        has_children = true;
    }
    Ok(has_children)
}
