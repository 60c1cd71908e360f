//! Approval requests and questions, which suspend a tool call until the worker responds or a timeout expires.
//!
//! The requests belong to the run and not to a connection, so they survive a reconnect or a takeover by another worker.

mod gate;
mod routes;
mod store;
mod target;

pub(crate) use self::gate::ApprovalGate;
pub(crate) use self::routes::build_routes;
pub(crate) use self::target::ApprovalTarget;
