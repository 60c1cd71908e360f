//! Flags and value parsers that several subcommands share.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use net::address_policy::AllowedDestination;
use url::Url;
use worker_proxy::engine::sql::DatabaseLocation;

use super::hosts::HostFlags;

#[derive(clap::Args)]
pub(super) struct ServiceFlags {
    /// The directory of release files. Changes apply without a restart
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_RELEASES")]
    pub releases: PathBuf,
    /// A directory with tls.crt and tls.key. Without it, only loopback addresses are served
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_TLS_DIR")]
    pub tls_dir: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, behind a proxy or a mesh that does TLS
    #[arg(long, env = "A2A_GATEWAY_ALLOW_PLAIN_HTTP")]
    pub allow_plain_http: bool,
    /// The address of the MCP broker, from which hosts get their partner tools
    #[arg(long, value_name = "ADDR", env = "A2A_GATEWAY_BROKER_LISTEN", default_value = "127.0.0.1:0")]
    pub broker_listen: SocketAddr,
    /// Where hosts that have no broker setting of their own reach it [default: /mcp at --broker-listen]
    #[arg(long, value_name = "URL", env = "A2A_GATEWAY_BROKER_URL")]
    pub broker_url: Option<Url>,
    /// A directory with the broker's tls.crt and tls.key [default: --tls-dir, unless the broker is on loopback]
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_BROKER_TLS_DIR")]
    pub broker_tls_dir: Option<PathBuf>,
    /// Private addresses, CIDR ranges or host names that push notifications may go to
    #[arg(long, value_name = "DESTINATION", env = "A2A_GATEWAY_ALLOW_PUSH_TO", value_delimiter = ',')]
    pub allow_push_to: Vec<AllowedDestination>,
    /// How long a run, with its prompt, answer and receipts, is kept after it has ended
    #[arg(long, value_name = "DURATION", env = "A2A_GATEWAY_RETENTION", default_value = "7d", value_parser = parse_duration)]
    pub retention: Duration,
    /// How long a gateway may miss heartbeats before a peer adopts its runs. Use the same value on all replicas
    #[arg(long, value_name = "DURATION", env = "A2A_GATEWAY_OWNER_TIMEOUT", default_value = "10s", value_parser = parse_duration)]
    pub owner_timeout: Duration,
    #[command(flatten)]
    pub hosts: HostFlags,
}

#[derive(clap::Args)]
pub(super) struct DatabaseFlag {
    /// A SQLite file, or a postgres:// URL. Pass a URL with a password by the variable
    #[arg(
        long,
        env = "A2A_GATEWAY_DATABASE",
        hide_env_values = true,
        default_value = "/var/lib/turnbridge/gateway.db"
    )]
    database: String,
}

impl DatabaseFlag {
    /// Not parsed by clap, whose errors would quote the password.
    pub(super) fn parse_location(&self) -> anyhow::Result<DatabaseLocation> {
        self.database.trim().parse()
    }
}

pub(super) fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    let span: jiff::Span = text.parse().ok().context("expected a duration such as 500ms, 10s, 12h or 30d")?;
    let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours())?;
    anyhow::ensure!(duration.is_positive(), "the duration must be positive");
    Ok(duration.unsigned_abs())
}
