//! Confines the host's own file access to the workspace. The kernel resolves each path beneath a directory handle, so
//! neither `..` nor a symlink escapes, even one that a command creates during the call.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Component, Path, PathBuf};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use parking_lot::{Mutex, MutexGuard};

/// The size limit of a file that is read into memory, as an edit requires.
pub(crate) const MAX_FILE_BYTES: u64 = 32 << 20;

pub(crate) struct WorkspaceRoot {
    dir: Dir,
    /// The workspace's path as configured and as resolved. Models use either.
    paths: [PathBuf; 2],
    /// Serializes edits, so that concurrent turns do not overwrite each other's changes.
    edit_lock: Mutex<()>,
}

/// Why a file operation failed. The model receives the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WorkspaceFileError {
    #[error("{} leads outside the workspace. Use a path relative to the workspace.", .0.display())]
    OutsideWorkspace(PathBuf),
    #[error("{} does not exist.", .0.display())]
    NotFound(PathBuf),
    #[error("{} belongs to git itself, and cannot be edited.", .0.display())]
    InGitDirectory(PathBuf),
    #[error("{}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

impl WorkspaceFileError {
    pub(crate) fn new(path: &Path, error: io::Error) -> Self {
        match error.kind() {
            // Only cap-std's rejection of an escaping path has no OS error code.
            ErrorKind::PermissionDenied if error.raw_os_error().is_none() => Self::OutsideWorkspace(path.into()),
            ErrorKind::NotFound => Self::NotFound(path.into()),
            _ => Self::Io(path.into(), error),
        }
    }
}

impl WorkspaceRoot {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let dir = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        Ok(Self { dir, paths: [path.to_owned(), path.canonicalize()?], edit_lock: Mutex::new(()) })
    }

    pub(crate) fn as_dir(&self) -> &Dir {
        &self.dir
    }

    /// Converts `path`, which is absolute or relative, to a path relative to the workspace.
    pub(crate) fn to_relative_path<'a>(&self, path: &'a str) -> Result<&'a Path, WorkspaceFileError> {
        let path = Path::new(path);
        let stripped_path = self.paths.iter().find_map(|root| path.strip_prefix(root).ok());
        match stripped_path.or(path.is_relative().then_some(path)) {
            Some(relative_path) if relative_path.as_os_str().is_empty() => Ok(Path::new(".")),
            Some(relative_path) => Ok(relative_path),
            None => Err(WorkspaceFileError::OutsideWorkspace(path.into())),
        }
    }

    /// Returns the canonical path of an existing file or directory, relative to the workspace.
    pub(crate) fn resolve_path(&self, path: &str) -> Result<PathBuf, WorkspaceFileError> {
        let path = self.to_relative_path(path)?;
        let resolved_path = self.dir.canonicalize(path).map_err(|error| WorkspaceFileError::new(path, error))?;
        Ok(resolved_path.components().filter(|component| *component != Component::CurDir).collect())
    }

    pub(crate) fn to_absolute_path(&self, relative_path: &Path) -> PathBuf {
        self.paths[0].components().chain(relative_path.components()).collect()
    }

    /// Opens a directory so that it can be listed.
    pub(crate) fn open_directory(&self, path: &Path) -> io::Result<Dir> {
        let mut options = OpenOptions::new();
        let directory =
            self.dir.open_with(Path::new(".").join(path), options.read(true).custom_flags(libc::O_DIRECTORY))?;
        Ok(Dir::from_std_file(directory.into_std()))
    }

    /// Opens a regular file. It never blocks, even if `path` is a FIFO.
    pub(crate) fn open_file(&self, path: &Path) -> io::Result<(File, Metadata)> {
        let file = self.dir.open_with(path, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK))?.into_std();
        match file.metadata()? {
            metadata if metadata.is_file() => Ok((file, metadata)),
            metadata if metadata.is_dir() => Err(io::Error::other("this is a directory, not a file")),
            _ => Err(io::Error::other("this is not a regular file")),
        }
    }

    /// Blocks until no other edit is in progress.
    pub(crate) fn lock_editor(&self) -> WorkspaceEditor<'_> {
        WorkspaceEditor { root: self, _guard: self.edit_lock.lock() }
    }
}

