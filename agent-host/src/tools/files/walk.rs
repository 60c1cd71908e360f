//! Walks the workspace in parallel, with ripgrep's ignore rules.
//!
//! ripgrep's own walker opens files by path, so a symlink created during the walk would escape the workspace, and a
//! FIFO named `.gitignore` would block it. This one opens everything through the workspace's directory handle.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use cap_std::fs::Dir;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use tokio_util::sync::CancellationToken;

use super::filter::FileFilter;
use crate::sandbox::{WorkspaceRoot, read_file_bounded};

/// Later files override earlier ones.
const IGNORE_FILE_NAMES: [&str; 2] = [".gitignore", ".ignore"];
const FILES_PER_TASK: usize = 128;
static THREAD_COUNT: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(8));

/// A regular file that the filter matches and no rule ignores.
pub(super) struct FileEntry<'a> {
    /// Relative to the workspace.
    pub(super) path: &'a Path,
    directory: &'a Dir,
    name: &'a OsStr,
}

impl FileEntry<'_> {
    /// Returns the file and its size. Fails if the entry is no longer a regular file.
    pub(super) fn open_file(&self) -> io::Result<(File, u64)> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(self.directory, self.name, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if metadata.is_file() { Ok((file, metadata.len())) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }
}

/// The lines that a walk found, in the order of their paths.
#[derive(Default)]
pub(super) struct WalkResults {
    lines: BTreeMap<PathBuf, Vec<String>>,
    line_count: usize,
    /// Files and directories that could not be read.
    pub(super) unreadable_count: usize,
}

impl WalkResults {
    pub(super) fn iterate_lines(&self) -> impl Iterator<Item = &String> {
        self.lines.values().flatten()
    }

    fn add_lines(&mut self, path: &Path, lines: Vec<String>, max_lines: usize) {
        self.line_count += lines.len();
        self.lines.insert(path.to_owned(), lines);
        while let Some(last_entry) =
            self.lines.last_entry().filter(|last_entry| self.line_count - last_entry.get().len() >= max_lines)
        {
            self.line_count -= last_entry.remove().len();
        }
    }

    /// Whether `max_lines` lines sort before `path`, so that `path` cannot change the result.
    fn is_complete_before(&self, path: &Path, max_lines: usize) -> bool {
        self.line_count >= max_lines
            && self.lines.last_key_value().is_some_and(|(last_path, _)| last_path.as_path() < path)
    }
}

/// The ignore rules of a directory and those above it, outermost first.
type IgnoreRules = Arc<[Arc<Gitignore>]>;

struct WalkTask {
    /// The directory, or the first of the files.
    path: PathBuf,
    rules: IgnoreRules,
    /// Consecutive files of one directory, or `None` to list the directory `path`.
    files: Option<(Arc<Dir>, Vec<OsString>)>,
}

#[derive(Default)]
struct WalkState {
    /// A stack, whose top is the first task in path order.
    tasks: Vec<WalkTask>,
    active_task_count: usize,
    results: WalkResults,
}

pub(super) struct DirectoryWalker<'a> {
    root: &'a WorkspaceRoot,
    filter: &'a FileFilter<'a>,
    max_lines: usize,
    cancellation: &'a CancellationToken,
    state: Mutex<WalkState>,
    state_changed: Condvar,
}

impl<'a> DirectoryWalker<'a> {
    /// Creates a walker that collects at least the first `max_lines` lines in path order.
    pub(super) fn new(
        root: &'a WorkspaceRoot,
        filter: &'a FileFilter<'a>,
        max_lines: usize,
        cancellation: &'a CancellationToken,
    ) -> Self {
        Self { root, filter, max_lines, cancellation, state: Mutex::default(), state_changed: Condvar::new() }
    }

