//! Builds a stored run's configuration and turn from its release, and passes them to the engine.

use std::sync::Arc;

use codec::a2a::Message;
use codec::{Binding, ErrorCode, HistoryEntry, Policy, Purpose, RunConfig, RunId, Secret};
use futures::FutureExt;
use telemetry::TraceSpan;
use url::Url;
use worker_proxy::engine::sql::{RunState, RunStatus, SqlRunStore, StoreError};
use worker_proxy::engine::{HostTurn, TurnExecutor, drive_run, drive_turn};
use worker_proxy::{Error, ErrorKind, Pool, RemoteAgentProxy, TurnRequest};

use crate::live_policy::LivePolicy;
use crate::message::render_parts;
use crate::partner::{self, PartnerService};
use crate::policy::read_secret_from_env;
use crate::release::Release;
use crate::store::{RunFilter, RunRecord, Store};

/// A follow-up gets the newest exchanges of its context that fit both limits.
const MAX_HISTORY_RUNS: u32 = 50;
const MAX_HISTORY_BYTES: usize = 1 << 20;

/// Creates the turn for a caller's message, in place of an agent host.
pub type TurnFactory = fn(&Message) -> Box<dyn TurnExecutor>;

/// Where turns execute.
pub(crate) enum ExecutionBackend {
    /// Each run gets a host of its own, for one turn.
    Pool(Arc<dyn Pool>),
    Custom(TurnFactory),
}

pub(crate) struct RunExecutor {
    pub store: Arc<Store>,
    pub policy: Arc<LivePolicy>,
    pub partners: Arc<PartnerService>,
    pub backend: ExecutionBackend,
    pub broker_url: Url,
}

impl RunExecutor {
    /// Drives `run` from its stored state to its end. After an error the run is unfinished, and is adopted again.
    pub(super) async fn execute_run(&self, run: &RunRecord, span: &TraceSpan) -> Result<(), Error> {
        let cancel_partner_tasks = || self.partners.cancel_tasks(run).boxed();
        let run_store = SqlRunStore::new(&self.store, run, &cancel_partner_tasks);
        let result = match &self.backend {
            ExecutionBackend::Pool(pool) => self.execute_on_host(pool.as_ref(), run, &run_store).await,
            ExecutionBackend::Custom(create_turn) => {
                let turn = create_turn(&self.store.get_first_message(run.id).await?);
                drive_turn(turn.as_ref(), &run_store).await.outcome.map(drop)
            }
        };
        let status = run_store.get_status();
        match result {
            Err(error) if error.kind == ErrorKind::Detached || !status.state.has_ended() => return Err(error),
            _ => report_run_end(&status, span),
        }
        // A partner call that learned of a new task before the failure was stored has not cancelled that task.
        if status.state == RunState::Failed {
            cancel_partner_tasks().await?;
        }
        Ok(())
    }

    async fn execute_on_host(
        &self,
        pool: &dyn Pool,
        run: &RunRecord,
        run_store: &SqlRunStore<'_>,
    ) -> Result<(), Error> {
        let (release, history, message) = tokio::try_join!(
            self.store.get_release(&run.release_hash),
            self.load_history(run),
            self.store.get_first_message(run.id)
        )?;
        let run_id = RunId::new(run.id).map_err(|error| StoreError::Corrupt(error.to_string()))?;
        // The run id is the `messageId`, so the host deduplicates the turn after an owner change.
        let request =
            TurnRequest::new(render_parts(&message.parts)).with_message_id(run_id.as_str()).with_history(history);
        let config = self.build_run_config(run, &run_id, &release);
        drive_run(pool, &run_id, config, run_store, |host| {
            let agent = RemoteAgentProxy::new(&host).with_prompt_context(&release.instructions);
            async move { drive_turn(&HostTurn::new(agent, request), run_store).await.outcome.map(drop) }
        })
        .await
    }

    /// Builds the configuration of a new host, and stores its broker token as the only valid one of `run`.
    async fn build_run_config(&self, run: &RunRecord, run_id: &RunId, release: &Release) -> Result<RunConfig, Error> {
        let provider = release.provider.to_byok_provider(self.read_provider_key(release)?);
        let mut config = RunConfig {
            purpose: Purpose::PublishedAgent,
            binding: Some(Binding::new(run_id, run.origin.operations.iter().copied(), Policy::default())),
            ..RunConfig::new(run_id.clone(), provider)
        };
        if partner::list_allowed_connections(run, release).next().is_some() {
            let token = partner::generate_broker_token(run.id);
            self.store.set_broker_token(run, &crate::digest::hash_bytes(token.expose())).await?;
            (config.mcp_broker_token, config.mcp_endpoint) = (Some(token), Some(self.broker_url.clone()));
        }
        Ok(config)
    }

    fn read_provider_key(&self, release: &Release) -> Result<Secret, Error> {
        let key = match &release.provider.api_key_env {
            None => Ok(Secret::default()),
            // The run may have been admitted under another policy.
            Some(variable) if self.policy.get_active().policy.allows_api_key_env(&release.tenant, variable) => {
                read_secret_from_env(variable).map_err(|error| error.to_string())
            }
            Some(variable) => Err(format!("the policy no longer allows {variable}")),
        };
        key.map_err(|message| Error::permanent(ErrorCode::ProviderKeyUnavailable, message))
    }

    /// Returns the completed exchanges of the same caller and context as `run`, oldest first.
    async fn load_history(&self, run: &RunRecord) -> Result<Vec<HistoryEntry>, StoreError> {
        let filter = RunFilter {
            caller: Some(&run.caller),
            agent: Some(&run.agent.name),
            context_id: Some(&run.context_id),
            state: Some(RunState::Completed),
            ..RunFilter::default()
        };
        let (mut history, mut byte_count) = (Vec::new(), 0);
        for earlier_run in self.store.list_runs(&filter, None, MAX_HISTORY_RUNS).await? {
            let prompt = render_parts(&self.store.get_first_message(earlier_run.id).await?.parts);
            let answer = self.store.read_output(earlier_run.id, earlier_run.last_seq).await?.text;
            byte_count += prompt.len() + answer.len();
            if byte_count > MAX_HISTORY_BYTES {
                break;
            }
            history.extend([
                HistoryEntry::Assistant { text: answer, tool_calls: Vec::new() },
                HistoryEntry::User { text: prompt },
            ]);
        }
        history.reverse();
        Ok(history)
    }
}

fn report_run_end(status: &RunStatus, span: &TraceSpan) {
    let error_code = status.failure.as_ref().map(|failure| failure.code.as_str());
    error_code.into_iter().for_each(|code| span.set_error(code));
    telemetry::metrics::GATEWAY_RUNS.increment(match status.state {
        RunState::Completed => "completed",
        RunState::Cancelled => "cancelled",
        _ => "failed",
    });
    tracing::info!(state = status.state.as_str(), error = error_code, "run ended");
}
