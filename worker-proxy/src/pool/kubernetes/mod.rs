//! Warm pods on Kubernetes: the pool that workers claim from, the manager that scales and reaps it, and its status.
//!
//! A Lease records a run's claim, and changes only by compare-and-swap. It names the pod before the pod is modified,
//! and then owns it. Whatever a crashed worker leaves is therefore either resumed by the next worker, or garbage
//! collected with the Lease.

mod acquire;
mod api;
mod certificate_expiry;
mod check;
mod claim_guard;
mod context;
mod credentials;
mod lease;
mod lease_holder;
mod manager;
mod pod;
mod pod_claim;
mod pod_watch;
mod pool;
mod settings;
mod source;
mod spec;
mod status;
mod watch;

pub use acquire::ClaimProgress;
pub use check::{Check, run_checks};
pub use manager::manage_pools;
pub use pool::{KubernetesPool, PendingClaim};
pub use settings::{ClusterSettings, KubernetesSettings};
pub use status::{EntryState, PoolEntry, PoolStatus, get_pool_statuses};
