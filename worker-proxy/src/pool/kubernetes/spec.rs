//! A pool's specification, which the chart writes to a ConfigMap of the pool's name, and the labels of its objects.

use std::{sync::Arc, time::Duration};

use codec::ErrorCode;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{ResourceExt, api::ListParams};
use tokio::sync::watch::Receiver;

use super::{
    api::{self, Cluster},
    watch::{self, WatchTask},
};
use crate::error::Error;

pub(super) const POOL_LABEL: &str = "turnbridge/pool";
/// `standby` or `claimed` on a pod; `waiting` or `claimed` on a run's Lease.
pub(super) const STATE_LABEL: &str = "turnbridge/state";

/// The controller that creates a pool's standby pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum PoolBackend {
    Deployment,
    AgentSandbox,
}

#[derive(Clone, Debug)]
pub(super) struct PoolSpec {
    pub name: String,
    pub backend: PoolBackend,
    pub min_warm: u32,
    pub max_warm: u32,
    pub scale_down_delay: Duration,
    pub lease_ttl: Duration,
    /// The ConfigMap, which owns the pool's Leases so that uninstalling deletes them.
    pub owner: OwnerReference,
}

impl PoolSpec {
    fn parse(config_map: &ConfigMap) -> Result<Self, Error> {
        let name = config_map.name_any();
        let create_error = |key: &str| {
            Error::permanent(
                ErrorCode::PoolInvalid,
                format!("`{key}` is missing or invalid in the pool's ConfigMap {name}"),
            )
        };
        let get_value = |key: &str| config_map.data.as_ref()?.get(key).map(|value| value.trim());
        let parse_number = |key: &str, minimum: u32| {
            let number = get_value(key).and_then(|value| value.parse::<u32>().ok());
            number.filter(|number| *number >= minimum).ok_or_else(|| create_error(key))
        };
        let backend =
            get_value("backend").and_then(|value| value.parse().ok()).ok_or_else(|| create_error("backend"))?;
        let min_warm = parse_number("minWarm", 0)?;
        Ok(Self {
            backend,
            min_warm,
            max_warm: parse_number("maxWarm", min_warm.max(1))?,
            scale_down_delay: Duration::from_secs(parse_number("scaleDownAfterSeconds", 0)?.into()),
            lease_ttl: Duration::from_secs(parse_number("leaseSeconds", 10)?.into()),
            owner: api::create_owner_reference::<ConfigMap>(&name, &config_map.uid().unwrap_or_default()),
            name,
        })
    }

    /// The name of the Lease that the pool's managers renew, to show that one is running.
    pub fn get_heartbeat_name(&self) -> String {
        format!("{}-heartbeat", self.name)
    }
}

#[cfg(test)]
impl PoolSpec {
    pub fn create_example() -> Self {
        Self {
            name: "p".into(),
            backend: PoolBackend::Deployment,
            min_warm: 2,
            max_warm: 10,
            scale_down_delay: Duration::from_secs(300),
            lease_ttl: Duration::from_secs(300),
            owner: Default::default(),
        }
    }
}

/// Keeps a pool's specification current across upgrades and reinstalls.
pub(super) struct SpecWatch {
    pub pool_name: String,
    namespace: String,
    latest_spec: Receiver<Option<Result<Arc<PoolSpec>, Error>>>,
    _task: WatchTask,
}

impl SpecWatch {
    pub async fn start(cluster: &Cluster, pool_name: &str) -> Result<Self, Error> {
        api::validate_name("pool", pool_name)?;
        let parse = |config_map: &ConfigMap| PoolSpec::parse(config_map).map(Arc::new);
        let watch_future =
            watch::watch_object("read the pool's ConfigMap", cluster.namespaced_api(), (), pool_name, parse);
        let (latest_spec, _task) = watch_future.await.map_err(|mut error| {
            // The chart's Role lists its pools by name, so a mistyped name is forbidden rather than not found.
            if error.code == ErrorCode::KubernetesForbidden {
                error.message += "; either there is no such pool, or this account lacks the chart's worker Role";
            }
            error
        })?;
        Ok(Self { pool_name: pool_name.into(), namespace: cluster.namespace().into(), latest_spec, _task })
    }

    pub fn get_latest(&self) -> Result<Arc<PoolSpec>, Error> {
        let latest_spec = self.latest_spec.borrow().clone();
        latest_spec.unwrap_or_else(|| Err(create_not_found_error(&format!("pool {}", self.pool_name), &self.namespace)))
    }

    /// A receiver that is notified of each later change.
    pub fn subscribe(&self) -> Receiver<impl Send + Sync + use<>> {
        self.latest_spec.clone()
    }
}

/// Returns `pool_names`, or if that is empty, the names of all pools in the namespace.
pub(super) async fn resolve_pool_names(cluster: &Cluster, pool_names: &[String]) -> Result<Vec<String>, Error> {
    if !pool_names.is_empty() {
        return Ok(pool_names.to_vec());
    }
    let (config_maps, params) = (cluster.namespaced_api::<ConfigMap>(), ListParams::default().labels(POOL_LABEL));
    let list = api::send_with_retry("find the pools without --pool", || config_maps.list_metadata(&params)).await?.ok();
    let names: Vec<_> = list.iter().flatten().map(ResourceExt::name_any).collect();
    if names.is_empty() { Err(create_not_found_error("pool", cluster.namespace())) } else { Ok(names) }
}

fn create_not_found_error(subject: &str, namespace: &str) -> Error {
    let message = format!("there is no {subject} in the namespace {namespace}: install the chart, or set --namespace");
    Error::retryable(ErrorCode::PoolNotFound, message)
}
