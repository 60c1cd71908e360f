//! The flags of `serve` and `dev`, which start the same service.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::ensure;
use url::Url;

use super::{
    data_dir,
    flags::{DatabaseFlag, ServiceFlags},
    service::GatewayService,
};
use crate::keys::SigningKeys;

#[derive(clap::Args)]
pub(super) struct ServeArgs {
    /// The address for callers
    #[arg(long, value_name = "ADDR", env = "A2A_GATEWAY_LISTEN", default_value = "0.0.0.0:8443")]
    listen: SocketAddr,
    /// Where callers reach the gateway. Cards name it
    #[arg(long, value_name = "URL", env = "A2A_GATEWAY_PUBLIC_URL", value_parser = parse_base_url)]
    public_url: Url,
    #[command(flatten)]
    database: DatabaseFlag,
    /// Issuers, tenants, limits and partner connections. Changes apply without a restart
    #[arg(long, value_name = "FILE", env = "A2A_GATEWAY_POLICY")]
    policy: PathBuf,
    /// An ECDSA P-256 key in PEM, to sign cards. Repeat it to publish older keys too; the first signs
    #[arg(long, value_name = "FILE", env = "A2A_GATEWAY_SIGNING_KEY", value_delimiter = ',', required = true)]
    signing_key: Vec<PathBuf>,
    #[command(flatten)]
    common: ServiceFlags,
}

#[derive(clap::Args)]
pub(super) struct DevArgs {
    /// The address for callers
    #[arg(long, value_name = "ADDR", env = "A2A_GATEWAY_LISTEN", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where callers reach the gateway, if not at --listen. Cards name it
    #[arg(long, value_name = "URL", env = "A2A_GATEWAY_PUBLIC_URL", value_parser = parse_base_url)]
    public_url: Option<Url>,
    /// The directory for the database and the signing key. It is created if missing
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_DATA")]
    data: PathBuf,
    /// Further issuers, limits and partner connections. Changes apply without a restart
    #[arg(long, value_name = "FILE", env = "A2A_GATEWAY_POLICY")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    common: ServiceFlags,
}

impl ServeArgs {
    pub(super) fn into_service(self) -> anyhow::Result<GatewayService> {
        ensure!(self.common.hosts.has_host_source(), "choose where runs execute: --pool, --host or --local-hosts");
        Ok(GatewayService {
            listen: self.listen,
            public_url: Some(self.public_url),
            database: self.database.parse_location()?,
            policy_file: Some(self.policy),
            is_dev_mode: false,
            keys: SigningKeys::load(&self.signing_key)?,
            flags: self.common,
        })
    }
}

impl DevArgs {
    pub(super) fn into_service(self) -> anyhow::Result<GatewayService> {
        Ok(GatewayService {
            listen: self.listen,
            public_url: self.public_url,
            database: data_dir::get_database_location(&self.data),
            policy_file: self.policy,
            is_dev_mode: true,
            keys: data_dir::load_or_create_keys(&self.data)?,
            flags: self.common,
        })
    }
}

fn parse_base_url(text: &str) -> anyhow::Result<Url> {
    let url: Url = text.parse()?;
    let is_base_url =
        url.query().is_none() && url.fragment().is_none() && url.username().is_empty() && url.password().is_none();
    ensure!(
        is_base_url && matches!(url.scheme(), "http" | "https"),
        "expected a URL such as https://agents.example.com"
    );
    Ok(url)
}
