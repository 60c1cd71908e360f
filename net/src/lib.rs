//! Networking that the Turnbridge programs share.

pub mod address_policy;
pub mod backoff;
pub mod http_client;
pub mod server;
pub mod tls;

pub use address_policy::is_loopback;
