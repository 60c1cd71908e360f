//! Background tasks: the owner heartbeat, adoption of orphaned runs, and deletion after `--retention`.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use worker_proxy::engine::sql::{PeerMonitor, StoreError};

use super::supervisor::RunSupervisor;
use crate::store::RunRecord;

const HEARTBEATS_PER_TIMEOUT: u32 = 5;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

impl RunSupervisor {
    /// Sends heartbeats, and adopts the runs of a peer that has sent none for `owner_timeout`. Never returns.
    pub(crate) async fn maintain_ownership(self: &Arc<Self>, owner_timeout: Duration) {
        let interval = owner_timeout / HEARTBEATS_PER_TIMEOUT;
        // Two loops, so that a slow adoption does not delay a heartbeat.
        let heartbeat_loop = async {
            loop {
                sleep(interval).await;
                if let Err(error) = self.executor.store.send_heartbeat().await {
                    tracing::warn!(%error, "cannot store this gateway's heartbeat");
                }
            }
        };
        let adoption_loop = async {
            let mut peers = PeerMonitor::default();
            loop {
                if let Err(error) = self.adopt_orphaned_runs(&mut peers, owner_timeout).await {
                    tracing::warn!(%error, "cannot look for runs to adopt");
                    // Peers probably could not reach the database either, so their timeouts start again.
                    peers = PeerMonitor::default();
                }
                sleep(interval).await;
            }
        };
        tokio::join!(heartbeat_loop, adoption_loop);
    }

    async fn adopt_orphaned_runs(
        self: &Arc<Self>,
        peers: &mut PeerMonitor,
        owner_timeout: Duration,
    ) -> Result<(), StoreError> {
        let store = &self.executor.store;
        peers.remove_dead_peers(store, owner_timeout).await?;
        for (id, epoch) in store.list_adoptable_runs().await? {
            let Some(permit) = self.acquire_permit(id) else { continue };
            match store.adopt_run(id, epoch).await.and_then(|row| RunRecord::from_row(&row)) {
                Ok(run) => {
                    tracing::info!(run_id = %id, epoch = run.epoch, "run adopted");
                    permit.spawn_driver(run);
                }
                Err(StoreError::Fenced) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Periodically deletes the runs that ended more than `retention` ago. Never returns.
    pub(crate) async fn expire_runs(&self, retention: Duration) {
        loop {
            match self.executor.store.delete_expired_runs(retention).await {
                Ok(0) => {}
                Ok(count) => tracing::info!(count, "old runs expired"),
                Err(error) => tracing::warn!(%error, "cannot expire old runs"),
            }
            sleep(EXPIRY_INTERVAL.min(retention)).await;
        }
    }
}
