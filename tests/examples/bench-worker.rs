//! A worker that only reads turns, so that `tests/bench` can measure the proxy alone. It prints its peak RSS in kB.

use std::path::PathBuf;

use anyhow::ensure;
use clap::Parser;
use futures::future::try_join_all;
use testkit::host::NoClaim;
use url::Url;
use worker_proxy::{ClientTls, Event, HostAddress, HostClient, RemoteAgentProxy, Run, Secret};

#[derive(Parser)]
struct WorkerArgs {
    /// Instances of `bench-host`, each configured for the run `bench`
    hosts: Vec<Url>,
    #[arg(long)]
    token: String,
    #[arg(long)]
    tls_dir: Option<PathBuf>,
    /// The number of concurrent streams on each host
    #[arg(long)]
    streams: usize,
    /// The number of sequential turns on each stream
    #[arg(long)]
    turns: usize,
    #[arg(long)]
    deltas: u64,
    #[arg(long)]
    gap_ms: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let WorkerArgs { hosts, token, tls_dir, streams, turns, deltas, gap_ms } = WorkerArgs::parse();
    let tls = tls_dir.as_deref().map(ClientTls::load).transpose()?;
    let mut reader_tasks = Vec::new();
    for url in hosts {
        let host = HostClient::new(HostAddress { url, tls: tls.clone(), pod_uid: None }, Secret::new(&token))?;
        let run = Run::new("bench".parse().unwrap(), host, NoClaim);
        for stream in 0..streams {
            let agent = RemoteAgentProxy::new(&run).with_context(stream.to_string());
            reader_tasks.push(tokio::spawn(read_turns(agent, turns, deltas, gap_ms)));
        }
    }
    try_join_all(reader_tasks).await?.into_iter().collect::<anyhow::Result<()>>()?;
    println!("{}", testkit::host::read_memory_bytes(std::process::id(), "VmHWM") / 1024);
    Ok(())
}

async fn read_turns(agent: RemoteAgentProxy, turns: usize, deltas: u64, gap_ms: u64) -> anyhow::Result<()> {
    for _ in 0..turns {
        let (mut turn, mut delta_count) = (agent.turn(format!("{deltas} {gap_ms}")).await?, 0);
        while let Some(event) = turn.next().await {
            if let Event::MessageDelta(chunk) = event?.event {
                delta_count += 1;
                let number = chunk.delta.strip_prefix("word ").and_then(|rest| rest.strip_suffix(' ')?.parse().ok());
                ensure!(number == Some(delta_count), "expected delta {delta_count}, got {:?}", chunk.delta);
            }
        }
        turn.finish().await?;
        ensure!(delta_count == deltas, "expected {deltas} deltas, got {delta_count}");
    }
    Ok(())
}
