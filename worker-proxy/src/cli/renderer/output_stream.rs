//! An output stream that escapes control characters, and uses colour only on a terminal.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

use crate::provider::read_env_variable;
use crate::sanitize;

pub const PLAIN_STYLE: Style = Style::new();
pub const DIM_STYLE: Style = Style::new().dimmed();
pub const BOLD_STYLE: Style = Style::new().bold();
pub const TOOL_STYLE: Style = AnsiColor::Cyan.on_default();
pub const SUCCESS_STYLE: Style = AnsiColor::Green.on_default();
pub const WARNING_STYLE: Style = AnsiColor::Yellow.on_default();
pub const FAILURE_STYLE: Style = AnsiColor::Red.on_default();

/// The column at which one-line summaries are truncated when the stream is not a terminal.
const NON_TERMINAL_COLUMNS: usize = 160;
/// The capacity of a pipe, so that a burst needs few writes.
const BUFFER_BYTES: usize = 64 << 10;

pub struct OutputStream {
    writer: BufWriter<Box<dyn Write + Send>>,
    has_colour: bool,
    width: usize,
    is_mid_line: bool,
}

impl OutputStream {
    pub fn new(stream: impl Write + IsTerminal + AsFd + Send + 'static) -> Self {
        let allows_colour =
            read_env_variable("NO_COLOR").is_none() && read_env_variable("TERM").as_deref() != Some("dumb");
        let columns = rustix::termios::tcgetwinsize(&stream).ok().map(|size| usize::from(size.ws_col));
        Self {
            has_colour: stream.is_terminal() && allows_colour,
            width: columns.filter(|columns| *columns >= 40).unwrap_or(NON_TERMINAL_COLUMNS),
            writer: BufWriter::with_capacity(BUFFER_BYTES, Box::new(stream)),
            is_mid_line: false,
        }
    }

    /// Writes `text`, which may end in the middle of a line.
    pub fn write_text(&mut self, style: Style, text: &str) -> io::Result<()> {
        let (text, style) = (sanitize::escape_controls(text), if self.has_colour { style } else { PLAIN_STYLE });
        if text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        write!(self.writer, "{style}{text}{style:#}")
    }

    pub fn end_line(&mut self) -> io::Result<()> {
        if self.is_mid_line { self.write_text(PLAIN_STYLE, "\n") } else { Ok(()) }
    }

    /// Writes `text` on lines of its own.
    pub fn write_paragraph(&mut self, style: Style, text: &str) -> io::Result<()> {
        self.end_line()?;
        self.write_text(style, text)?;
        self.write_text(PLAIN_STYLE, "\n")
    }

    /// Writes exactly one line: `label`, and as much of `detail` as fits.
    pub fn write_line(
        &mut self,
        (label_style, label): (Style, &str),
        (style, detail): (Style, &str),
    ) -> io::Result<()> {
        let detail_width = self.width.saturating_sub(label.chars().count() + 1).max(20);
        self.end_line()?;
        self.write_text(label_style, label)?;
        self.write_text(style, &sanitize::truncate_line(detail, detail_width))?;
        self.write_text(PLAIN_STYLE, "\n")
    }

    pub fn write_json(&mut self, value: &impl Serialize) -> io::Result<()> {
        writeln!(self.writer, "{}", sanitize::escape_json(&serde_json::to_string(value)?))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
