//! Queries that find, list and lock runs.

use sqlx::{Any, AnyConnection, Arguments, AssertSqlSafe, any::AnyArguments};
use worker_proxy::engine::sql::{RunState, RunUuid, StoreError};

use super::handle::{Result, Store};
use super::run_record::RunRecord;
use crate::name::Name;

/// A position in a listing, which is ordered by the time of the latest status, newest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageCursor {
    pub updated_at: i64,
    pub id: RunUuid,
}

impl PageCursor {
    pub(crate) fn from_run(run: &RunRecord) -> Self {
        Self { updated_at: run.status.at.as_millisecond(), id: run.id }
    }
}

/// Which runs to list. Every field that is set must match.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RunFilter<'a> {
    pub tenant: Option<&'a Name>,
    pub agent: Option<&'a Name>,
    pub caller: Option<&'a str>,
    pub except_caller: Option<&'a str>,
    pub context_id: Option<&'a str>,
    pub state: Option<RunState>,
    pub updated_since: Option<i64>,
}

/// A `WHERE` clause whose text is only ever literals and placeholders.
#[derive(Default)]
struct WhereClause {
    sql: String,
    arguments: AnyArguments,
}

impl WhereClause {
    fn from_filter(filter: &RunFilter<'_>) -> Result<Self> {
        let mut clause = Self { sql: "WHERE 1 = 1".into(), ..Self::default() };
        // `caller` implies `tenant`, and the indexes on `caller` are more selective.
        clause.add_condition("tenant =", filter.tenant.filter(|_| filter.caller.is_none()).map(Name::to_string))?;
        clause.add_condition("agent =", filter.agent.map(Name::to_string))?;
        clause.add_condition("caller =", filter.caller.map(str::to_owned))?;
        clause.add_condition("caller <>", filter.except_caller.map(str::to_owned))?;
        clause.add_condition("context_id =", filter.context_id.map(str::to_owned))?;
        // `state || ''` disables the `state` indexes, so that SQLite uses the more selective `context_id` index.
        let state = if filter.context_id.is_some() { "state || '' =" } else { "state =" };
        clause.add_condition(state, filter.state.map(|state| state.as_str().to_owned()))?;
        clause.add_condition("updated_at >=", filter.updated_since)?;
        Ok(clause)
    }

    fn add_condition<T: for<'t> sqlx::Encode<'t, Any> + sqlx::Type<Any>>(
        &mut self,
        comparison: &'static str,
        value: Option<T>,
    ) -> Result<()> {
        if let Some(value) = value {
            let placeholder = self.bind_argument(value)?;
            self.sql += &format!(" AND {comparison} {placeholder}");
        }
        Ok(())
    }

    fn bind_argument<T: for<'t> sqlx::Encode<'t, Any> + sqlx::Type<Any>>(&mut self, value: T) -> Result<String> {
        self.arguments.add(value).map_err(sqlx::Error::Encode)?;
        Ok(format!("${}", self.arguments.len()))
    }
}

pub(super) fn build_page_query(
    filter: &RunFilter<'_>,
    before: Option<PageCursor>,
    limit: u32,
) -> Result<(String, AnyArguments)> {
    let mut clause = WhereClause::from_filter(filter)?;
    if let Some(PageCursor { updated_at, id }) = before {
        let (updated_at, id) = (clause.bind_argument(updated_at)?, clause.bind_argument(id.to_string())?);
        clause.sql += &format!(" AND (updated_at, id) < ({updated_at}, {id})");
    }
    let limit = clause.bind_argument(i64::from(limit))?;
    let sql = format!("SELECT * FROM runs {} ORDER BY updated_at DESC, id DESC LIMIT {limit}", clause.sql);
    Ok((sql, clause.arguments))
}

impl Store {
    pub(crate) async fn find_run(&self, id: RunUuid) -> Result<Option<RunRecord>> {
        let row =
            sqlx::query("SELECT * FROM runs WHERE id = $1").bind(id.to_string()).fetch_optional(&self.reader).await?;
        row.as_ref().map(RunRecord::from_row).transpose()
    }

