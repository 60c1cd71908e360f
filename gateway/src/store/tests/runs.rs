//! Admitting, owning, listing and expiring runs, and the releases that they name.

use super::*;
use crate::store::runs::build_page_query;

test_on_both_databases!(
    a_message_admits_one_run,
    the_concurrency_limit_is_exact,
    the_rate_limit_reports_retry_after,
    adoption_fences_the_previous_owner,
    pagination_returns_each_run_once,
    expiry_deletes_only_ended_runs,
    totals_agree_with_lists_as_runs_end_and_expire,
    a_published_version_cannot_change,
);

async fn a_message_admits_one_run(store: Store) {
    let outcomes = join_all((0..8).map(|_| try_admit_run(&store, build_run("same"), TenantLimits::default()))).await;
    let [stored_run] = &store.list_runs(&RunFilter::default(), None, 10).await.unwrap()[..] else {
        panic!("not one run")
    };
    assert_eq!(
        outcomes
            .iter()
            .filter(|outcome| matches!(outcome, AdmissionResult::Duplicate(run) if run.id == stored_run.id))
            .count(),
        7
    );
}

async fn the_concurrency_limit_is_exact(store: Store) {
    let limits = TenantLimits { concurrent_runs: NonZeroU32::new(3).unwrap(), ..TenantLimits::default() };
    let outcomes = join_all((0..8).map(|index| try_admit_run(&store, build_run(&index.to_string()), limits))).await;
    assert_eq!(outcomes.iter().filter(|outcome| matches!(outcome, AdmissionResult::TooManyRuns)).count(), 5);
    let mut admitted_run = store.list_runs(&RunFilter::default(), None, 1).await.unwrap().remove(0);
    append_status(&store, &mut admitted_run, RunState::Cancelled).await;
    assert!(matches!(try_admit_run(&store, build_run("next"), limits).await, AdmissionResult::Admitted));
}

async fn the_rate_limit_reports_retry_after(store: Store) {
    let limits = TenantLimits { runs_per_minute: NonZeroU32::MIN, ..TenantLimits::default() };
    assert!(matches!(try_admit_run(&store, build_run("first"), limits).await, AdmissionResult::Admitted));
    // Rejected and duplicate messages consume no quota.
    for _ in 0..3 {
        let AdmissionResult::RateLimited { retry_after } = try_admit_run(&store, build_run("second"), limits).await
        else {
            panic!("admitted")
        };
        assert!(retry_after <= Duration::from_secs(60), "{retry_after:?}");
        assert!(matches!(try_admit_run(&store, build_run("first"), limits).await, AdmissionResult::Duplicate(_)));
    }
}

async fn adoption_fences_the_previous_owner(store: Store) {
    let build_text_entry = |text: &str| RunEntry::Text { deltas: vec![text.into()], first: false, last: false };
    let mut fenced_run = admit_new_run(&store, "m").await;
    fenced_run.head.progress.cursor = 7;
    append_entry(&store, &mut fenced_run, build_text_entry("with a \0 in it, ")).await.unwrap();
    assert_eq!(store.list_adoptable_runs().await.unwrap(), [(fenced_run.id, 1)]);

    let mut adopted_run = RunRecord::from_row(&store.adopt_run(fenced_run.id, 1).await.unwrap()).unwrap();
    assert_eq!((adopted_run.epoch, adopted_run.last_seq, adopted_run.progress.cursor), (2, 2, 7));
    assert!(matches!(store.adopt_run(fenced_run.id, 1).await, Err(StoreError::Fenced)));
    assert!(matches!(store.list_open_commands(fenced_run.id, 1).await, Err(StoreError::Fenced)));
    assert!(matches!(store.set_broker_token(&fenced_run, "hash").await, Err(StoreError::Fenced)));
    // When both share a commit, the fenced write must not fail the valid one.
    let (fenced_result, adopted_result) = tokio::join!(
        append_entry(&store, &mut fenced_run, build_text_entry("stale")),
        append_entry(&store, &mut adopted_run, build_text_entry("fresh"))
    );
    assert!(matches!((fenced_result, adopted_result), (Err(StoreError::Fenced), Ok(()))));

    append_status(&store, &mut adopted_run, RunState::Failed).await;
    assert!(matches!(append_entry(&store, &mut adopted_run, build_text_entry("late")).await, Err(StoreError::Fenced)));
    assert_eq!(store.read_output(adopted_run.id, 99).await.unwrap().text, "with a \0 in it, fresh");
    assert_eq!(store.list_adoptable_runs().await.unwrap(), []);
}

async fn pagination_returns_each_run_once(store: Store) {
    let mut ids = Vec::new();
    for index in 0..10 {
        // Only two distinct timestamps, so that page boundaries fall between equal values.
        let mut run = build_run(&index.to_string());
        run.head.status.at = jiff::Timestamp::from_millisecond(index / 5).unwrap();
        ids.insert(0, run.id);
        try_admit_run(&store, run, TenantLimits::default()).await;
    }
    let filter = RunFilter { caller: Some("caller"), context_id: Some("context"), ..RunFilter::default() };
    let mut listed_runs: Vec<RunRecord> = Vec::new();
    for _ in 0..5 {
        listed_runs.extend(store.list_runs(&filter, listed_runs.last().map(PageCursor::from_run), 3).await.unwrap());
    }
    assert_eq!(listed_runs.iter().map(|run| run.id).collect::<Vec<_>>(), ids);
    assert_eq!(store.count_runs(&RunFilter { updated_since: Some(1), ..filter }).await.unwrap(), 5);
    assert_eq!(store.count_runs(&RunFilter { caller: Some("' OR 1=1 --"), ..filter }).await.unwrap(), 0);
}

