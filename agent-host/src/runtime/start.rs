//! Selects and starts the runtime for a run's provider.

use std::path::Path;
use std::sync::Arc;

use codec::{Failure, Provider, RunConfig};

#[cfg(feature = "copilot")]
use super::copilot::CopilotRuntime;
use super::interface::Runtime;
use super::native::NativeRuntime;
use super::settings::RuntimeSettings;

/// `config` must have passed [`RuntimeSettings::validate_config`].
/// Commands must not be able to read `private_directory`.
pub(crate) async fn start_runtime(
    settings: &RuntimeSettings,
    config: &RunConfig,
    #[cfg_attr(not(feature = "copilot"), expect(unused_variables))] private_directory: &Path,
) -> Result<Arc<dyn Runtime>, Failure> {
    match &config.provider {
        Provider::Byok(provider) => Ok(Arc::new(NativeRuntime::new(settings, provider)?)),
        #[cfg(feature = "copilot")]
        Provider::Copilot(credential) => {
            Ok(Arc::new(CopilotRuntime::start_process(settings, credential, private_directory).await?))
        }
        #[cfg(not(feature = "copilot"))]
        Provider::Copilot(_) => {
            Err(super::settings::build_copilot_unavailable_error(super::settings::NO_COPILOT_FEATURE_REASON))
        }
    }
}
