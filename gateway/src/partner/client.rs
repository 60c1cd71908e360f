//! The A2A client for one partner.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use codec::a2a::{self, AgentCard, AgentInterface, Message, StreamResponse, Task, TaskState};
use net::backoff::Backoff;
use reqwest::RequestBuilder;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::Instant;
use url::Url;

use crate::message;
use crate::store::{CallOutcome, Receipt};
use crate::{
    digest, fetch,
    outbound_connection::{CALL_TIMEOUT, OutboundConnection},
};

const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const REST_BINDING: &str = "HTTP+JSON";
const JSON_RPC_BINDING: &str = "JSONRPC";

pub(super) enum RequestError {
    /// The partner did not accept the request, so it had no effect.
    Rejected(String),
    OutcomeUnknown(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for RequestError {
    fn from(error: E) -> Self {
        Self::OutcomeUnknown(error.into())
    }
}

impl OutboundConnection {
    /// Fetches and checks the card. Called for every call, so that a receipt has the hash of the current card.
    pub(super) async fn fetch_endpoint(&self) -> anyhow::Result<PartnerEndpoint<'_>> {
        let card_url = &self.settings.card_url.0;
        let request = self.client.get(card_url.clone()).header(a2a::VERSION_HEADER, a2a::VERSION);
        let mut card: a2a::Metadata = fetch::fetch_json(request).await?;
        card.remove("signatures");
        let card = Value::from(card);
        let card_hash = digest::hash_json(&card);
        ensure!(
            self.settings.card_hash.as_ref().is_none_or(|pinned_hash| *pinned_hash == card_hash),
            "its hash is {card_hash}, not the pinned one"
        );

        let interface = AgentCard::deserialize(card)?.supported_interfaces.into_iter().find(|interface| {
            [REST_BINDING, JSON_RPC_BINDING].contains(&interface.protocol_binding.as_str())
                && a2a::check_version(Some(&interface.protocol_version)).is_ok()
        });
        let interface = interface.context("it offers A2A 1.0 over neither HTTP+JSON nor JSON-RPC")?;
        let url: Url = interface.url.parse()?;
        // Otherwise a card could direct the credential and the requests to any server.
        ensure!(url.origin() == card_url.origin(), "its endpoint {url} has another origin than the card");
        Ok(PartnerEndpoint { partner: self, interface, url, card_hash })
    }
}

pub(super) struct PartnerEndpoint<'a> {
    pub partner: &'a OutboundConnection,
    interface: AgentInterface,
    url: Url,
    pub card_hash: String,
}

