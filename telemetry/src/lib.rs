//! What Turnbridge measures and traces, and how its programs export that and their logs.
//!
//! Libraries only emit: a [`TraceSpan`] is a `tracing` span, and the [`metrics`] go to the facade of that name. Both do
//! nothing until a program installs an exporter, which ours do through the `program` feature.

pub mod metrics;
#[cfg(feature = "program")]
mod program;
mod trace;

#[cfg(feature = "program")]
pub use program::{Exporters, Program, TelemetryFlags, get_collector_url};
pub use trace::{TraceParent, TraceSpan};
