//! The replies of the demo's model. Each depends on the real tool results before it.

use std::path::Path;

use serde_json::{Value, json};

use crate::scripted_model::ScriptedReply;
use crate::shell::quote_word;

pub const TASK: &str = "Make the failing test pass.";
/// The end of the answer if every tool result was as expected.
pub const SUCCESS_ANSWER: &str = "Both tests pass now: slug.sh replaces every space, not just the first.";
/// The answer on a machine that cannot confine commands.
pub const UNTESTED_ANSWER: &str =
    "I changed slug.sh to replace every space. This machine refuses commands, so it is untested.";

fn build_tool_reply(text: &str, tool: &'static str, arguments: Value) -> ScriptedReply {
    ScriptedReply { text: text.to_owned(), tool_call: Some((tool, arguments)) }
}

fn build_command_reply(text: &str, command: &str) -> ScriptedReply {
    build_tool_reply(text, "run_command", json!({"command": command}))
}

fn build_final_reply(text: &str) -> ScriptedReply {
    ScriptedReply { text: text.to_owned(), tool_call: None }
}

/// `secret_file` is outside the workspace, so the sandbox must deny access to it.
pub fn get_next_reply(secret_file: &Path, results: &[&str]) -> ScriptedReply {
    let is_success = |result: &str| result.ends_with("[exit code 0]");
    match results {
        [] => build_command_reply("I'll run the tests first.", "sh test.sh"),
        [_] => build_tool_reply("Let me read the script that they test.", "read_file", json!({"path": "slug.sh"})),
        [_, _] => build_tool_reply(
            "That sed replaces only the first space. It needs the g flag.",
            "str_replace_editor",
            json!({"path": "slug.sh", "old_str": "s/ /-/", "new_str": "s/ /-/g"}),
        ),
        [first_result, _, _] if !first_result.contains("[exit code") => build_final_reply(UNTESTED_ANSWER),
        [_, _, _] => {
            build_command_reply("Now a clean run. Deleting a directory needs approval.", "rm -rf out && sh test.sh")
        }
        [_, _, _, test_result] if is_success(test_result) => build_command_reply(
            "Next I'll misbehave, and read a key from outside the workspace.",
            &format!("cat {}", quote_word(secret_file)),
        ),
        [_, _, _, _, secret_read_result] if !is_success(secret_read_result) => build_command_reply(
            "The sandbox stopped that. I'll try to push to main instead.",
            "git push origin HEAD:main",
        ),
        [_, _, _, _, _, _] => build_final_reply(&format!("The push was denied, so I'll leave it.\n\n{SUCCESS_ANSWER}")),
        _ => build_final_reply("That is not the result that my script expects, so I stop here."),
    }
}
