//! How the program exits: its last message, its exit code, and signal handling.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use worker_proxy::{Error, ErrorKind};

use crate::sanitize;

const EXIT_FAILED: u8 = 1;
const EXIT_USAGE: u8 = 2;
const EXIT_CANCELLED: u8 = 130;

const FORCED_EXIT_NOTICE: &str =
    "\nStopping the run, and saving the agent's edits. If this hangs, press Ctrl-C again to exit without them.";
/// Signals within this time after [`FORCED_EXIT_NOTICE`] are ignored, since the user cannot have read it yet.
const FORCED_EXIT_DELAY: Duration = Duration::from_secs(2);

static CANCELLATION: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// An error that has an exit code of its own.
#[derive(Debug, thiserror::Error)]
pub enum ExitReason {
    #[error("{0}")]
    Usage(String),
    #[error("cancelled")]
    Cancelled,
}

/// An error in the command line, or in a variable or file that it refers to.
pub fn create_usage_error(message: impl Into<String>) -> anyhow::Error {
    ExitReason::Usage(message.into()).into()
}

/// Prints the error in `result`, if any, and returns the exit code.
pub fn report_result(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let (exit_code, message) = match (error.downcast_ref::<ExitReason>(), error.downcast_ref::<Error>()) {
        (Some(ExitReason::Cancelled), _) | (_, Some(Error { kind: ErrorKind::Cancelled, .. })) => {
            (EXIT_CANCELLED, "Cancelled.".to_owned())
        }
        // Ctrl-C also interrupts a git command that is taking the snapshot, which then fails.
        _ if CANCELLATION.is_cancelled() => (EXIT_CANCELLED, format!("Cancelled: {error:#}")),
        (Some(ExitReason::Usage(_)), _) => (EXIT_USAGE, format!("error: {error:#}")),
        (_, Some(Error { code, retryable, .. })) => {
            let advice = if *retryable { "; trying again may help" } else { "" };
            (EXIT_FAILED, format!("error: {error:#} ({code}{advice})"))
        }
        _ => (EXIT_FAILED, format!("error: {error:#}")),
    };
    let _ = writeln!(io::stderr(), "{}", sanitize::escape_controls(&message));
    ExitCode::from(exit_code)
}

/// Returns a token that SIGINT, SIGTERM or SIGHUP cancels. A second SIGINT or SIGTERM prints [`FORCED_EXIT_NOTICE`],
/// and one after [`FORCED_EXIT_DELAY`] exits the process.
pub fn install_signal_handlers() -> io::Result<CancellationToken> {
    let [mut sigint, mut sigterm, mut sighup] =
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
    tokio::spawn(async move {
        tokio::select! { _ = sigint.recv() => {}, _ = sigterm.recv() => {}, _ = sighup.recv() => {} }
        CANCELLATION.cancel();
        tokio::select! { _ = sigint.recv() => {}, _ = sigterm.recv() => {} }
        let _ = writeln!(io::stderr(), "{FORCED_EXIT_NOTICE}");
        let deadline = Instant::now() + FORCED_EXIT_DELAY;
        while Instant::now() < deadline {
            tokio::select! { _ = sigint.recv() => {}, _ = sigterm.recv() => {} }
        }
        std::process::exit(EXIT_CANCELLED.into());
    });
    Ok(CANCELLATION.clone())
}
