//! A backup of the files that a patch changes. `git apply` deletes them all before it writes any, stops at its first
//! error, and keeps only the executable bit of a mode.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

pub struct FileBackup {
    root: PathBuf,
    entries: Vec<BackupEntry>,
}

struct BackupEntry {
    path: PathBuf,
    backup_path: PathBuf,
    /// The metadata before the patch. `None` for a path that the patch adds.
    original_metadata: Option<Metadata>,
}

/// The metadata of the file or link at `path`. `None` if an ancestor is a link, which could lead out of the root.
fn read_metadata(path: &Path) -> Option<Metadata> {
    let is_canonical = path.parent()?.canonicalize().ok().as_deref() == path.parent();
    path.symlink_metadata().ok().filter(|metadata| is_canonical && (metadata.is_file() || metadata.is_symlink()))
}

fn copy_entry(source: &Path, destination: &Path) -> io::Result<()> {
    destination.parent().map(fs::create_dir_all).transpose()?;
    if source.is_symlink() {
        symlink(source.read_link()?, destination)
    } else {
        fs::copy(source, destination).map(drop)
    }
}

impl FileBackup {
    /// Copies `paths`, which are relative to the canonical path `root`, into `backup_directory`.
    pub fn create(root: &Path, paths: &[&Path], backup_directory: &Path) -> io::Result<Self> {
        let entries = paths.iter().map(|path| {
            let (path, backup_path) = (root.join(path), backup_directory.join(path));
            let original_metadata = read_metadata(&path);
            original_metadata.as_ref().map(|_| copy_entry(&path, &backup_path)).transpose()?;
            Ok(BackupEntry { path, backup_path, original_metadata })
        });
        Ok(Self { root: root.to_owned(), entries: entries.collect::<io::Result<_>>()? })
    }

    /// Reverts a partly applied patch.
    pub fn restore_files(&self) -> io::Result<()> {
        let get_file_version = |metadata: &Metadata| (metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
        for BackupEntry { path, original_metadata, .. } in &self.entries {
            if read_metadata(path).is_some_and(|current| {
                original_metadata.as_ref().map(get_file_version) != Some(get_file_version(&current))
            }) {
                fs::remove_file(path)?;
                let _ = path.ancestors().skip(1).take_while(|parent| *parent != self.root).try_for_each(fs::remove_dir);
            }
        }
        let is_missing =
            |entry: &&BackupEntry| entry.original_metadata.is_some() && read_metadata(&entry.path).is_none();
        self.entries.iter().filter(is_missing).try_for_each(|entry| copy_entry(&entry.backup_path, &entry.path))
    }

    /// Restores the read and write permissions of the patched files. An added file may be a renamed one, so it gets no
    /// permission that any deleted file lacked.
    pub fn restore_modes(&self) -> io::Result<()> {
        let get_mode = |metadata: Option<&Metadata>| metadata.filter(|entry| entry.is_file()).map(Metadata::mode);
        let modes = self.entries.iter().map(|BackupEntry { path, original_metadata, .. }| {
            (path, get_mode(original_metadata.as_ref()), get_mode(read_metadata(path).as_ref()))
        });
        let deleted_modes = modes.clone().filter_map(|(_, original, current)| original.filter(|_| current.is_none()));
        let added_file_mask = deleted_modes.fold(0o666, |mask, mode| mask & (mode | 0o600));
        for (path, original, current) in modes {
            let Some(current) = current else { continue };
            let access_mode = original.unwrap_or(current & added_file_mask);
            fs::set_permissions(
                path,
                Permissions::from_mode((access_mode & 0o666) | (current & 0o111 & (access_mode >> 2))),
            )?;
        }
        Ok(())
    }
}
