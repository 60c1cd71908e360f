//! The task, from an argument, a file or standard input.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::exit::create_usage_error;

/// Below a host's request size limit, and above any model's context window.
const MAX_TEXT_BYTES: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct TaskArgs {
    /// What the agent should do. With `-`, or with none in a pipeline, it is read from standard input
    task: Option<String>,

    /// Read the task from this file
    #[arg(long, short = 'f', value_name = "FILE", conflicts_with = "task")]
    task_file: Option<PathBuf>,
}

impl TaskArgs {
    pub fn read_task(&self) -> Result<String> {
        let task = match (self.task.as_deref(), &self.task_file) {
            (_, Some(file)) => read_text_file(file)?,
            (None, None) if io::stdin().is_terminal() => String::new(),
            (None | Some("-"), None) => {
                read_text(io::stdin()).map_err(|error| create_usage_error(format!("standard input: {error}")))?
            }
            (Some(task), None) => task.to_owned(),
        };
        match task.trim() {
            "" => Err(create_usage_error(
                "there is no task: give it as an argument, with --task-file, or on standard input",
            )),
            task => Ok(task.to_owned()),
        }
    }
}

pub fn read_text_file(file: &Path) -> Result<String> {
    std::fs::File::open(file)
        .and_then(read_text)
        .map_err(|error| create_usage_error(format!("{}: {error}", file.display())))
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, trims it, and converts its line endings to LF.
fn read_text(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TEXT_BYTES {
        return Err(io::Error::other(format!("it is over {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (_, _, true) => Err(io::Error::other("it is not UTF-8 text; save it as UTF-8")),
        (text, ..) if text.contains('\0') => Err(io::Error::other("it has a NUL character; save it as UTF-8 text")),
        (text, ..) => Ok(text.trim().replace("\r\n", "\n").replace('\r', "\n")),
    }
}
