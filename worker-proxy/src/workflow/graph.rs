//! The order of a workflow's steps, and the conditions for proceeding from each.

use codec::{ErrorCode, RunId};

use super::builder::Workflow;
use super::log::{Step, StepRecord};
use super::prompts;
use super::report::{NotTestedCause, Report, Status};
use super::steps::{StepRunner, drive_run_for_role};
use crate::agents::{BuildVerdict, RaiVerdict, Role, RubberduckVerdict, Verdict};
use crate::error::{Error, ErrorKind};
use crate::pool::Pool;
use crate::run::Run;
use crate::turn::TurnRequest;

impl Workflow {
    /// Runs the workflow on `task`. It holds one pod of `pool` throughout and a second during each test run, and
    /// releases both however it ends.
    ///
    /// An error, such as a failed turn or an unreadable verdict, leaves the work so far on the branch. So does a killed
    /// process. A later workflow on [`crate::Repository::open_workflow_branch`] reviews that work with its own.
    pub async fn run(&self, pool: &dyn Pool, task: &str) -> Result<Report, Error> {
        let test_command = self.find_test_command().await?.map(|test_command| test_command.command);
        self.branch.mark_unapproved().await?;
        let report = drive_run_for_role(self, pool, Role::Worker, &self.config.run_id, |run| {
            WorkflowExecution { workflow: self, pool, task, test_command, run, round: 1, records: Vec::new() }
                .run_rounds()
        });
        let report = report.await;
        let is_approved = report.as_ref().is_ok_and(|report| report.status == Status::Approved);
        if (is_approved || self.branch.read_diffstat().await.is_ok_and(|diffstat| diffstat.is_empty()))
            && let Err(error) = self.branch.unmark_unapproved().await
        {
            tracing::warn!(branch = self.branch.name(), %error, "a later workflow will review this branch again");
        }
        report
    }
}

/// The result of the reviews and the tests of one round.
enum RoundResult {
    Final(Status),
    NotTested(NotTestedCause),
    /// The steps in `objections` request a revision. If `max_revisions` is reached, the workflow ends with `status`.
    RevisionRequested {
        status: Status,
        objections: Vec<StepRecord>,
    },
}

/// The state of a running workflow.
struct WorkflowExecution<'a> {
    workflow: &'a Workflow,
    pool: &'a dyn Pool,
    task: &'a str,
    test_command: Option<String>,
    /// The pod of the worker, the reviewers and the Scribe.
    run: Run,
    round: u32,
    records: Vec<StepRecord>,
}

impl<'a> WorkflowExecution<'a> {
    async fn run_rounds(mut self) -> Result<Report, Error> {
        let mut request = TurnRequest::new(self.task);
        let (status, not_tested_cause) = loop {
            match self.run_round(request).await? {
                RoundResult::RevisionRequested { objections, .. } if self.round <= self.workflow.max_revisions => {
                    request = TurnRequest::revision(prompts::format_revision(&objections));
                    self.round += 1;
                }
                RoundResult::RevisionRequested { status, .. } | RoundResult::Final(status) => break (status, None),
                RoundResult::NotTested(cause) => break (Status::NotTested, Some(cause)),
            }
        };
        match self.write_summary(status).await {
            Err(error) if error.kind == ErrorKind::Cancelled => Err(error),
            summary => Ok(Report { status, not_tested_cause, summary, steps: self.records }),
        }
    }

    async fn run_round(&mut self, request: TurnRequest) -> Result<RoundResult, Error> {
        let mut worker = self.start_step(&self.run, Role::Worker);
        worker.run_agent(request).await?;
        let worker_record = worker.finish_step(None).await?;
        self.records.push(worker_record.clone());
        let patch = self.workflow.branch.read_patch(prompts::MAX_PATCH_BYTES).await?;
        if patch.is_empty() {
            let has_worker_failed = worker.has_reported_failure() || self.round > 1;
            return Ok(RoundResult::Final(if has_worker_failed { Status::GaveUp } else { Status::NoChanges }));
        }

        let prompt = prompts::format_review(self.task, &worker_record, &patch);
        let ((rai_verdict, rai_record), (rubberduck_verdict, rubberduck_record)) = tokio::try_join!(
            self.run_review::<RaiVerdict>(Role::Rai, &prompt),
            self.run_review::<RubberduckVerdict>(Role::Rubberduck, &prompt),
        )?;
        self.records.extend([rai_record.clone(), rubberduck_record.clone()]);
        let objections = [
            (!rai_verdict.is_approval()).then_some(rai_record),
            (!rubberduck_verdict.is_approval()).then_some(rubberduck_record),
        ];
        let objections: Vec<_> = objections.into_iter().flatten().collect();
        match rai_verdict {
            RaiVerdict::Red => Ok(RoundResult::Final(Status::Rejected)),
            _ if objections.is_empty() => self.test_branch().await,
            _ => Ok(RoundResult::RevisionRequested { status: Status::BlockedByReview, objections }),
        }
    }

