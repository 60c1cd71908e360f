//! Hosts at known addresses, which the user starts.

use super::interface::{Pool, instrument_claim};
use super::token::TokenKey;
use crate::client::{HostAddress, HostClient, HostState};
use crate::error::{Error, ErrorKind};
use crate::run::{Claim, Run};
use async_trait::async_trait;
use codec::{ErrorCode, RunConfig, RunId, route};
use futures::future::join_all;
use net::tls::ClientTls;
use serde::de::IgnoredAny;
use url::Url;

/// A list of hosts. They outlive the worker, so any process with the same key can attach to their runs.
///
/// Releasing a run ends its host, whichever worker does it. Whoever started the host must replace it.
#[derive(Clone, Debug)]
pub struct FixedPool {
    hosts: Vec<HostAddress>,
    key: TokenKey,
}

type HostProbeResult = Result<(HostClient, HostState), Error>;

/// Releases a run by asking its host to exit, since this pool does not control the process.
struct FixedClaim(HostClient);

#[async_trait]
impl Claim for FixedClaim {
    async fn release(&self) -> Result<(), Error> {
        match self.0.post(route::RELEASE, &serde_json::Map::new()).await {
            // These two errors mean that the host has exited already. Its replacement may serve another run.
            Err(error) if error.kind != ErrorKind::HostGone && error.code != ErrorCode::Unauthenticated => Err(error),
            Ok(IgnoredAny) | Err(_) => Ok(()),
        }
    }
}

impl FixedPool {
    /// Without `tls` the hosts must be on this machine, since `/configure` carries credentials.
    pub fn new(urls: impl IntoIterator<Item = Url>, tls: Option<ClientTls>, key: TokenKey) -> Result<Self, Error> {
        let hosts: Vec<_> = urls.into_iter().map(|url| HostAddress { url, tls: tls.clone(), pod_uid: None }).collect();
        if let Some(HostAddress { url, .. }) =
            hosts.iter().find(|host| host.tls.is_none() && !net::is_loopback(&host.url))
        {
            let message = format!("{url} is not on this machine, so it needs https:// and a worker's TLS directory");
            return Err(Error::permanent(ErrorCode::HostAddressInvalid, message));
        }
        hosts.iter().try_for_each(HostAddress::validate_scheme)?;
        Ok(Self { hosts, key })
    }

    async fn probe_hosts(&self, run_id: &RunId) -> Vec<HostProbeResult> {
        let probes = self.hosts.iter().map(|address| async {
            let client = HostClient::new(address.clone(), self.key.derive_token(run_id, address.url.as_str()))?;
            let add_url = |error: Error| Error { message: format!("{}: {error}", address.url), ..error };
            let state = client.probe().await.map_err(add_url)?;
            Ok((client, state))
        });
        join_all(probes).await
    }

    async fn find_or_configure_host(&self, config: &RunConfig) -> Result<Run, Error> {
        let probes = self.probe_hosts(&config.run_id).await;
        if let Some(run) = find_run(&probes, &config.run_id) {
            return Ok(run);
        }
        // An unreachable host may have this run already, and a second host could run its turns again.
        let is_unreachable = |error: &Error| error.kind == ErrorKind::Unreachable;
        if let Some(error) = probes.iter().filter_map(|probe| probe.as_ref().err()).find(|error| is_unreachable(error))
        {
            return Err(error.clone());
        }
        let mut last_error =
            Error::retryable(ErrorCode::PoolExhausted, "no host is in standby; a host serves one run, so restart it");
        for probe in probes {
            match probe {
                Ok((client, HostState::Standby)) => match client.configure(config).await {
                    Ok(_) => return Ok(create_run(&client, &config.run_id)),
                    Err(error) if error.retryable && !is_unreachable(&error) => last_error = error,
                    Err(error) => return Err(error),
                },
                Ok(_) => {}
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

fn create_run(client: &HostClient, run_id: &RunId) -> Run {
    Run::new(run_id.clone(), client.clone(), FixedClaim(client.clone()))
}

fn find_run(probes: &[HostProbeResult], run_id: &RunId) -> Option<Run> {
    let (client, _) = probes.iter().flatten().find(|(_, state)| *state == HostState::OwnRun)?;
    Some(create_run(client, run_id))
}

#[async_trait]
impl Pool for FixedPool {
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error> {
        instrument_claim(&config.run_id, self.find_or_configure_host(&config)).await
    }

    async fn attach(&self, run_id: &RunId) -> Result<Run, Error> {
        let probes = self.probe_hosts(run_id).await;
        // A host whose probe failed may have the run, so its error takes precedence over `run_not_found`.
        let probe_error = probes.iter().find_map(|probe| probe.as_ref().err().cloned());
        find_run(&probes, run_id).ok_or_else(|| probe_error.unwrap_or_else(|| Error::run_not_found(run_id)))
    }
}
