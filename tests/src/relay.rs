//! A TCP relay on loopback that breaks connections at chosen byte offsets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Resets both sides.
    Reset,
    /// Forwards nothing more in this direction, and leaves the connection open.
    Stall,
    /// Shuts down this direction, and continues to forward the other.
    HalfClose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Request,
    Reply,
}

/// A fault that is injected into one connection once `offset` bytes have passed in `direction`.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub direction: Direction,
    pub offset: u64,
}

/// A fault-injecting TCP relay. Closes its listener and connections when dropped.
pub struct Relay {
    pub url: Url,
    fault_counts: Arc<[[AtomicUsize; 3]; 2]>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Relays to `target`, and calls `choose_fault` for each new connection's fault.
    pub async fn start(target: &Url, mut choose_fault: impl FnMut() -> Option<Fault> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", target.scheme(), listener.local_addr().unwrap()).parse().unwrap();
        let target: SocketAddr = target.authority().parse().unwrap();
        let fault_counts = Arc::<[[AtomicUsize; 3]; 2]>::default();
        let counts = fault_counts.clone();
        let task = tokio::spawn(async move {
            let mut connection_tasks = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connection_tasks.spawn(relay_connection(client, target, choose_fault(), counts.clone()));
                while connection_tasks.try_join_next().is_some() {}
            }
        });
        Self { url, fault_counts, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns the number of connections that had a fault of `kind` in `direction`.
    pub fn count_faults(&self, direction: Direction, kind: FaultKind) -> usize {
        self.fault_counts[direction as usize][kind as usize].load(Relaxed)
    }
}

async fn relay_connection(
    mut client: TcpStream,
    target: SocketAddr,
    fault: Option<Fault>,
    fault_counts: Arc<[[AtomicUsize; 3]; 2]>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let forward_bytes = async |mut reader: ReadHalf<'_>, mut writer: WriteHalf<'_>, direction| {
        let fault = fault.filter(|fault| fault.direction == direction);
        let fault_offset = fault.map_or(u64::MAX, |fault| fault.offset);
        let forwarded_bytes = tokio::io::copy(&mut (&mut reader).take(fault_offset), &mut writer).await?;
        let Some(Fault { kind, .. }) = fault.filter(|_| forwarded_bytes == fault_offset) else {
            return writer.shutdown().await;
        };
        fault_counts[direction as usize][kind as usize].fetch_add(1, Relaxed);
        match kind {
            FaultKind::Reset => return Err(std::io::ErrorKind::ConnectionReset.into()),
            FaultKind::HalfClose => writer.shutdown().await?,
            // Neither side sees a disconnect. The connection lasts as long as the relay.
            FaultKind::Stall => std::future::pending().await,
        }
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await.map(drop)
    };
    let result = tokio::try_join!(
        forward_bytes(from_client, to_server, Direction::Request),
        forward_bytes(from_server, to_client, Direction::Reply)
    );
    if result.is_err() {
        client.set_zero_linger()?;
        server.set_zero_linger()?;
    }
    Ok(())
}
