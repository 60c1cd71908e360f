//! Pods from kubernetes-sigs/agent-sandbox. The run's Lease owns a SandboxClaim, to which the controller assigns a pod.
//!
//! The SandboxClaim has no `shutdownTime`: that time is absolute, so an API outage would expire live runs.

use async_trait::async_trait;
use codec::ErrorCode;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, PostParams},
};
use serde::Deserialize;
use serde_json::json;

use super::{interface::PodSource, reservation::CandidatePod};
use crate::{
    error::Error,
    pool::kubernetes::{
        api::{self, ApiResponse, Cluster},
        lease::{ClaimKey, PodBinding, RUN_ID_ANNOTATION, RunLease},
        pod::{HostPod, PodPhase, convert_creation_failure},
        spec::POOL_LABEL,
        watch::watch_object,
    },
};

/// Set on a Sandbox whose pod has a different name.
const POD_NAME_ANNOTATION: &str = "agents.x-k8s.io/pod-name";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SandboxClaimStatus {
    conditions: Vec<Condition>,
    sandbox: SandboxRef,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SandboxRef {
    name: String,
}

impl SandboxClaimStatus {
    fn from_claim(claim: &DynamicObject) -> Self {
        Self::deserialize(&claim.data["status"]).unwrap_or_default()
    }

    fn find_ready_condition(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == "Ready")
    }

    /// Returns the Sandbox's name once it is ready, or an error if it never will be.
    fn get_ready_sandbox(&self) -> Result<Option<String>, Error> {
        let Some(Condition { status, reason, message, .. }) = self.find_ready_condition() else { return Ok(None) };
        let message = format!("agent-sandbox refused the claim with {reason}: {message}");
        match reason.as_str() {
            _ if status == "True" => Ok(Some(self.sandbox.name.clone()).filter(|name| !name.is_empty())),
            "TemplateNotFound" | "WarmPoolNotFound" => Err(Error::retryable(ErrorCode::PoolNotFound, message)),
            "ClaimExpired" | "SandboxExpired" | "PodFailed" | "PodSucceeded" => {
                Err(Error::retryable(ErrorCode::PoolPodFailing, message))
            }
            "InvalidMetadata" | "EnvVarsInjectionRejected" | "VolumeClaimTemplatesError" | "InvalidConfiguration" => {
                Err(Error::permanent(ErrorCode::PoolInvalid, message))
            }
            _ => Ok(None),
        }
    }
}

pub(in crate::pool::kubernetes) struct AgentSandboxSource {
    pool_name: String,
    claim_resource: ApiResource,
    claims: Api<DynamicObject>,
    sandboxes: Api<DynamicObject>,
    pods: Api<Pod>,
}

/// The name is the same for every holder of `lease`, and differs for each replacement of the pod.
fn derive_claim_name(lease: &RunLease) -> String {
    format!("run-{}-{}", lease.uid(), lease.get_replacement_count())
}

impl AgentSandboxSource {
    pub fn new(cluster: &Cluster, pool_name: &str) -> Self {
        let claim_resource = api::get_sandbox_resource("SandboxClaim");
        Self {
            pool_name: pool_name.into(),
            claims: cluster.dynamic_api(&claim_resource),
            sandboxes: cluster.dynamic_api(&api::get_sandbox_resource("Sandbox")),
            pods: cluster.namespaced_api(),
            claim_resource,
        }
    }

    async fn create_claim(&self, lease: &RunLease, name: &str) -> Result<(), Error> {
        // Any other field in the spec, such as `env`, would bypass the warm pool.
        let data = json!({"spec": {"warmPoolRef": {"name": self.pool_name}}});
        let mut claim = DynamicObject::new(name, &self.claim_resource).data(data);
        claim.labels_mut().insert(POOL_LABEL.into(), self.pool_name.clone());
        claim.annotations_mut().insert(RUN_ID_ANNOTATION.into(), lease.run_id().into());
        claim.owner_references_mut().push(lease.to_owner_reference());
        let params = PostParams::default();
        match api::send_with_retry("create a SandboxClaim", || self.claims.create(&params, &claim)).await? {
            ApiResponse::Success(_) | ApiResponse::Conflict => Ok(()),
            ApiResponse::NotFound => {
                Err(Error::permanent(ErrorCode::PoolNotFound, "this cluster has no agent-sandbox v1beta1 API"))
            }
        }
    }