#[tokio::test]
async fn a_page_is_read_in_order_from_the_narrowest_index() {
    let directory = tempfile::tempdir().unwrap();
    let store = open_store(DatabaseLocation::Sqlite(directory.path().join("runs.db"))).await;
    let name = "reviewer".parse().unwrap();
    let (agent, state, context) = (Some(&name), Some(RunState::Completed), Some("context"));
    for (agent, state, context_id, index) in [
        (None, None, None, "runs_of_caller"),
        (None, state, None, "runs_of_caller_in_state"),
        (agent, None, None, "runs_of_agent"),
        (agent, state, None, "runs_of_agent_in_state"),
        (agent, None, context, "runs_of_context"),
        (agent, state, context, "runs_of_context"),
    ] {
        for before in [None, Some(PageCursor::from_run(&build_run("m")))] {
            let filter = RunFilter { caller: Some("caller"), agent, state, context_id, ..RunFilter::default() };
            let (sql, arguments) = build_page_query(&filter, before, 50).unwrap();
            let explain_query =
                sqlx::query_as_with(sqlx::AssertSqlSafe(format!("EXPLAIN QUERY PLAN {sql}")), arguments);
            let plan: Vec<(i64, i64, i64, String)> = explain_query.fetch_all(&store.reader).await.unwrap();
            assert!(plan.len() == 1 && plan[0].3.contains(&format!("INDEX {index} (")), "{filter:?}: {plan:?}");
        }
    }
}

async fn expiry_deletes_only_ended_runs(store: Store) {
    let build_old_status = |state, seq| RunStatus { at: jiff::Timestamp::UNIX_EPOCH, ..RunStatus::new(state, seq) };
    let (mut active_run, mut expired_run, mut recent_run) =
        (admit_new_run(&store, "a").await, admit_new_run(&store, "b").await, admit_new_run(&store, "c").await);
    append_entry(&store, &mut active_run, RunEntry::Status(build_old_status(RunState::Running, 2))).await.unwrap();
    append_entry(&store, &mut expired_run, RunEntry::Status(build_old_status(RunState::Failed, 2))).await.unwrap();
    append_status(&store, &mut recent_run, RunState::Failed).await;

    assert_eq!(store.delete_expired_runs(Duration::from_secs(3600)).await.unwrap(), 1);
    assert!(
        store.find_run(expired_run.id).await.unwrap().is_none()
            && store.list_entries_after(expired_run.id, 0, 9).await.unwrap().is_empty()
    );
    assert_eq!(store.count_runs(&RunFilter::default()).await.unwrap(), 2);
}

async fn totals_agree_with_lists_as_runs_end_and_expire(store: Store) {
    let agents = ["reviewer", "other"].map(|name| name.parse().unwrap());
    // All at once, so that commits change the same tallies in different orders.
    join_all((0..48).map(async |index: usize| {
        let mut run = RunRecord { caller: ["ann", "bob"][index % 2].into(), ..build_run(&index.to_string()) };
        run.agent.name.clone_from(&agents[index / 2 % 2]);
        try_admit_run(&store, run.clone(), TenantLimits::default()).await;
        let mut status = RunStatus::new(RunState::ALL[index / 4 % 6], 2);
        status.at = if index < 36 && !index.is_multiple_of(3) { jiff::Timestamp::UNIX_EPOCH } else { status.at };
        append_entry(&store, &mut run, RunEntry::Status(status)).await.unwrap();
    }))
    .await;
    let assert_totals = async |expected_total| {
        assert_eq!(
            store.count_runs(&RunFilter { caller: Some("ann"), ..RunFilter::default() }).await.unwrap(),
            expected_total
        );
        for state in RunState::ALL.iter().copied().map(Some).chain([None]) {
            for agent in [None, Some(&agents[0])] {
                let filter = RunFilter { caller: Some("ann"), agent, state, ..RunFilter::default() };
                let listed_count = store.list_runs(&filter, None, 99).await.unwrap().len() as i64;
                assert_eq!(store.count_runs(&filter).await.unwrap(), listed_count, "{filter:?}");
            }
        }
    };
    assert_totals(24).await;
    assert_eq!(store.delete_expired_runs(Duration::from_secs(3600)).await.unwrap(), 8);
    assert_totals(20).await;
}

async fn a_published_version_cannot_change(store: Store) {
    let (old_release, new_release) = (build_release("1.0.0"), build_release("1.1.0"));
    assert_eq!(store.publish_releases(&[(&new_release, "second"), (&old_release, "changed")]).await.unwrap(), Err(1));
    // The rejected set was rolled back.
    assert_eq!(store.get_last_valid_release_hashes().await.unwrap().unwrap(), ["first"]);
    assert!(store.publish_releases(&[(&old_release, "first"), (&new_release, "corrected")]).await.unwrap().is_ok());
    assert_eq!(store.get_last_valid_release_hashes().await.unwrap().unwrap(), ["first", "corrected"]);
    assert_eq!(store.get_release("corrected").await.unwrap().version, new_release.version);
}
