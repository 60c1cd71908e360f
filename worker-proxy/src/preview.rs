//! Previews: long-running processes in a run's sandbox, such as a development server.

use std::time::Duration;

use codec::ErrorCode;
use codec::preview::{
    HealthRequest, HealthResponse, MAX_OBSERVE_SECONDS, ObserveRequest, ObserveResponse, PROCESSES_PATH, StartRequest,
    StartResponse, StopResponse,
};
use http::Method;

use crate::{error::Error, run::Run};

/// The retry timeout. A request's response timeout is this plus the time that the host is asked to wait.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A preview on a run's host. Dropping this leaves it running, until it is stopped or the run ends.
#[derive(Clone, Debug)]
pub struct Preview {
    run: Run,
    session_id: String,
}

impl Run {
    /// Starts `command`, which must stay in the foreground, in the workspace or in its subdirectory `directory`.
    ///
    /// The run needs `preview.manage`, `network.access` and `networkEnabled`.
    pub async fn start_preview(&self, command: &str, directory: Option<&str>) -> Result<Preview, Error> {
        let request_id = Some(uuid::Uuid::new_v4().to_string());
        let request =
            StartRequest { command: command.into(), cwd: directory.map(Into::into), run_id: None, request_id };
        let response: StartResponse = self.host().post(PROCESSES_PATH, &request).await?;
        self.get_preview(&response.session_id)
    }

    /// Returns the preview `session_id`, which the agent or another worker started.
    pub fn get_preview(&self, session_id: &str) -> Result<Preview, Error> {
        if session_id.is_empty() || !session_id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(Error::permanent(
                ErrorCode::PreviewSessionInvalid,
                "a preview's session id is letters and digits",
            ));
        }
        Ok(Preview { run: self.clone(), session_id: session_id.into() })
    }
}

impl Preview {
    /// Its id on the host, for [`Run::get_preview`].
    pub fn session_id(&self) -> &str {
        &self.session_id
    }

    /// Waits until `path` is healthy on one of its ports, it exits, or `timeout` has passed. The response says which.
    pub async fn observe(&self, path: &str, timeout: Duration) -> Result<ObserveResponse, Error> {
        let seconds = timeout.as_secs().min(MAX_OBSERVE_SECONDS);
        let request = ObserveRequest { timeout_seconds: Some(seconds), health_path: Some(path.into()) };
        self.send_request(Method::POST, "/observe-bound-port", serde_json::json!(request), Duration::from_secs(seconds))
            .await
    }

    /// Has the host fetch `path` from one of its ports, once.
    pub async fn check_health(&self, port: u16, path: &str) -> Result<HealthResponse, Error> {
        let request = HealthRequest { port, path: Some(path.into()) };
        self.send_request(Method::POST, "/health-check", serde_json::json!(request), Duration::ZERO).await
    }

    /// Stops the process and all its descendants, and waits for them to exit. It is idempotent.
    pub async fn stop(&self) -> Result<(), Error> {
        self.send_request::<StopResponse>(Method::DELETE, "", serde_json::json!({}), Duration::ZERO).await.map(drop)
    }

    async fn send_request<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        path_suffix: &str,
        body: serde_json::Value,
        host_wait_timeout: Duration,
    ) -> Result<T, Error> {
        let path = format!("{PROCESSES_PATH}/{}{path_suffix}", self.session_id);
        self.run
            .host()
            .send_with_retry(
                method,
                &path,
                body.to_string().into(),
                host_wait_timeout + REQUEST_TIMEOUT,
                REQUEST_TIMEOUT,
            )
            .await
    }
}
