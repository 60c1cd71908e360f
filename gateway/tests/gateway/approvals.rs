//! Approvals, questions and the permissions of a run.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};
use testkit::model::Reply;

use crate::harness::*;

/// A tool call that requires approval. Its result contains `42` if it was executed.
pub fn build_call_needing_approval() -> Reply {
    Reply::from_tool_call("run_command", json!({"command": "rm -rf private-argument; echo $((6 * 7))"}))
}

#[tokio::test]
async fn only_an_approver_approves() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit shell.execute workspace.write").await;
    let other_tenant_client =
        gateway.build_client("acme/helper", &deployment.issue_token("globex", "boss", ALL_SCOPES).await);
    let finished_task = ann.send_and_wait(build_message("not for approvers")).await;
    for approver in deployment.create_client(&gateway, "boss", "runs:approve").await.clone_for_each_binding() {
        deployment.model.push([build_call_needing_approval()]);
        let stream = ann.send_streaming(build_message("Clean up")).await.read_to_end().await;
        let task = &stream.task;
        assert_eq!(stream.get_last_state(), "INPUT_REQUIRED");
        let visible_json = json!([stream.events, ann.get_task(task).await]).to_string();
        assert!(visible_json.contains("run_command") && !visible_json.contains("private-argument"), "{visible_json}");

        assert_eq!(ann.expect_error_reason("SendMessage", build_reply(task, "approve")).await, "INSUFFICIENT_SCOPE");
        assert_eq!(
            other_tenant_client.expect_error_reason("SendMessage", build_reply(task, "approve")).await,
            "TASK_NOT_FOUND"
        );
        assert_eq!(
            approver.expect_error_reason("SendMessage", build_reply(task, "not approved")).await,
            "INVALID_PARAMS"
        );
        assert_eq!(approver.expect_error_reason("CancelTask", build_task_params(task)).await, "INSUFFICIENT_SCOPE");
        assert_eq!(approver.expect_error_reason("GetTask", build_task_params(&finished_task)).await, "TASK_NOT_FOUND");
        assert_eq!(approver.list_task_ids(json!({})).await, [get_task_id(task)]);
        let to_tenant_client = |client: &Client| Client {
            base_url: format!("{}/tenants/acme", gateway.url),
            binding: ProtocolBinding::Rest,
            ..client.clone()
        };
        assert_eq!(
            to_tenant_client(&approver).list_task_ids(json!({"status": "TASK_STATE_INPUT_REQUIRED"})).await,
            [get_task_id(task)]
        );
        assert_eq!(
            to_tenant_client(&other_tenant_client).expect_error_reason("ListTasks", json!({})).await,
            "NOT_FOUND"
        );
        assert!(
            approver.get_task(task).await["metadata"]["waitingFor"].to_string().contains("rm -rf private-argument")
        );

        let subscription = ann.subscribe_to_task(task).await;
        let approval = build_reply(task, " Approve\n");
        for _ in 0..2 {
            let decided_task = approver.send_and_wait(approval.clone()).await;
            assert_eq!(
                (get_state(&decided_task), get_answer(&decided_task)),
                ("COMPLETED", ""),
                "an approver does not read the result"
            );
        }
        let subscription = subscription.read_to_end().await;
        assert_eq!(subscription.get_states(), ["INPUT_REQUIRED", "WORKING", "COMPLETED"]);
        assert!(subscription.text.contains("42"), "{}", subscription.text);
        assert_eq!(approver.expect_error_reason("GetTask", build_task_params(task)).await, "TASK_NOT_FOUND");
        assert_eq!(ann.resume_stream(task, "0").await.read_to_end().await.get_last_state(), "COMPLETED");

        let record = deployment.read_run_record(task).await;
        let states: Vec<_> = record["states"].as_array().unwrap().iter().map(|status| &status["state"]).collect();
        assert_eq!(states, ["Accepted", "Running", "WaitingForApproval", "Running", "Completed"]);
        assert_eq!(
            (&record["decisions"][0]["decision"], &record["decisions"][0]["by"]["workload"]),
            (&json!("approve"), &json!("boss"))
        );
    }
}

