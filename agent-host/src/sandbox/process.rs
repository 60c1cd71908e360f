//! The host's handle on a running command.

use std::fmt;
use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// A pipe's usual capacity.
const READ_BUFFER_BYTES: usize = 64 * 1024;
/// This many reads drain the largest pipe that an unprivileged process can create.
const MAX_DRAIN_READS: usize = 16;

/// How a command ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessExit {
    /// The status of the program that was started.
    pub status: ExitStatus,
    /// Whether it left processes behind, which were then killed.
    pub had_leftover_processes: bool,
}

impl fmt::Display for ProcessExit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.had_leftover_processes { "; the processes that it left running were killed" } else { "" };
        match self.status.code() {
            Some(code) => write!(formatter, "exit code {code}{suffix}"),
            None => write!(formatter, "killed by signal {}{suffix}", self.status.signal().unwrap_or_default()),
        }
    }
}

/// Why a command could not be run. The model receives the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("{0} Do not retry.")]
    NoIsolation(String),
    #[error("The command is over 128 KiB. Write it to a file and run that.")]
    TooLong,
    #[error("The command could not be run: its supervisor has exited")]
    SupervisorExited(#[from] oneshot::error::RecvError),
    #[error("The command could not be run: {0}")]
    Io(io::Error),
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::ArgumentListTooLong { Self::TooLong } else { Self::Io(error) }
    }
}

/// The ends of a [`SandboxedProcess`]'s pipes and channels that the command's supervisor holds.
pub(super) struct SupervisorHandles {
    /// The command's stdout and stderr.
    pub(super) output: PipeWriter,
    /// Reaches end of file when the command must stop, which includes the host's exit.
    pub(super) stop_pipe: PipeReader,
    pub(super) pid_sender: oneshot::Sender<io::Result<u32>>,
    pub(super) exit_sender: oneshot::Sender<io::Result<ProcessExit>>,
    pub(super) tracker_token: TaskTrackerToken,
}

/// A command and all its descendants. Dropping it kills them.
pub(crate) struct SandboxedProcess {
    id: u32,
    output: pipe::Receiver,
    stop_pipe: Option<PipeWriter>,
    exit_receiver: oneshot::Receiver<io::Result<ProcessExit>>,
}

impl SandboxedProcess {
    pub(super) async fn spawn_with(
        tracker: &TaskTracker,
        launch: impl FnOnce(SupervisorHandles) -> io::Result<()>,
    ) -> Result<Self, CommandError> {
        let (output, output_writer) = io::pipe()?;
        let (stop_reader, stop_pipe) = io::pipe()?;
        let (pid_sender, pid_receiver) = oneshot::channel();
        let (exit_sender, exit_receiver) = oneshot::channel();
        launch(SupervisorHandles {
            output: output_writer,
            stop_pipe: stop_reader,
            pid_sender,
            exit_sender,
            tracker_token: tracker.token(),
        })?;
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        Ok(Self { id: pid_receiver.await??, output, stop_pipe: Some(stop_pipe), exit_receiver })
    }

    /// The id of the process at the root of the command's tree.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Passes the interleaved stdout and stderr to `on_output` until all processes of the command are reaped.
    ///
    /// If `kill_signal` completes first, the processes are killed and the returned flag is true.
    pub async fn run_until(
        mut self,
        kill_signal: impl Future,
        mut on_output: impl FnMut(&[u8]),
    ) -> (Result<ProcessExit, CommandError>, bool) {
        tokio::select! {
            exit = self.wait_for_exit(&mut on_output) => return (exit, false),
            _ = kill_signal => self.stop_pipe = None,
        }
        (self.wait_for_exit(on_output).await, true)
    }

    async fn wait_for_exit(&mut self, mut on_output: impl FnMut(&[u8])) -> Result<ProcessExit, CommandError> {
        let mut buffer = Vec::with_capacity(READ_BUFFER_BYTES);
        let mut is_open = true;
        let exit = loop {
            buffer.clear();
            tokio::select! {
                exit = &mut self.exit_receiver => break exit?,
                read_result = self.output.read_buf(&mut buffer), if is_open => {
                    is_open = read_result? > 0;
                    on_output(&buffer);
                }
            }
        };
        // Drain the pipe without waiting for end of file, because another command may have been passed its write end.
        for _ in 0..MAX_DRAIN_READS {
            buffer.clear();
            match rustix::io::read(&self.output, rustix::buffer::spare_capacity(&mut buffer)) {
                Ok(1..) => on_output(&buffer),
                Ok(0) | Err(_) => break,
            }
        }
        Ok(exit?)
    }
}
