//! Interactive use of `worker-proxy`, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use serde_json::json;
use testkit::git::SampleRepository;
use testkit::model::{Reply, ScriptedModel};
use testkit::wait_until;
use tokio::process::Command;

use crate::fixture::{CliOutput, build_cli_command, build_command_reply, start_model_with_command};

struct PseudoTerminal {
    input: File,
    output: Arc<Mutex<Vec<u8>>>,
}

impl PseudoTerminal {
    fn attach(command: &mut Command) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let slave_path = ptsname(&master, Vec::new()).unwrap();
        let open_slave =
            || rustix::fs::open(&slave_path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
        command.stdin(open_slave()).stdout(open_slave()).stderr(open_slave());

        let terminal = Self { input: master.into(), output: Arc::default() };
        let (mut reader, output) = (terminal.input.try_clone().unwrap(), terminal.output.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(byte_count @ 1..) = reader.read(&mut buffer) {
                output.lock().extend(&buffer[..byte_count]);
            }
        });
        terminal
    }

    /// Waits for `prompt`, types `keys`, and returns the output so far.
    async fn answer_prompt(&mut self, prompt: &str, keys: &str) -> String {
        wait_until(prompt, async || String::from_utf8_lossy(&self.output.lock()).contains(prompt)).await;
        let output = String::from_utf8_lossy(&std::mem::take(&mut *self.output.lock())).into_owned();
        self.input.write_all(keys.as_bytes()).unwrap();
        output
    }
}

#[tokio::test]
async fn a_user_approves_denies_and_answers() {
    let long_command = format!("touch denied # {}\x1b[2K the end", "x".repeat(400));
    let question_reply = Reply::from_tool_call("ask_question", json!({"question": "Tabs or spaces?"}));
    let build_repeated_call = || build_command_reply("echo >>always");
    let model = ScriptedModel::start([
        build_command_reply(&long_command),
        build_command_reply("touch approved"),
        build_repeated_call(),
        build_repeated_call(),
        question_reply,
    ])
    .await;
    model.push([Reply::from_text("Ok")]);
    let sample = SampleRepository::new();
    let mut command = build_cli_command("run", &model, &sample);
    let mut terminal = PseudoTerminal::attach(command.args(["--in-place", "--confirm-commands", "Go"]));
    // Input that precedes the first prompt must not approve a call.
    terminal.input.write_all(b"y\n").unwrap();
    let child = command.spawn().unwrap();

    let output = terminal.answer_prompt("Allow it?", "\n").await;
    assert!(output.contains(r"x\u{1b}[2K the end") && output.contains("\x1b[36m"), "{output:?}");
    terminal.answer_prompt("Allow it?", "Y\n").await;
    terminal.answer_prompt("Allow it?", "a\n").await;
    assert!(terminal.answer_prompt("Your answer", "Tabs\n").await.contains("Tabs or spaces?"));

    CliOutput::wait_for(child).await.assert_exit(0, &[]);
    assert_eq!(sample.run_shell("git status --short; wc -l <always"), "?? always\n?? approved\n2");
    assert!(model.get_last_request().get_tool_results()[4].contains("Tabs"));
}

#[tokio::test]
async fn an_expired_approval_is_not_reported_as_denied() {
    let (sample, model) = (SampleRepository::new(), start_model_with_command("touch ran").await);
    let mut command = build_cli_command("run", &model, &sample);
    command.env("AGENT_HOST_APPROVAL_SECONDS", "0.2").args(["--in-place", "--confirm-commands", "Go"]);
    let mut terminal = PseudoTerminal::attach(&mut command);
    let child = command.spawn().unwrap();
    let output = terminal.answer_prompt("Done.", "").await;
    assert!(output.contains("expired") && !output.contains("denied"), "{output}");
    CliOutput::wait_for(child).await.assert_exit(0, &[]);
    assert!(!sample.path().join("ran").exists());
}
