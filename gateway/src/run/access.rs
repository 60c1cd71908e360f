//! Decides which runs a caller may see. Every read on a caller's behalf goes through this module.

use worker_proxy::engine::sql::RunState;

use super::control::RunControl;
use crate::error::ApiError;
use crate::identity::Caller;
use crate::name::{AgentId, Name};
use crate::policy::{APPROVE_SCOPE, SUBMIT_SCOPE};
use crate::store::{PageCursor, RunFilter, RunRecord};

/// Why a caller may see a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AccessLevel {
    /// The caller started the run.
    Owner,
    /// Another caller started the run, and it waits for a decision that this caller may make.
    Approver,
}

impl Caller {
    pub(crate) fn require_scope(&self, scope: &'static str) -> Result<(), ApiError> {
        if self.scope.contains(scope) { Ok(()) } else { Err(ApiError::MissingScope(scope)) }
    }

    pub(crate) fn get_access_level(&self, run: &RunRecord) -> Option<AccessLevel> {
        if run.agent.tenant != self.tenant {
            None
        } else if self.scope.contains(SUBMIT_SCOPE) && run.caller == self.compute_storage_key() {
            Some(AccessLevel::Owner)
        } else {
            (self.scope.contains(APPROVE_SCOPE) && run.status.state == RunState::WaitingForApproval)
                .then_some(AccessLevel::Approver)
        }
    }
}

#[derive(Default)]
pub(crate) struct ListQuery<'a> {
    /// `None` for all of the tenant's agents.
    pub agent: Option<&'a Name>,
    pub context_id: Option<&'a str>,
    pub state: Option<RunState>,
    pub updated_since: Option<i64>,
}

impl<'a> ListQuery<'a> {
    /// Returns one filter for the caller's own runs and one for those it may approve. Each has an index in listing
    /// order, which their union has not.
    fn build_filters(&self, caller: &'a Caller, caller_key: &'a str) -> impl Iterator<Item = RunFilter<'a>> + use<'a> {
        let Self { agent, context_id, state, updated_since } = *self;
        let base_filter =
            RunFilter { tenant: Some(&caller.tenant), agent, context_id, state, updated_since, ..RunFilter::default() };
        let (owner_key, waiting_state) =
            (caller.scope.contains(SUBMIT_SCOPE).then_some(caller_key), RunState::WaitingForApproval);
        let includes_approvals =
            caller.scope.contains(APPROVE_SCOPE) && state.is_none_or(|state| state == waiting_state);
        let approval_filter = includes_approvals.then_some(RunFilter {
            except_caller: owner_key,
            state: Some(waiting_state),
            ..base_filter
        });
        owner_key.map(|_| RunFilter { caller: owner_key, ..base_filter }).into_iter().chain(approval_filter)
    }
}

impl RunControl {
    /// Returns the run `task_id` of `agent`, without an access check.
    pub(super) async fn load_run(&self, agent: &AgentId, task_id: &str) -> Result<RunRecord, ApiError> {
        let id = task_id.parse().map_err(|_| ApiError::TaskNotFound)?;
        self.store.find_run(id).await?.filter(|run| run.agent == *agent).ok_or(ApiError::TaskNotFound)
    }

    pub(crate) async fn find_visible_run(
        &self,
        caller: &Caller,
        agent: &AgentId,
        task_id: &str,
    ) -> Result<(RunRecord, AccessLevel), ApiError> {
        let run = self.load_run(agent, task_id).await?;
        let access_level = caller.get_access_level(&run).ok_or(ApiError::TaskNotFound)?;
        Ok((run, access_level))
    }

    /// Returns the run if `caller` owns it, as cancellation, subscription and webhook changes require.
    pub(crate) async fn find_own_run(
        &self,
        caller: &Caller,
        agent: &AgentId,
        task_id: &str,
    ) -> Result<RunRecord, ApiError> {
        caller.require_scope(SUBMIT_SCOPE)?;
        match self.find_visible_run(caller, agent, task_id).await? {
            (run, AccessLevel::Owner) => Ok(run),
            (_, AccessLevel::Approver) => Err(ApiError::TaskNotFound),
        }
    }

    /// Returns a page of the runs that the caller may see, newest status first.
    pub(crate) async fn list_runs(
        &self,
        caller: &Caller,
        query: &ListQuery<'_>,
        before: Option<PageCursor>,
        limit: u32,
    ) -> Result<Vec<RunRecord>, ApiError> {
        let (caller_key, mut runs) = (caller.compute_storage_key(), Vec::new());
        for filter in query.build_filters(caller, &caller_key) {
            runs.extend(self.store.list_runs(&filter, before, limit).await?);
        }
        runs.sort_by_key(|run| std::cmp::Reverse(PageCursor::from_run(run)));
        runs.truncate(limit as usize);
        Ok(runs)
    }

    /// Returns the number of runs on all pages of [`Self::list_runs`].
    pub(crate) async fn count_runs(&self, caller: &Caller, query: &ListQuery<'_>) -> Result<i64, ApiError> {
        let (caller_key, mut total) = (caller.compute_storage_key(), 0);
        for filter in query.build_filters(caller, &caller_key) {
            total += self.store.count_runs(&filter).await?;
        }
        Ok(total)
    }
}
