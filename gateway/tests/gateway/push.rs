//! Push notifications.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use axum::{Json, Router};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::*;

#[derive(Default)]
pub struct WebhookReceiver {
    is_down: AtomicBool,
    pub notifications: Mutex<Vec<(HeaderMap, Value)>>,
}

impl WebhookReceiver {
    pub async fn start() -> (Arc<Self>, u16) {
        let receiver = Arc::new(Self::default());
        let shared_receiver = receiver.clone();
        let handle_notification = async move |headers: HeaderMap, Json(body): Json<Value>| {
            if shared_receiver.is_down.load(Ordering::SeqCst) {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            shared_receiver.notifications.lock().push((headers, body));
            StatusCode::NO_CONTENT
        };
        (receiver, spawn_server(|_| Router::new().fallback(handle_notification)).await.port())
    }

    /// Waits for the notification of `last_state`, and returns the state or the text of each notification.
    pub async fn wait_for_notifications(&self, last_state: &str) -> Vec<String> {
        let summarize_notification = |(_, body): &(HeaderMap, Value)| match body.get("statusUpdate") {
            Some(update) => get_state(update).to_owned(),
            None => body["artifactUpdate"]["artifact"]["parts"][0]["text"].as_str().unwrap().to_owned(),
        };
        wait_until(async || {
            Some(self.notifications.lock().iter().map(summarize_notification).collect::<Vec<_>>())
                .filter(|summaries| summaries.contains(&last_state.into()))
        })
        .await
    }
}

fn build_message_with_webhook(url: String) -> Value {
    let mut params = build_message("hi");
    let authentication = json!({"scheme": "Bearer", "credentials": "webhook-secret"});
    params["configuration"] =
        json!({"taskPushNotificationConfig": {"url": url, "token": "t", "authentication": authentication}});
    params
}

#[tokio::test]
async fn notifications_survive_an_outage_and_a_restart_in_order() {
    let (deployment, (receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    let gateway = deployment.start_dev("--allow-push-to 127.0.0.1").await;
    receiver.is_down.store(true, Ordering::SeqCst);
    let task = deployment
        .create_client(&gateway, "ann", "runs:submit")
        .await
        .send_and_wait(build_message_with_webhook(format!("http://127.0.0.1:{port}/")))
        .await;
    gateway.wait_for_log("attempt=2").await;
    gateway.stop().await;

    receiver.is_down.store(false, Ordering::SeqCst);
    let _gateway = deployment.start_dev("--allow-push-to 127.0.0.0/8").await;
    assert_eq!(receiver.wait_for_notifications("COMPLETED").await, ["WORKING", "You said: hi", "COMPLETED"]);
    let (headers, body) = &receiver.notifications.lock()[0];
    assert_eq!(body["statusUpdate"]["taskId"], get_task_id(&task));
    let header_values = ["authorization", "x-a2a-notification-token", "content-type"].map(|name| &headers[name]);
    assert_eq!(header_values, ["Bearer webhook-secret", "t", "application/a2a+json"]);
}

#[tokio::test]
async fn private_addresses_are_not_posted_to() {
    let (deployment, (receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    let gateway = deployment.start_dev("--allow-push-to localhost").await;
    let token = deployment.issue_token("acme", "ann", "runs:submit").await;
    receiver.is_down.store(true, Ordering::SeqCst);
    gateway
        .build_client("acme/helper", &token)
        .send_and_wait(build_message_with_webhook(format!("http://localhost:{port}/")))
        .await;
    gateway.wait_for_log("attempt=2").await;
    gateway.stop().await;

    // The address is checked again on each connection, not only when the webhook is created.
    receiver.is_down.store(false, Ordering::SeqCst);
    let gateway = deployment.start_dev("").await;
    gateway.wait_for_log("will_retry=false").await;
    for host in ["127.0.0.1", "2130706433", "localhost", "not a host"] {
        let reason = gateway
            .build_client("acme/helper", &token)
            .expect_error_reason("SendMessage", build_message_with_webhook(format!("http://{host}:{port}/")))
            .await;
        assert_eq!(reason, "INVALID_PARAMS");
    }
    assert_eq!((receiver.notifications.lock().len(), deployment.model.request_count()), (0, 1));
}

#[tokio::test]
async fn configurations_are_created_read_listed_and_deleted() {
    let (deployment, (receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    let gateway = deployment.start_dev("--allow-push-to 127.0.0.1").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit human.interaction").await;
    deployment.model.push([
        testkit::model::Reply::from_tool_call("ask_question", json!({"question": "Ready?"})),
        testkit::model::Reply::from_text("Done."),
    ]);
    let task = ann.send_and_wait(build_message("hi")).await;
    let build_config = |name: &str| {
        let url = format!("http://127.0.0.1:{port}/{name}");
        json!({"taskId": get_task_id(&task), "id": name, "url": url})
    };
    for client in ann.clone_for_each_binding() {
        for name in ["a", "b"] {
            assert_eq!(
                client.call_method("CreateTaskPushNotificationConfig", build_config(name)).await.unwrap(),
                build_config(name)
            );
        }
        assert_eq!(
            client.call_method("GetTaskPushNotificationConfig", build_config("b")).await.unwrap(),
            build_config("b")
        );
        let page = client
            .call_method("ListTaskPushNotificationConfigs", json!({"taskId": get_task_id(&task), "pageSize": 1}))
            .await
            .unwrap();
        assert_eq!(page, json!({"configs": [build_config("a")], "nextPageToken": "b"}));
        for name in ["a", "b", "b"] {
            client.call_method("DeleteTaskPushNotificationConfig", build_config(name)).await.unwrap();
        }
        assert_eq!(
            client.expect_error_reason("GetTaskPushNotificationConfig", build_config("b")).await,
            "TASK_NOT_FOUND"
        );
    }
    ann.send_and_wait(build_reply(&task, "yes")).await;
    // Deleted webhooks receive nothing. One that is created after the task ended receives the final status.
    ann.call_method("CreateTaskPushNotificationConfig", build_config("late")).await.unwrap();
    assert_eq!(receiver.wait_for_notifications("COMPLETED").await, ["Done.", "COMPLETED"]);
}

#[tokio::test]
async fn hanging_webhooks_do_not_delay_another_tenant() {
    let (deployment, (receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    deployment.write_file("releases/other.yaml", deployment.render_release("other").replace("acme", "globex"));
    let gateway = deployment.start_dev("--allow-push-to 127.0.0.1").await;
    let (post_count, (unblock_sender, unblock_receiver)) =
        (Arc::new(AtomicUsize::new(0)), tokio::sync::watch::channel(false));
    let counter = post_count.clone();
    let block_request = async move || {
        counter.fetch_add(1, Ordering::SeqCst);
        unblock_receiver.clone().wait_for(|is_unblocked| *is_unblocked).await.unwrap();
    };
    let blocking_address = spawn_server(|_| Router::new().fallback(block_request)).await;
    let bob = gateway.build_client("globex/other", &deployment.issue_token("globex", "bob", "runs:submit").await);
    let ann = deployment.create_client(&gateway, "ann", "runs:submit").await;
    let tasks = futures::future::join_all((0..7).map(|_| bob.send_and_wait(build_message("hi")))).await;
    let acme_task = ann.send_and_wait(build_message("hi")).await;
    for (index, task) in tasks.iter().flat_map(|task| [task; 10]).enumerate() {
        let webhook = json!({"taskId": get_task_id(task), "url": format!("http://{blocking_address}/{index}")});
        bob.call_method("CreateTaskPushNotificationConfig", webhook).await.unwrap();
    }
    let webhook = json!({"taskId": get_task_id(&acme_task), "url": format!("http://127.0.0.1:{port}/")});
    ann.call_method("CreateTaskPushNotificationConfig", webhook).await.unwrap();
    assert_eq!(receiver.wait_for_notifications("COMPLETED").await, ["You said: hi", "COMPLETED"]);
    // Without the per-tenant limit, all 70 deliveries would have started by now.
    assert!(post_count.load(Ordering::SeqCst) < 64, "{post_count:?}");

    unblock_sender.send(true).unwrap();
    wait_until(async || (post_count.load(Ordering::SeqCst) >= 140).then_some(())).await;
}

#[tokio::test]
async fn an_oversized_configuration_is_refused() {
    let (deployment, (_receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    let gateway = deployment.start_dev("--allow-push-to 127.0.0.1").await;
    let params = build_message_with_webhook(format!("http://127.0.0.1:{port}/{}", "a".repeat(16 << 10)));
    let error = deployment
        .create_client(&gateway, "ann", "runs:submit")
        .await
        .call_method("SendMessage", params)
        .await
        .unwrap_err();
    assert!(error.status == 400 && error.message.contains("at most 16384 bytes"), "{error:?}");
}

#[tokio::test]
async fn recreating_a_webhook_counts_against_the_tenant_limit() {
    let (deployment, (receiver, port)) = (Deployment::new().await, WebhookReceiver::start().await);
    deployment.write_file("policy.yaml", "tenants: {acme: {limits: {webhooksPerMinute: 1}}}");
    let gateway = deployment.start_dev("--allow-push-to 127.0.0.1 --policy policy.yaml").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit").await;
    let task = ann.send_and_wait(build_message("hi")).await;
    let webhook = json!({"taskId": get_task_id(&task), "url": format!("http://127.0.0.1:{port}/")});
    let create_webhook = async || ann.call_method("CreateTaskPushNotificationConfig", webhook.clone()).await;
    let created_webhook = create_webhook().await.unwrap();
    assert_eq!(create_webhook().await.unwrap(), created_webhook, "the same configuration is the same webhook");
    assert_eq!(receiver.wait_for_notifications("COMPLETED").await, ["You said: hi", "COMPLETED"]);
    ann.call_method("DeleteTaskPushNotificationConfig", created_webhook).await.unwrap();
    let error = create_webhook().await.unwrap_err();
    assert!(error.status == 429 && error.message.contains("1 new push notification"), "{error:?}");
}
