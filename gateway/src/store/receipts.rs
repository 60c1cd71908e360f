//! Queries on the receipts of partner calls, and on the approvals that those calls consume.

use serde_json::{Value, json};
use sqlx::AnyConnection;
use worker_proxy::engine::InputReply;
use worker_proxy::engine::sql::{
    CommandAction, CommandRecord, InputRequest, InputRequestKind, RunUuid, StoreError, read_json_column,
};

use super::handle::{Result, Store, read_bodies};
use super::receipt_record::{CallOutcome, Receipt};
use super::runs::lock_run;
use crate::{digest, name::Name};

/// Bounds the storage that a compromised host can consume, because each receipt stores a result.
pub(crate) const MAX_CALLS_PER_RUN: i64 = 200;

/// A call to a partner that has not been sent yet.
pub(crate) struct PartnerCall<'a> {
    pub run: RunUuid,
    pub call_id: &'a str,
    /// See [`Receipt::request_hash`].
    pub request_hash: String,
    /// The hash of the message for the partner, independent of how the arguments were written.
    pub message_hash: String,
    /// Whether the call consumes one approval of `request_hash`.
    pub needs_approval: bool,
}

/// Why a call must not be made.
#[derive(Debug)]
pub(crate) enum CallRejection {
    /// A receipt with the same `call_id` exists.
    Duplicate(Box<Receipt>),
    /// The same message was sent under another id, and may have taken effect.
    OutcomeUnknown(Box<Receipt>),
    NotApproved,
    TooManyCalls,
}

impl Store {
    /// Queues `command` for the owner of `run`. An approval authorizes one call, exactly as the approver saw it.
    pub(crate) async fn queue_command(
        &self,
        run: RunUuid,
        command: &CommandRecord,
        message_hash: &str,
    ) -> Result<bool> {
        let approved_call = match &command.action {
            CommandAction::Reply {
                request: InputRequest { kind: InputRequestKind::Approval { tool, detail }, .. },
                reply: InputReply::Approve,
                ..
            } => hash_tool_call(tool, &detail["arguments"]),
            _ => String::new(),
        };
        self.insert_command(run, command, message_hash, &approved_call).await
    }

    pub(crate) async fn list_receipts(&self, run: RunUuid) -> Result<Vec<Receipt>> {
        let query = sqlx::query("SELECT body FROM receipts WHERE run_id = $1 ORDER BY started_at, call_id");
        read_bodies(&query.bind(run.to_string()).fetch_all(&self.reader).await?)
    }

    /// Returns the receipt of the latest call of `run` that returned `task`.
    pub(crate) async fn find_receipt_by_task(
        &self,
        run: RunUuid,
        connection: &Name,
        task: &str,
    ) -> Result<Option<Receipt>> {
        let sql = "SELECT body FROM receipts WHERE run_id = $1 AND task_key = $2 ORDER BY started_at DESC, call_id DESC LIMIT 1";
        query_receipt(&mut *self.reader.acquire().await?, sql, run, &hash_task_key(connection, task)).await
    }

    /// A check without a lock, which avoids fetching the partner's card. [`Self::insert_receipt`] checks again.
    pub(crate) async fn find_call_rejection(&self, call: &PartnerCall<'_>) -> Result<Option<CallRejection>> {
        query_call_rejection(&mut *self.reader.acquire().await?, call).await
    }

    /// Stores `receipt` before its call is sent, or returns why the call must not be sent.
    pub(crate) async fn insert_receipt(
        &self,
        call: &PartnerCall<'_>,
        receipt: &Receipt,
    ) -> Result<Option<CallRejection>> {
        let mut transaction = self.writer.begin().await?;
        if lock_run(&mut transaction, call.run).await?.status.state.has_ended() {
            return Err(StoreError::Fenced);
        }
        if let Some(rejection) = query_call_rejection(&mut transaction, call).await? {
            return Ok(Some(rejection));
        }
        sqlx::query(
            "INSERT INTO receipts (run_id, call_id, call_key, unknown_message, body, started_at) \
             VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(call.run.to_string())
        .bind(call.call_id)
        .bind(&call.request_hash)
        .bind(&call.message_hash)
        .bind(serde_json::to_string(receipt)?)
        .bind(receipt.started_at.as_millisecond())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(None)
    }

    /// Several gateways may follow one remote task, whichever owns the run. The first known outcome is final,
    /// except that a task which waits for input can still end.
    pub(crate) async fn update_receipt(&self, receipt: &Receipt) -> Result<()> {
        sqlx::query(
            "UPDATE receipts SET body = $3, task_key = $4, unknown_message = CASE WHEN $5 THEN unknown_message END, \
             awaits_input = $6 WHERE run_id = $1 AND call_id = $2 \
             AND (unknown_message IS NOT NULL OR (awaits_input = 1 AND $6 = 0 AND NOT $5))",
        )
        .bind(receipt.run.to_string())
        .bind(&receipt.call_id)
        .bind(serde_json::to_string(receipt)?)
        .bind(receipt.remote_task.as_ref().map(|task| hash_task_key(&receipt.connection, task)))
        .bind(receipt.outcome == CallOutcome::Unknown)
        .bind(i64::from(receipt.outcome == CallOutcome::InputRequired))
        .execute(&self.writer)
        .await?;
        Ok(())
    }
}

async fn query_call_rejection(connection: &mut AnyConnection, call: &PartnerCall<'_>) -> Result<Option<CallRejection>> {
    let call_id_sql = "SELECT body FROM receipts WHERE run_id = $1 AND call_id = $2";
    if let Some(receipt) = query_receipt(connection, call_id_sql, call.run, call.call_id).await? {
        return Ok(Some(CallRejection::Duplicate(Box::new(receipt))));
    }
    // A model that retries gives the call a new id. Only an approver may accept the risk of a duplicate.
    let message_hash_sql = "SELECT body FROM receipts WHERE run_id = $1 AND unknown_message = $2 LIMIT 1";
    if !call.needs_approval
        && let Some(receipt) = query_receipt(connection, message_hash_sql, call.run, &call.message_hash).await?
    {
        return Ok(Some(CallRejection::OutcomeUnknown(Box::new(receipt))));
    }
    let count_query = sqlx::query_as(
        "SELECT (SELECT COUNT(*) FROM receipts WHERE run_id = $1), \
         (SELECT COUNT(*) FROM commands WHERE run_id = $1 AND approved_call = $2) \
         - (SELECT COUNT(*) FROM receipts WHERE run_id = $1 AND call_key = $2)",
    );
    let (call_count, unused_approvals): (i64, i64) =
        count_query.bind(call.run.to_string()).bind(&call.request_hash).fetch_one(connection).await?;
    if call_count >= MAX_CALLS_PER_RUN {
        return Ok(Some(CallRejection::TooManyCalls));
    }
    Ok((call.needs_approval && unused_approvals < 1).then_some(CallRejection::NotApproved))
}

async fn query_receipt(
    connection: &mut AnyConnection,
    sql: &'static str,
    run: RunUuid,
    key: &str,
) -> Result<Option<Receipt>> {
    let row = sqlx::query(sql).bind(run.to_string()).bind(key).fetch_optional(connection).await?;
    row.map(|row| read_json_column(&row, "body")).transpose()
}

/// A hash, since a partner's id can be of any length and hold any character.
fn hash_task_key(connection: &Name, task: &str) -> String {
    digest::hash_json(&json!([connection, task]))
}

/// Returns the key that matches an approval to the call that it covers.
pub(crate) fn hash_tool_call(tool: &str, arguments: &Value) -> String {
    digest::hash_json(&json!([tool, arguments]))
}
