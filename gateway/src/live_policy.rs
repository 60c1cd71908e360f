//! The active policy, with the authenticator and partner clients built from it. A reload replaces them atomically.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use parking_lot::RwLock;

use crate::{
    identity::Authenticator, keys::SigningKeys, name::Name, outbound_connection::OutboundConnection,
    policy::GatewayPolicy,
};

pub(crate) struct LivePolicy {
    policy_file: Option<PathBuf>,
    /// Set by `dev`, which trusts the tokens that these keys sign.
    dev_keys: Option<Arc<SigningKeys>>,
    active: RwLock<Arc<ActivePolicy>>,
}

pub(crate) struct ActivePolicy {
    pub policy: GatewayPolicy,
    pub authenticator: Authenticator,
    /// Keyed by tenant name and connection name.
    partners: HashMap<(Name, Name), Arc<OutboundConnection>>,
}

impl LivePolicy {
    pub(crate) fn load(policy_file: Option<PathBuf>, dev_keys: Option<Arc<SigningKeys>>) -> anyhow::Result<Self> {
        let policy = read_policy(policy_file.as_deref(), dev_keys.is_some())?;
        Ok(Self { active: RwLock::new(ActivePolicy::build(policy, dev_keys.as_deref(), None)?), policy_file, dev_keys })
    }

    pub(crate) fn get_active(&self) -> Arc<ActivePolicy> {
        self.active.read().clone()
    }

    /// Reads the file again. The active policy stays if the file is invalid or unchanged.
    pub(crate) fn reload(&self) -> anyhow::Result<()> {
        let policy = read_policy(self.policy_file.as_deref(), self.dev_keys.is_some())?;
        let previous_policy = self.get_active();
        if policy != previous_policy.policy {
            let active = ActivePolicy::build(policy, self.dev_keys.as_deref(), Some(&previous_policy.authenticator))?;
            *self.active.write() = active;
            tracing::info!("policy reloaded");
        }
        Ok(())
    }
}

fn read_policy(policy_file: Option<&Path>, is_dev_mode: bool) -> anyhow::Result<GatewayPolicy> {
    Ok(GatewayPolicy { is_dev_mode, ..policy_file.map(GatewayPolicy::read).transpose()?.unwrap_or_default() })
}

impl ActivePolicy {
    fn build(
        policy: GatewayPolicy,
        dev_keys: Option<&SigningKeys>,
        previous: Option<&Authenticator>,
    ) -> anyhow::Result<Arc<Self>> {
        let mut partners = HashMap::new();
        for (tenant, name, connection) in policy.list_connections() {
            let Some(outbound) = &connection.outbound else { continue };
            let partner =
                OutboundConnection::new(outbound).with_context(|| format!("connection {name} of tenant {tenant}"))?;
            partners.insert((tenant.clone(), name.clone()), Arc::new(partner));
        }
        Ok(Arc::new(Self { authenticator: Authenticator::new(&policy, dev_keys, previous)?, partners, policy }))
    }

    pub(crate) fn get_partner(&self, tenant: &Name, connection: &Name) -> Option<Arc<OutboundConnection>> {
        self.partners.get(&(tenant.clone(), connection.clone())).cloned()
    }
}
