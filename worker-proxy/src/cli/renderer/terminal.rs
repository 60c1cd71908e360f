//! Writes events and messages to standard output and standard error.

use std::io;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use worker_proxy::codec::ErrorCode;
use worker_proxy::engine::TurnLog;
use worker_proxy::{ChangedFile, Error, EventLog, LogEntry, Report, Role, RunBranch, RunEvent, Status, Step};

use super::output_stream::{BOLD_STYLE, DIM_STYLE, FAILURE_STYLE, OutputStream, PLAIN_STYLE, SUCCESS_STYLE};
use super::transcript::{Layout, TranscriptRenderer};

/// The maximum number of changed files that the transcript lists.
const MAX_LISTED_FILES: usize = 100;

pub struct TerminalRenderer {
    layout: Layout,
    state: Mutex<RendererState>,
}

struct RendererState {
    /// Standard output, or standard error if standard output carries JSON.
    text_output: OutputStream,
    format: OutputFormat,
    last_sequence: u64,
}

enum OutputFormat {
    Transcript(TranscriptRenderer),
    Json(OutputStream),
}

/// A JSON line of a workflow: `entry` with the fields of `step`.
#[derive(Serialize)]
struct StepEntry<T> {
    #[serde(flatten)]
    step: Step,
    #[serde(flatten)]
    entry: T,
}

impl TerminalRenderer {
    pub fn new(layout: Layout, is_json: bool) -> Self {
        let (text_output, format) = match is_json {
            true => (OutputStream::new(io::stderr()), OutputFormat::Json(OutputStream::new(io::stdout()))),
            false => (OutputStream::new(io::stdout()), OutputFormat::Transcript(TranscriptRenderer::new(layout))),
        };
        Self { layout, state: Mutex::new(RendererState { text_output, format, last_sequence: 0 }) }
    }

    pub fn is_json(&self) -> bool {
        matches!(self.state.lock().format, OutputFormat::Json(_))
    }

    /// Prints `text` dimmed.
    pub fn print_note(&self, text: &str) {
        self.print_with(|output| output.write_paragraph(DIM_STYLE, text));
    }

    pub fn print_message(&self, text: &str) {
        self.print_with(|output| output.write_paragraph(PLAIN_STYLE, text));
    }

    /// Prints `patch` with its added and removed lines in colour.
    pub fn print_patch(&self, patch: &str) {
        let get_style = |line: &str| match line.as_bytes() {
            [b'+', b'+', b'+', ..] | [b'-', b'-', b'-', ..] | [b'@', ..] => DIM_STYLE,
            [b'+', ..] => SUCCESS_STYLE,
            [b'-', ..] => FAILURE_STYLE,
            _ => PLAIN_STYLE,
        };
        self.print_with(|output| {
            patch.lines().try_for_each(|line| output.write_paragraph(get_style(line), &format!("  {line}")))
        });
    }

    /// Prints `heading`, the size of the changes on `branch`, and the changed files.
    pub async fn print_changes(&self, heading: &str, branch: &RunBranch) -> Result<(), Error> {
        let (diffstat, files) = tokio::try_join!(branch.read_diffstat(), branch.list_changed_files())?;
        let mut text = format!("\n{heading}\n  {diffstat}");
        for ChangedFile { path, status } in files.iter().take(MAX_LISTED_FILES) {
            // A line break in a name could forge one of the commands that are printed next.
            text += &format!("\n    {status:<9} {}", path.replace('\n', "\\n"));
        }
        if files.len() > MAX_LISTED_FILES {
            text += &format!("\n    and {} more", files.len() - MAX_LISTED_FILES);
        }
        self.print_message(&text);
        Ok(())
    }

    /// Ends the current line and flushes the output, before something else uses the terminal.
    pub fn flush_line(&self) {
        self.print_with(OutputStream::end_line);
    }

