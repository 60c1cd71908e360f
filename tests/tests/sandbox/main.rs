//! Tests the sandbox, the tools and approvals through a real host.
#![cfg(target_os = "linux")]

mod approvals;
mod arguments;
mod benchmarks;
mod commands;
mod confinement;
mod edits;
mod fetch;
mod files;
mod fixture;
mod previews;
mod redaction;
mod search;
mod toolchains;