#[tokio::test]
async fn an_approver_reads_the_text_of_its_own_tasks_only() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    let question = Reply::from_tool_call("ask_question", json!({"question": "Which colour?"}));
    deployment.model.push([Reply::from_text("private-answer").then(question)]);
    let task = ann.send_and_wait(build_message("private-prompt")).await;
    let (approver, peer) = (
        deployment.create_client(&gateway, "boss", "runs:approve").await,
        deployment.create_client(&gateway, "peer", ALL_SCOPES).await,
    );
    for (reader, is_task_owner) in [(ann, true), (approver, false), (peer, false)] {
        for client in reader.clone_for_each_binding() {
            let page =
                client.call_method("ListTasks", json!({"includeArtifacts": true, "historyLength": 9})).await.unwrap();
            for visible_output in [&client.get_task(&task).await, &page["tasks"][0]] {
                assert!(
                    visible_output["metadata"]["waitingFor"].to_string().contains("Which colour?"),
                    "{visible_output}"
                );
                let is_text_visible =
                    ["private-prompt", "private-answer"].map(|text| visible_output.to_string().contains(text));
                assert_eq!(is_text_visible, [is_task_owner; 2], "{visible_output}");
            }
        }
    }
}

#[tokio::test]
async fn a_denied_call_does_not_run_and_a_waiting_task_can_be_cancelled() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    deployment.model.push([build_call_needing_approval()]);
    let task = ann.send_and_wait(build_message("Clean up")).await;
    let build_denial = |request_id: &Value| {
        with_message_field(
            build_reply(&task, ""),
            "parts",
            json!([{"data": {"decision": "deny", "requestId": request_id}}]),
        )
    };
    assert_eq!(ann.expect_error_reason("SendMessage", build_denial(&json!("stale"))).await, "UNSUPPORTED_OPERATION");
    assert_eq!(
        ann.expect_error_reason("SendMessage", with_message_field(build_reply(&task, "deny"), "contextId", "other"))
            .await,
        "INVALID_PARAMS"
    );
    let denied_stream = ann
        .send_streaming(build_denial(&task["status"]["message"]["parts"][1]["data"]["requestId"]))
        .await
        .read_to_end()
        .await;
    assert!(
        denied_stream.get_last_state() == "COMPLETED"
            && !denied_stream.text.is_empty()
            && !denied_stream.text.contains("42"),
        "{}",
        denied_stream.text
    );

    deployment.model.push([build_call_needing_approval()]);
    let task = ann.send_and_wait(build_message("Again")).await;
    assert_eq!(get_state(&ann.call_method("CancelTask", build_task_params(&task)).await.unwrap()), "CANCELED");
    assert_eq!(ann.expect_error_reason("SendMessage", build_reply(&task, "approve")).await, "UNSUPPORTED_OPERATION");
}

#[tokio::test]
async fn an_approval_that_arrives_after_expiry_is_rejected_and_recorded_as_too_late() {
    let (deployment, host) = (Deployment::new().await, testkit::TestHost::start().await);
    // A proxy in front of the host that turns each approval into a denial, as if the request had just expired.
    let origin = host.url.origin().ascii_serialization();
    let forward_request =
        async move |method: http::Method, uri: http::Uri, headers: http::HeaderMap, body: bytes::Bytes| {
            let path = uri.to_string().replace(codec::route::TOOL_APPROVALS, codec::route::TOOL_DENIALS);
            let request = HTTP_CLIENT.with(|http| http.request(method, format!("{origin}{path}")));
            http::Response::from(request.headers(headers).body(body).send().await.unwrap())
        };
    let relay_address = spawn_server(|_| axum::Router::new().fallback(forward_request)).await;
    let gateway = deployment.start_dev(&deployment.configure_fixed_pool(&format!("http://{relay_address}"))).await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    deployment.model.push([build_call_needing_approval()]);
    let task = ann.send_and_wait(build_message("Clean up")).await;
    let approval = build_reply(&task, "approve");
    for client in ann.clone_for_each_binding() {
        let error = client.call_method("SendMessage", approval.clone()).await.unwrap_err();
        assert!(error.reason == "UNSUPPORTED_OPERATION" && error.message.contains("too late"), "{error:?}");
    }
    let completed_task = ann.wait_for_state(&task, "COMPLETED").await;
    assert!(!get_answer(&completed_task).contains("42") && completed_task["history"][1].is_null(), "{completed_task}");
    assert_eq!(deployment.read_run_record(&task).await["decisions"][0]["outcome"], "tooLate");
}

