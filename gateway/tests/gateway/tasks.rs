//! The lifecycle of a task, on both bindings.

use futures::future::join_all;
use serde_json::{Value, json};
use testkit::model::{API_KEY, Gate, ModelMessage, Reply};

use crate::harness::*;

#[tokio::test]
async fn text_is_streamed_and_internal_events_are_hidden() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    for client in deployment.create_client(&gateway, "ann", ALL_SCOPES).await.clone_for_each_binding() {
        let gate = Gate::new();
        let tool_call = Reply::from_tool_call("report_intent", json!({"intent": "private argument"}));
        deployment.model.push([
            tool_call,
            Reply::from_text("One, ")
                .then(Reply::wait_for_gate(&gate))
                .then(Reply::from_deltas(["two, ", "\u{1f980}\n\0."])),
        ]);
        let mut stream = client.send_streaming(build_message("Count")).await;
        stream.read_until_text("One, ").await;
        assert_eq!(get_answer(&client.get_task(&stream.task).await), "One, ", "the streamed text is stored");
        gate.open();
        let stream = stream.read_to_end().await;

        assert_eq!(stream.text, "One, two, \u{1f980}\n\0.");
        assert_eq!(stream.get_states(), ["SUBMITTED", "WORKING", "COMPLETED"]);
        assert_eq!(stream.events[stream.events.len() - 2]["artifactUpdate"]["lastChunk"], true);
        let task = client.get_task(&stream.task).await;
        assert_eq!(
            (get_answer(&task), &task["history"][0]["parts"]),
            (stream.text.as_str(), &json!([{"text": "Count"}]))
        );
        let visible_json = json!([stream.events, task]).to_string();
        assert!(
            !visible_json.contains("private argument") && !visible_json.contains("report_intent"),
            "{visible_json}"
        );
        assert!(deployment.read_run_record(&task).await["events"].to_string().contains("private argument"));
    }
    let request = deployment.model.get_last_request();
    assert!(request.get_system_prompt().contains("Private instructions."));
    assert_eq!(request.get_header("authorization"), Some(format!("Bearer {API_KEY}").as_str()));
    assert!(!gateway.read_log().contains("Count") && !gateway.read_log().contains(API_KEY));
}

#[tokio::test]
async fn a_repeated_message_is_one_task_and_one_execution() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (ann, bob) = (
        deployment.create_client(&gateway, "ann", "runs:submit").await,
        deployment.create_client(&gateway, "bob", "runs:submit").await,
    );
    let (message, clients) = (build_message("once"), ann.clone_for_each_binding());
    let tasks = join_all(clients.iter().cycle().take(6).map(|client| client.send_and_wait(message.clone()))).await;
    assert!(tasks.iter().all(|task| *task == tasks[0] && get_answer(task) == "You said: once"), "{tasks:?}");
    let repeated_stream = ann.send_streaming(message.clone()).await.read_to_end().await;
    assert_eq!(
        (get_task_id(&repeated_stream.task), repeated_stream.text.as_str()),
        (get_task_id(&tasks[0]), "You said: once")
    );
    assert_eq!(deployment.model.request_count(), 1);

    let changed_message = with_message_field(message.clone(), "parts", json!([{"text": "twice"}]));
    assert_eq!(ann.expect_error_reason("SendMessage", changed_message).await, "MESSAGE_ID_REUSED");
    assert_ne!(get_task_id(&bob.send_and_wait(message).await), get_task_id(&tasks[0]));
}

