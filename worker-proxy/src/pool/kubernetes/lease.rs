//! A run's Lease: the only record of which worker holds the run and which pod it has.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::ObjectMeta};
use sha2::{Digest, Sha256};

use super::{
    api,
    spec::{POOL_LABEL, PoolSpec, STATE_LABEL},
};

pub(super) const RUN_ID_ANNOTATION: &str = "turnbridge/run-id";
const POD_NAME_ANNOTATION: &str = "turnbridge/pod-name";
const POD_UID_ANNOTATION: &str = "turnbridge/pod-uid";
const TOKEN_KEY_ANNOTATION: &str = "turnbridge/token-key";
/// Present while the Lease names a pod that an earlier holder chose.
const INHERITED_ANNOTATION: &str = "turnbridge/inherited";
/// The TTL of a Lease with no pod. It is short, because the waiting claim of a crashed worker scales the pool up.
const WAITING_TTL: Duration = Duration::from_secs(15);

/// Identifies a claim. Waiting claims are served in the order of their keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClaimKey {
    /// By the clock of the worker that made the claim.
    pub started_at: Timestamp,
    /// The Lease's `holderIdentity`.
    pub holder: String,
}

/// The pod that a Lease names, and the key from which its turn token is derived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PodBinding {
    pub pod_name: String,
    pub pod_uid: String,
    pub key_id: String,
}

#[derive(Clone, Debug)]
pub(super) struct RunLease(pub Lease);

impl RunLease {
    /// The name holds 160 bits of a hash of both arguments, so that similar or long run ids do not collide.
    pub fn derive_name(pool_name: &str, run_id: &str) -> String {
        format!("run-{}", hex::encode(&Sha256::digest(format!("{pool_name}/{run_id}"))[..20]))
    }

    /// The label selector for the Leases of a pool's runs.
    pub fn format_selector(pool_name: &str) -> String {
        format!("{POOL_LABEL}={pool_name},{STATE_LABEL}")
    }

    pub fn new(pool: &PoolSpec, run_id: &str, key: &ClaimKey) -> Self {
        let metadata = ObjectMeta {
            name: Some(Self::derive_name(&pool.name, run_id)),
            labels: Some([(POOL_LABEL.into(), pool.name.clone())].into()),
            annotations: Some([(RUN_ID_ANNOTATION.into(), run_id.into())].into()),
            owner_references: Some(vec![pool.owner.clone()]),
            ..Default::default()
        };
        let spec = LeaseSpec {
            holder_identity: Some(key.holder.clone()),
            acquire_time: Some(MicroTime(key.started_at)),
            ..Default::default()
        };
        let mut lease = Self(Lease { metadata, spec: Some(spec) });
        lease.set_binding(pool, None);
        lease.set_renew_time();
        lease
    }