pub(crate) fn read_file_bounded(file: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let build_size_error = || io::Error::other(format!("this file is over {} MiB", MAX_FILE_BYTES >> 20));
    let mut bytes =
        Vec::with_capacity(if size <= MAX_FILE_BYTES { size as usize } else { return Err(build_size_error()) });
    // The file may be growing.
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES { Err(build_size_error()) } else { Ok(bytes) }
}

/// Exclusive write access to the workspace.
pub(crate) struct WorkspaceEditor<'a> {
    root: &'a WorkspaceRoot,
    _guard: MutexGuard<'a, ()>,
}

/// A file's content, with the mode and owner that an edit keeps.
#[derive(Clone)]
pub(crate) struct FileContent {
    pub(crate) bytes: Vec<u8>,
    pub(crate) metadata: Option<Metadata>,
}

impl WorkspaceEditor<'_> {
    /// Returns the path that a write to `path` modifies. Symlinks are resolved, so that an edit changes their target.
    pub(crate) fn resolve_write_path(&self, path: &str) -> Result<PathBuf, WorkspaceFileError> {
        let path = self.root.to_relative_path(path)?;
        let mut resolved_path = Err(ErrorKind::NotFound.into());
        for ancestor in path.ancestors() {
            match self.root.dir.canonicalize(Path::new(".").join(ancestor)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => {
                    resolved_path =
                        result.map(|canonical_path| canonical_path.join(path.strip_prefix(ancestor).unwrap_or(path)));
                    break;
                }
            }
        }
        let resolved_path: PathBuf = resolved_path
            .map_err(|error| WorkspaceFileError::new(path, error))?
            .components()
            .filter(|component| *component != Component::CurDir)
            .collect();
        if resolved_path.components().any(|component| component == Component::ParentDir) {
            return Err(WorkspaceFileError::OutsideWorkspace(path.into()));
        }
        // The next git command outside the sandbox would execute its hooks and configuration.
        if resolved_path.iter().any(|name| name.eq_ignore_ascii_case(".git")) {
            return Err(WorkspaceFileError::InGitDirectory(path.into()));
        }
        Ok(resolved_path)
    }

    pub(crate) fn is_symlink(&self, path: &str) -> bool {
        self.root
            .to_relative_path(path)
            .is_ok_and(|path| self.root.dir.symlink_metadata(path).is_ok_and(|metadata| metadata.is_symlink()))
    }

    /// Returns `None` if `path` does not exist.
    pub(crate) fn read_file(&self, path: &Path) -> Result<Option<FileContent>, WorkspaceFileError> {
        let read_result = self.root.open_file(&Path::new(".").join(path)).and_then(|(file, metadata)| {
            Ok(FileContent { bytes: read_file_bounded(file, metadata.len())?, metadata: Some(metadata) })
        });
        match read_result {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read_result => read_result.map(Some).map_err(|error| WorkspaceFileError::new(path, error)),
        }
    }

    /// Replaces the file atomically, so that a full disk or a crash cannot leave a partial file.
    pub(crate) fn write_file(&self, path: &Path, content: &FileContent) -> Result<(), WorkspaceFileError> {
        self.replace_atomically(path, content).map_err(|error| WorkspaceFileError::new(path, error))
    }

    fn replace_atomically(&self, path: &Path, content: &FileContent) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidFilename)?;
        self.root.dir.create_dir_all(parent)?;
        let directory = self.root.dir.open_dir(Path::new(".").join(parent))?;
        let temporary_name = format!(".turnbridge-{}", uuid::Uuid::new_v4().simple());
        let mut file =
            directory.open_with(&temporary_name, OpenOptions::new().write(true).create_new(true))?.into_std();
        let mut write_and_rename = || {
            if let Some(metadata) = &content.metadata {
                // Only root may change the owner, and only root needs to.
                let _ = fchown(&file, Some(metadata.uid()), Some(metadata.gid()));
                file.set_permissions(metadata.permissions())?;
            }
            file.write_all(&content.bytes)?;
            directory.rename(&temporary_name, &directory, name)
        };
        write_and_rename().inspect_err(|_| drop(directory.remove_file(&temporary_name)))
    }

    pub(crate) fn remove_file(&self, path: &Path) -> Result<(), WorkspaceFileError> {
        self.root.dir.remove_file(path).map_err(|error| WorkspaceFileError::new(path, error))
    }
}
