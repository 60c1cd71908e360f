//! Starts a run's previews, and stops them when the run ends.

use std::collections::HashMap;
use std::sync::Arc;

use codec::preview::{StartRequest, StartResponse};
use codec::{Operation, Permissions, RunConfig, RunId, TaskId};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::error::PreviewError;
use super::session::PreviewSession;
use crate::sandbox::{Sandbox, WorkspaceRoot};

const MAX_RUNNING_SESSIONS: usize = 8;
/// At this session count, the sessions that have exited are evicted.
const MAX_RETAINED_SESSIONS: usize = 64;

/// The previews of one run.
pub(crate) struct PreviewManager {
    run_id: RunId,
    /// The permissions of previews that the worker starts.
    pub(super) run_permissions: Permissions,
    sandbox: Arc<Sandbox>,
    root: Arc<WorkspaceRoot>,
    sessions: Mutex<HashMap<String, Arc<PreviewSession>>>,
    /// Serializes starts, so that a repeated request finds the session of the first one.
    start_lock: tokio::sync::Mutex<()>,
    session_permits: Arc<Semaphore>,
    shutdown_token: CancellationToken,
    tracker: TaskTracker,
}

impl PreviewManager {
    pub(crate) fn new(config: &RunConfig, sandbox: Arc<Sandbox>, root: Arc<WorkspaceRoot>) -> Self {
        Self {
            run_id: config.run_id.clone(),
            run_permissions: config.get_permissions(),
            sandbox,
            root,
            sessions: Mutex::default(),
            start_lock: tokio::sync::Mutex::default(),
            session_permits: Arc::new(Semaphore::new(MAX_RUNNING_SESSIONS)),
            shutdown_token: CancellationToken::new(),
            tracker: TaskTracker::new(),
        }
    }

    pub(crate) async fn start_preview(
        &self,
        request: StartRequest,
        permissions: &Permissions,
    ) -> Result<StartResponse, PreviewError> {
        if !(permissions.allows_operation(Operation::PreviewManage) && permissions.allows_command_network()) {
            return Err(PreviewError::NotAllowed);
        }
        if request.run_id.is_some_and(|run_id| !run_id.is_empty() && !self.run_id.is_same_or_parent_of(&run_id)) {
            return Err(PreviewError::RunMismatch);
        }
        if request.command.trim().is_empty() {
            return Err(PreviewError::InvalidRequest("command is blank.".into()));
        }
        let directory = self.root.resolve_path(&request.cwd.unwrap_or_default());
        let directory = directory.map_err(|error| PreviewError::InvalidRequest(format!("cwd: {error}")))?;
        // The session id is a function of `request_id`, so that a repeated request names the same session.
        let session_id = match request.request_id {
            Some(request_id) => TaskId::from_message_id(&request_id).to_string(),
            None => Uuid::new_v4().simple().to_string(),
        };
        let _start_guard = self.start_lock.lock().await;
        if let Ok(session) = self.get_session(&session_id) {
            return Ok(session.start_response.clone());
        }
        let permit = self.session_permits.clone().try_acquire_owned();
        let permit = permit.map_err(|_| PreviewError::LimitReached(MAX_RUNNING_SESSIONS))?;
        let process = self.sandbox.spawn_command(&request.command, &directory, permissions, &self.tracker).await?;
        let working_directory = self.root.to_absolute_path(&directory).display().to_string();
        let start_response =
            StartResponse { session_id, pid: process.id(), started_at: Timestamp::now(), working_directory };
        let session =
            PreviewSession::monitor_process(start_response.clone(), process, permit, self.shutdown_token.child_token());

        let mut sessions = self.sessions.lock();
        if sessions.len() >= MAX_RETAINED_SESSIONS {
            sessions.retain(|_, session| session.is_running());
        }
        sessions.insert(start_response.session_id.clone(), session);
        Ok(start_response)
    }

    pub(crate) fn get_session(&self, session_id: &str) -> Result<Arc<PreviewSession>, PreviewError> {
        self.sessions.lock().get(session_id).cloned().ok_or(PreviewError::NotFound)
    }

    /// Kills every preview, and waits until its processes are reaped.
    pub(crate) async fn stop_all_previews(&self) {
        self.shutdown_token.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
