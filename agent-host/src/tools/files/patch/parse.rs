//! Reads the two patch formats that models write: unified diffs, and OpenAI's `*** Begin Patch`.
//!
//! The line counts in hunk headers are not used, because models get them wrong.

const NULL_PATH: &str = "/dev/null";
/// The header lines of `git diff` for changes to a mode, a symlink or binary data.
const UNSUPPORTED_GIT_HEADERS: [&str; 5] =
    ["old mode ", "new file mode 1007", "new file mode 12", "GIT binary patch", "Binary files "];

/// The change to one file. Without `old_path` it is created, and without `new_path` it is deleted.
#[derive(Debug, Default)]
pub(super) struct FilePatch<'a> {
    pub(super) old_path: Option<&'a str>,
    pub(super) new_path: Option<&'a str>,
    /// If false, different `old_path` and `new_path` values name one file, as in `diff -u f.orig f`.
    pub(super) is_move: bool,
    pub(super) hunks: Vec<Hunk<'a>>,
}

#[derive(Debug, Default)]
pub(super) struct Hunk<'a> {
    /// The line number that the header gives.
    pub(super) line_number: Option<usize>,
    /// The text after `@@`, which must occur on a line before the hunk.
    pub(super) anchor: Option<&'a str>,
    pub(super) lines: Vec<HunkLine<'a>>,
    pub(super) is_at_end: bool,
    /// Whether the patched file ends in a newline, if the hunk specifies it.
    pub(super) has_final_newline: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HunkLine<'a> {
    Context(&'a str),
    Removed(&'a str),
    Added(&'a str),
}

pub(super) fn parse_patch(patch: &str) -> Result<Vec<FilePatch<'_>>, String> {
    let lines: Vec<_> = patch.trim_start_matches('\u{feff}').lines().collect();
    let mut parser = PatchParser::default();
    let mut remaining_lines = lines.as_slice();
    while let [line, following_lines @ ..] = remaining_lines {
        let patch_line_number = lines.len() - following_lines.len();
        let consumed_count = parser
            .parse_line(line, following_lines)
            .map_err(|reason| format!("Line {patch_line_number} of the patch {reason}."))?;
        remaining_lines = &following_lines[consumed_count..];
    }
    parser.end_git_header();
    let is_empty =
        |file: &FilePatch<'_>| file.old_path == file.new_path && file.hunks.iter().all(|hunk| hunk.lines.is_empty());
    if parser.files.is_empty() || parser.files.iter().any(is_empty) {
        return Err("The patch, or its part for one file, has no change. Write `--- a/FILE`, `+++ b/FILE`, `@@`, and \
                    then lines that begin with a space, `-` or `+`."
            .into());
    }
    Ok(parser.files)
}

#[derive(Default)]
struct PatchParser<'a> {
    files: Vec<FilePatch<'a>>,
    /// The `diff --git` header parsed so far. For a rename or an empty file, no hunk follows it.
    git_header: Option<FilePatch<'a>>,
    is_in_file: bool,
    /// Empty lines that are context if more of the hunk follows. Editors strip their leading space.
    blank_line_count: usize,
}