    async fn read_sandbox_pod(&self, sandbox_name: &str) -> Result<Option<HostPod>, Error> {
        let response = api::send_with_retry("read a Sandbox", || self.sandboxes.get_metadata(sandbox_name)).await?;
        let Some(sandbox) = response.ok() else { return Ok(None) };
        let pod_name = sandbox.annotations().get(POD_NAME_ANNOTATION).filter(|name| !name.is_empty());
        HostPod::read_pod(&self.pods, pod_name.map_or(sandbox_name, String::as_str)).await
    }
}

#[async_trait]
impl PodSource for AgentSandboxSource {
    fn try_reserve_pod(&self, _: &ClaimKey) -> Option<CandidatePod> {
        None
    }

    async fn wait_for_pod(&self, lease: &RunLease, _: &ClaimKey) -> Result<CandidatePod, Error> {
        let name = derive_claim_name(lease);
        self.create_claim(lease, &name).await?;
        let (claims, resource) = (self.claims.clone(), self.claim_resource.clone());
        let (mut status, _watch_task) =
            watch_object("watch a SandboxClaim", claims, resource, &name, SandboxClaimStatus::from_claim).await?;
        let create_deleted_error =
            || Error::retryable(ErrorCode::PoolPodFailing, format!("the SandboxClaim {name} was deleted"));
        loop {
            let ready_sandbox = status.borrow_and_update().as_ref().map(SandboxClaimStatus::get_ready_sandbox);
            if let Some(sandbox_name) = ready_sandbox.ok_or_else(create_deleted_error)??
                && let Some(pod) = self.read_sandbox_pod(&sandbox_name).await?
                && pod.phase == PodPhase::Ready
            {
                return Ok(CandidatePod { pod, reservation: None });
            }
            status.changed().await.map_err(|_| create_deleted_error())?;
        }
    }

    async fn adopt_pod(
        &self,
        _: &RunLease,
        binding: &PodBinding,
        candidate: Option<CandidatePod>,
    ) -> Result<Option<HostPod>, Error> {
        let pod = match candidate {
            Some(candidate) => Some(candidate.pod),
            None => HostPod::read_pod(&self.pods, &binding.pod_name).await?,
        };
        Ok(pod.filter(|pod| pod.uid == binding.pod_uid && pod.phase != PodPhase::Terminated))
    }

    async fn delete_pod(&self, lease: &RunLease, _: Option<&HostPod>) -> Result<(), Error> {
        let (name, params) = (derive_claim_name(lease), DeleteParams::background());
        api::send_with_retry("delete a SandboxClaim", || self.claims.delete(&name, &params)).await.map(drop)
    }

    /// The controller orders the claims, and does not publish their positions.
    fn count_claims_ahead(&self, _: &ClaimKey) -> usize {
        0
    }

    async fn diagnose_shortage(&self, lease: &RunLease) -> Result<Option<Error>, Error> {
        let name = derive_claim_name(lease);
        let claim = api::send_with_retry("read a SandboxClaim", || self.claims.get(&name)).await?.ok();
        let Some(status) = claim.as_ref().map(SandboxClaimStatus::from_claim) else { return Ok(None) };
        if !status.sandbox.name.is_empty()
            && let Some(HostPod { phase: PodPhase::Unready(Some(error)), .. }) =
                self.read_sandbox_pod(&status.sandbox.name).await?
        {
            return Ok(Some(error));
        }
        Ok(Some(match status.find_ready_condition() {
            Some(Condition { message, .. }) if message.contains("forbidden") => convert_creation_failure(message),
            Some(Condition { reason, message, .. }) => {
                Error::retryable(ErrorCode::PoolExhausted, format!("{reason}: {message}"))
            }
            None => {
                let message = "the SandboxClaim has no status; is the agent-sandbox controller running?";
                Error::retryable(ErrorCode::PoolExhausted, message)
            }
        }))
    }
}
