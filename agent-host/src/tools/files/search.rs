//! The `glob` and `grep_search` tools.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use codec::Operation;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, sinks};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::filter::FileFilter;
use super::walk::{DirectoryWalker, FileEntry};
use crate::redact::Redactor;
use crate::sandbox::{MAX_FILE_BYTES, WorkspaceFileError, WorkspaceRoot};
use crate::tools::builtin::BuiltinTool;
use crate::tools::tool::{CallContext, ToolExecutionError};
use crate::truncate::truncate_utf8;

const NO_MATCHES_NOTE: &str = "[no matches; files that git ignores are left out]";
const DEFAULT_RESULT_COUNT: usize = 200;
const MAX_RESULT_COUNT: usize = 10_000;
/// A matching line is truncated to this length.
const MAX_LINE_BYTES: usize = 400;
/// A file up to this size is searched after a single read.
const SMALL_FILE_BYTES: u64 = 256 << 10;

#[derive(Deserialize, JsonSchema)]
pub(super) struct GlobArguments {
    pattern: String,
    /// Directory to search
    #[serde(default)]
    path: String,
    max_results: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GrepArguments {
    pattern: String,
    /// Directory or file to search
    #[serde(default)]
    path: String,
    /// Glob for file names
    include_pattern: Option<String>,
    is_regex: Option<bool>,
    #[serde(default)]
    ignore_case: bool,
    max_results: Option<usize>,
}

/// The limits of one search call.
struct SearchContext {
    root: Arc<WorkspaceRoot>,
    max_results: usize,
    max_bytes: usize,
    redactor: Redactor,
    cancellation: CancellationToken,
}

impl SearchContext {
    fn new(root: &Arc<WorkspaceRoot>, max_results: Option<usize>, context: &CallContext) -> Self {
        Self {
            root: root.clone(),
            max_results: max_results.filter(|&count| count > 0).unwrap_or(DEFAULT_RESULT_COUNT).min(MAX_RESULT_COUNT),
            max_bytes: context.get_max_body_bytes(),
            redactor: context.events.get_redactor().clone(),
            cancellation: context.cancellation.clone(),
        }
    }

