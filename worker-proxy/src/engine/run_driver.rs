//! Drives one run's use of a host: acquires or reattaches it, and releases it.

use std::pin::pin;
use std::time::Duration;

use codec::{RunConfig, RunId};
use tokio::time::{Instant, sleep, timeout};

use super::store::{Ownership, RunCommand, RunStore, RunUpdate};
use super::turn_driver::{CONTROL_REQUEST_TIMEOUT, create_cancelled_error};
use crate::error::{Error, ErrorKind};
use crate::pool::Pool;
use crate::run::Run;

/// How long an adopted run retries while its pool or host is unavailable.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const ATTACH_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Gets a host for `run_id` from `pool`, passes it to `drive_turns`, and releases it when that returns.
///
/// `config` is awaited only if the run needs a new host. The host is not released after an error of the kind
/// [`ErrorKind::Detached`], or if this future is dropped. A failed release is logged and changes no result: the pool
/// reclaims that host later.
pub async fn drive_run<T, Turns: Future<Output = Result<T, Error>>>(
    pool: &dyn Pool,
    run_id: &RunId,
    config: impl Future<Output = Result<RunConfig, Error>>,
    store: &dyn RunStore,
    drive_turns: impl FnOnce(Run) -> Turns,
) -> Result<T, Error> {
    let run = match Box::pin(acquire_host(pool, run_id, config, store)).await {
        Ok(run) => run,
        Err(error) => return Err(Box::pin(end_without_host(pool, run_id, store, error)).await?),
    };
    let result = drive_turns(run.clone()).await;
    if !result.as_ref().is_err_and(|error| error.kind == ErrorKind::Detached) {
        release_host(run).await;
    }
    result
}

async fn acquire_host(
    pool: &dyn Pool,
    run_id: &RunId,
    config: impl Future<Output = Result<RunConfig, Error>>,
    store: &dyn RunStore,
) -> Result<Run, Error> {
    match store.get_ownership() {
        Ownership::Original => {}
        Ownership::AdoptedBeforeTurn => {
            if let Ok(run) = attach_host(pool, run_id).await {
                return Ok(run);
            }
        }
        // A second host would run the turn a second time.
        Ownership::AdoptedDuringTurn { .. } => return attach_host(pool, run_id).await,
    }
    let mut acquisition = pin!(pool.acquire(config.await?));
    loop {
        tokio::select! {
            result = &mut acquisition => return result,
            () = store.wait_for_commands() => {
                if is_cancel_requested(store).await? {
                    return Err(create_cancelled_error());
                }
            }
        }
    }
}

async fn attach_host(pool: &dyn Pool, run_id: &RunId) -> Result<Run, Error> {
    let deadline = Instant::now() + ATTACH_TIMEOUT;
    loop {
        match pool.attach(run_id).await {
            Err(error) if error.retryable && error.kind != ErrorKind::HostGone && Instant::now() < deadline => {
                sleep(ATTACH_RETRY_DELAY).await;
            }
            result => return result,
        }
    }
}

/// Stores the end of a run whose acquisition failed with `error`, and returns the error that the run ended with.
async fn end_without_host(pool: &dyn Pool, run_id: &RunId, store: &dyn RunStore, error: Error) -> Result<Error, Error> {
    if error.kind == ErrorKind::Detached {
        return Err(error);
    }
    let was_interrupted = error.kind == ErrorKind::Cancelled;
    // A run that its user cancelled must not end with a retryable error.
    let is_cancelled = is_cancel_requested(store).await?;
    // The error is ignored: it only means that the store accepts no further events, and none follow.
    let _ = store.record_update(if is_cancelled { RunUpdate::Cancelled } else { RunUpdate::Ended(Err(&error)) });
    if let Some(write) = store.take_write() {
        write.await?;
    }
    // The pool may have configured a host just before the acquisition was dropped.
    if was_interrupted && let Ok(Ok(run)) = timeout(CONTROL_REQUEST_TIMEOUT, pool.attach(run_id)).await {
        release_host(run).await;
    }
    Ok(if is_cancelled { create_cancelled_error() } else { error })
}

async fn is_cancel_requested(store: &dyn RunStore) -> Result<bool, Error> {
    Ok(store.list_commands().await?.contains(&RunCommand::Cancel))
}

async fn release_host(run: Run) {
    let run_id = run.id().clone();
    if let Err(error) = run.release().await {
        tracing::warn!(%run_id, %error, "cannot release the run's host");
    }
}
