//! An A2A client on plain JSON, which shares no types with the gateway.

use eventsource_stream::Eventsource;
use futures::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};

use super::wait::{TIMEOUT, wait_until};

thread_local! {
    /// Loads no root certificates, to start faster. Connection pooling is off, because each test has its own Tokio
    /// runtime.
    pub static HTTP_CLIENT: reqwest::Client =
        reqwest::Client::builder().tls_certs_only([]).no_proxy().pool_max_idle_per_host(0).timeout(TIMEOUT).build().unwrap();
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProtocolBinding {
    Rest,
    Rpc,
}

#[derive(Clone)]
pub struct Client {
    pub base_url: String,
    pub token: String,
    pub binding: ProtocolBinding,
}

#[derive(Debug, PartialEq)]
pub struct ErrorResponse {
    pub status: u16,
    pub reason: String,
    pub message: String,
}

impl Client {
    pub fn clone_for_each_binding(&self) -> [Self; 2] {
        [ProtocolBinding::Rest, ProtocolBinding::Rpc].map(|binding| Self { binding, ..self.clone() })
    }

    pub fn build_request(&self, method: &str, params: &Value) -> reqwest::RequestBuilder {
        let (http, base_url) = (HTTP_CLIENT.with(Clone::clone), &self.base_url);
        let get_parameter = |name: &str| params[name].as_str().unwrap_or_default();
        let (task_url, webhooks_url) = (
            format!("{base_url}/tasks/{}", get_parameter("id")),
            format!("{base_url}/tasks/{}/pushNotificationConfigs", get_parameter("taskId")),
        );
        let request = match method {
            _ if self.binding == ProtocolBinding::Rpc => http
                .post(format!("{base_url}/rpc"))
                .json(&json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})),
            "SendMessage" => http.post(format!("{base_url}/message:send")).json(params),
            "SendStreamingMessage" => http.post(format!("{base_url}/message:stream")).json(params),
            "GetTask" => http.get(task_url).query(params),
            "ListTasks" => http.get(format!("{base_url}/tasks")).query(params),
            "CancelTask" => http.post(format!("{task_url}:cancel")),
            "SubscribeToTask" => http.get(format!("{task_url}:subscribe")),
            "CreateTaskPushNotificationConfig" => http.post(webhooks_url).json(params),
            "ListTaskPushNotificationConfigs" => http.get(webhooks_url).query(params),
            "GetTaskPushNotificationConfig" => http.get(format!("{webhooks_url}/{}", get_parameter("id"))),
            "DeleteTaskPushNotificationConfig" => http.delete(format!("{webhooks_url}/{}", get_parameter("id"))),
            unknown_method => panic!("no route for {unknown_method}"),
        };
        request.bearer_auth(&self.token).header("A2A-Version", "1.0")
    }

    pub async fn call_method(&self, method: &str, params: Value) -> Result<Value, ErrorResponse> {
        let response = self.build_request(method, &params).send().await.unwrap();
        let status = response.status().as_u16();
        parse_response(self.binding, status, response.json().await.unwrap())
    }

    /// Asserts that the call fails, and returns the error's `reason`.
    pub async fn expect_error_reason(&self, method: &str, params: Value) -> String {
        self.call_method(method, params).await.expect_err(method).reason
    }

    /// Sends a message, and returns its task once that has ended or requires input.
    pub async fn send_and_wait(&self, params: Value) -> Value {
        self.call_method("SendMessage", params).await.unwrap()["task"].take()
    }

    /// Sends a message with `returnImmediately`, and returns its task.
    pub async fn start_task(&self, mut params: Value) -> Value {
        params["configuration"]["returnImmediately"] = true.into();
        self.send_and_wait(params).await
    }

    pub async fn get_task(&self, task: &Value) -> Value {
        self.call_method("GetTask", build_task_params(task)).await.unwrap()
    }

    pub async fn wait_for_state(&self, task: &Value, expected_state: &str) -> Value {
        wait_until(async || Some(self.get_task(task).await).filter(|task| get_state(task) == expected_state)).await
    }

    pub async fn list_task_ids(&self, params: Value) -> Vec<String> {
        self.call_method("ListTasks", params).await.unwrap()["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|task| get_task_id(task).to_owned())
            .collect()
    }

    pub async fn send_streaming(&self, params: Value) -> TaskStream {
        self.open_stream(self.build_request("SendStreamingMessage", &params)).await
    }

    pub async fn subscribe_to_task(&self, task: &Value) -> TaskStream {
        self.open_stream(self.build_request("SubscribeToTask", &build_task_params(task))).await
    }

    pub async fn resume_stream(&self, task: &Value, last_event_id: &str) -> TaskStream {
        self.open_stream(
            self.build_request("SubscribeToTask", &build_task_params(task)).header("Last-Event-ID", last_event_id),
        )
        .await
    }

    pub async fn open_stream(&self, request: reqwest::RequestBuilder) -> TaskStream {
        let response = request.send().await.unwrap();
        assert!(
            response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"),
            "{}",
            response.text().await.unwrap()
        );
        let binding = self.binding;
        let frames = response.bytes_stream().eventsource().map(move |event| {
            event.ok().map(|event| {
                (event.id, parse_response(binding, 200, serde_json::from_str(&event.data).unwrap()).unwrap())
            })
        });
        let mut stream = TaskStream {
            frames: frames.boxed(),
            events: Vec::new(),
            event_ids: Vec::new(),
            last_event_id: String::new(),
            text: String::new(),
            task: Value::Null,
        };
        stream.task = stream.read_event().await.expect("a first frame")["task"].clone();
        stream.text = get_answer(&stream.task).to_owned();
        stream
    }
}

