//! The fields of a host's Pod that claims and the manager use.

use std::net::{IpAddr, SocketAddr};

use codec::ErrorCode;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::{Api, ResourceExt, api::DeleteParams};

use super::{api, spec::STATE_LABEL};
use crate::error::Error;

const HOST_PORT: u16 = 8088;
/// The kubelet's reasons for a container that waits because its image is unavailable.
const IMAGE_PULL_REASONS: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PodPhase {
    /// Not ready. The error is present if the cause is more than a normal start.
    Unready(Option<Error>),
    Ready,
    /// Being deleted. Its turns may still finish.
    Terminating,
    /// In the phase `Failed` or `Succeeded`, as after an eviction.
    Terminated,
}

/// The value of a pod's [`STATE_LABEL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(super) enum StateLabel {
    Standby,
    Claimed,
}

#[derive(Clone, Debug)]
pub(super) struct HostPod {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub address: Option<SocketAddr>,
    pub phase: PodPhase,
    /// `None` for the pods of agent-sandbox.
    pub state_label: Option<StateLabel>,
    pub owner_uid: Option<String>,
}

impl HostPod {
    pub fn is_claimable(&self) -> bool {
        self.state_label == Some(StateLabel::Standby) && self.phase == PodPhase::Ready && self.address.is_some()
    }

    pub async fn read_pod(pods: &Api<Pod>, name: &str) -> Result<Option<Self>, Error> {
        Ok(api::send_with_retry("read a pod", || pods.get(name)).await?.ok().as_ref().map(Self::from))
    }

    /// Deletes the pod with a grace period of one second, because its turns have no reader.
    pub async fn delete_pod(&self, pods: &Api<Pod>) -> Result<(), Error> {
        let params = DeleteParams { grace_period_seconds: Some(1), ..api::create_delete_params(&self.uid, None) };
        api::send_with_retry("delete a pod", || pods.delete(&self.name, &params)).await.map(drop)
    }
}

impl From<&Pod> for HostPod {
    fn from(pod: &Pod) -> Self {
        let (name, empty_status) = (pod.name_any(), PodStatus::default());
        let status = pod.status.as_ref().unwrap_or(&empty_status);
        let mut conditions = status.conditions.iter().flatten();
        let phase = if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
            PodPhase::Terminated
        } else if pod.metadata.deletion_timestamp.is_some() {
            PodPhase::Terminating
        } else if conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
            PodPhase::Ready
        } else {
            PodPhase::Unready(find_start_error(&name, status))
        };
        Self {
            name,
            uid: pod.uid().unwrap_or_default(),
            resource_version: pod.resource_version().unwrap_or_default(),
            address: status.pod_ip.as_ref().and_then(|ip| Some((ip.parse::<IpAddr>().ok()?, HOST_PORT).into())),
            phase,
            state_label: pod.labels().get(STATE_LABEL).and_then(|label| label.parse().ok()),
            owner_uid: pod.owner_references().first().map(|owner| owner.uid.clone()),
        }
    }
}

/// Converts the `message` of a controller's condition that says why it could not create a pod.
pub(super) fn convert_creation_failure(message: &str) -> Error {
    let code = if message.contains("quota") { ErrorCode::PoolQuotaExceeded } else { ErrorCode::PoolPodFailing };
    Error::retryable(code, format!("a pod cannot be created: {message}"))
}

pub(super) fn create_pod_gone_error(pod_name: &str) -> Error {
    Error::host_gone(format_args!("the pod {pod_name} was deleted or evicted"))
}

fn find_start_error(pod_name: &str, status: &PodStatus) -> Option<Error> {
    let create_error = |code: ErrorCode, summary: &str, detail: &Option<String>| {
        let detail = detail.as_deref().unwrap_or("no reason given").trim();
        Some(Error::retryable(code, format!("pod {pod_name} {summary}: {detail}")))
    };
    let scheduled_condition = status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    if let Some(condition) = scheduled_condition.filter(|condition| condition.status == "False") {
        return create_error(ErrorCode::PoolUnschedulable, "cannot be scheduled", &condition.message);
    }
    status.container_statuses.iter().flatten().find_map(|container| {
        let waiting = container.state.as_ref()?.waiting.as_ref();
        let states = [&container.state, &container.last_state];
        let terminated_state = states.into_iter().find_map(|state| state.as_ref()?.terminated.as_ref());
        match (waiting.and_then(|waiting| Some((waiting.reason.as_deref()?, &waiting.message))), terminated_state) {
            (Some((reason, detail)), _) if IMAGE_PULL_REASONS.contains(&reason) => {
                create_error(ErrorCode::PoolImagePullFailed, "cannot get its image", detail)
            }
            (_, Some(terminated_state)) => {
                let detail = terminated_state.message.clone().or_else(|| terminated_state.reason.clone());
                create_error(
                    ErrorCode::PoolPodFailing,
                    &format!("exited with code {}", terminated_state.exit_code),
                    &detail,
                )
            }
            (Some((reason, detail)), _) if reason.ends_with("Error") => {
                create_error(ErrorCode::PoolPodFailing, "cannot start", detail)
            }
            _ => None,
        }
    })
}

#[cfg(test)]
impl HostPod {
    /// A claimable pod.
    pub fn create_example(uid: &str) -> Self {
        Self {
            name: uid.into(),
            uid: uid.into(),
            resource_version: "1".into(),
            address: Some(([10, 0, 0, 1], HOST_PORT).into()),
            phase: PodPhase::Ready,
            state_label: Some(StateLabel::Standby),
            owner_uid: None,
        }
    }
}