    pub fn name(&self) -> &str {
        self.0.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.0.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn resource_version(&self) -> &str {
        self.0.metadata.resource_version.as_deref().unwrap_or_default()
    }

    pub fn run_id(&self) -> &str {
        self.get_annotation(RUN_ID_ANNOTATION).unwrap_or_default()
    }

    pub fn holder(&self) -> &str {
        self.0.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
    }

    pub fn get_claim_key(&self) -> ClaimKey {
        let started_at = self.0.spec.as_ref().and_then(|spec| Some(spec.acquire_time.as_ref()?.0));
        ClaimKey { started_at: started_at.unwrap_or_default(), holder: self.holder().into() }
    }

    pub fn get_ttl(&self) -> Duration {
        let seconds = self.0.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        seconds.map_or(WAITING_TTL, Duration::from_secs)
    }

    /// How many of this run's pods have been replaced.
    pub fn get_replacement_count(&self) -> i32 {
        self.0.spec.as_ref().and_then(|spec| spec.lease_transitions).unwrap_or_default()
    }

    pub fn get_binding(&self) -> Option<PodBinding> {
        Some(PodBinding {
            pod_name: self.get_annotation(POD_NAME_ANNOTATION)?.into(),
            pod_uid: self.get_annotation(POD_UID_ANNOTATION)?.into(),
            key_id: self.get_annotation(TOKEN_KEY_ANNOTATION)?.into(),
        })
    }

    /// Whether an earlier holder chose the pod, which may therefore be running turns.
    pub fn has_inherited_pod(&self) -> bool {
        self.get_annotation(INHERITED_ANNOTATION).is_some()
    }

    pub fn to_owner_reference(&self) -> OwnerReference {
        api::create_owner_reference::<Lease>(self.name(), self.uid())
    }

    /// Names a pod, or returns to the state `waiting` if `binding` is `None`.
    pub fn set_binding(&mut self, pool: &PoolSpec, binding: Option<PodBinding>) {
        if self.get_binding().is_some_and(|previous| Some(&previous) != binding.as_ref()) {
            self.spec_mut().lease_transitions = Some(self.get_replacement_count() + 1);
            self.0.annotations_mut().remove(INHERITED_ANNOTATION);
        }
        let (state, ttl) = if binding.is_some() { ("claimed", pool.lease_ttl) } else { ("waiting", WAITING_TTL) };
        self.0.labels_mut().insert(STATE_LABEL.into(), state.into());
        self.spec_mut().lease_duration_seconds = Some(i32::try_from(ttl.as_secs()).unwrap_or(i32::MAX));
        let keys = [POD_NAME_ANNOTATION, POD_UID_ANNOTATION, TOKEN_KEY_ANNOTATION].map(String::from);
        let annotations = self.0.annotations_mut();
        match binding {
            Some(PodBinding { pod_name, pod_uid, key_id }) => {
                annotations.extend(keys.into_iter().zip([pod_name, pod_uid, key_id]));
            }
            None => annotations.retain(|key, _| !keys.contains(key)),
        }
    }

    pub fn set_holder(&mut self, holder: &str) {
        if self.holder() != holder && self.get_binding().is_some() {
            self.0.annotations_mut().insert(INHERITED_ANNOTATION.into(), "true".into());
        }
        self.spec_mut().holder_identity = Some(holder.into());
        self.set_renew_time();
    }

    /// Sets `renewTime` to the current time.
    pub fn set_renew_time(&mut self) {
        self.spec_mut().renew_time = Some(MicroTime(Timestamp::now()));
    }

    fn get_annotation(&self, key: &str) -> Option<&str> {
        self.0.annotations().get(key).map(String::as_str)
    }

    fn spec_mut(&mut self) -> &mut LeaseSpec {
        self.0.spec.get_or_insert_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_inherited_from_a_change_of_holder_until_it_is_replaced() {
        let bind_pod = |uid: &str| Some(PodBinding { pod_name: uid.into(), pod_uid: uid.into(), key_id: "k".into() });
        let pool = PoolSpec::create_example();
        let mut lease = RunLease::new(&pool, "r", &ClaimKey { started_at: Timestamp::now(), holder: "first".into() });
        lease.set_holder("second");
        lease.set_binding(&pool, bind_pod("a"));
        // A write whose response was lost is repeated.
        lease.set_holder("second");
        assert!(!lease.has_inherited_pod());
        lease.set_holder("third");
        lease.set_holder("third");
        lease.set_binding(&pool, bind_pod("a"));
        assert!(lease.has_inherited_pod());
        lease.set_binding(&pool, bind_pod("b"));
        assert!(!lease.has_inherited_pod());
    }

    #[test]
    fn runs_that_differ_only_in_a_suffix_or_in_their_pool_get_different_leases() {
        let prefix = "r".repeat(200);
        assert_ne!(
            RunLease::derive_name("p", &format!("{prefix}1")),
            RunLease::derive_name("p", &format!("{prefix}2"))
        );
        assert_ne!(RunLease::derive_name("p", "r"), RunLease::derive_name("q", "r"));
        assert!(api::validate_name("lease", &RunLease::derive_name("p", "Any/Thing é")).is_ok());
    }
}