    async fn run_review<V: Verdict>(&self, role: Role, prompt: &str) -> Result<(V, StepRecord), Error> {
        let mut reviewer = self.start_step(&self.run, role);
        let verdict: V = reviewer.request_verdict(prompt).await?;
        Ok((verdict, reviewer.finish_step(Some(verdict.as_str())).await?))
    }

    /// Tests on a fresh pod, so that the result depends on the branch alone, and not on the worker's ignored files.
    async fn test_branch(&mut self) -> Result<RoundResult, Error> {
        let Some(command) = &self.test_command else {
            return Ok(RoundResult::NotTested(NotTestedCause::NoTestCommand));
        };
        let run_id = RunId::new(format!("{}-build-{}", self.run.id(), self.round))
            .map_err(|error| Error::permanent(ErrorCode::InvalidConfiguration, error.to_string()))?;
        let run_steps = |run| self.run_build_test(run, command);
        let (verdict, record) =
            match drive_run_for_role(self.workflow, self.pool, Role::BuildTest, &run_id, run_steps).await {
                Err(error) if error.code == ErrorCode::CommandTurnUnsupported => {
                    return Ok(RoundResult::NotTested(NotTestedCause::UnsupportedHost));
                }
                result => result?,
            };
        self.records.push(record.clone());
        Ok(match verdict {
            BuildVerdict::Approved => RoundResult::Final(Status::Approved),
            BuildVerdict::Declined => RoundResult::NotTested(NotTestedCause::Declined),
            BuildVerdict::RequestChanges => {
                RoundResult::RevisionRequested { status: Status::BlockedByBuild, objections: vec![record] }
            }
        })
    }

    /// Runs `command` before the agent can change the checkout, and then has the agent assess the result. Returns
    /// [`BuildVerdict::Approved`] only if `command` succeeded.
    async fn run_build_test(&self, run: Run, command: &str) -> Result<(BuildVerdict, StepRecord), Error> {
        let mut step = self.start_step(&run, Role::BuildTest);
        let test_run = step.run_tests(command).await?;
        let prompt = prompts::format_build_test(self.task, &self.workflow.branch.read_diffstat().await?, &test_run);
        let verdict = match (step.request_verdict(&prompt).await, test_run.result.is_success()) {
            (verdict, true) => verdict?,
            (Ok(BuildVerdict::Declined), false) if !test_run.is_timed_out() => BuildVerdict::Declined,
            (Ok(_), false) => BuildVerdict::RequestChanges,
            (Err(error), false) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Worker) => return Err(error),
            // For example, the agent repeated a hanging test and reached its own time limit.
            (Err(error), false) => {
                tracing::warn!(run_id = %run.id(), %error, "Build/Test did not explain the failed test");
                BuildVerdict::RequestChanges
            }
        };
        Ok((verdict, step.finish_step(Some(verdict.as_str())).await?))
    }

    async fn write_summary(&mut self, status: Status) -> Result<String, Error> {
        let diffstat = self.workflow.branch.read_diffstat().await?;
        let prompt = prompts::format_summary(self.task, status, &self.records, &diffstat);
        let mut scribe = self.start_step(&self.run, Role::Scribe);
        let summary = scribe.run_agent(TurnRequest::new(prompt)).await?;
        self.records.push(scribe.finish_step(None).await?);
        Ok(summary)
    }

    fn start_step(&self, run: &Run, agent: Role) -> StepRunner<'a> {
        StepRunner::new(self.workflow, run, Step { agent, round: self.round })
    }
}
