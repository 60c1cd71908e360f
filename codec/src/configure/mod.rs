//! `POST /configure`: the settings and credentials that assign a run to a standby host.

mod provider;
mod purpose;
mod request;
mod run_config;
mod wire;
mod workspace;

pub use provider::{ByokProvider, CopilotCredential, Provider, ProviderType, WireApi};
pub use purpose::Purpose;
pub use request::{ConfigureRequest, ConfigureResponse};
pub use run_config::RunConfig;
pub use workspace::{CheckoutSpec, CommitAuthor, WorkspaceSpec};
