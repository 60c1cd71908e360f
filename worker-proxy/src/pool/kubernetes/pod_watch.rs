//! The watch on a pool's pods.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::runtime::{
    WatchStreamExt,
    reflector::{Store, store::Writer},
    watcher,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    api::Cluster,
    pod::{HostPod, PodPhase},
    spec::POOL_LABEL,
    watch::{self, WatchTask},
};
use crate::error::Error;

/// Caches a pool's pods, and signals when one has terminated.
pub(super) struct PodWatch {
    /// The pods, without `spec` and annotations.
    pub store: Store<Pod>,
    /// By pod UID.
    termination_tokens: Arc<Mutex<HashMap<String, CancellationToken>>>,
    _task: WatchTask,
}

impl PodWatch {
    /// Calls `on_change` with the UID and new state of each changed pod, which is `None` once it is deleted.
    pub async fn start(
        cluster: &Cluster,
        pool_name: &str,
        on_change: impl Fn(&str, Option<&HostPod>) + Send + 'static,
    ) -> Result<Self, Error> {
        let config = watcher::Config::default().labels(&format!("{POOL_LABEL}={pool_name}"));
        let events = watch::stream_events(cluster.namespaced_api::<Pod>(), config).modify(|pod| {
            pod.spec = None;
            pod.metadata.annotations = None;
        });
        let termination_tokens = Arc::<Mutex<HashMap<String, CancellationToken>>>::default();
        let tokens = termination_tokens.clone();
        let handle_change = move |uid: &str, pod: Option<&Pod>| {
            let pod = pod.map(HostPod::from);
            on_change(uid, pod.as_ref());
            if pod.is_none_or(|pod| pod.phase == PodPhase::Terminated)
                && let Some(token) = tokens.lock().remove(uid)
            {
                token.cancel();
            }
        };
        let (store, _task) =
            watch::start_reflector("watch the pool's pods", Writer::default(), events, handle_change).await?;
        Ok(Self { store, termination_tokens, _task })
    }

    /// A token that is cancelled when the pod terminates. The caller must have just seen the pod running.
    pub fn get_termination_token(&self, pod_uid: &str) -> CancellationToken {
        self.termination_tokens.lock().entry(pod_uid.into()).or_default().clone()
    }
}
