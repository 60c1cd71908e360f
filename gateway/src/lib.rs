//! The Turnbridge gateway: opens published agents to outside A2A callers.
//!
//! A request passes from `a2a` (the bindings) through `identity` to `run` (Run Control), which keeps its state in
//! `store` and has `worker_proxy::engine` drive each run. `partner` makes the runs' outbound calls. `release` and
//! `policy` parse the operator's files, `catalog` and `live_policy` hold their active versions, and `reload` applies
//! changes to them. `docs/gateway.md` is the manual.

mod a2a;
mod catalog;
mod cli;
mod digest;
mod error;
mod fetch;
mod identity;
mod keys;
mod live_policy;
mod message;
mod name;
mod outbound_connection;
mod partner;
mod policy;
mod release;
mod reload;
mod run;
mod store;
mod yaml;

pub use cli::main;
pub use run::TurnFactory;
