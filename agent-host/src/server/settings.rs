//! The listener's flags.

use crate::value_parsers::parse_seconds;
use anyhow::{Context, bail};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};

const DEFAULT_PORT: u16 = 8088;

#[derive(Debug, clap::Args)]
pub(crate) struct ServerSettings {
    /// The address to listen on [default: port 8088, on all addresses with --tls-dir and on loopback without]
    #[arg(long, env = "AGENT_HOST_LISTEN", value_name = "ADDR")]
    pub listen: Option<SocketAddr>,

    /// A directory with tls.crt, tls.key and the ca.crt that signs workers. All routes but /healthz then need a
    /// worker's certificate
    #[arg(long, env = "AGENT_HOST_TLS_DIR", value_name = "DIR")]
    pub tls_dir: Option<PathBuf>,

    /// Serve plain HTTP beyond loopback. Only for a service mesh that encrypts traffic and admits workers alone
    #[arg(long, env = "AGENT_HOST_ALLOW_PLAIN_HTTP", conflicts_with = "tls_dir")]
    pub allow_plain_http: bool,

    /// This pod's UID. A request that names another is refused
    #[arg(long, env = "AGENT_HOST_POD_UID", value_name = "UID")]
    pub pod_uid: Option<String>,

    /// The timeout for receiving a request's head, and then its body
    #[arg(long = "request-seconds", env = "AGENT_HOST_REQUEST_SECONDS", value_name = "N", default_value = "30", value_parser = parse_seconds)]
    pub request_timeout: Duration,

    /// The timeout of a blocked write, after which the connection is closed. The reader can resume
    #[arg(long = "stall-seconds", env = "AGENT_HOST_STALL_SECONDS", value_name = "N", default_value = "60", value_parser = parse_seconds)]
    pub write_timeout: Duration,
}

impl ServerSettings {
    /// Whether the host must listen on loopback only, because it has neither TLS nor `allow_plain_http`.
    pub(crate) fn is_loopback_only(&self) -> bool {
        self.tls_dir.is_none() && !self.allow_plain_http
    }

    pub(crate) async fn bind_listener(&self) -> anyhow::Result<TcpListener> {
        let address = match self.listen {
            Some(address) if self.is_loopback_only() && !address.ip().is_loopback() => {
                bail!("listening on {address} needs --tls-dir, or --allow-plain-http behind a service mesh")
            }
            Some(address) => address,
            None if self.is_loopback_only() => (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            // A cluster may have either IP family, and a kernel may have no IPv6 at all.
            None => match bind_dual_stack() {
                Ok(listener) => return Ok(listener),
                Err(_) => (Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into(),
            },
        };
        TcpListener::bind(address).await.with_context(|| format!("could not listen on {address}"))
    }
}

fn bind_dual_stack() -> std::io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())?;
    socket.listen(1024)
}
