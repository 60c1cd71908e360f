//! Each case runs on SQLite, and on PostgreSQL in `tests/e2e postgres`.

use std::{num::NonZeroU32, time::Duration};

use codec::a2a::Message;
use futures::future::join_all;
use serde_json::json;
use worker_proxy::engine::InputReply;
use worker_proxy::engine::sql::{
    CommandAction, CommandRecord, DatabaseLocation, InputRequest, InputRequestKind, LogBatch, ReplyOutcome, RunEntry,
    RunHead, RunProgress, RunState, RunStatus, RunUuid, SequencedEntry, SqlStore, StoreError, get_unix_millis,
};

use super::handle::Result;
use super::*;
use crate::{identity::Identity, policy::TenantLimits, release::Release};

macro_rules! test_on_both_databases {
    ($($case:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $case() {
                let directory = tempfile::tempdir().unwrap();
                super::$case(super::open_store(super::DatabaseLocation::Sqlite(directory.path().join("a b?%/runs.db"))).await).await;
            })+
        }
        mod postgres {
            $(#[tokio::test]
            #[ignore = "run by tests/e2e postgres"]
            async fn $case() {
                super::$case(super::open_store(super::create_postgres_database().await).await).await;
            })+
        }
    };
}

mod receipts;
mod runs;
mod webhooks;

async fn create_postgres_database() -> DatabaseLocation {
    let mut url: url::Url = std::env::var("TURNBRIDGE_POSTGRES").expect("a PostgreSQL URL").parse().unwrap();
    let name = format!("store_{}", uuid::Uuid::new_v4().simple());
    let server = sqlx::PgPool::connect(url.as_str()).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&server).await.unwrap();
    url.set_path(&name);
    DatabaseLocation::Postgres(url)
}

async fn open_store(location: DatabaseLocation) -> Store {
    let store = Store(SqlStore::open_as_owner(&location).await.unwrap());
    store.publish_releases(&[(&build_release("1.0.0"), "first")]).await.unwrap().unwrap();
    store
}

fn build_release(version: &str) -> Release {
    serde_json::from_value(json!({
        "tenant": "acme", "name": "reviewer", "version": version, "status": "Published", "description": "d", "skills": [],
        "instructions": "i", "provider": {"type": "openai", "baseUrl": "http://127.0.0.1/v1", "model": "m"},
    }))
    .unwrap()
}

fn build_run(message_id: &str) -> RunRecord {
    let origin = json!({"kind": "external caller", "issuer": "i", "workload": "w", "scope": [], "operations": [], "callDepth": 0});
    let status = RunStatus::new(RunState::Accepted, 1);
    RunRecord {
        agent: build_release("1.0.0").get_agent_id(),
        caller: "caller".into(),
        context_id: "context".into(),
        message_id: message_id.into(),
        message_hash: "hash".into(),
        release_hash: "first".into(),
        origin: serde_json::from_value(origin).unwrap(),
        head: RunHead { id: RunUuid::generate(), progress: RunProgress::default(), last_seq: 1, epoch: 1, status },
    }
}

async fn try_admit_run(store: &Store, run: RunRecord, limits: TenantLimits) -> AdmissionResult {
    store
        .admit_run(&run, &[SequencedEntry { seq: 1, entry: RunEntry::Status(run.status.clone()) }], None, limits)
        .await
        .unwrap()
}

async fn admit_new_run(store: &Store, message_id: &str) -> RunRecord {
    let run = build_run(message_id);
    assert!(matches!(try_admit_run(store, run.clone(), TenantLimits::default()).await, AdmissionResult::Admitted));
    run
}

async fn append_entry(store: &Store, run: &mut RunRecord, entry: RunEntry) -> Result<()> {
    let (after_seq, entries) = (run.last_seq, [SequencedEntry { seq: run.last_seq + 1, entry }].into());
    store
        .append_batch(LogBatch {
            run: run.id,
            epoch: run.epoch,
            after_seq,
            entries,
            progress: run.progress,
            reply_outcomes: vec![],
        })
        .await?;
    run.head.last_seq += 1;
    Ok(())
}

async fn append_status(store: &Store, run: &mut RunRecord, state: RunState) {
    append_entry(store, run, RunEntry::Status(RunStatus::new(state, run.last_seq + 1))).await.unwrap();
}
