//! `a2a-gateway token`.

use std::{path::PathBuf, time::Duration};

use serde_json::json;

use super::{data_dir, flags::parse_duration};
use crate::{
    identity::DEV_ISSUER,
    name::Name,
    policy::{SUBMIT_SCOPE, Scope},
};

#[derive(clap::Args)]
pub(super) struct TokenArgs {
    /// The directory given to `dev`
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_DATA")]
    data: PathBuf,
    /// The caller's tenant
    #[arg(long)]
    tenant: Name,
    /// Who is calling
    #[arg(long)]
    subject: String,
    /// The workload that acts for the subject, which is then recorded as the delegated user
    #[arg(long)]
    actor: Option<String>,
    /// Scopes, separated by spaces: runs:submit, runs:approve and names of operations
    #[arg(long, default_value = SUBMIT_SCOPE)]
    scope: String,
    /// How long the token lasts
    #[arg(long, value_name = "DURATION", default_value = "12h", value_parser = parse_duration)]
    lifetime: Duration,
}

impl TokenArgs {
    pub(super) fn sign_token(&self) -> anyhow::Result<String> {
        if let Err(error_message) = Scope::parse(&self.scope).validate() {
            eprintln!("warning: {error_message}");
        }
        let now = jsonwebtoken::get_current_timestamp();
        let mut claims = json!({
            "iss": DEV_ISSUER,
            "aud": DEV_ISSUER,
            "sub": self.subject,
            "tenant": self.tenant,
            "scope": self.scope,
            "iat": now,
            "exp": now + self.lifetime.as_secs(),
        });
        if let Some(actor) = &self.actor {
            claims["act"] = json!({"sub": actor});
        }
        data_dir::load_or_create_keys(&self.data)?.sign_token(&claims)
    }
}