impl<'a> PatchParser<'a> {
    /// Parses `line`, and returns how many of `following_lines` it also consumed.
    fn parse_line(&mut self, line: &'a str, following_lines: &[&'a str]) -> Result<usize, &'static str> {
        if let (Some(old_path), [new_path, header, ..]) = (line.strip_prefix("--- "), following_lines)
            && let Some(new_path) = new_path.strip_prefix("+++ ").filter(|_| header.starts_with("@@"))
        {
            let is_move = self.git_header.take().is_some_and(|header| header.is_move);
            let (old_path, new_path) = parse_diff_paths(old_path, new_path)?;
            self.begin_file(old_path, new_path).is_move = is_move;
            return Ok(1);
        }
        if let Some(paths) = line.strip_prefix("diff ") {
            self.end_git_header();
            let path = paths.rsplit_once(" b/").map(|(_, path)| path);
            (self.git_header, self.is_in_file) =
                (Some(FilePatch { old_path: path, new_path: path, ..FilePatch::default() }), false);
        } else if let Some(directive) = line.strip_prefix("*** ") {
            self.parse_directive(directive.trim())?;
        } else if line.starts_with("```")
            || (line == "-- "
                && following_lines.first().is_some_and(|next_line| next_line.starts_with(char::is_numeric)))
        {
            // A Markdown fence, or the signature of `git format-patch`.
            self.is_in_file = false;
        } else if self.is_in_file {
            self.parse_hunk_line(line)?;
        } else if self.is_change_outside_hunk(line) {
            return Err("is a change outside any hunk. A file begins with `---`, `+++` and `@@` lines, and each line \
                        of context, a ``` too, with a space");
        } else if let Some(file) = &mut self.git_header {
            parse_git_header_line(file, line)?;
        }
        Ok(0)
    }

    /// Whether `line`, which is outside any file's patch, is part of a hunk and must not be skipped as prose.
    fn is_change_outside_hunk(&self, line: &str) -> bool {
        // Before the first file, a dash begins an item of a commit message.
        let is_removal = line.starts_with('-') && !line.starts_with("---") && !self.files.is_empty();
        is_removal || line.starts_with('+') || line.starts_with("@@")
    }

    fn begin_file(&mut self, old_path: Option<&'a str>, new_path: Option<&'a str>) -> &mut FilePatch<'a> {
        (self.is_in_file, self.blank_line_count) = (true, 0);
        self.files.push_mut(FilePatch { old_path, new_path, ..FilePatch::default() })
    }

    fn end_git_header(&mut self) {
        self.files.extend(self.git_header.take());
    }

    fn parse_directive(&mut self, directive: &'a str) -> Result<(), &'static str> {
        let (name, path) =
            directive.split_once(':').map_or((directive, None), |(name, path)| (name, Some(path.trim())));
        match (name, path, self.files.last_mut()) {
            ("Begin Patch" | "End Patch", ..) => self.is_in_file = false,
            ("Add File", Some(_), _) => _ = self.begin_file(None, path),
            ("Delete File", Some(_), _) => _ = self.begin_file(path, None),
            ("Update File", Some(_), _) => _ = self.begin_file(path, path),
            ("Move to", Some(_), Some(file)) => (file.new_path, file.is_move) = (path, true),
            ("End of File", _, Some(file)) => file.hunks.last_mut().ok_or("ends no hunk")?.is_at_end = true,
            _ => return Err("is not Add File, Update File, Delete File, Move to or End of File"),
        }
        Ok(())
    }

    fn parse_hunk_line(&mut self, line: &'a str) -> Result<(), &'static str> {
        let file = self.files.last_mut().ok_or("belongs to no file")?;
        if line.is_empty() {
            self.blank_line_count += 1;
            return Ok(());
        }
        let blank_line_count = std::mem::take(&mut self.blank_line_count);
        if let Some(header) = line.strip_prefix("@@").map(str::trim) {
            let line_number = header.strip_prefix('-').and_then(|range| range.split([',', ' ']).next()?.parse().ok());
            let anchor = Some(header.trim_end_matches("@@").trim())
                .filter(|text| line_number.is_none() && text.contains(char::is_alphanumeric));
            file.hunks.push(Hunk { line_number, anchor, ..Hunk::default() });
            return Ok(());
        }
        let blank_line = if file.old_path.is_none() { HunkLine::Added("") } else { HunkLine::Context("") };
        let hunk = match file.hunks.last_mut() {
            Some(hunk) => hunk,
            None => file.hunks.push_mut(Hunk::default()),
        };
        hunk.lines.extend(std::iter::repeat_n(blank_line, if hunk.lines.is_empty() { 0 } else { blank_line_count }));
        match line.split_at_checked(1) {
            Some((" ", text)) => hunk.lines.push(HunkLine::Context(text)),
            Some(("-", text)) => hunk.lines.push(HunkLine::Removed(text)),
            Some(("+", text)) => hunk.lines.push(HunkLine::Added(text)),
            // "\ No newline at end of file", which is about the line before it.
            Some(("\\", _)) => hunk.has_final_newline = Some(matches!(hunk.lines.last(), Some(HunkLine::Removed(_)))),
            _ => return Err("must begin with a space, `-` or `+`"),
        }
        Ok(())
    }
}

fn parse_git_header_line<'a>(file: &mut FilePatch<'a>, line: &'a str) -> Result<(), &'static str> {
    if UNSUPPORTED_GIT_HEADERS.iter().any(|start| line.starts_with(start)) {
        return Err(
            "is about a mode, a link or binary data, and a patch here changes only text. Use a command for that",
        );
    } else if line.starts_with("new file") {
        file.old_path = None;
    } else if line.starts_with("deleted file") {
        file.new_path = None;
    } else if let Some(path) = line.strip_prefix("rename from ") {
        file.old_path = Some(path);
    } else if let Some(path) = line.strip_prefix("rename to ") {
        (file.new_path, file.is_move) = (Some(path), true);
    } else if line.starts_with("copy ") {
        return Err("copies a file. Add the new file in full instead");
    }
    Ok(())
}

/// Returns the paths after `---` and `+++`, without their timestamps and git's prefixes.
fn parse_diff_paths<'a>(
    old_path: &'a str,
    new_path: &'a str,
) -> Result<(Option<&'a str>, Option<&'a str>), &'static str> {
    if old_path.starts_with('"') || new_path.starts_with('"') {
        return Err("has a path in quotes. Write it as it is");
    }
    let [old_path, new_path] =
        [old_path, new_path].map(|text| text.split('\t').next().map(str::trim).filter(|&path| path != NULL_PATH));
    let strip_path_prefix =
        |path: Option<&'a str>, prefix| path.map_or(Some(None), |path| path.strip_prefix(prefix).map(Some));
    Ok(strip_path_prefix(old_path, "a/").zip(strip_path_prefix(new_path, "b/")).unwrap_or((old_path, new_path)))
}
