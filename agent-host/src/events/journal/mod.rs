//! A turn's journal: its encoded items, written once by the turn and read by any number of requests.

mod budget;
mod closing;
mod completion;
mod reader;
mod segments;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use budget::{JournalBudget, MAX_IN_FLIGHT_BYTES};
pub(crate) use completion::{TurnCompletion, get_terminal_state};
pub(crate) use reader::{CursorError, JournalReader};
pub(crate) use store::Journal;
