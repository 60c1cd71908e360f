//! The host's own tool loop, for a run that has its own API key.

mod compaction;
mod conversation;
mod overflow;
mod turn;

pub(super) use conversation::NativeRuntime;
