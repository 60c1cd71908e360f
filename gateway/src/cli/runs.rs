//! `a2a-gateway runs`.

use std::{io::Write, path::PathBuf};

use anyhow::Context;
use futures::TryStreamExt;
use serde_json::{Value, json};
use worker_proxy::engine::InputReply;
use worker_proxy::engine::sql::{
    CommandAction, CommandRecord, ReplyOutcome, RunEntry, RunEntryKind, RunState, RunUuid, SqlStore, parse_json_or_text,
};

use super::{data_dir, flags::DatabaseFlag};
use crate::name::Name;
use crate::store::{RunFilter, RunRecord, Store};

#[derive(clap::Args)]
pub(super) struct RunsArgs {
    /// The run to show. It has the id of its task
    id: Option<RunUuid>,
    /// The directory given to `dev`, in place of --database
    #[arg(long, value_name = "DIR", env = "A2A_GATEWAY_DATA")]
    data: Option<PathBuf>,
    #[command(flatten)]
    database: DatabaseFlag,
    /// List only this tenant's runs
    #[arg(long, conflicts_with = "id")]
    tenant: Option<Name>,
    /// List only runs in this state
    #[arg(long, ignore_case = true, conflicts_with = "id")]
    state: Option<RunState>,
    /// The most runs to list, newest first
    #[arg(long, default_value_t = 50, conflicts_with = "id")]
    limit: u32,
    /// Also show the run's internal events, which hold tool arguments and results
    #[arg(long, requires = "id")]
    events: bool,
    /// Print JSON, one run a line
    #[arg(long)]
    json: bool,
}

impl RunsArgs {
    pub(super) async fn print_runs(self, out: &mut impl Write) -> anyhow::Result<()> {
        let location = self
            .data
            .as_deref()
            .map_or_else(|| self.database.parse_location(), |data| Ok(data_dir::get_database_location(data)))?;
        let database = Store(SqlStore::open_for_reading(&location).await?);
        if let Some(id) = self.id {
            let run =
                database.find_run(id).await?.with_context(|| format!("there is no run {id}; it may have expired"))?;
            let record = read_record(&database, &run, self.events).await?;
            return Ok(if self.json { writeln!(out, "{record}") } else { write_record(out, &record) }?);
        }
        let filter = RunFilter { tenant: self.tenant.as_ref(), state: self.state, ..RunFilter::default() };
        if !self.json {
            writeln!(out, "{:36}  {:18}  {:20}  {:24}  WORKLOAD", "RUN", "STATE", "UPDATED", "AGENT")?;
        }
        for run in database.list_runs(&filter, None, self.limit).await? {
            if self.json {
                writeln!(out, "{}", build_summary(&run))?;
            } else {
                let (state, agent, workload) =
                    (run.status.state.as_str(), run.agent.to_string(), &run.origin.identity.workload);
                writeln!(out, "{}  {state:18}  {:.0}  {agent:24}  {}", run.id, run.status.at, workload.escape_debug())?;
            }
        }
        Ok(())
    }
}

fn build_summary(run: &RunRecord) -> Value {
    json!({
        "id": run.id,
        "tenant": run.agent.tenant,
        "agent": run.agent.name,
        "contextId": run.context_id,
        "releaseHash": run.release_hash,
        "origin": run.origin,
        "state": run.status.state,
        "updatedAt": run.status.at,
        "epoch": run.epoch,
    })
}

async fn read_record(database: &Store, run: &RunRecord, with_events: bool) -> anyhow::Result<Value> {
    let mut record = build_summary(run);
    record["version"] = json!(database.get_release(&run.release_hash).await?.version);
    record["states"] = json!(database.list_statuses(run.id, run.last_seq).await?);
    record["decisions"] = database.list_commands(run.id).await?.iter().map(describe_decision).collect();
    record["receipts"] = json!(database.list_receipts(run.id).await?);
    if with_events {
        let entries: Vec<_> =
            database.stream_entries(run.id, RunEntryKind::Internal, run.last_seq).try_collect().await?;
        let batches =
            entries.iter().filter_map(|entry| if let RunEntry::Internal(events) = entry { Some(events) } else { None });
        record["events"] = batches.flatten().map(|event| parse_json_or_text(event.get())).collect();
    }
    Ok(record)
}

fn describe_decision((command, outcome): &(CommandRecord, ReplyOutcome)) -> Value {
    let decision = match &command.action {
        CommandAction::Cancel => "cancel",
        CommandAction::Reply { reply: InputReply::Approve, .. } => "approve",
        CommandAction::Reply { reply: InputReply::Deny, .. } => "deny",
        CommandAction::Reply { reply: InputReply::Answer(_), .. } => "answer",
    };
    let outcome = matches!(command.action, CommandAction::Reply { .. }).then_some(outcome);
    json!({"at": command.at, "decision": decision, "by": command.by, "requestId": command.get_request_id(), "outcome": outcome})
}

fn write_record(out: &mut impl Write, record: &Value) -> std::io::Result<()> {
    let field_order = ["id", "tenant", "agent", "version", "releaseHash", "contextId", "state", "epoch", "origin"];
    for name in field_order.into_iter().chain(["states", "decisions", "receipts", "events"]) {
        write_field(out, 0, name, &record[name])?;
    }
    Ok(())
}

/// Writes `value` as an indented outline. Text is escaped, because it comes from callers, models and partners.
fn write_field(out: &mut impl Write, indent: usize, name: &str, value: &Value) -> std::io::Result<()> {
    write!(out, "{}", if value.is_null() { String::new() } else { format!("{:indent$}{}:", "", name.escape_debug()) })?;
    let children: Vec<_> = match value {
        Value::Null => return Ok(()),
        Value::String(text) => return writeln!(out, " {}", text.escape_debug()),
        Value::Bool(_) | Value::Number(_) => return writeln!(out, " {value}"),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            let words: String =
                items.iter().filter_map(Value::as_str).map(|word| format!(" {}", word.escape_debug())).collect();
            return writeln!(out, "{}", if items.is_empty() { " none" } else { &words });
        }
        Value::Array(items) => (1..).zip(items).map(|(number, item)| (format!("{number}"), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), value)).collect(),
    };
    writeln!(out)?;
    children.into_iter().try_for_each(|(name, value)| write_field(out, indent + 2, &name, value))
}
