//! The HTTP/1.1 accept loop, with the limits that a server on a shared network needs.

use crate::tls::ServerTls;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::{Service, ServiceExt};

/// How long responses may take to finish once the server stops.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// A journal treats bytes in the socket's buffer as sent, so the buffer must be smaller than the amount of sent data
/// that a journal retains for replay. Linux doubles this value.
const SEND_BUFFER_BYTES: usize = 512 << 10;

/// The client of a connection. Every request has one as an extension.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The client's address.
    pub address: SocketAddr,
    /// Whether the client presented a certificate. One that fails verification ends the handshake.
    pub has_certificate: bool,
}

/// The connection limit and timeouts of one server.
#[derive(Clone, Copy, Debug)]
pub struct ServerLimits {
    /// The maximum number of concurrent connections. Up to as many more get a 503, and further ones are closed.
    pub max_connections: usize,
    /// The timeout for a TLS handshake and for reading a request's headers, and thus for an idle connection.
    pub header_timeout: Duration,
    /// A peer that accepts no byte for this long is dropped. Linux only.
    pub write_timeout: Duration,
}

impl Default for ServerLimits {
    fn default() -> Self {
        Self { max_connections: 256, header_timeout: Duration::from_secs(30), write_timeout: Duration::from_secs(60) }
    }
}

/// Serves `service`, such as an [`axum::Router`], until `shutdown_signal` resolves.
pub async fn serve<S>(
    listener: TcpListener,
    tls: Option<ServerTls>,
    limits: ServerLimits,
    service: S,
    shutdown_signal: impl Future,
) where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + Sync + 'static,
{
    let (connections, shutdown) = (TaskTracker::new(), CancellationToken::new());
    let mut shutdown_signal = pin!(shutdown_signal);
    loop {
        let accept_result = tokio::select! {
            accept_result = listener.accept() => accept_result,
            _ = &mut shutdown_signal => break,
        };
        match accept_result {
            Ok((socket, address)) if connections.len() < 2 * limits.max_connections => {
                let service = (connections.len() < limits.max_connections).then(|| service.clone());
                let connection = Connection { address, limits, service, shutdown: shutdown.clone() };
                connections.spawn(connection.serve_and_log_error(socket, tls.clone()));
            }
            Ok(_) => {}
            Err(error) => {
                // The usual cause is file descriptor exhaustion, where an immediate retry would busy-loop.
                tracing::warn!(%error, "could not accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    shutdown.cancel();
    connections.close();
    let _ = timeout(SHUTDOWN_TIMEOUT, connections.wait()).await;
}

struct Connection<S> {
    address: SocketAddr,
    limits: ServerLimits,
    /// `None` for a connection beyond the limit.
    service: Option<S>,
    shutdown: CancellationToken,
}

impl<S> Connection<S>
where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + Sync + 'static,
{
    async fn serve_and_log_error(self, socket: TcpStream, tls: Option<ServerTls>) {
        let address = self.address;
        if let Err(error) = self.accept_and_serve(socket, tls).await {
            tracing::debug!(%address, %error, "a connection failed");
        }
    }

    async fn accept_and_serve(self, socket: TcpStream, tls: Option<ServerTls>) -> Result<(), axum::BoxError> {
        // With Nagle's algorithm, the second of two small events waits 40 ms for an acknowledgement.
        socket.set_nodelay(true)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_BYTES)?;
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(
            &socket,
            self.limits.write_timeout.as_millis().min(i32::MAX as u128) as u32,
        )?;
        let Some(tls) = tls else { return Ok(self.serve_http(socket, false).await?) };
        let socket = timeout(self.limits.header_timeout, TlsAcceptor::from(tls.get_config()).accept(socket)).await??;
        let has_certificate = socket.get_ref().1.peer_certificates().is_some();
        Ok(self.serve_http(socket, has_certificate).await?)
    }

    async fn serve_http(self, io: impl AsyncRead + AsyncWrite + Unpin, has_certificate: bool) -> hyper::Result<()> {
        let Self { address, limits, service, shutdown } = self;
        let handler = hyper::service::service_fn(|mut request: Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(Peer { address, has_certificate });
            let service = service.clone();
            async move {
                match service {
                    Some(service) => service.oneshot(request.map(Body::new)).await,
                    None => Ok(build_overload_response(limits.max_connections)),
                }
            }
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(limits.header_timeout);
        let mut connection = pin!(http.serve_connection(TokioIo::new(io), handler));
        if let Some(result) = shutdown.run_until_cancelled(connection.as_mut()).await {
            return result;
        }
        connection.as_mut().graceful_shutdown();
        connection.await
    }
}

fn build_overload_response(limit: usize) -> Response {
    let message = format!("this server is at its limit of {limit} connections\n");
    (StatusCode::SERVICE_UNAVAILABLE, [(header::CONNECTION, "close"), (header::RETRY_AFTER, "1")], message)
        .into_response()
}
