//! The A2A 1.0 data model, read from any valid ProtoJSON and written in its canonical form.
//!
//! Types and fields have the names and meanings of `a2a.proto` v1.0.1.

#![allow(missing_docs, reason = "the specification documents each field")]

mod card;
mod error;
mod message;
mod task;
mod version;

pub use card::*;
pub use error::{Error, ErrorKind};
pub use message::*;
pub use task::*;
pub use version::{VERSION, VERSION_HEADER, check_version};
