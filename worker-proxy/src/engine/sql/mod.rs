//! Durable runs on SQLite or PostgreSQL: each run's log, its commands, and its fenced ownership.
//!
//! [`SqlStore`] is one process's access to the database, and [`SqlRunStore`] the driver's view of one run in it. The
//! application inserts and lists the rows of `runs` itself, through [`SqlStore::reader`] and [`SqlStore::writer`].

mod append;
mod command;
mod commands;
mod database;
mod entry;
mod error;
mod expiry;
mod follower;
mod id;
mod input_request;
mod log;
mod output;
mod owners;
mod recorder;
mod rows;
mod run_counts;
mod run_store;
mod signals;
mod state;
mod store;

pub use append::LogBatch;
pub use command::{CommandAction, CommandRecord, ReplyOutcome};
pub use database::DatabaseLocation;
pub use entry::{RunEntry, RunEntryKind, RunProgress, SequencedEntry};
pub use error::StoreError;
pub use follower::LogFollower;
pub use id::RunUuid;
pub use input_request::{
    InputRequest, InputRequestKind, MAX_ID_BYTES, MAX_JSON_DEPTH, is_valid_id, measure_json_depth, parse_json_or_text,
};
pub use output::RunOutput;
pub use owners::PeerMonitor;
pub use rows::{RunHead, get_unix_millis, insert_entries, read_json_column, read_run_id};
pub use run_store::{EarlyEndHook, SqlRunStore};
pub use signals::{Subscription, Topic};
pub use state::{RunState, RunStatus};
pub use store::SqlStore;
