//! Turns a task into a reviewed and tested branch of the repository in the current directory.
//!
//! ```sh
//! cargo run --example workflow -- http://127.0.0.1:11434/v1 MODEL "Make the failing test pass"
//! ```

use worker_proxy::codec::configure::ProviderType;
use worker_proxy::{ByokProvider, LocalPool, LocalSettings, Repository, RunConfig, RunId, Secret, Status, Workflow};

fn main() -> anyhow::Result<()> {
    LocalPool::become_host_if_asked();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [base_url, model, task] = &arguments[..] else { anyhow::bail!("usage: workflow BASE_URL MODEL TASK") };
    let api_key = Secret::new(std::env::var("OPENAI_API_KEY").unwrap_or_default());
    run_workflow(ByokProvider::new(ProviderType::OpenAi, base_url.parse()?, model, api_key), task)
}

#[tokio::main]
async fn run_workflow(provider: ByokProvider, task: &str) -> anyhow::Result<()> {
    let pool = LocalPool::start(LocalSettings::from_env())?;
    let config = RunConfig::new(RunId::random(), provider);
    let branch = Repository::open(".")?.open_workflow_branch(&format!("agent/{}", config.run_id)).await?;

    let report = Workflow::new(config, branch.clone()).run(&pool, task).await?;

    for record in &report.steps {
        println!("round {}: {} {}", record.step.round, record.step.agent, record.verdict.unwrap_or_default());
    }
    println!("{}: {}", branch.name(), report.status);
    if let Some(cause) = report.not_tested_cause {
        println!("{cause}");
    }
    anyhow::ensure!(report.status == Status::Approved, "the branch is not ready to merge");
    Ok(())
}