impl PartnerEndpoint<'_> {
    /// Sends `message` once, without retries, and updates `receipt` from the response.
    pub(super) async fn send_message(&self, message: Message, receipt: &mut Receipt) -> Result<(), RequestError> {
        // `returnImmediately`, so that the partner's task id is stored before the polling starts.
        let params = json!({"message": message, "configuration": {"returnImmediately": true, "historyLength": 0}});
        let request = match self.interface.protocol_binding.as_str() {
            JSON_RPC_BINDING => self.build_rpc_request("SendMessage", params),
            _ => self.partner.client.post(self.build_rest_url(&["message:send"])).json(&params),
        };
        match self.send_request(request, receipt).await? {
            StreamResponse::Task(task) => self.apply_task(&task, receipt).await,
            StreamResponse::Message(message) => {
                (receipt.outcome, receipt.result) = (CallOutcome::Completed, message::render_parts(&message.parts));
            }
            _ => return Err(anyhow!("the answer is neither a task nor a message").into()),
        }
        Ok(())
    }

    pub(super) async fn cancel_task(&self, id: &str, receipt: &mut Receipt) -> Result<(), RequestError> {
        let request = match self.interface.protocol_binding.as_str() {
            JSON_RPC_BINDING => self.build_rpc_request("CancelTask", json!({"id": id})),
            _ => self
                .partner
                .client
                .post(self.build_rest_url(&["tasks", &format!("{id}:cancel")]))
                .json(&json!({"id": id})),
        };
        update_receipt(&self.send_request(request, receipt).await?, receipt);
        Ok(())
    }

    /// Polls task `id` until it ends or requires input, for at most `CALL_TIMEOUT`. Failed polls are retried.
    pub(super) async fn poll_task(&self, id: &str, receipt: &mut Receipt) -> Result<(), RequestError> {
        let deadline = Instant::now() + CALL_TIMEOUT;
        for poll_count in (0..).take_while(|_| Instant::now() < deadline) {
            tokio::time::sleep(POLL_BACKOFF.get_delay(poll_count)).await;
            let request = match self.interface.protocol_binding.as_str() {
                JSON_RPC_BINDING => self.build_rpc_request("GetTask", json!({"id": id, "historyLength": 0})),
                _ => self.partner.client.get(self.build_rest_url(&["tasks", id])).query(&[("historyLength", 0)]),
            };
            if let Ok(task) = self.send_request(request.timeout(fetch::DOCUMENT_TIMEOUT), receipt).await {
                self.apply_task(&task, receipt).await;
            }
            if receipt.get_pending_task_id().is_none() {
                return Ok(());
            }
        }
        Err(anyhow!("the task did not end within {CALL_TIMEOUT:?}").into())
    }

    /// Updates `receipt` from `task`. An `auth-required` task is cancelled, because the model is told that it failed.
    async fn apply_task(&self, task: &Task, receipt: &mut Receipt) {
        update_receipt(task, receipt);
        if task.status.state == TaskState::AuthRequired {
            let cancel_result =
                tokio::time::timeout(fetch::DOCUMENT_TIMEOUT, self.cancel_task(&task.id, &mut receipt.clone())).await;
            if !matches!(cancel_result, Ok(Ok(()))) {
                tracing::warn!(run_id = %receipt.run, "cannot cancel a partner's task that asks for authorization");
            }
        }
    }

    fn build_rpc_request(&self, method: &str, mut params: Value) -> RequestBuilder {
        if !self.interface.tenant.is_empty() {
            params["tenant"] = self.interface.tenant.as_str().into();
        }
        self.partner
            .client
            .post(self.url.clone())
            .json(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
    }

    fn build_rest_url(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty()
                .extend(Some(&self.interface.tenant).filter(|tenant| !tenant.is_empty()))
                .extend(segments);
        }
        url
    }

    async fn send_request<T: DeserializeOwned>(
        &self,
        mut request: RequestBuilder,
        receipt: &mut Receipt,
    ) -> Result<T, RequestError> {
        if let Some(token) = &self.partner.token {
            request = request.bearer_auth(token.expose());
        }
        let response = match request.header(a2a::VERSION_HEADER, a2a::VERSION).send().await {
            Err(error) if error.is_connect() => {
                return Err(RequestError::Rejected("the partner cannot be reached".into()));
            }
            send_result => send_result?,
        };
        let status = response.status();
        let body = fetch::read_body(response, MAX_RESPONSE_BYTES).await?;
        receipt.response_hash = Some(digest::hash_bytes(&body));
        let mut body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let error = &body["error"];
        // After a server error, from the partner or a proxy, the request may still have been executed.
        if status.is_server_error() || error["code"] == -32603 {
            return Err(anyhow!("the partner answered {status} with an error of its own").into());
        }
        if !status.is_success() || error.is_object() {
            return Err(RequestError::Rejected(
                error["message"].as_str().map_or_else(|| status.to_string(), str::to_owned),
            ));
        }
        let result = if self.interface.protocol_binding == JSON_RPC_BINDING {
            body.get_mut("result").map(Value::take).unwrap_or_default()
        } else {
            body
        };
        Ok(T::deserialize(result)?)
    }
}

/// Records the ids of `task` in `receipt`, and the outcome if the task has ended or requires input.
fn update_receipt(task: &Task, receipt: &mut Receipt) {
    (receipt.remote_task, receipt.remote_context) = (Some(task.id.clone()), Some(task.context_id.clone()));
    let (outcome, summary) = match task.status.state {
        TaskState::Completed => (CallOutcome::Completed, "is complete"),
        TaskState::InputRequired => (CallOutcome::InputRequired, "needs more input; call again with this taskId"),
        TaskState::Canceled => (CallOutcome::Cancelled, "was cancelled"),
        TaskState::Failed | TaskState::Rejected => (CallOutcome::Failed, "did not succeed"),
        TaskState::AuthRequired => (CallOutcome::Failed, "asks for an authorization that cannot be given here"),
        TaskState::Unspecified | TaskState::Submitted | TaskState::Working => return,
    };
    // The text parts of one artifact are chunks of one stream, so they are joined without a separator.
    let artifacts =
        task.artifacts.iter().map(|artifact| artifact.parts.chunks(1).map(message::render_parts).collect::<String>());
    let status_text = task.status.message.iter().map(|message| message::render_parts(&message.parts));
    let paragraphs: Vec<_> =
        artifacts.chain(status_text).chain([format!("[The partner's task {} {summary}.]", task.id)]).collect();
    (receipt.outcome, receipt.result) = (outcome, paragraphs.join("\n\n"));
}