#[tokio::test]
async fn a_stream_resumes_after_any_event() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let [client, rpc_client] = deployment.create_client(&gateway, "ann", "runs:submit").await.clone_for_each_binding();
    let gate = Gate::new();
    deployment
        .model
        .push([Reply::from_text("first ").then(Reply::wait_for_gate(&gate)).then(Reply::from_text("second"))]);
    let message = build_message("Go");
    let mut first_stream = client.send_streaming(message.clone()).await;
    first_stream.read_until_text("first ").await;
    let (task, last_event_id) = (first_stream.task.clone(), first_stream.last_event_id.clone());
    drop(first_stream);

    let (resumed_stream, subscribed_stream) =
        (rpc_client.resume_stream(&task, &last_event_id).await, client.subscribe_to_task(&task).await);
    gate.open();
    assert_eq!(resumed_stream.read_to_end().await.text, "second");
    let subscribed_stream = subscribed_stream.read_to_end().await;
    assert_eq!(subscribed_stream.text, "first second");

    // `Last-Event-ID` also works after the task has ended, and on a repeated `SendStreamingMessage`.
    let build_resend_request =
        |message| client.build_request("SendStreamingMessage", message).header("Last-Event-ID", &last_event_id);
    let late_stream = client.open_stream(build_resend_request(&message)).await.read_to_end().await;
    assert_eq!((late_stream.text.as_str(), late_stream.get_states()), ("second", vec!["WORKING", "COMPLETED"]));
    assert_eq!(client.resume_stream(&task, "0").await.read_to_end().await.text, "first second");
    assert_eq!(
        client.resume_stream(&task, &subscribed_stream.last_event_id).await.read_to_end().await.get_states(),
        ["COMPLETED"]
    );
    assert_eq!(client.expect_error_reason("SubscribeToTask", build_task_params(&task)).await, "UNSUPPORTED_OPERATION");
    for id in ["9999", "-1", "abc"] {
        let request = client.build_request("SubscribeToTask", &build_task_params(&task)).header("Last-Event-ID", id);
        assert_eq!(request.send().await.unwrap().status(), 400);
    }
    assert_eq!(build_resend_request(&build_message("never sent")).send().await.unwrap().status(), 404);
    assert_eq!(deployment.model.request_count(), 1);
}

#[tokio::test]
async fn retracted_text_is_replaced() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (client, gate) = (deployment.create_client(&gateway, "ann", "runs:submit").await, Gate::new());
    deployment.model.push([
        Reply::from_text("a false st\u{e4}rt").then(Reply::wait_for_gate(&gate)).then(Reply::abort_connection()),
        Reply::from_text("the answer"),
    ]);
    let mut stream = client.send_streaming(build_message("Go")).await;
    stream.read_until_text("a false").await;
    gate.open();
    let stream = stream.read_to_end().await;
    assert_eq!((stream.text.as_str(), get_answer(&client.get_task(&stream.task).await)), ("the answer", "the answer"));
}

#[tokio::test]
async fn cancelling_stops_the_model_and_can_be_repeated() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    for (client_index, client) in
        deployment.create_client(&gateway, "ann", "runs:submit").await.clone_for_each_binding().into_iter().enumerate()
    {
        deployment.model.push([Reply::from_text("so far").then(Reply::wait_for_disconnect())]);
        let mut stream = client.send_streaming(build_message("Go")).await;
        stream.read_until_text("so far").await;
        assert_eq!(
            client.expect_error_reason("SendMessage", build_reply(&stream.task, "more")).await,
            "UNSUPPORTED_OPERATION"
        );
        for _ in 0..2 {
            let task = client.call_method("CancelTask", build_task_params(&stream.task)).await.unwrap();
            assert_eq!((get_state(&task), get_answer(&task)), ("CANCELED", "so far"));
        }
        assert_eq!(stream.read_to_end().await.get_last_state(), "CANCELED");
        deployment.model.wait_for_disconnects(client_index + 1).await;
        let completed_task = client.send_and_wait(build_message("quick")).await;
        assert_eq!(
            client.expect_error_reason("CancelTask", build_task_params(&completed_task)).await,
            "TASK_NOT_CANCELABLE"
        );
    }
}

#[tokio::test]
async fn a_follow_up_sees_only_the_history_of_its_caller_and_context() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let (ann, bob) = (
        deployment.create_client(&gateway, "ann", "runs:submit").await,
        deployment.create_client(&gateway, "bob", "runs:submit").await,
    );
    let first_task = ann.send_and_wait(build_message("one")).await;
    let build_follow_up = |text| with_message_field(build_message(text), "contextId", first_task["contextId"].clone());
    let second_task = ann.send_and_wait(build_follow_up("two")).await;
    assert_eq!((&second_task["contextId"], get_answer(&second_task)), (&first_task["contextId"], "You said: two"));
    assert_eq!(deployment.model.get_last_request().get_messages()[1], ModelMessage::Assistant("You said: one".into()));

    bob.send_and_wait(build_follow_up("a guess at the context")).await;
    assert_eq!(deployment.model.get_last_request().get_user_texts(), ["a guess at the context"]);
    ann.send_and_wait(build_follow_up("three")).await;
    assert_eq!(deployment.model.get_last_request().get_user_texts(), ["one", "two", "three"]);
}

