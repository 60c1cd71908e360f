//! Starts the host, and shuts it down on a signal or a release.

use super::arguments::HostArguments;
use crate::lifecycle::Host;
use crate::redact::Redactor;
use crate::runtime::Runtime;
use crate::{sandbox, server};
use clap::{CommandFactory, Parser};
use net::tls::ServerTls;
use std::cmp::Reverse;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The prefix of the one line that a host prints on standard output. Its URL follows.
pub const LISTEN_LINE_PREFIX: &str = "listening on ";

/// Runs the host with this command line, and returns its exit code. No other thread may have started.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    run_process(arguments.into_iter().collect(), None)
}

/// [`main`] with a custom `runtime`, which runs the turns in place of the configured provider.
pub fn main_with_runtime(arguments: impl IntoIterator<Item = OsString>, runtime: Arc<dyn Runtime>) -> u8 {
    run_process(arguments.into_iter().collect(), Some(runtime))
}

/// Not generic, so that programs that link the host do not compile it again.
fn run_process(arguments: Vec<OsString>, custom_runtime: Option<Arc<dyn Runtime>>) -> u8 {
    // The user of a local pool configures its hosts through variables, and cannot pass them flags.
    let is_local = arguments.iter().any(|argument| argument == "--ephemeral");
    let print_error = |message: String| {
        eprintln!("agent-host: {}", if is_local { replace_flags_with_variables(message) } else { message });
    };
    let arguments = match HostArguments::try_parse_from(arguments) {
        Ok(arguments) => arguments,
        Err(error) if is_local => {
            print_error(error.to_string());
            return 2;
        }
        Err(error) => error.exit(),
    };
    if let Some(shell) = arguments.completions {
        clap_complete::generate(shell, &mut HostArguments::command(), "agent-host", &mut io::stdout());
        return 0;
    }
    let ephemeral_directory = arguments.ephemeral.clone();
    let result = sandbox::harden_process().and_then(|()| {
        // One thread: a turn and its reader then alternate without waking another core, and standby stays small.
        // File and git work goes to the blocking pool.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(run_server(arguments, custom_runtime));
        runtime.shutdown_background();
        result
    });
    if let Some(directory) = ephemeral_directory {
        let _ = std::fs::remove_dir_all(directory);
    }
    result.map_or_else(
        |error| {
            print_error(format!("{error:#}"));
            1
        },
        |()| 0,
    )
}

/// Replaces each of the host's flags in `message` with the name of its environment variable.
fn replace_flags_with_variables(message: String) -> String {
    let command = HostArguments::command();
    let mut flag_variable_pairs: Vec<_> =
        command.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag.get_env()?.to_str()?))).collect();
    // Longest first, because one flag can be a prefix of another.
    flag_variable_pairs.sort_by_key(|(flag, _)| Reverse(flag.len()));
    flag_variable_pairs
        .iter()
        .fold(message, |message, (flag, variable)| message.replace(&format!("--{flag}"), variable))
}

async fn run_server(arguments: HostArguments, custom_runtime: Option<Arc<dyn Runtime>>) -> anyhow::Result<()> {
    let redactor = Redactor::default();
    let log_redactor = redactor.clone();
    let exporters = arguments
        .telemetry
        .start_in_pod(arguments.server.pod_uid.as_deref(), move |line| log_redactor.redact(line))
        .await?;
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "the host panicked")));
    let run_settings = arguments.build_run_settings();
    let protected_directories: Vec<_> = run_settings.protected_directories.iter().map(PathBuf::as_path).collect();
    run_settings.tools.validate_grants(&protected_directories)?;
    let tls = arguments.server.tls_dir.as_deref().map(ServerTls::load_mutual).transpose()?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stdin_closed = watch_stdin(arguments.ephemeral.is_some());
    let listener = arguments.server.bind_listener().await?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let limits = net::server::ServerLimits {
        header_timeout: arguments.server.request_timeout,
        write_timeout: arguments.server.write_timeout,
        ..Default::default()
    };
    let host = Host::new(arguments.lifecycle.clone(), run_settings, redactor, custom_runtime)?;
    // Standard output may be closed.
    let _ = writeln!(io::stdout(), "{LISTEN_LINE_PREFIX}{url}");

    let shutdown = async {
        let grace_period = tokio::select! {
            _ = terminate.recv() => arguments.lifecycle.drain_timeout,
            _ = interrupt.recv() => Duration::ZERO,
            () = stdin_closed.cancelled() => Duration::ZERO,
            () = host.release_token.cancelled() => Duration::ZERO,
        };
        host.drain(grace_period).await;
    };
    net::server::serve(listener, tls, limits, server::build_service(arguments.server, host.clone()), shutdown).await;
    exporters.flush_spans().await;
    Ok(())
}

/// Returns a token that is cancelled when standard input closes, if `is_enabled`.
fn watch_stdin(is_enabled: bool) -> CancellationToken {
    let stdin_closed_token = CancellationToken::new();
    if is_enabled {
        let close_guard = stdin_closed_token.clone().drop_guard();
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            drop(close_guard);
        });
    }
    stdin_closed_token
}
