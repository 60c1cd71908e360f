//! The log on standard error: one line for each event, whatever its text holds.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use anyhow::ensure;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber, span};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

type RedactFn = Box<dyn Fn(&str) -> Cow<str> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Json,
    Text,
}

/// `Targets` reads a directive without `=` as a module name, so a misspelled level would disable logging.
pub(super) fn parse_filter(text: &str) -> anyhow::Result<Targets> {
    let directives: Vec<_> = text.split(',').map(str::trim).collect();
    for directive in &directives {
        ensure!(
            directive.contains('=') || directive.parse::<LevelFilter>().is_ok(),
            "{directive:?} is neither MODULE=LEVEL nor one of off, error, warn, info, debug and trace"
        );
    }
    Ok(directives.join(",").parse()?)
}

pub(super) fn build_layer<S>(
    format: Option<LogFormat>,
    pod_uid: Option<&str>,
    redact: RedactFn,
) -> impl Layer<S> + use<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let output = RedactingStderr(redact);
    match format.unwrap_or(if io::stderr().is_terminal() { LogFormat::Text } else { LogFormat::Json }) {
        LogFormat::Text => {
            // If standard error is closed, reporting the failed write to it would panic.
            let text_layer = tracing_subscriber::fmt::layer().with_ansi(false).log_internal_errors(false);
            text_layer.with_writer(Arc::new(output)).boxed()
        }
        LogFormat::Json => FlatJsonLayer { pod_uid: pod_uid.map(Into::into), output }.boxed(),
    }
}

/// Writes the fields of an event and of its spans at the top level, so that one query finds all of a run's lines.
struct FlatJsonLayer {
    pod_uid: Option<String>,
    output: RedactingStderr,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for FlatJsonLayer {
    fn on_new_span(&self, attributes: &span::Attributes, id: &span::Id, context: Context<S>) {
        let mut fields = LogFields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record, context: Context<S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<LogFields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let mut fields = LogFields(vec![
            ("timestamp", jiff::Timestamp::now().to_string().into()),
            ("level", event.metadata().level().as_str().into()),
            ("target", event.metadata().target().into()),
        ]);
        fields.0.extend(self.pod_uid.iter().map(|uid| ("pod_uid", uid.as_str().into())));
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            fields
                .0
                .extend(span.extensions().get::<LogFields>().into_iter().flat_map(|span_fields| span_fields.0.clone()));
        }
        event.record(&mut fields);
        // A closed standard error is not an error.
        let _ = (&self.output).write_all(Value::from_iter(fields.0).to_string().as_bytes());
    }
}

#[derive(Default)]
struct LogFields(Vec<(&'static str, Value)>);

impl LogFields {
    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.push((field.name(), value.into()));
    }
}

impl Visit for LogFields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, value);
    }
}

/// Redacts and escapes each log line, including those of libraries. Each `write` call must pass one complete line.
struct RedactingStderr(RedactFn);

impl Write for &RedactingStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(escape_line(&(self.0)(&String::from_utf8_lossy(bytes))).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Replaces control, line separator and bidirectional characters with `\uXXXX`, which is also valid in a JSON string.
fn escape_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.trim_end_matches('\n').chars() {
        match c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => line += &format!("\\u{:04x}", u32::from(c)),
            false => line.push(c),
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_break_a_line_or_control_a_terminal() {
        assert_eq!(escape_line("é\nERROR \x1b[2J\u{9b}\u{202e}\n"), "é\\u000aERROR \\u001b[2J\\u009b\\u202e\n");
        let value = Value::from("a\n\u{9b}\u{2028}");
        assert_eq!(serde_json::from_str::<Value>(&escape_line(&value.to_string())).unwrap(), value);
    }

    #[test]
    fn a_misspelt_level_is_refused() {
        assert!(parse_filter("warning").unwrap_err().to_string().contains("\"warning\" is neither"));
        assert!(parse_filter("net=loud").is_err());
        let filter = parse_filter("WARN, net=Debug").unwrap();
        let is_debug_enabled = |module| filter.would_enable(module, &tracing::Level::DEBUG);
        assert!(is_debug_enabled("net::server") && !is_debug_enabled("gateway"));
    }
}
