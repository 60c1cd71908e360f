//! The host's HTTP server.

mod a2a;
mod configure;
mod error;
mod guard;
mod service;
mod settings;

#[cfg(test)]
pub(crate) use service::build_run_router;
pub(crate) use service::build_service;
pub(crate) use settings::ServerSettings;
