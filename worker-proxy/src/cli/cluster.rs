//! The commands for a cluster's operator.

mod self_test;

use std::io::Write;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use worker_proxy::kubernetes::{self, ClusterSettings, EntryState, PoolEntry, PoolStatus};

use crate::sanitize;

#[derive(clap::Subcommand)]
pub enum ClusterCommand {
    /// Reap and scale Kubernetes pools, until stopped. The chart runs this.
    #[command(after_help = "Example:\n  worker-proxy manage --namespace turnbridge --metrics-listen 127.0.0.1:9464")]
    Manage(PoolSelection),
    /// List the pods and the claims of Kubernetes pools.
    #[command(after_help = "Example:\n  worker-proxy status --namespace turnbridge")]
    Status {
        #[command(flatten)]
        pools: PoolSelection,
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Claim a pod and run a turn against a mock model. `helm test` runs this.
    #[command(
        after_help = "Example, in a worker's pod:\n  worker-proxy self-test --pool turnbridge --pod-ip \"$POD_IP\""
    )]
    SelfTest(self_test::SelfTest),
}

#[derive(clap::Args)]
pub struct PoolSelection {
    /// The pools, separated by commas [default: all in the namespace].
    #[arg(long = "pool", env = "TURNBRIDGE_POOLS", value_name = "POOL", value_delimiter = ',')]
    names: Vec<String>,
    #[command(flatten)]
    cluster: ClusterSettings,
}

impl ClusterCommand {
    pub async fn execute_command(self) -> Result<()> {
        match self {
            Self::Manage(PoolSelection { names, cluster }) => {
                // As PID 1, a process ignores the signals that it has no handler for.
                let mut sigterm = signal(SignalKind::terminate())?;
                tokio::select! {
                    result = kubernetes::manage_pools(&cluster, &names) => match result? {},
                    _ = sigterm.recv() => Ok(()),
                }
            }
            Self::Status { pools: PoolSelection { names, cluster }, json } => {
                let pools = kubernetes::get_pool_statuses(&cluster, &names).await?;
                let text = match json {
                    true => sanitize::escape_json(&serde_json::to_string(&pools)?).into_owned() + "\n",
                    false => pools.iter().map(format_table).collect::<Vec<_>>().join("\n"),
                };
                Ok(std::io::stdout().write_all(text.as_bytes())?)
            }
            Self::SelfTest(test) => test.execute_command().await,
        }
    }
}

fn format_table(pool: &PoolStatus) -> String {
    let PoolStatus { name, min_warm, max_warm, managed, problem, entries } = pool;
    let [warm_count, claimed_count, waiting_count] =
        [EntryState::Warm, EntryState::Claimed, EntryState::Waiting].map(|state| pool.count_entries(state));
    let warning = if *managed { "" } else { "; NO MANAGER IS RUNNING" };
    let mut text = format!(
        "{name}: {warm_count} warm ({min_warm} to {max_warm}), \
         {claimed_count} claimed, {waiting_count} waiting{warning}\n"
    );
    if let Some(problem) = problem {
        text += &format!("Pods are missing: {}\n", sanitize::truncate_line(problem, 300));
    }

    let heading = ["STATE", "POD", "AGE", "RUN", "HOLDER", "PROBLEM"].map(String::from);
    let rows: Vec<_> = std::iter::once(heading).chain(entries.iter().map(format_row)).collect();
    let widths: [_; 6] = std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max());
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.unwrap_or_default()));
        text += cells.collect::<String>().trim_end();
        text += "\n";
    }
    text
}

fn format_row(PoolEntry { state, pod, run_id, holder, age_seconds, problem }: &PoolEntry) -> [String; 6] {
    let format_cell = |text: &Option<String>| sanitize::truncate_line(text.as_deref().unwrap_or("-"), 300);
    let age = match age_seconds {
        ..120 => format!("{age_seconds}s"),
        120..7200 => format!("{}m", age_seconds / 60),
        7200.. => format!("{}h", age_seconds / 3600),
    };
    [state.to_string(), format_cell(pod), age, format_cell(run_id), format_cell(holder), format_cell(problem)]
}
