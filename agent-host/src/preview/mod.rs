//! Previews: sandboxed processes, such as a development server, that outlive their turn and end with the run.

mod error;
mod manager;
mod routes;
mod session;

pub(crate) use self::error::PreviewError;
pub(crate) use self::manager::PreviewManager;
pub(crate) use self::routes::build_routes;
