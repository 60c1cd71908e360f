//! The A2A methods, independent of the binding.

use codec::a2a::{ErrorKind, SendMessageRequest, StreamResponse};
use serde_json::json;
use worker_proxy::engine::sql::StoreError;

use super::{
    list, push,
    requests::{
        ListTasksRequest, Method, TaskRequest, WebhookRequest, parse_history_length, parse_params, require_field,
    },
    response::MethodOutput,
    state::ApiState,
    stream::{OnInputRequired, TaskStream},
    view::{self, TaskDetail},
};
use crate::message;
use crate::store::{RunRecord, Webhook};
use crate::{
    error::ApiError,
    identity::Caller,
    name::AgentId,
    policy::APPROVE_SCOPE,
    run::{ListQuery, Submission},
};

pub(super) struct MethodCall<'a> {
    pub api: &'a ApiState,
    pub caller: Caller,
    pub agent: AgentId,
    pub last_event_id: Option<&'a str>,
}

impl MethodCall<'_> {
    pub(super) async fn execute_method(&self, method: Method, params: &[u8]) -> Result<MethodOutput, ApiError> {
        match method {
            Method::SendMessage => self.send_message(parse_params(params)?).await,
            Method::SendStreamingMessage => self.send_streaming_message(parse_params(params)?).await,
            Method::GetTask => self.get_task(parse_params(params)?).await,
            Method::ListTasks => self.list_tasks(parse_params(params)?).await,
            Method::CancelTask => self.cancel_task(parse_params(params)?).await,
            Method::SubscribeToTask => self.subscribe_to_task(parse_params(params)?).await,
            Method::CreateTaskPushNotificationConfig => self.create_webhook(parse_params(params)?).await,
            Method::GetTaskPushNotificationConfig => self.get_webhook(parse_params(params)?).await,
            Method::ListTaskPushNotificationConfigs => self.list_webhooks(parse_params(params)?).await,
            Method::DeleteTaskPushNotificationConfig => self.delete_webhook(parse_params(params)?).await,
            Method::GetExtendedAgentCard => {
                Err(ApiError::new(ErrorKind::UnsupportedOperation, "there is no extended card"))
            }
        }
    }

    async fn find_own_run(&self, field: &str, task_id: &str) -> Result<RunRecord, ApiError> {
        self.api.run_control.find_own_run(&self.caller, &self.agent, require_field(field, task_id)?).await
    }

    async fn submit_message(&self, request: SendMessageRequest) -> Result<(RunRecord, TaskDetail), ApiError> {
        let configuration = request.configuration.unwrap_or_default();
        let max_history_length = parse_history_length(configuration.history_length, usize::MAX)?;
        let submission = Submission {
            message: request.message.ok_or_else(|| ApiError::invalid("message is required"))?,
            accepted_output_modes: configuration.accepted_output_modes,
            webhook: match configuration.task_push_notification_config {
                Some(webhook) => Some(self.api.webhook_sender.validate_webhook(webhook).await?),
                None => None,
            },
        };
        let (run, access_level) = self.api.run_control.submit_message(&self.caller, &self.agent, submission).await?;
        Ok((
            run,
            TaskDetail { includes_artifacts: true, max_history_length, includes_approval_details: false }
                .restrict_to(access_level),
        ))
    }

    async fn send_message(&self, request: SendMessageRequest) -> Result<MethodOutput, ApiError> {
        let return_immediately =
            request.configuration.as_ref().is_some_and(|configuration| configuration.return_immediately);
        let (mut run, detail) = self.submit_message(request).await?;
        if !return_immediately {
            let wait_future = self.api.shutdown.run_until_cancelled(self.api.run_control.wait_until_idle(run));
            run = wait_future.await.ok_or(StoreError::Closed)??;
        }
        MethodOutput::from_value(&StreamResponse::Task(
            view::read_task(&self.api.run_control.store, &run, detail).await?,
        ))
    }

    async fn send_streaming_message(&self, request: SendMessageRequest) -> Result<MethodOutput, ApiError> {
        // A resumption must not start a run, even if the original message has expired or never arrived.
        if let (Some(_), Some(message)) = (self.last_event_id, &request.message)
            && message.task_id.is_empty()
        {
            message::validate_id("message.messageId", &message.message_id)?;
            let original_run = self
                .api
                .run_control
                .store
                .find_run_by_message(&self.caller.compute_storage_key(), &self.agent.name, &message.message_id)
                .await?;
            original_run.ok_or(ApiError::TaskNotFound)?;
        }
        let (run, detail) = self.submit_message(request).await?;
        self.open_stream(run, detail, OnInputRequired::Close).await
    }

    async fn subscribe_to_task(&self, request: TaskRequest) -> Result<MethodOutput, ApiError> {
        let run = self.find_own_run("id", &request.id).await?;
        if run.status.state.has_ended() && self.last_event_id.is_none() {
            return Err(ApiError::new(
                ErrorKind::UnsupportedOperation,
                "the task has ended: get it, or resume with Last-Event-ID",
            ));
        }
        self.open_stream(
            run,
            TaskDetail { includes_artifacts: true, max_history_length: usize::MAX, includes_approval_details: false },
            OnInputRequired::KeepOpen,
        )
        .await
    }

    async fn open_stream(
        &self,
        run: RunRecord,
        detail: TaskDetail,
        on_input_required: OnInputRequired,
    ) -> Result<MethodOutput, ApiError> {
        let stream =
            TaskStream::open(self.api.run_control.store.clone(), run, detail, self.last_event_id, on_input_required)
                .await?;
        Ok(MethodOutput::Stream(Box::new(stream)))
    }

    async fn get_task(&self, request: TaskRequest) -> Result<MethodOutput, ApiError> {
        let max_history_length = parse_history_length(request.history_length, usize::MAX)?;
        let (run, access_level) =
            self.api.run_control.find_visible_run(&self.caller, &self.agent, require_field("id", &request.id)?).await?;
        let detail = TaskDetail {
            includes_artifacts: true,
            max_history_length,
            includes_approval_details: self.caller.scope.contains(APPROVE_SCOPE),
        };
        MethodOutput::from_value(
            &view::read_task(&self.api.run_control.store, &run, detail.restrict_to(access_level)).await?,
        )
    }

    async fn cancel_task(&self, request: TaskRequest) -> Result<MethodOutput, ApiError> {
        let run = self.api.run_control.cancel_run(&self.caller, &self.agent, require_field("id", &request.id)?).await?;
        MethodOutput::from_value(
            &view::read_task(
                &self.api.run_control.store,
                &run,
                TaskDetail { includes_artifacts: true, ..TaskDetail::default() },
            )
            .await?,
        )
    }

    async fn list_tasks(&self, request: ListTasksRequest) -> Result<MethodOutput, ApiError> {
        // An unpublished agent is visible only to callers that have runs of it.
        let is_visible = self.caller.tenant == self.agent.tenant
            && (self.api.run_control.catalog.get(&self.agent).is_some() || {
                let agent_query = ListQuery { agent: Some(&self.agent.name), ..ListQuery::default() };
                self.api.run_control.count_runs(&self.caller, &agent_query).await? > 0
            });
        if is_visible {
            list::list_tasks(&self.api.run_control, &self.caller, Some(&self.agent.name), request).await
        } else {
            Err(ApiError::NotFound)
        }
    }

    async fn create_webhook(&self, webhook: Webhook) -> Result<MethodOutput, ApiError> {
        let run = self.find_own_run("taskId", &webhook.task_id).await?;
        let webhook = self.api.webhook_sender.validate_webhook(webhook).await?;
        self.api.run_control.add_webhook(&run, &webhook).await?;
        MethodOutput::from_value(&push::to_public_webhook(webhook, run.id))
    }

    async fn read_webhooks(&self, request: &WebhookRequest) -> Result<impl Iterator<Item = Webhook> + use<>, ApiError> {
        let run = self.find_own_run("taskId", &request.task_id).await?.id;
        Ok(self
            .api
            .run_control
            .store
            .list_webhooks(run)
            .await?
            .into_iter()
            .map(move |webhook| push::to_public_webhook(webhook, run)))
    }

    async fn get_webhook(&self, request: WebhookRequest) -> Result<MethodOutput, ApiError> {
        let matching_webhook = self.read_webhooks(&request).await?.find(|webhook| webhook.id == request.id);
        MethodOutput::from_value(
            &matching_webhook
                .ok_or_else(|| ApiError::new(ErrorKind::TaskNotFound, "the task has no such configuration"))?,
        )
    }

    async fn list_webhooks(&self, request: WebhookRequest) -> Result<MethodOutput, ApiError> {
        let mut configs: Vec<_> =
            self.read_webhooks(&request).await?.filter(|webhook| webhook.id >= request.page_token).collect();
        configs.sort_by(|left, right| left.id.cmp(&right.id));
        let size =
            if request.page_size.0 == 0 { configs.len() } else { configs.len().min(request.page_size.0 as usize) };
        let (page, rest) = configs.split_at(size);
        MethodOutput::from_value(&json!({"configs": page, "nextPageToken": rest.first().map_or("", |next| &next.id)}))
    }

    async fn delete_webhook(&self, request: WebhookRequest) -> Result<MethodOutput, ApiError> {
        let run = self.find_own_run("taskId", &request.task_id).await?;
        message::validate_id("id", require_field("id", &request.id)?)?;
        self.api.run_control.store.delete_webhook(run.id, &request.id).await?;
        MethodOutput::from_value(&json!({}))
    }
}
