//! Renders events as a human-readable transcript: streamed text, and one line for each tool call.

use std::io;

use clap::builder::styling::Style;
use worker_proxy::{Event, LogEntry, Role, Step, StepRecord};

use super::format::{format_duration, format_tool_subject, format_usage};
use super::output_stream::{
    BOLD_STYLE, DIM_STYLE, FAILURE_STYLE, OutputStream, PLAIN_STYLE, SUCCESS_STYLE, TOOL_STYLE, WARNING_STYLE,
};
use crate::sanitize::truncate_line;

/// How many of the last lines of a command's output are shown, its exit code included.
const OUTPUT_LINE_COUNT: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Turn,
    /// Each entry also names its agent and round.
    Workflow,
}

pub struct TranscriptRenderer {
    layout: Layout,
    heading: String,
    /// The id of the `run_command` call whose output is shown. Commands run one at a time.
    command_call_id: Option<String>,
    /// Set after a denial, because the `tool.error` that follows only repeats it for the model.
    should_skip_next_tool_error: bool,
    has_printed_sandbox_warning: bool,
}

/// The reviewers run concurrently, so the text of each is shown whole when it has finished.
fn is_reviewer(step: Step) -> bool {
    matches!(step.agent, Role::Rai | Role::Rubberduck)
}

/// Writes one line below a tool call.
fn write_detail(output: &mut OutputStream, style: Style, text: &str) -> io::Result<()> {
    output.write_line((PLAIN_STYLE, "    "), (style, text))
}

impl TranscriptRenderer {
    pub fn new(layout: Layout) -> Self {
        let heading = String::new();
        Self {
            layout,
            heading,
            command_call_id: None,
            should_skip_next_tool_error: false,
            has_printed_sandbox_warning: false,
        }
    }

    pub fn write_entry(&mut self, output: &mut OutputStream, step: Step, entry: LogEntry<'_>) -> io::Result<()> {
        match entry {
            LogEntry::TurnStarting(_) => self.write_heading(output, step),
            LogEntry::Event(event) => self.write_event(output, step, &event.event),
            LogEntry::Finished(record) => Self::write_step_result(output, record),
        }
    }

    fn write_heading(&mut self, output: &mut OutputStream, step: Step) -> io::Result<()> {
        let agent = if is_reviewer(step) { "Reviews".to_owned() } else { step.agent.to_string() };
        let round = if step.agent == Role::Scribe { String::new() } else { format!(", round {}", step.round) };
        let heading = format!("\n── {agent}{round} ──");
        if heading != self.heading {
            output.write_paragraph(BOLD_STYLE, &heading)?;
            self.heading = heading;
        }
        Ok(())
    }

    fn write_step_result(output: &mut OutputStream, record: &StepRecord) -> io::Result<()> {
        if is_reviewer(record.step) {
            output.write_paragraph(
                BOLD_STYLE,
                &format!("{}: {}", record.step.agent, record.verdict.unwrap_or("no verdict")),
            )?;
            for line in record.answer.trim().lines() {
                output.write_paragraph(PLAIN_STYLE, format!("  {line}").trim_end())?;
            }
        }
        if let Some(test_run) = record.test_run.as_ref().filter(|test_run| !test_run.result.is_success()) {
            let message = format!("The test command failed ({}), so this is not approved.", test_run.result.status);
            output.write_paragraph(FAILURE_STYLE, &message)?;
        }
        Ok(())
    }

    fn write_event(&mut self, output: &mut OutputStream, step: Step, event: &Event) -> io::Result<()> {
        match event {
            Event::MessageDelta(_) | Event::Usage(_) if is_reviewer(step) => Ok(()),
            Event::MessageDelta(text) => output.write_text(PLAIN_STYLE, &text.delta),
            Event::ToolCall(call) => {
                self.command_call_id = (call.tool_name == "run_command").then(|| call.call_id.clone());
                let agent = if is_reviewer(step) { format!("{} ", step.agent) } else { String::new() };
                let label = format!("  {agent}› {} ", truncate_line(&call.tool_name, 40));
                output.write_line((TOOL_STYLE, &label), (PLAIN_STYLE, &format_tool_subject(call)))
            }
            Event::ToolResult(result) if self.command_call_id.as_ref() == Some(&result.call_id) => {
                let last_lines: Vec<_> = result.content.lines().rev().take(OUTPUT_LINE_COUNT).collect();
                last_lines.into_iter().rev().try_for_each(|line| write_detail(output, DIM_STYLE, line))
            }
            Event::ToolError(_) if std::mem::take(&mut self.should_skip_next_tool_error) => Ok(()),
            Event::ToolError(error) => write_detail(output, FAILURE_STYLE, &error.error_message),
            Event::ApprovalResolved(decision) if decision.approved => write_detail(output, SUCCESS_STYLE, "approved"),
            Event::ApprovalResolved(decision) => {
                self.should_skip_next_tool_error = true;
                let expiry_message = "the approval request expired (AGENT_HOST_APPROVAL_SECONDS)";
                write_detail(output, FAILURE_STYLE, if decision.expired { expiry_message } else { "denied" })
            }
            Event::AutoApproved(_) => write_detail(output, SUCCESS_STYLE, "approved earlier"),
            Event::QuestionAnswered(answered) if answered.timed_out => {
                write_detail(output, WARNING_STYLE, "not answered")
            }
            Event::ModelRetry(retry) => {
                let retraction = if retry.discarded_bytes > 0 { "Disregard the text above. " } else { "" };
                let label = format!("  {retraction}Trying the model again in {}: ", format_duration(retry.delay_ms));
                output.write_line((WARNING_STYLE, &label), (PLAIN_STYLE, &retry.reason))
            }
            Event::ContextCompacted(_) => {
                output.write_paragraph(DIM_STYLE, "  The conversation was shortened to fit the model.")
            }
            Event::SandboxSelected(sandbox) if !sandbox.is_real_isolation => {
                self.write_sandbox_warning(output, &sandbox.reason)
            }
            Event::SandboxWarning(warning) => self.write_sandbox_warning(output, &warning.message),
            Event::RunOutcome(outcome) if !outcome.achieved => output
                .write_paragraph(WARNING_STYLE, &format!("The agent says that it did not succeed: {}", outcome.reason)),
            Event::Usage(usage) => {
                let prefix = if self.layout == Layout::Turn { "\n" } else { "  " };
                output.write_paragraph(DIM_STYLE, &format!("{prefix}{}", truncate_line(&format_usage(usage), 200)))
            }
            _ => Ok(()),
        }
    }

    /// Writes only the first warning, because every turn repeats it.
    fn write_sandbox_warning(&mut self, output: &mut OutputStream, message: &str) -> io::Result<()> {
        if std::mem::replace(&mut self.has_printed_sandbox_warning, true) {
            return Ok(());
        }
        output.write_paragraph(WARNING_STYLE, &format!("Sandbox: {message}"))
    }
}
