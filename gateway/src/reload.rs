//! Applies changes to the policy file and the release directory while the gateway runs.

use std::{os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Duration};

use tokio::task::spawn_blocking;
use worker_proxy::engine::sql::StoreError;

use crate::{catalog::Catalog, live_policy::LivePolicy, yaml};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Polls `paths`, and holds their fingerprints from the last load, whether that succeeded or not.
pub(crate) struct ConfigWatcher {
    paths: Arc<[PathBuf]>,
    loaded_fingerprints: Vec<Option<Vec<FileFingerprint>>>,
}

impl ConfigWatcher {
    /// Call this before `paths` are first read, so that no change is missed.
    pub(crate) fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let paths: Arc<[PathBuf]> = paths.into_iter().collect();
        Self { loaded_fingerprints: read_fingerprints(&paths), paths }
    }

    /// Never returns. Polls, because network and container mounts send no file system events.
    pub(crate) async fn watch_files(mut self, policy: &Arc<LivePolicy>, catalog: &Catalog) {
        let mut previous_fingerprints = Vec::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let paths = self.paths.clone();
            let Ok(current_fingerprints) = spawn_blocking(move || read_fingerprints(&paths)).await else { continue };
            // Requires two equal polls in a row: a partly written file could otherwise be published as an immutable
            // version.
            if current_fingerprints == previous_fingerprints
                && current_fingerprints != self.loaded_fingerprints
                && reload_config(policy, catalog).await
            {
                self.loaded_fingerprints.clone_from(&current_fingerprints);
            }
            previous_fingerprints = current_fingerprints;
        }
    }
}

/// Reloads the policy first, because it decides which releases may be served. Returns `false` if the store failed and
/// the reload must be retried.
async fn reload_config(policy: &Arc<LivePolicy>, catalog: &Catalog) -> bool {
    let policy = policy.clone();
    if let Ok(Err(error)) = spawn_blocking(move || policy.reload()).await {
        tracing::error!("keeping the last valid policy: {error:#}");
    }
    match catalog.reload().await {
        Ok(()) => {}
        Err(error) if error.is::<StoreError>() => {
            tracing::warn!("cannot record the releases yet: {error}");
            return false;
        }
        Err(error) => tracing::error!("cannot load the releases: {error}"),
    }
    true
}

/// One value for each of `paths`, which changes when a file in it is added, removed, replaced or written.
fn read_fingerprints(paths: &[PathBuf]) -> Vec<Option<Vec<FileFingerprint>>> {
    paths
        .iter()
        .map(|path| Some(yaml::list_files(path).ok()?.into_iter().map(read_file_fingerprint).collect()))
        .collect()
}

/// A path with its inode, length, and ctime in seconds and nanoseconds.
type FileFingerprint = (PathBuf, Option<(u64, u64, i64, i64)>);

fn read_file_fingerprint(path: PathBuf) -> FileFingerprint {
    let metadata = path.metadata().ok();
    (path, metadata.map(|metadata| (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())))
}