#[tokio::test]
async fn a_caller_answers_its_own_questions() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (ann, bob) = (
        deployment.create_client(&gateway, "ann", "runs:submit human.interaction").await,
        deployment.create_client(&gateway, "bob", "runs:submit").await,
    );
    deployment.model.push([Reply::from_tool_call("ask_question", json!({"question": "Which colour?"}))]);
    let task = ann.send_and_wait(build_message("Paint it")).await;
    assert_eq!(
        (get_state(&task), &task["status"]["message"]["parts"][0]["text"]),
        ("INPUT_REQUIRED", &json!("Which colour?"))
    );
    assert_eq!(bob.expect_error_reason("SendMessage", build_reply(&task, "red")).await, "TASK_NOT_FOUND");
    let completed_task = ann.send_and_wait(build_reply(&task, "teal")).await;
    assert!(
        get_state(&completed_task) == "COMPLETED" && get_answer(&completed_task).contains("teal"),
        "{completed_task}"
    );
    assert_eq!(completed_task["history"][1]["parts"], json!([{"text": "teal"}]));
}

#[tokio::test]
async fn run_operations_are_the_intersection_of_release_and_scope() {
    let deployment = Deployment::new().await;
    deployment.write_file("releases/helper.yaml", deployment.render_release("helper").replace(" shell.execute,", ""));
    let gateway = deployment.start_dev("").await;
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = request_count.clone();
    let page_address = spawn_server(|_| {
        axum::Router::new().fallback(async move || counter.fetch_add(1, Ordering::SeqCst).to_string())
    })
    .await;

    let restricted_client =
        deployment.create_client(&gateway, "ann", "runs:submit runs:approve workspace.read shell.execute").await;
    deployment.model.push([build_call_needing_approval()
        .then(Reply::from_tool_call("web_fetch", json!({"url": format!("http://{page_address}/")})))]);
    let task = restricted_client.send_and_wait(build_message("Try")).await;
    assert!(get_state(&task) == "COMPLETED" && !get_answer(&task).contains("42"), "{task}");
    assert_eq!(request_count.load(Ordering::SeqCst), 0);
    let tool_names = deployment.model.get_requests()[0].get_tool_names();
    let has_tool = |tool: &str| tool_names.iter().any(|name| name == tool);
    assert!(
        has_tool("read_file") && !has_tool("write_file") && !has_tool("run_command") && !has_tool("web_fetch"),
        "{tool_names:?}"
    );
    assert_eq!(deployment.read_run_record(&task).await["origin"]["operations"], json!(["workspace.read"]));

    deployment.create_client(&gateway, "bob", "runs:submit").await.send_and_wait(build_message("Try")).await;
    assert_eq!(deployment.model.get_last_request().get_tool_names(), [""; 0]);
}

