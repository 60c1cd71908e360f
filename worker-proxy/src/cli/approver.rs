//! Prompts the user on the terminal for approvals and answers.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, mpsc};
use worker_proxy::codec::Json;
use worker_proxy::codec::control::ApprovalScope;
use worker_proxy::codec::event::{ApprovalRequired, QuestionAsked};
use worker_proxy::{Approver, Decision};

use crate::renderer::TerminalRenderer;
use crate::sanitize;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ApprovalMode {
    /// Ask on the terminal. Without one, deny
    Ask,
    /// Approve them all. The sandbox still applies
    All,
    /// Deny them all
    None,
}

pub struct TerminalApprover {
    mode: ApprovalMode,
    renderer: Arc<TerminalRenderer>,
    /// The lock serializes prompts.
    terminal: Option<Mutex<TerminalInput>>,
}

struct TerminalInput {
    device: Arc<File>,
    lines: Option<mpsc::UnboundedReceiver<String>>,
}

impl TerminalInput {
    /// Writes `prompt` and reads one line. Returns `None` at the end of input.
    async fn read_reply(&mut self, prompt: &str) -> Option<String> {
        // Input typed before the prompt is discarded, so that it cannot approve anything.
        rustix::termios::tcflush(&self.device, rustix::termios::QueueSelector::IFlush).ok()?;
        let lines = self.lines.get_or_insert_with(|| spawn_line_reader(self.device.clone()));
        while lines.try_recv().is_ok() {}
        self.device.write_all(prompt.as_bytes()).ok()?;
        let mut newline_guard = NewlineGuard(Some(&self.device));
        let reply = lines.recv().await?;
        newline_guard.0 = None;
        Some(reply)
    }
}

/// Writes a newline on drop, to end a prompt that expired or whose turn was cancelled.
struct NewlineGuard<'a>(Option<&'a File>);

impl Drop for NewlineGuard<'_> {
    fn drop(&mut self) {
        let _ = self.0.map(|mut device| device.write_all(b"\n"));
    }
}

/// Reads `device` on a thread of its own, because a terminal read cannot be cancelled and must not block the exit.
fn spawn_line_reader(device: Arc<File>) -> mpsc::UnboundedReceiver<String> {
    let (sender, lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        BufReader::new(device).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    lines
}

impl TerminalApprover {
    pub fn new(mode: ApprovalMode, renderer: Arc<TerminalRenderer>) -> Self {
        // Uses the terminal of standard error, because standard input may be a pipe that supplied the task.
        let device = io::stderr().as_fd().try_clone_to_owned().ok().map(File::from).filter(File::is_terminal);
        let terminal = device.map(|device| Mutex::new(TerminalInput { device: device.into(), lines: None }));
        Self { mode, renderer, terminal }
    }

    /// Shows `subject` without truncation, since a truncated part could hide a malicious command.
    async fn prompt_user(&self, heading: &str, subject: &str, prompt: &str) -> Option<String> {
        let mut terminal = self.terminal.as_ref()?.lock().await;
        self.renderer.flush_line();
        let quoted_subject: String =
            sanitize::escape_controls(subject).lines().map(|line| format!("  │ {line}\n")).collect();
        let reply = terminal
            .read_reply(&format!("  {}\n{quoted_subject}  {prompt} ", sanitize::truncate_line(heading, 200)))
            .await?;
        Some(reply.trim().to_owned())
    }
}

#[async_trait]
impl Approver for TerminalApprover {
    async fn decide(&self, request: &ApprovalRequired) -> Decision {
        match self.mode {
            ApprovalMode::All => return Decision::APPROVE,
            ApprovalMode::None => return Decision::Deny,
            ApprovalMode::Ask if self.terminal.is_none() => {
                self.renderer
                    .print_note("    There is no terminal to ask on. --approve all allows such calls beforehand.");
            }
            ApprovalMode::Ask => {}
        }
        let subject = request.command.as_deref().or(request.url.as_deref());
        let subject = subject.or(request.arguments.as_ref().map(Json::get)).unwrap_or(&request.message);
        let heading = format!("{} needs your approval:", request.tool_name);
        let reply = self.prompt_user(&heading, subject, "Allow it? [y]es, [N]o, [a]lways in this run:").await;
        match reply.unwrap_or_default().to_lowercase().as_str() {
            "y" | "yes" => Decision::APPROVE,
            "a" | "always" => Decision::Approve(ApprovalScope::Run),
            _ => Decision::Deny,
        }
    }

    async fn answer(&self, question: &QuestionAsked) -> Option<String> {
        let reply =
            self.prompt_user("The agent asks:", &question.question, "Your answer (Enter lets it decide):").await;
        reply.filter(|reply| !reply.is_empty())
    }
}