    fn collect_results<V>(
        &self,
        start: &Path,
        filter: &FileFilter<'_>,
        create_visitor: impl Fn() -> V + Sync,
    ) -> Result<String, ToolExecutionError>
    where
        V: FnMut(&FileEntry<'_>) -> io::Result<Vec<String>>,
    {
        let results = DirectoryWalker::new(&self.root, filter, self.max_results + 1, &self.cancellation)
            .walk_directory(start, create_visitor)
            .map_err(|error| WorkspaceFileError::new(start, error))?;
        let mut text = String::new();
        for (result_count, line) in results.iterate_lines().enumerate() {
            if result_count == self.max_results || text.len() + line.len() >= self.max_bytes {
                text +=
                    &format!("[there are more than these {result_count}: narrow the search, or raise max_results]\n");
                break;
            }
            text.extend([line, "\n"]);
        }
        if text.is_empty() {
            text.extend([NO_MATCHES_NOTE, "\n"]);
        }
        if results.unreadable_count > 0 {
            text += &format!("[{} files or directories could not be read]\n", results.unreadable_count);
        }
        text.pop();
        Ok(text)
    }

    fn find_paths(&self, arguments: &GlobArguments) -> Result<String, ToolExecutionError> {
        let start = self.root.resolve_path(&arguments.path)?;
        let filter = FileFilter::new(&self.root, &start, &arguments.pattern)?;
        self.collect_results(&start, &filter, || |entry: &FileEntry<'_>| Ok(vec![entry.path.display().to_string()]))
    }

    fn find_lines(&self, arguments: &GrepArguments) -> Result<String, ToolExecutionError> {
        let start = self.root.resolve_path(&arguments.path)?;
        let include_pattern = arguments.include_pattern.as_deref().filter(|pattern| !pattern.is_empty());
        let filter =
            include_pattern.map_or(Ok(FileFilter::All), |pattern| FileFilter::new(&self.root, &start, pattern))?;
        let (matcher, regex_error) = match build_matcher(arguments, arguments.is_regex.unwrap_or(true)) {
            // A pattern such as `main(` is not a valid regular expression, so it is searched literally.
            Err(error) if arguments.is_regex.is_none() => (build_matcher(arguments, false), Some(error)),
            matcher => (matcher, None),
        };
        let matcher = &matcher.map_err(|error| format!("Invalid pattern: {error}"))?;
        let text = self.collect_results(&start, &filter, || {
            let mut searcher = SearcherBuilder::new();
            searcher.binary_detection(BinaryDetection::quit(0)).heap_limit(Some(MAX_FILE_BYTES as usize));
            // Each thread clones the matcher, to avoid the lock on a shared matcher's cache.
            let mut file_searcher =
                FileSearcher { searcher: searcher.build(), matcher: matcher.clone(), buffer: Vec::new() };
            move |entry: &FileEntry<'_>| file_searcher.search_file(entry, self.max_results + 1, &self.redactor)
        })?;
        Ok(match regex_error.filter(|_| text.starts_with(NO_MATCHES_NOTE)) {
            Some(error) => format!("{text}\n[the pattern was taken literally, because of this: {error}]"),
            None => text,
        })
    }
}

fn build_matcher(arguments: &GrepArguments, is_regex: bool) -> Result<RegexMatcher, grep_regex::Error> {
    let mut matcher = RegexMatcherBuilder::new();
    matcher.multi_line(true).crlf(true).line_terminator(Some(b'\n'));
    matcher.case_insensitive(arguments.ignore_case).fixed_strings(!is_regex).build(&arguments.pattern)
}

struct FileSearcher {
    searcher: Searcher,
    matcher: RegexMatcher,
    buffer: Vec<u8>,
}

impl FileSearcher {
    fn search_file(&mut self, entry: &FileEntry<'_>, max_lines: usize, redactor: &Redactor) -> io::Result<Vec<String>> {
        let mut lines = Vec::new();
        let sink = sinks::Bytes(|line_number, line: &[u8]| {
            let line = line.trim_ascii_end();
            let (line, suffix) = if line.len() > MAX_LINE_BYTES {
                (redactor.trim_partial_secret_end(truncate_utf8(line, MAX_LINE_BYTES)), " [...]")
            } else {
                (line, "")
            };
            lines.push(format!("{}:{line_number}:{}{suffix}", entry.path.display(), String::from_utf8_lossy(line)));
            Ok(lines.len() < max_lines)
        });
        match entry.open_file()? {
            (mut file, size @ ..=SMALL_FILE_BYTES) => {
                self.buffer.resize(self.buffer.len().max(size as usize), 0);
                let bytes = &mut self.buffer[..size as usize];
                file.read_exact(bytes)?;
                self.searcher.search_slice(&self.matcher, bytes, sink)?;
            }
            (file, size) => self.searcher.search_reader(&self.matcher, file.take(size), sink)?,
        }
        Ok(lines)
    }
}

pub(super) struct GlobTool(pub(super) Arc<WorkspaceRoot>);

impl BuiltinTool for GlobTool {
    const NAME: &str = "glob";
    const DESCRIPTION: &str = "Find files by name, such as *.rs or src/**/*.py.";
    const OPERATION: Operation = Operation::WorkspaceSearch;
    const IS_READ_ONLY: bool = true;
    type Arguments = GlobArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let search = SearchContext::new(&self.0, arguments.max_results, context);
        context.run_blocking(move || search.find_paths(&arguments)).await
    }
}

pub(super) struct GrepSearchTool(pub(super) Arc<WorkspaceRoot>);

impl BuiltinTool for GrepSearchTool {
    const NAME: &str = "grep_search";
    const DESCRIPTION: &str = "Find the lines that match a regular expression.";
    const OPERATION: Operation = Operation::WorkspaceSearch;
    const IS_READ_ONLY: bool = true;
    type Arguments = GrepArguments;

    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> Result<String, ToolExecutionError> {
        let search = SearchContext::new(&self.0, arguments.max_results, context);
        context.run_blocking(move || search.find_lines(&arguments)).await
    }
}