    /// Passes each file at or under `start` to a visitor, which returns its result lines. Each thread calls
    /// `create_visitor` once.
    pub(super) fn walk_directory<V>(
        self,
        start: &Path,
        create_visitor: impl Fn() -> V + Sync,
    ) -> io::Result<WalkResults>
    where
        V: FnMut(&FileEntry<'_>) -> io::Result<Vec<String>>,
    {
        let ancestors: Vec<_> = start.ancestors().skip(1).collect();
        let (rules, files) = match (ancestors.first(), start.file_name()) {
            (Some(parent), Some(name)) if !self.root.as_dir().metadata(start)?.is_dir() => {
                if !self.filter.matches_file(parent, name) {
                    return Ok(WalkResults::default());
                }
                (IgnoreRules::default(), Some((Arc::new(self.root.open_directory(parent)?), vec![name.to_owned()])))
            }
            _ => (ancestors.iter().rev().filter_map(|directory| self.load_ignore_rules(directory)).collect(), None),
        };
        self.state.lock().tasks.push(WalkTask { path: start.to_owned(), rules, files });
        std::thread::scope(|scope| {
            for _ in 1..*THREAD_COUNT {
                // If a thread cannot be spawned, the others execute its tasks.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.run_worker(create_visitor()));
            }
            self.run_worker(create_visitor());
        });
        Ok(self.state.into_inner().results)
    }

    fn run_worker(&self, mut visit: impl FnMut(&FileEntry<'_>) -> io::Result<Vec<String>>) {
        let mut state = self.state.lock();
        loop {
            match state.tasks.pop() {
                Some(task)
                    if self.cancellation.is_cancelled()
                        || state.results.is_complete_before(&task.path, self.max_lines) => {}
                Some(task) => {
                    state.active_task_count += 1;
                    let subtasks = MutexGuard::unlocked(&mut state, || self.execute_task(task, &mut visit));
                    state.active_task_count -= 1;
                    state.results.unreadable_count += usize::from(subtasks.is_err());
                    state.tasks.extend(subtasks.unwrap_or_default().into_iter().rev());
                    self.state_changed.notify_all();
                }
                None if state.active_task_count == 0 => return,
                None => self.state_changed.wait(&mut state),
            }
        }
    }

    fn execute_task(
        &self,
        task: WalkTask,
        visit: &mut impl FnMut(&FileEntry<'_>) -> io::Result<Vec<String>>,
    ) -> io::Result<Vec<WalkTask>> {
        let WalkTask { mut path, rules, files } = task;
        let Some((directory, names)) = files else { return self.list_directory(&path, rules) };
        for name in &names {
            path.set_file_name(name);
            if is_ignored(&rules, &path, false) {
                continue;
            }
            match visit(&FileEntry { path: &path, directory: &directory, name }) {
                Ok(lines) if lines.is_empty() => {}
                Ok(lines) => self.state.lock().results.add_lines(&path, lines, self.max_lines),
                Err(_) => self.state.lock().results.unreadable_count += 1,
            }
        }
        Ok(Vec::new())
    }

    fn list_directory(&self, path: &Path, mut rules: IgnoreRules) -> io::Result<Vec<WalkTask>> {
        let directory = Arc::new(self.root.open_directory(path)?);
        let (mut entries, mut has_ignore_file) = (Vec::new(), false);
        for_each_entry(&directory, |name, mut file_type| {
            if file_type == FileType::Unknown {
                file_type =
                    FileType::from_raw_mode(rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
            }
            let name = OsStr::from_bytes(name.to_bytes());
            let is_selected = match file_type {
                _ if matches!(name.as_bytes(), b"." | b".." | b".git") => false,
                FileType::Directory => self.filter.may_match_under(path, name),
                FileType::RegularFile => {
                    has_ignore_file |= IGNORE_FILE_NAMES.iter().any(|&ignore_file| name == ignore_file);
                    self.filter.matches_file(path, name)
                }
                _ => false,
            };
            if is_selected {
                entries.push((name.to_owned(), file_type == FileType::Directory));
            }
            Ok(())
        })?;
        entries.sort_unstable();
        if has_ignore_file {
            rules = rules.iter().cloned().chain(self.load_ignore_rules(path)).collect();
        }
        let mut tasks: Vec<WalkTask> = Vec::new();
        for (name, is_directory) in entries {
            match tasks.last_mut().and_then(|task| task.files.as_mut()) {
                Some((_, names)) if !is_directory && names.len() < FILES_PER_TASK => names.push(name),
                _ if is_directory && is_ignored(&rules, &path.join(&name), true) => {}
                _ => tasks.push(WalkTask {
                    path: path.join(&name),
                    rules: rules.clone(),
                    files: (!is_directory).then(|| (directory.clone(), vec![name])),
                }),
            }
        }
        Ok(tasks)
    }

    fn load_ignore_rules(&self, directory: &Path) -> Option<Arc<Gitignore>> {
        let mut rules = GitignoreBuilder::new(directory);
        for name in IGNORE_FILE_NAMES {
            let bytes = self
                .root
                .open_file(&directory.join(name))
                .and_then(|(file, metadata)| read_file_bounded(file, metadata.len()));
            for line in String::from_utf8_lossy(&bytes.unwrap_or_default()).trim_start_matches('\u{feff}').lines() {
                // Like git, skip a line that is not a valid pattern.
                let _ = rules.add_line(None, line);
            }
        }
        rules.build().ok().filter(|rules| !rules.is_empty()).map(Arc::new)
    }
}

/// Reads the entries into a stack buffer, with few system calls and no allocation.
#[cfg(target_os = "linux")]
fn for_each_entry(directory: &Dir, mut visit: impl FnMut(&CStr, FileType) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = [std::mem::MaybeUninit::uninit(); 32 << 10];
    let mut entries = rustix::fs::RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        visit(entry.file_name(), entry.file_type())?;
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn for_each_entry(directory: &Dir, mut visit: impl FnMut(&CStr, FileType) -> io::Result<()>) -> io::Result<()> {
    for entry in rustix::fs::Dir::read_from(directory)? {
        let entry = entry?;
        visit(entry.file_name(), entry.file_type())?;
    }
    Ok(())
}

fn is_ignored(rules: &IgnoreRules, path: &Path, is_directory: bool) -> bool {
    let mut matches = rules.iter().rev().map(|rules| rules.matched(path, is_directory));
    matches.find(|rule_match| !rule_match.is_none()).is_some_and(|rule_match| rule_match.is_ignore())
}
