//! A cancelled or failed run cancels its open partner tasks.

use testkit::TestHost;

use super::*;

#[tokio::test]
async fn cancelling_a_run_cancels_its_open_tasks_at_the_partner() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let gateway = deployment.start_dev(flags).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    let get_cancellation_count = || partner.cancellation_count.load(Ordering::SeqCst);
    let read_receipt = async |task: &Value| deployment.read_run_record(task).await["receipts"][0].clone();
    for (message, expected_cancellation_count, outcome) in [("hello", 0, "completed"), ("work", 1, "cancelled")] {
        deployment.model.push(
            [build_partner_call(message)].into_iter().chain((message == "hello").then(Reply::wait_for_disconnect)),
        );
        let task = ann.start_task(build_message("Ask")).await;
        wait_until(async || read_receipt(&task).await["remoteTask"].is_string().then_some(())).await;
        deployment.model.wait_for_requests(2).await;
        assert_eq!(get_state(&ann.call_method("CancelTask", build_task_params(&task)).await.unwrap()), "CANCELED");
        assert_eq!(
            (get_cancellation_count(), &read_receipt(&task).await["outcome"]),
            (expected_cancellation_count, &json!(outcome))
        );
    }

    // The partner returns its task id only after the run has ended.
    deployment.model.push([build_partner_call("wait, then ask back")]);
    let task = ann.start_task(build_message("Ask")).await;
    wait_until(async || partner.calls.lock().get(2).cloned()).await;
    assert_eq!(get_state(&ann.call_method("CancelTask", build_task_params(&task)).await.unwrap()), "CANCELED");
    partner.unblock_token.cancel();
    wait_until(async || (read_receipt(&task).await["outcome"] == "cancelled").then_some(())).await;
    assert_eq!(get_cancellation_count(), 2);
}

#[tokio::test]
async fn a_task_that_asks_for_authorization_fails_the_call_and_is_cancelled() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let gateway = deployment.start_dev(flags).await;
    deployment.model.push([build_partner_call("sign in")]);
    let task = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await.send_and_wait(build_message("Ask")).await;
    assert!(get_answer(&task).contains("asks for an authorization"), "{task}");
    assert_eq!(deployment.read_run_record(&task).await["receipts"][0]["outcome"], "failed");
    assert_eq!(partner.cancellation_count.load(Ordering::SeqCst), 1);
}

/// Starts a run whose partner task requires input, and whose model then responds with `next_reply`.
async fn start_run_with_open_task(
    next_reply: Reply,
    host: Option<&TestHost>,
) -> (Deployment, MockPartner, Gateway, Client, Value) {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let pool_flags = host.map(|host| deployment.configure_fixed_pool(host.url.as_str())).unwrap_or_default();
    let gateway = deployment.start_dev(&format!("{flags} {pool_flags} --owner-timeout 1h")).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    deployment.model.push([build_partner_call("ask back"), next_reply]);
    let task = ann.start_task(build_message("Ask")).await;
    deployment.model.wait_for_requests(2).await;
    (deployment, partner, gateway, ann, task)
}

#[tokio::test]
async fn a_run_that_fails_cancels_its_open_tasks_at_the_partner() {
    let (deployment, partner, _gateway, ann, task) = start_run_with_open_task(Reply::from_error(400, "no"), None).await;
    ann.wait_for_state(&task, "FAILED").await;
    assert_eq!(deployment.read_run_record(&task).await["receipts"][0]["outcome"], "cancelled");
    assert_eq!(partner.cancellation_count.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_partner_task_reported_after_its_run_failed_is_cancelled() {
    let (mut deployment, partner) = (Deployment::new().await, MockPartner::start().await);
    let mut host = TestHost::start().await;
    let flags = partner.configure_connection(&mut deployment, json!({"approval": "never"}));
    let gateway =
        deployment.start_dev(&format!("{flags} {}", deployment.configure_fixed_pool(host.url.as_str()))).await;
    let ann = deployment.create_client(&gateway, "ann", CALLER_SCOPES).await;
    deployment.model.push([build_partner_call("wait, then ask back")]);
    let task = ann.start_task(build_message("Ask")).await;
    wait_until(async || partner.calls.lock().first().cloned()).await;
    host.restart().await;
    ann.wait_for_state(&task, "FAILED").await;
    partner.unblock_token.cancel();
    wait_until(async || {
        (deployment.read_run_record(&task).await["receipts"][0]["outcome"] == "cancelled").then_some(())
    })
    .await;
}

#[tokio::test]
async fn partner_tasks_are_cancelled_after_gateway_and_host_crash() {
    for (should_cancel, final_state) in [(true, "CANCELED"), (false, "FAILED")] {
        let (deployment, partner, gateway, ann, task) =
            start_run_with_open_task(Reply::wait_for_disconnect(), None).await;
        let cancel_guard = partner.cancel_lock.lock().await;
        if should_cancel {
            tokio::spawn(ann.build_request("CancelTask", &build_task_params(&task)).send());
            wait_until(async || (partner.cancellation_count.load(Ordering::SeqCst) == 1).then_some(())).await;
        }
        gateway.kill().await;
        drop(cancel_guard);

        let gateway = deployment.start_dev("--policy policy.yaml").await;
        gateway.build_client("acme/helper", &ann.token).wait_for_state(&task, final_state).await;
        assert_eq!(deployment.read_run_record(&task).await["receipts"][0]["outcome"], "cancelled");
    }
}

#[tokio::test]
async fn an_owner_that_was_replaced_cancels_no_partner_task() {
    let mut host = TestHost::start().await;
    let (deployment, partner, gateway, ann, task) =
        start_run_with_open_task(Reply::from_text("so far").then(Reply::wait_for_disconnect()), Some(&host)).await;
    // Waits until all text is stored, so that the old owner's next database write is for the turn's failure.
    wait_until(async || (get_answer(&ann.get_task(&task).await) == "so far").then_some(())).await;
    let database =
        sqlx::SqlitePool::connect(deployment.resolve_path("data/gateway.db").to_str().unwrap()).await.unwrap();
    let takeover_sql =
        "BEGIN; INSERT INTO gateways VALUES ('peer', 0); UPDATE runs SET owner = 'peer', epoch = 2; COMMIT";
    sqlx::raw_sql(takeover_sql).execute(&database).await.unwrap();
    host.restart().await;
    gateway.wait_for_log("stopped driving the run").await;
    assert_eq!(deployment.read_run_record(&task).await["receipts"][0]["outcome"], "inputRequired");
    assert_eq!(partner.cancellation_count.load(Ordering::SeqCst), 0);
}