#[tokio::test]
async fn lists_are_filtered_and_paged() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit").await;
    let (oldest_task, middle_task) = (
        ann.send_and_wait(with_message_field(build_message("old"), "contextId", "a b&c")).await,
        ann.send_and_wait(build_message("other")).await,
    );
    deployment.model.push([Reply::from_error(400, "private detail")]);
    let failed_task = ann.send_and_wait(build_message("fails")).await;
    assert_eq!(get_state(&failed_task), "FAILED");
    assert!(failed_task["status"]["message"]["parts"][1]["data"]["errorCode"].is_string());
    assert!(
        !failed_task.to_string().contains("private detail")
            && deployment.read_run_record(&failed_task).await.to_string().contains("private detail")
    );

    for client in ann.clone_for_each_binding() {
        let page = client.call_method("ListTasks", json!({"pageSize": 2})).await.unwrap();
        assert_eq!(
            (&page["totalSize"], get_task_id(&page["tasks"][0]), page["tasks"][1].get("artifacts")),
            (&json!(3), get_task_id(&failed_task), None)
        );
        let next_page_params =
            json!({"pageSize": 2, "pageToken": page["nextPageToken"], "includeArtifacts": true, "historyLength": 1});
        let next_page = client.call_method("ListTasks", next_page_params).await.unwrap();
        assert_eq!((&next_page["tasks"], &next_page["nextPageToken"]), (&json!([oldest_task]), &json!("")));
        assert_eq!(client.list_task_ids(json!({"contextId": "a b&c"})).await, [get_task_id(&oldest_task)]);
        assert_eq!(client.list_task_ids(json!({"status": "TASK_STATE_FAILED"})).await, [get_task_id(&failed_task)]);
        assert_eq!(client.list_task_ids(json!({"status": "TASK_STATE_REJECTED"})).await, [""; 0]);
        assert_eq!(
            client.list_task_ids(json!({"statusTimestampAfter": middle_task["status"]["timestamp"]})).await,
            [get_task_id(&failed_task), get_task_id(&middle_task)]
        );
        for invalid_params in [
            json!({"pageToken": "x"}),
            json!({"pageSize": -1}),
            json!({"status": "done"}),
            json!({"historyLength": -1}),
        ] {
            assert_eq!(client.expect_error_reason("ListTasks", invalid_params).await, "INVALID_PARAMS");
        }
    }
}

#[tokio::test]
async fn invalid_requests_get_a_reason_and_start_no_run() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit").await;
    let build_message_with_parts = |parts: Value| with_message_field(build_message(""), "parts", parts);
    let cases = [
        (json!({}), "INVALID_PARAMS", "message is required"),
        (with_message_field(build_message("x"), "messageId", ""), "INVALID_PARAMS", "messageId"),
        (with_message_field(build_message("x"), "contextId", "a\0b"), "INVALID_PARAMS", "contextId"),
        (with_message_field(build_message("x"), "role", "ROLE_AGENT"), "INVALID_PARAMS", "role"),
        (with_message_field(build_message("x"), "taskId", "'; --"), "TASK_NOT_FOUND", "no such task"),
        (
            build_message_with_parts(json!([{"data": (0..100).fold(json!(1), |inner, _| json!([inner]))}])),
            "INVALID_PARAMS",
            "nested",
        ),
        (build_message(" "), "INVALID_PARAMS", "no text"),
        (build_message_with_parts(json!([{"text": 5}])), "INVALID_PARAMS", "message.parts[0].text"),
        (
            build_message_with_parts(json!([{"raw": "AAAA", "mediaType": "image/png"}])),
            "CONTENT_TYPE_NOT_SUPPORTED",
            "image/png",
        ),
        (
            build_message_with_parts(json!([{"url": deployment.model.base_url(), "mediaType": "text/plain"}])),
            "CONTENT_TYPE_NOT_SUPPORTED",
            "not fetched",
        ),
        (
            build_message_with_parts(json!([{"data": {}, "mediaType": codec::TurnSetup::MEDIA_TYPE}])),
            "CONTENT_TYPE_NOT_SUPPORTED",
            "this agent takes",
        ),
        (build_message(&"x".repeat(2 << 20)), "BODY_TOO_LARGE", "2 MiB"),
    ];
    for client in ann.clone_for_each_binding() {
        for (params, reason, cause) in &cases {
            let error = client.call_method("SendMessage", params.clone()).await.unwrap_err();
            assert!(error.reason == *reason && error.message.contains(cause), "{error:?} is not {reason}: {cause}");
        }
    }
    let post_and_read_error = |route: &str, version: &str, body: &'static str| {
        let request = HTTP_CLIENT.with(|http| http.post(format!("{}/{route}", ann.base_url))).bearer_auth(&ann.token);
        let response = request.header("A2A-Version", version).body(body).send();
        async { response.await.unwrap().json::<Value>().await.unwrap()["error"].take() }
    };
    assert_eq!(post_and_read_error("message:send", "0.3", "{}").await["details"][0]["reason"], "VERSION_NOT_SUPPORTED");
    assert_eq!(post_and_read_error("rpc", "1.0", "{").await["code"], -32700);
    assert_eq!(post_and_read_error("rpc", "1.0", "[]").await["code"], -32600);
    assert_eq!(
        post_and_read_error("rpc", "1.0", r#"{"jsonrpc": "2.0", "id": 1, "method": "tasks/get"}"#).await["code"],
        -32601
    );
    assert_eq!((ann.list_task_ids(json!({})).await.len(), deployment.model.request_count()), (0, 0));

    let file = json!({"raw": "aGk", "mediaType": "Text/Plain; charset=utf-8", "filename": "a.txt"});
    let task = ann.send_and_wait(build_message_with_parts(json!([{"text": "See"}, {"data": {"n": 1}}, file]))).await;
    assert_eq!(get_answer(&task), "You said: See\n\n{\"n\":1}\n\na.txt:\nhi");
}

