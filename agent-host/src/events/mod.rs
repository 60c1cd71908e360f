//! A turn's event stream: the sink that runtimes and tools write to, the journal that requests read, and the watchdog
//! that sends heartbeats and enforces timeouts.

mod heartbeat;
mod journal;
mod sink;
mod watchdog;

pub(crate) use heartbeat::run_with_heartbeats;
pub(crate) use journal::{
    CursorError, Journal, JournalBudget, JournalReader, MAX_IN_FLIGHT_BYTES, TurnCompletion, get_terminal_state,
};
pub use sink::EventSink;
pub(crate) use watchdog::TurnSettings;
