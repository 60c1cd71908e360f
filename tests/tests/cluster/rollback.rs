//! A claim that is dropped before it knows who holds its Lease, against a mock API server that loses responses.

use std::{future::pending, sync::Arc};

use axum::{
    Json, Router,
    http::{Method, StatusCode, Uri},
};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    doctor::{build_isolated_command, serve_mock_api, write_credentials},
    helm_release::{POOL, wait_until},
};

#[derive(Default)]
struct MockApiServer {
    /// If set, the Lease is created with this holder instead of the worker.
    other_holder: Option<&'static str>,
    lease: Option<Value>,
    was_lease_read: bool,
}

impl MockApiServer {
    /// Returns `None` if the request must hang: every watch, and the first GET of the Lease.
    fn handle_request(&mut self, method: &Method, uri: &Uri, body: &str) -> Option<(StatusCode, Json<Value>)> {
        let build_error = |code: StatusCode| Some((code, Json(json!({"kind": "Status", "code": code.as_u16()}))));
        let build_list = |items: Value| json!({"metadata": {"resourceVersion": "1"}, "items": items});
        let object = match (method.as_str(), uri.path().rsplit('/').next()?) {
            _ if uri.query().is_some_and(|query| query.contains("watch=true")) => return None,
            ("GET", "configmaps") => {
                let data = json!({
                    "backend": "deployment", "minWarm": "0", "maxWarm": "1",
                    "scaleDownAfterSeconds": "0", "leaseSeconds": "300",
                });
                build_list(json!([{"metadata": {"name": POOL, "uid": "pool"}, "data": data}]))
            }
            ("GET", "pods" | "leases") => build_list(json!([])),
            ("POST", _) if self.lease.is_some() => return build_error(StatusCode::CONFLICT),
            ("POST", _) => {
                let lease = self.lease.insert(serde_json::from_str(body).unwrap());
                if let Some(other_holder) = self.other_holder {
                    lease["spec"]["holderIdentity"] = json!(other_holder);
                }
                return build_error(StatusCode::BAD_GATEWAY);
            }
            ("GET", _) if !std::mem::replace(&mut self.was_lease_read, true) => return None,
            ("DELETE", _) => self.lease.take()?,
            _ => self.lease.clone()?,
        };
        Some((StatusCode::OK, Json(object)))
    }
}

#[tokio::test]
async fn a_lease_whose_create_response_was_lost_is_deleted_unless_it_has_another_holder() {
    for other_holder in [None, Some("another")] {
        let (directory, server) = (
            tempfile::tempdir().unwrap(),
            Arc::new(Mutex::new(MockApiServer { other_holder, ..MockApiServer::default() })),
        );
        let handler_server = server.clone();
        let handler = move |method: Method, uri: Uri, body: String| {
            let response = handler_server.lock().handle_request(&method, &uri, &body);
            async move { if let Some(response) = response { response } else { pending().await } }
        };
        serve_mock_api(directory.path(), Router::new().fallback(handler)).await;
        write_credentials(directory.path(), 30);

        let mut worker = build_isolated_command(directory.path());
        worker.args(["run", "--pool", POOL, "--model=m", "--base-url=http://127.0.0.1:9/v1", "Wait"]);
        let mut worker = worker.stdin(std::process::Stdio::null()).spawn().unwrap();
        wait_until("the worker reads the Lease", async || server.lock().was_lease_read).await;
        kill_process(Pid::from_raw(worker.id().unwrap().try_into().unwrap()).unwrap(), Signal::INT).unwrap();
        assert_eq!(worker.wait().await.unwrap().code(), Some(130));
        assert_eq!(server.lock().lease.is_some(), other_holder.is_some());
    }
}
