//! Confinement on Linux.

mod errno;
mod harden;
mod landlock_rules;
mod launcher;
mod listeners;
mod seccomp_filters;
mod signals;
mod supervisor;

pub(crate) use self::harden::harden_process;
pub(super) use self::landlock_rules::confine_files;
pub(super) use self::launcher::{Launcher, find_missing_support};
pub(crate) use self::listeners::list_listening_addresses;