#[tokio::test]
async fn limits_apply_per_tenant() {
    let deployment = Deployment::new().await;
    deployment.write_file(
        "policy.yaml",
        "tenants: {acme: {limits: {concurrentRuns: 1}}, slow: {limits: {runsPerMinute: 1}}}",
    );
    deployment.write_file("releases/slow.yaml", deployment.render_release("helper").replace("acme", "slow"));
    let gateway = deployment.start_dev("--policy policy.yaml").await;
    let (ann, bob) = (
        deployment.create_client(&gateway, "ann", "runs:submit").await,
        deployment.create_client(&gateway, "bob", "runs:submit").await,
    );
    deployment.model.push([Reply::wait_for_disconnect()]);
    let running_task = ann.start_task(build_message("first")).await;
    deployment.model.wait_for_requests(1).await;
    assert_eq!(bob.expect_error_reason("SendMessage", build_message("second")).await, "TENANT_LIMIT");

    let rate_limited_client =
        gateway.build_client("slow/helper", &deployment.issue_token("slow", "ann", "runs:submit").await);
    rate_limited_client.start_task(build_message("first")).await;
    let rejected_response =
        rate_limited_client.build_request("SendMessage", &build_message("second")).send().await.unwrap();
    assert!(rejected_response.status() == 429 && rejected_response.headers().contains_key("retry-after"));

    ann.call_method("CancelTask", build_task_params(&running_task)).await.unwrap();
    assert_eq!(get_state(&bob.send_and_wait(build_message("second")).await), "COMPLETED");
}

#[tokio::test]
async fn a_page_of_large_tasks_is_truncated_and_the_next_page_continues() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", "runs:submit").await;
    let mut task_ids = Vec::new();
    for _ in 0..4 {
        let large_message =
            with_message_field(build_message("hi"), "metadata", json!({"padding": "a".repeat(3 << 19)}));
        task_ids.insert(0, get_task_id(&ann.send_and_wait(large_message).await).to_owned());
    }
    assert_eq!(ann.list_task_ids(json!({})).await, task_ids);
    for client in ann.clone_for_each_binding() {
        let first_page = client.call_method("ListTasks", json!({"historyLength": 1})).await.unwrap();
        assert_eq!(first_page["tasks"].as_array().unwrap().iter().map(get_task_id).collect::<Vec<_>>(), task_ids[..3]);
        assert_eq!(first_page["totalSize"], 4);
        assert_eq!(
            client.list_task_ids(json!({"historyLength": 1, "pageToken": first_page["nextPageToken"]})).await,
            task_ids[3..]
        );
    }
}

#[tokio::test]
async fn a_task_fails_when_its_answer_exceeds_the_size_limit() {
    let deployment = Deployment::new().await;
    let gateway = deployment.start_dev("").await;
    let ann = deployment.create_client(&gateway, "ann", ALL_SCOPES).await;
    deployment.model.push([Reply::from_generator(17 * 32, |_| "a".repeat(32 << 10))]);
    let task = ann.send_and_wait(build_message("Go")).await;
    assert_eq!(task["status"]["message"]["parts"][1]["data"]["errorCode"], "task_too_large");
    assert_eq!(get_answer(&task).len(), 16 << 20, "all that fits is kept");
}