    /// Ignores write errors: a lost message changes no result, and the next event reports the same error.
    fn print_with(&self, write: impl FnOnce(&mut OutputStream) -> io::Result<()>) {
        let output = &mut self.state.lock().text_output;
        let _ = write(output).and_then(|()| output.flush());
    }

    /// With `--json`, prints the last line of `run`. It has the form of a `RunEvent`, with the next sequence number.
    pub fn print_run_finished(
        &self,
        branch: Option<&str>,
        answer: Option<&str>,
        files: &[ChangedFile],
    ) -> io::Result<()> {
        let sequence = self.state.lock().last_sequence + 1;
        let payload = json!({"branch": branch, "answer": answer, "changedFiles": files});
        self.print_json(&json!({"sequence": sequence, "type": "run.finished", "payload": payload}))
    }

    /// Prints how a workflow ended.
    pub fn print_report(&self, report: &Report, branch: &str) -> io::Result<()> {
        if let Err(error) = &report.summary {
            self.print_note(&format!("The Scribe wrote no summary: {error}"));
        }
        self.print_with(|output| output.write_paragraph(BOLD_STYLE, &format!("\nOutcome: {}.", report.status)));
        let branch = (!matches!(report.status, Status::NoChanges | Status::GaveUp)).then_some(branch);
        let payload = json!({
            "status": report.status,
            "branch": branch,
            "summary": report.summary.as_ref().ok(),
            "notTestedCause": report.not_tested_cause.map(|cause| cause.to_string()),
        });
        self.print_json(&json!({"type": "workflow.finished", "payload": payload}))
    }

    /// Does nothing without `--json`.
    fn print_json(&self, value: &impl Serialize) -> io::Result<()> {
        match &mut self.state.lock().format {
            OutputFormat::Json(output) => output.write_json(value).and_then(|()| output.flush()),
            OutputFormat::Transcript(_) => Ok(()),
        }
    }

    fn write_entry(&self, step: Step, entry: LogEntry<'_>) -> io::Result<()> {
        let RendererState { text_output, format, last_sequence } = &mut *self.state.lock();
        match (format, entry) {
            (OutputFormat::Transcript(transcript), entry) => transcript.write_entry(text_output, step, entry),
            (OutputFormat::Json(output), LogEntry::Event(event)) if self.layout == Layout::Turn => {
                *last_sequence = event.sequence;
                output.write_json(event)
            }
            (OutputFormat::Json(output), LogEntry::Event(entry)) => output.write_json(&StepEntry { step, entry }),
            (OutputFormat::Json(output), LogEntry::Finished(record)) => {
                let payload = json!({"answer": record.answer, "verdict": record.verdict, "testRun": record.test_run});
                let entry = json!({"type": "workflow.step.finished", "payload": payload});
                output.write_json(&StepEntry { step, entry })
            }
            (OutputFormat::Json(_), LogEntry::TurnStarting(_)) => Ok(()),
        }
    }

    fn flush_entries(&self) -> io::Result<()> {
        match &mut *self.state.lock() {
            RendererState { format: OutputFormat::Json(output), .. } | RendererState { text_output: output, .. } => {
                output.flush()
            }
        }
    }
}

#[async_trait]
impl EventLog for TerminalRenderer {
    async fn append(&self, step: Step, entry: LogEntry<'_>) -> Result<(), Error> {
        self.write_entry(step, entry).map_err(convert_output_error)
    }

    async fn flush(&self) -> Result<(), Error> {
        self.flush_entries().map_err(convert_output_error)
    }
}

#[async_trait]
impl TurnLog for TerminalRenderer {
    async fn append_events(&self, events: &[RunEvent]) -> Result<(), Error> {
        let step = Step { agent: Role::Worker, round: 1 };
        let result = events.iter().try_for_each(|event| self.write_entry(step, LogEntry::Event(event)));
        result.and_then(|()| self.flush_entries()).map_err(convert_output_error)
    }
}

fn convert_output_error(error: io::Error) -> Error {
    Error::permanent(ErrorCode::OutputFailed, format!("cannot write to standard output: {error}"))
}
