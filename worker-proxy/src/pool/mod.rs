//! Pools: where a run gets its host.

mod fixed;
mod interface;
pub mod kubernetes;
#[cfg(feature = "local")]
mod local;
mod sandbox_claim;
mod token;

pub use fixed::FixedPool;
pub use interface::Pool;
#[cfg(feature = "local")]
pub use local::{Certificates, LocalPool, LocalSettings};
pub use sandbox_claim::SandboxClaimPool;
pub use token::TokenKey;
