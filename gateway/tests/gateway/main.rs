//! The real `a2a-gateway` with real hosts and a scripted model, seen through its HTTP interface and its commands.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "in tests, a panic reports the failure")]

mod approvals;
mod bench;
mod commands;
mod durability;
mod harness;
mod identity;
mod interop;
mod monitoring;
mod observability;
mod partners;
mod push;
mod releases;
mod tasks;
mod upgrade;
