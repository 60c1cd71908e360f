//! Connections to a host. They ignore proxy variables and the system's certificate authorities.

use hyper_rustls::{FixedServerNameResolver, HttpsConnector};
use hyper_util::client::legacy::connect::HttpConnector;
use net::tls::{ClientTls, HOST_NAME};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tower::Service;

/// A killed worker loses what its socket had buffered, and the host may keep only 4 MiB of what it has sent. Without
/// a fixed size, Linux may grow the buffer past that.
const RECEIVE_BUFFER_BYTES: usize = 512 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

type TcpHttpsConnector = HttpsConnector<HttpConnector>;

#[derive(Clone)]
pub(crate) struct HostConnector {
    tcp: HttpConnector,
    tls: Option<ClientTls>,
}

impl HostConnector {
    pub(crate) fn new(tls: Option<ClientTls>) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(tls.is_none());
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_recv_buffer_size(Some(RECEIVE_BUFFER_BYTES));
        // `/configure` may send nothing for minutes, so only TCP keepalive can detect that its pod has terminated.
        tcp.set_keepalive(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_retries(Some(3));
        Self { tcp, tls }
    }
}

impl Service<http::Uri> for HostConnector {
    type Response = <TcpHttpsConnector as Service<http::Uri>>::Response;
    type Error = <TcpHttpsConnector as Service<http::Uri>>::Error;
    type Future = <TcpHttpsConnector as Service<http::Uri>>::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: http::Uri) -> Self::Future {
        let Self { mut tcp, tls } = self.clone();
        Box::pin(async move {
            let Some(tls) = tls else { return Ok(tcp.call(uri).await?.into()) };
            let server_name = Arc::new(FixedServerNameResolver::new(HOST_NAME.try_into()?));
            HttpsConnector::new(tcp, tls.get_config(), true, server_name).call(uri).await
        })
    }
}
