//! Assembles the gateway, and runs it until SIGTERM or SIGINT.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use net::{address_policy::AddressPolicy, server::ServerLimits, tls::ServerTls};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;
use url::Url;
use worker_proxy::engine::sql::{DatabaseLocation, SqlStore};

use super::flags::ServiceFlags;
use crate::store::Store;
use crate::{
    a2a::{ApiState, WebhookSender, build_a2a_router},
    catalog::Catalog,
    keys::SigningKeys,
    live_policy::LivePolicy,
    partner::{PartnerService, build_broker_router},
    release::CardSigner,
    reload::ConfigWatcher,
    run::{ExecutionBackend, RunControl, RunExecutor, RunSupervisor, TurnFactory},
};

const MAX_CONNECTIONS: usize = 10_000;

pub(super) struct GatewayService {
    pub listen: SocketAddr,
    pub public_url: Option<Url>,
    pub database: DatabaseLocation,
    pub policy_file: Option<PathBuf>,
    /// See [`GatewayPolicy::is_dev_mode`](crate::policy::GatewayPolicy::is_dev_mode).
    pub is_dev_mode: bool,
    pub keys: SigningKeys,
    pub flags: ServiceFlags,
}

impl GatewayService {
    pub(super) async fn serve_until_shutdown(self, turn_factory: Option<TurnFactory>) -> anyhow::Result<()> {
        let (keys, flags) = (Arc::new(self.keys), self.flags);
        let watcher = ConfigWatcher::new(self.policy_file.iter().chain([&flags.releases]).cloned());
        let policy = Arc::new(LivePolicy::load(self.policy_file, self.is_dev_mode.then(|| keys.clone()))?);
        let public_listener =
            BoundListener::bind(self.listen, flags.tls_dir.as_deref(), flags.allow_plain_http).await?;
        let shared_tls_directory = flags.tls_dir.as_deref().filter(|_| !flags.broker_listen.ip().is_loopback());
        let broker_listener = BoundListener::bind(
            flags.broker_listen,
            flags.broker_tls_dir.as_deref().or(shared_tls_directory),
            flags.allow_plain_http,
        )
        .await?;

        let store = Arc::new(Store(SqlStore::open_as_owner(&self.database).await?));
        let partners = Arc::new(PartnerService::new(store.clone(), policy.clone()));
        let webhook_sender = Arc::new(WebhookSender::new(store.clone(), AddressPolicy::new(flags.allow_push_to))?);
        let card_signer = CardSigner::new(self.public_url.as_ref().unwrap_or(&public_listener.url), keys.clone());
        let catalog = Catalog::load(flags.releases, policy.clone(), store.clone(), card_signer).await?;
        let (backend, pool) = match turn_factory {
            Some(turn_factory) => (ExecutionBackend::Custom(turn_factory), None),
            None => {
                let pool = flags.hosts.create_pool().await?;
                (ExecutionBackend::Pool(pool.clone()), Some(pool))
            }
        };
        let broker_url = flags.broker_url.map_or_else(|| broker_listener.url.join("mcp"), Ok)?;
        let executor = RunExecutor {
            store: store.clone(),
            policy: policy.clone(),
            partners: partners.clone(),
            backend,
            broker_url,
        };
        let run_control =
            Arc::new(RunControl { store, policy, catalog, supervisor: Arc::new(RunSupervisor::new(executor)) });

        let shutdown = CancellationToken::new();
        let (mut sigterm, mut sigint) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let background_tasks = async {
            tokio::select! {
                () = run_control.supervisor.maintain_ownership(flags.owner_timeout) => {}
                () = run_control.supervisor.expire_runs(flags.retention) => {}
                () = watcher.watch_files(&run_control.policy, &run_control.catalog) => {}
                () = webhook_sender.deliver_notifications() => {}
                _ = sigterm.recv() => {}
                _ = sigint.recv() => {}
            }
            tracing::info!("stopping");
            shutdown.cancel();
            run_control.supervisor.hand_over_runs().await;
            if let Some(pool) = pool {
                pool.settle().await;
            }
        };
        let api = ApiState {
            run_control: run_control.clone(),
            signing_keys: keys,
            webhook_sender: webhook_sender.clone(),
            shutdown: shutdown.clone(),
        };
        println!("a2a-gateway is listening on {}", public_listener.url.as_str().trim_end_matches('/'));
        tokio::join!(
            background_tasks,
            public_listener.serve(build_a2a_router(api), shutdown.clone()),
            broker_listener.serve(build_broker_router(partners), shutdown.clone())
        );
        Ok(())
    }
}

/// A TCP listener with its TLS settings and base URL.
struct BoundListener {
    listener: TcpListener,
    tls: Option<ServerTls>,
    url: Url,
}

impl BoundListener {
    async fn bind(address: SocketAddr, tls_dir: Option<&Path>, allow_plain_http: bool) -> anyhow::Result<Self> {
        ensure!(
            tls_dir.is_some() || address.ip().is_loopback() || allow_plain_http,
            "tokens would reach {address} in the clear: give --tls-dir, or --allow-plain-http behind a proxy that does TLS"
        );
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let url =
            format!("{}://{}", if tls_dir.is_some() { "https" } else { "http" }, listener.local_addr()?).parse()?;
        Ok(Self { listener, tls: tls_dir.map(ServerTls::load_without_client_auth).transpose()?, url })
    }

    async fn serve(self, router: axum::Router, shutdown: CancellationToken) {
        let limits = ServerLimits { max_connections: MAX_CONNECTIONS, ..ServerLimits::default() };
        net::server::serve(self.listener, self.tls, limits, router, shutdown.cancelled()).await;
    }
}