#[tokio::test]
async fn a_command_on_a_local_host_cannot_read_the_gateways_secrets() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (key_path, environ_path) =
        (deployment.resolve_path("data/signing-key.pem"), format!("/proc/{}/environ", gateway.get_pid()));
    let command = format!("cat {} {environ_path}; env; echo $((6 * 7)) >mine; cat mine", key_path.display());
    deployment.model.push([Reply::from_tool_call("run_command", json!({"command": command}))]);
    let task =
        deployment.create_client(&gateway, "ann", ALL_SCOPES).await.send_and_wait(build_message("Look around")).await;
    let visible_output = get_answer(&task);
    assert!(
        visible_output.contains("\n42")
            && !visible_output.contains("PRIVATE KEY")
            && !visible_output.contains("MODEL_KEY"),
        "{visible_output}"
    );
}

#[tokio::test]
async fn an_approval_without_request_id_is_rejected_after_another_caller_decided() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (ann, approver) = (
        deployment.create_client(&gateway, "ann", ALL_SCOPES).await,
        deployment.create_client(&gateway, "boss", "runs:approve").await,
    );
    deployment.model.push([
        build_call_needing_approval(),
        build_call_needing_approval(),
        build_call_needing_approval(),
    ]);
    let task = ann.send_and_wait(build_message("Clean up")).await;
    ann.send_and_wait(build_reply(&task, "deny")).await;
    let error = approver.call_method("SendMessage", build_reply(&task, "approve")).await.unwrap_err();
    assert!(error.message.contains("name the `requestId`"), "{error:?}");

    // A caller that made every earlier decision may omit `requestId`.
    let third_waiting_task = ann.send_and_wait(build_reply(&task, "approve")).await;
    let request_id = &third_waiting_task["status"]["message"]["parts"][1]["data"]["requestId"];
    let reply_with_request_id = with_message_field(
        build_reply(&task, ""),
        "parts",
        json!([{"data": {"decision": "approve", "requestId": request_id}}]),
    );
    assert_eq!(get_state(&approver.send_and_wait(reply_with_request_id).await), "COMPLETED");
}

#[tokio::test]
async fn a_late_answer_does_not_resolve_another_request() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann =
        deployment.create_client(&gateway, "ann", "runs:submit human.interaction shell.execute workspace.write").await;
    let approver = deployment.create_client(&gateway, "boss", "runs:approve").await;
    let build_question_call = || Reply::from_tool_call("ask_question", json!({"question": "Shall I?"}));
    deployment.model.push([
        build_question_call(),
        build_call_needing_approval(),
        build_question_call(),
        build_question_call(),
    ]);
    let task = ann.send_and_wait(build_message("Clean up")).await;
    let assert_rejected = async |client: &Client, text| {
        let error = client.call_method("SendMessage", build_reply(&task, text)).await.unwrap_err();
        assert!(error.message.contains("name the `requestId`"), "{error:?}");
    };
    let build_reply_with_request_id = |waiting_task: &Value, field: &str| {
        let request_id = &waiting_task["status"]["message"]["parts"][1]["data"]["requestId"];
        with_message_field(build_reply(&task, ""), "parts", json!([{"data": {field: "no", "requestId": request_id}}]))
    };
    let task_awaiting_approval = ann.send_and_wait(build_reply(&task, "yes")).await;
    assert_rejected(&approver, "yes").await;
    assert_rejected(&approver, "no").await;
    approver.send_and_wait(build_reply_with_request_id(&task_awaiting_approval, "decision")).await;

    // `ann` lacks `runs:approve`, so the earlier approval request does not make her reply ambiguous.
    let last_waiting_task = ann.send_and_wait(build_reply(&task, "yes")).await;
    assert_rejected(&approver, "yes").await;
    let completed_task = ann.send_and_wait(build_reply_with_request_id(&last_waiting_task, "answer")).await;
    assert!(
        get_state(&completed_task) == "COMPLETED" && !get_answer(&completed_task).contains("42"),
        "{completed_task}"
    );

    deployment.model.push([build_question_call(), build_question_call()]);
    let task = ann.send_and_wait(build_message("Again")).await;
    approver.send_and_wait(build_reply(&task, "no")).await;
    assert_eq!(ann.expect_error_reason("SendMessage", build_reply(&task, "yes")).await, "INVALID_PARAMS");
}
