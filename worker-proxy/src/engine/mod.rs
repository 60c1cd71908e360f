//! The run driver that the command line, [`crate::Workflow`] and the gateway share.
//!
//! [`drive_run`] acquires a host and releases it. In between, [`drive_turn`] streams each turn into a [`RunStore`],
//! delivers the store's replies and cancellations, and writes the turn's changes back.
//!
//! | Store | Use |
//! |---|---|
//! | [`LogStore`] | one process that passes events on to a [`TurnLog`] |
//! | `sql::SqlRunStore` (feature `engine`) | SQLite or PostgreSQL, where another process can adopt the run |
//! | your own [`RunStore`] | a service with its own database |

#[cfg(feature = "engine")]
pub mod sql;

mod executor;
mod log_store;
mod run_driver;
mod store;
mod turn_driver;

pub use executor::{HostTurn, TurnExecutor, TurnUpdate};
pub use log_store::{LogStore, TurnLog};
pub use run_driver::drive_run;
pub use store::{InputReply, Ownership, RunCommand, RunStore, RunUpdate};
pub use turn_driver::{TurnReport, drive_turn};
