//! Tests of the codec's public API.

#![allow(clippy::unwrap_used, reason = "a panic in a test helper fails the test")]

mod a2a;
mod configure;
mod stream;
