//! The table `tallies`: the number of ended runs per caller, agent and state, so that a total needs no scan.

use std::collections::BTreeMap;

use sqlx::AnyConnection;

use super::error::Result;

/// A run's caller, agent and state.
pub(super) type RunCountKey = (String, String, String);

/// Adds `delta` to the count of each of `runs`. Call it last in a transaction: every transaction then locks these rows
/// in key order, and none deadlocks.
pub(super) async fn adjust_run_counts(
    transaction: &mut AnyConnection,
    runs: Vec<RunCountKey>,
    delta: i64,
) -> Result<()> {
    let mut changes = BTreeMap::<RunCountKey, i64>::new();
    runs.into_iter().for_each(|key| *changes.entry(key).or_default() += delta);
    for ((caller, agent, state), change) in changes {
        let upsert = sqlx::query_scalar(
            "INSERT INTO tallies (caller, agent, state, runs) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (caller, agent, state) DO UPDATE SET runs = tallies.runs + $4 RETURNING runs",
        );
        let upsert = upsert.bind(&caller).bind(&agent).bind(&state).bind(change);
        let run_count: i64 = upsert.fetch_one(&mut *transaction).await?;
        if run_count == 0 {
            let delete = sqlx::query("DELETE FROM tallies WHERE caller = $1 AND agent = $2 AND state = $3");
            delete.bind(caller).bind(agent).bind(state).execute(&mut *transaction).await?;
        }
    }
    Ok(())
}
