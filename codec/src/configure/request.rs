//! The request and response of `POST /configure`.

use super::run_config::{RunConfig, create_invalid_error};
use super::wire::{self, MIN_TOKEN_LENGTH};
use crate::failure::Failure;
use crate::ids::RunId;
use crate::secret::Secret;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The body of `POST /configure`.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigureRequest {
    /// The run.
    pub config: RunConfig,
    /// The bearer token that authenticates every later request.
    pub turn_token: Secret,
}

impl ConfigureRequest {
    /// Reads and validates a body, and discards the credentials that its purpose does not need.
    pub fn from_json(body: &[u8]) -> Result<Self, Failure> {
        let (config, turn_token) = wire::parse_body(body)?;
        let token = turn_token.expose();
        if token.len() < MIN_TOKEN_LENGTH || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(create_invalid_error(format!(
                "turnBearerToken needs at least {MIN_TOKEN_LENGTH} visible ASCII characters"
            )));
        }
        config.validate()?;
        Ok(Self { config: config.drop_unneeded_credentials(), turn_token })
    }

    /// The body, with the credentials that its purpose needs in the clear.
    pub fn to_json(&self) -> Result<Vec<u8>, Failure> {
        wire::serialize_body(self.config.clone().drop_unneeded_credentials(), &self.turn_token)
    }
}

#[cfg(feature = "schema")]
crate::schema::inline_schema!(ConfigureRequest, schemars::SchemaGenerator::subschema_for::<wire::ConfigureBody>);

/// The reply to a successful `POST /configure`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[cfg_attr(feature = "schema", schemars(rename = "Configured"))]
pub struct ConfigureResponse {
    /// Always true.
    pub configured: bool,
    /// The run that the host now belongs to.
    pub run_id: RunId,
    /// The tools' working directory, if the run has one.
    pub effective_working_directory: Option<PathBuf>,
}
