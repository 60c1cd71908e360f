//! Turns: each runs once, as a task of its own, and writes a journal that requests read.

mod bridge;
mod contexts;
mod executor;
mod registry;

pub(crate) use bridge::A2ATurnBridgeAgent;
pub(crate) use executor::HostTurnExecutor;
