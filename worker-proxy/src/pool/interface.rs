//! The trait that every pool implements, and the telemetry of a claim.

use crate::{error::Error, run::Run};
use async_trait::async_trait;
use codec::{RunConfig, RunId};
use telemetry::{TraceSpan, metrics};
use tokio::time::Instant;

/// A source of standby hosts. A host serves one run and is never reused.
#[async_trait]
pub trait Pool: Send + Sync {
    /// Claims a host and configures it. A run that already has a host gets that one.
    async fn acquire(&self, config: RunConfig) -> Result<Run, Error>;

    /// Takes over the host that a run already has, or fails with `run_not_found`.
    async fn attach(&self, run_id: &RunId) -> Result<Run, Error>;

    /// Waits until the claims of dropped `acquire` calls are rolled back. Call it before the program exits.
    async fn settle(&self) {}
}

/// Awaits `acquire_future` in a trace span, and records its duration and result in the metrics.
pub(super) async fn instrument_claim(
    run_id: &RunId,
    acquire_future: impl Future<Output = Result<Run, Error>>,
) -> Result<Run, Error> {
    let (span, started_at) = (TraceSpan::for_claim(run_id.as_str()), Instant::now());
    let result = span.run_in_span(acquire_future).await;
    match &result {
        Ok(run) => {
            tracing::info!(%run_id, pod_uid = run.pod_uid(), "claimed a host");
            span.set_attribute("turnbridge.pod.uid", run.pod_uid());
            metrics::CLAIM_DURATION.record(started_at.elapsed());
        }
        Err(error) => span.set_error(&error.code),
    }
    metrics::CLAIMS.increment(if result.is_ok() { "ok" } else { "error" });
    result
}
