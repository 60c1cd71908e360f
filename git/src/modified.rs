//! Finds index entries that differ from a commit only because git converted an unmodified file.
//!
//! Staging applies `text`, `eol`, `ident`, `working-tree-encoding` and clean filters. A blob that was committed under
//! other attributes then hashes differently, although the file's bytes are the same.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::command::{GitCommand, GitError};

/// The regular files whose blob in the index differs from their blob in a base commit.
pub struct ModifiedFiles(Vec<ModifiedFile>);

struct ModifiedFile {
    path: Vec<u8>,
    index_mode: String,
    base_blob_id: String,
}

impl ModifiedFile {
    /// Parses one record of `git diff-index --raw`. Returns `None` for a link, a submodule or a change of mode alone.
    fn parse(header: &[u8], path: &[u8]) -> Option<Self> {
        let fields: Vec<_> = str::from_utf8(header).ok()?.split(' ').collect();
        let [_, index_mode @ ("100644" | "100755"), base_blob_id, index_blob_id, "M"] = fields[..] else { return None };
        let file = Self { path: path.into(), index_mode: index_mode.into(), base_blob_id: base_blob_id.into() };
        (base_blob_id != index_blob_id).then_some(file)
    }
}

impl ModifiedFiles {
    /// Runs `diff_index` against `base_commit`, and keeps the paths that are regular files under `root`.
    pub async fn list(diff_index: GitCommand, base_commit: &str, root: &Path) -> Result<Self, GitError> {
        let output =
            diff_index.args(["--cached", "--raw", "-z", "--no-renames", base_commit, "--"]).read_bytes().await?;
        let fields: Vec<_> = output.split(|byte| *byte == 0).collect();
        let files = fields.chunks_exact(2).filter_map(|record| ModifiedFile::parse(record[0], record[1]));
        let is_regular_file = |file: &ModifiedFile| {
            root.join(OsStr::from_bytes(&file.path)).symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        };
        Ok(Self(files.filter(is_regular_file).collect()))
    }

    /// Whether there is no such file.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The paths, each terminated by NUL, as input for `-z --stdin`.
    pub fn format_paths(&self) -> Vec<u8> {
        self.0.iter().flat_map(|file| file.path.iter().copied().chain([0])).collect()
    }

    /// Each file's blob id in the base commit.
    pub fn list_base_blob_ids(&self) -> Vec<String> {
        self.0.iter().map(|file| file.base_blob_id.clone()).collect()
    }

    /// Runs `hash_object` on each file under the absolute path `directory`, without any conversion.
    pub async fn hash_files(&self, hash_object: GitCommand, directory: &Path) -> Result<Vec<String>, GitError> {
        let paths = self.0.iter().map(|file| quote_path(&directory.join(OsStr::from_bytes(&file.path))) + "\n");
        let hash_object = hash_object.args(["--no-filters", "--stdin-paths"]).with_input(paths.collect::<String>());
        Ok(hash_object.read_text().await?.lines().map(str::to_owned).collect())
    }

    /// Runs `update_index` to restore the base blob of each file whose entries in `original_hashes` and
    /// `current_hashes` are equal. A change of mode is kept.
    pub async fn restore_unmodified(
        &self,
        update_index: GitCommand,
        original_hashes: &[String],
        current_hashes: &[String],
    ) -> Result<(), GitError> {
        let mut entries = Vec::new();
        for (file, (original_hash, current_hash)) in self.0.iter().zip(original_hashes.iter().zip(current_hashes)) {
            if original_hash == current_hash {
                entries.extend(format!("{} {}\t", file.index_mode, file.base_blob_id).bytes());
                entries.extend(file.path.iter().chain(&[0]));
            }
        }
        if !entries.is_empty() {
            update_index.args(["-z", "--index-info"]).with_input(entries).read_bytes().await?;
        }
        Ok(())
    }
}

/// C-quotes `path` for `--stdin-paths`, which has no `-z` form.
fn quote_path(path: &Path) -> String {
    let escaped_path: String = path.as_os_str().as_bytes().iter().map(|byte| format!("\\{byte:03o}")).collect();
    format!("\"{escaped_path}\"")
}