    /// Returns the run that `caller` started with `message_id`, if any.
    pub(crate) async fn find_run_by_message(
        &self,
        caller: &str,
        agent: &Name,
        message_id: &str,
    ) -> Result<Option<RunRecord>> {
        query_run_by_message(&mut *self.reader.acquire().await?, caller, agent, message_id).await
    }

    pub(crate) async fn list_runs(
        &self,
        filter: &RunFilter<'_>,
        before: Option<PageCursor>,
        limit: u32,
    ) -> Result<Vec<RunRecord>> {
        let (sql, arguments) = build_page_query(filter, before, limit)?;
        let rows = sqlx::query_with(AssertSqlSafe(sql), arguments).fetch_all(&self.reader).await?;
        rows.iter().map(RunRecord::from_row).collect()
    }

    /// Reads the count of a caller's ended runs from `tallies` and scans only the active ones, unless `filter` has a
    /// context or a time.
    pub(crate) async fn count_runs(&self, filter: &RunFilter<'_>) -> Result<i64> {
        let WhereClause { sql, arguments } = WhereClause::from_filter(filter)?;
        let has_stored_counts = matches!(
            filter,
            RunFilter { caller: Some(_), except_caller: None, context_id: None, updated_since: None, .. }
        );
        let scan_sql = format!("SELECT COUNT(*) FROM runs {sql}");
        let stored_count_sql = format!("SELECT CAST(COALESCE(SUM(runs), 0) AS BIGINT) FROM tallies {sql}");
        let sql = match filter.state {
            Some(state) if has_stored_counts && state.has_ended() => stored_count_sql,
            None if has_stored_counts => {
                let active_counts = RunState::ALL.iter().filter(|state| !state.has_ended());
                let active_counts =
                    active_counts.map(|state| format!(" + ({scan_sql} AND state = '{}')", state.as_str()));
                format!("SELECT ({stored_count_sql}){}", active_counts.collect::<String>())
            }
            _ => scan_sql,
        };
        Ok(sqlx::query_scalar_with(AssertSqlSafe(sql), arguments).fetch_one(&self.reader).await?)
    }

    /// Makes the token with `token_hash` the only one that the broker accepts for `run`.
    pub(crate) async fn set_broker_token(&self, run: &RunRecord, token_hash: &str) -> Result<()> {
        let update =
            sqlx::query("UPDATE runs SET broker_token_hash = $3 WHERE id = $1 AND epoch = $2 AND owner IS NOT NULL");
        let update_result =
            update.bind(run.id.to_string()).bind(run.epoch).bind(token_hash).execute(&self.writer).await?;
        if update_result.rows_affected() == 1 { Ok(()) } else { Err(StoreError::Fenced) }
    }

    /// Returns the run `id` if it is unfinished and its broker token has `token_hash`.
    pub(crate) async fn find_run_by_broker_token(&self, id: RunUuid, token_hash: &str) -> Result<Option<RunRecord>> {
        let query = sqlx::query("SELECT * FROM runs WHERE id = $1 AND broker_token_hash = $2 AND owner IS NOT NULL");
        let row = query.bind(id.to_string()).bind(token_hash).fetch_optional(&self.reader).await?;
        row.as_ref().map(RunRecord::from_row).transpose()
    }
}

pub(super) async fn query_run_by_message(
    connection: &mut AnyConnection,
    caller: &str,
    agent: &Name,
    message_id: &str,
) -> Result<Option<RunRecord>> {
    let query = sqlx::query("SELECT * FROM runs WHERE caller = $1 AND agent = $2 AND message_id = $3");
    let row = query.bind(caller).bind(agent.as_str()).bind(message_id).fetch_optional(connection).await?;
    row.as_ref().map(RunRecord::from_row).transpose()
}

/// Locks the run's row until `transaction` ends, and returns the run.
pub(super) async fn lock_run(transaction: &mut AnyConnection, id: RunUuid) -> Result<RunRecord> {
    let query = sqlx::query("UPDATE runs SET epoch = epoch WHERE id = $1 RETURNING *").bind(id.to_string());
    RunRecord::from_row(&query.fetch_optional(transaction).await?.ok_or(StoreError::Fenced)?)
}