fn parse_response(binding: ProtocolBinding, status: u16, mut body: Value) -> Result<Value, ErrorResponse> {
    let error = &body["error"];
    if error.is_object() {
        let details = &error[if binding == ProtocolBinding::Rpc { "data" } else { "details" }];
        let to_string = |value: &Value| value.as_str().unwrap().to_owned();
        return Err(ErrorResponse {
            status,
            reason: to_string(&details[0]["reason"]),
            message: to_string(&error["message"]),
        });
    }
    assert_eq!(status, 200);
    if binding == ProtocolBinding::Rest {
        return Ok(body);
    }
    assert_eq!((&body["jsonrpc"], &body["id"]), (&json!("2.0"), &json!(7)));
    Ok(body["result"].take())
}

/// A task's event stream, with the events and the answer text received so far.
pub struct TaskStream {
    /// The id and data of each SSE event. An item is `None` if the connection failed.
    frames: BoxStream<'static, Option<(String, Value)>>,
    pub task: Value,
    pub events: Vec<Value>,
    pub event_ids: Vec<String>,
    pub last_event_id: String,
    pub text: String,
}

impl TaskStream {
    async fn read_event(&mut self) -> Option<&Value> {
        let frame = self.frames.next().await?.expect("the stream broke");
        Some(self.record_event(frame))
    }

    fn record_event(&mut self, (id, frame): (String, Value)) -> &Value {
        let update = &frame["artifactUpdate"];
        if let Some(text) = update["artifact"]["parts"][0]["text"].as_str() {
            if update["append"] != true {
                self.text.clear();
            }
            self.text += text;
        }
        self.event_ids.push(id.clone());
        self.last_event_id = id;
        self.events.push_mut(frame)
    }

    pub async fn read_until_text(&mut self, text: &str) {
        while !self.text.contains(text) {
            self.read_event().await.expect("more text");
        }
    }

    /// Reads until the stream ends, and panics if the connection breaks.
    pub async fn read_to_end(mut self) -> Self {
        while self.read_event().await.is_some() {}
        self
    }

    /// Reads until the connection breaks, and panics if the stream ends cleanly.
    pub async fn read_until_disconnect(&mut self) {
        while let Some(frame) = self.frames.next().await.expect("a break, not a clean end") {
            self.record_event(frame);
        }
    }

    pub fn get_states(&self) -> Vec<&str> {
        self.events.iter().filter_map(|frame| frame.get("task").or(frame.get("statusUpdate"))).map(get_state).collect()
    }

    pub fn get_last_state(&self) -> &str {
        self.get_states().last().unwrap()
    }
}

pub fn build_message(text: &str) -> Value {
    json!({"message": {"messageId": uuid::Uuid::new_v4().to_string(), "role": "ROLE_USER", "parts": [{"text": text}]}})
}

pub fn with_message_field(mut params: Value, field: &str, value: impl Into<Value>) -> Value {
    params["message"][field] = value.into();
    params
}

pub fn build_reply(task: &Value, text: &str) -> Value {
    with_message_field(build_message(text), "taskId", get_task_id(task))
}

pub fn build_task_params(task: &Value) -> Value {
    json!({"id": get_task_id(task)})
}

pub fn get_task_id(task: &Value) -> &str {
    task["id"].as_str().unwrap()
}

pub fn get_state(task: &Value) -> &str {
    task["status"]["state"].as_str().unwrap().trim_start_matches("TASK_STATE_")
}

pub fn get_answer(task: &Value) -> &str {
    task["artifacts"][0]["parts"][0]["text"].as_str().unwrap_or_default()
}
