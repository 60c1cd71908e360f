//! Applies a patch atomically: it changes every file in the patch, or none.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use codec::Operation;
use schemars::JsonSchema;
use serde::Deserialize;

use super::hunks::compute_edits;
use super::parse::{FilePatch, parse_patch};
use crate::sandbox::{FileContent, WorkspaceEditor, WorkspaceFileError, WorkspaceRoot};
use crate::tools::builtin::BuiltinTool;
use crate::tools::files::edit::build_edit_error;
use crate::tools::files::text::TextFile;
use crate::tools::tool::{CallContext, ToolExecutionError};

pub(crate) struct ApplyPatchTool(pub(crate) Arc<WorkspaceRoot>);

#[derive(Deserialize, JsonSchema)]
pub(crate) struct PatchArguments {
    #[serde(alias = "input")]
    patch: String,
}

impl BuiltinTool for ApplyPatchTool {
    const NAME: &str = "apply_patch";
    const DESCRIPTION: &str = "Change several files at once with a unified diff or a *** Begin Patch block.";
    const OPERATION: Operation = Operation::WorkspaceWrite;
    type Arguments = PatchArguments;

    async fn call(
        &self,
        PatchArguments { patch }: PatchArguments,
        context: &CallContext,
    ) -> Result<String, ToolExecutionError> {
        let root = self.0.clone();
        context.run_blocking(move || apply_patch(&root, &patch)).await
    }
}

fn apply_patch(root: &WorkspaceRoot, patch: &str) -> Result<String, ToolExecutionError> {
    let mut transaction = PatchTransaction { editor: root.lock_editor(), changes: BTreeMap::new() };
    for file in parse_patch(patch)? {
        transaction.stage_file_patch(&file).map_err(|error| format!("Nothing of the patch was applied. {error}"))?;
    }
    transaction.commit()
}

/// A file before and after the patch. `None` means that it does not exist.
struct FileChange {
    old_content: Option<FileContent>,
    new_content: Option<FileContent>,
}

struct PatchTransaction<'a> {
    editor: WorkspaceEditor<'a>,
    changes: BTreeMap<PathBuf, FileChange>,
}

impl PatchTransaction<'_> {
    /// Returns the content of `path` with the changes staged so far.
    fn get_staged_content(&mut self, path: &Path) -> Result<&mut Option<FileContent>, ToolExecutionError> {
        Ok(match self.changes.entry(path.to_owned()) {
            Entry::Occupied(change) => &mut change.into_mut().new_content,
            Entry::Vacant(entry) => {
                let old_content = self.editor.read_file(path)?;
                &mut entry.insert(FileChange { new_content: old_content.clone(), old_content }).new_content
            }
        })
    }

    fn stage_file_patch(&mut self, file: &FilePatch<'_>) -> Result<(), ToolExecutionError> {
        let (old_path, new_path) = match (file.old_path, file.new_path) {
            (Some(old_path), Some(new_path)) if old_path != new_path && !file.is_move => {
                // Like `patch(1)`, prefer the shorter name if that file exists.
                let [shorter_path, longer_path] =
                    if old_path.len() <= new_path.len() { [old_path, new_path] } else { [new_path, old_path] };
                let exists = self.get_staged_content(&self.editor.resolve_write_path(shorter_path)?)?.is_some();
                (
                    Some(if exists { shorter_path } else { longer_path }),
                    Some(if exists { shorter_path } else { longer_path }),
                )
            }
            names => names,
        };
        let mut content = FileContent { bytes: Vec::new(), metadata: None };
        if let Some(name) = old_path {
            let path = self.editor.resolve_write_path(name)?;
            if new_path != old_path && self.editor.is_symlink(name) {
                return Err(build_edit_error(Path::new(name), "it is a link, which only a command can move or delete"));
            }
            content =
                self.get_staged_content(&path)?.take().ok_or_else(|| WorkspaceFileError::NotFound(path.clone()))?;
        }
        let path = self.editor.resolve_write_path(new_path.or(old_path).unwrap_or_default())?;
        if !file.hunks.is_empty() {
            let text = TextFile::decode(&content.bytes).map_err(|error| build_edit_error(&path, error))?;
            let edits = compute_edits(text.as_bytes(), &file.hunks).map_err(|error| build_edit_error(&path, error))?;
            if new_path.is_none() && edits.iter().map(|(range, _)| range.len()).sum::<usize>() < text.as_bytes().len() {
                return Err(build_edit_error(&path, "it has more lines than the patch deletes"));
            }
            content.bytes = text
                .apply_edits(edits.iter().map(|(range, replacement)| (range.clone(), replacement.as_str())))
                .map_err(|error| build_edit_error(&path, error))?;
        }
        if new_path.is_some() && self.get_staged_content(&path)?.replace(content).is_some() {
            return Err(build_edit_error(&path, "it exists already"));
        }
        Ok(())
    }

    fn commit(self) -> Result<String, ToolExecutionError> {
        let set_content = |path: &Path, content: &Option<FileContent>| match content {
            Some(content) => self.editor.write_file(path, content),
            None => self.editor.remove_file(path),
        };
        let mut changes: Vec<_> = self
            .changes
            .iter()
            .filter(|(_, change)| change.old_content.is_some() || change.new_content.is_some())
            .collect();
        // A moved file is written before its old name is removed.
        changes.sort_by_key(|(_, change)| change.new_content.is_none());
        for (applied_count, (path, change)) in changes.iter().enumerate() {
            if let Err(error) = set_content(path, &change.new_content) {
                let failure_count = changes[..applied_count]
                    .iter()
                    .filter(|(path, change)| set_content(path, &change.old_content).is_err())
                    .count();
                let state = if failure_count == 0 { "Nothing" } else { "Only a part" };
                return Err(format!("{error}. {state} of the patch was applied.").into());
            }
        }
        let report = changes.iter().map(|(path, change)| match (&change.old_content, &change.new_content) {
            (None, _) => format!("Added {}", path.display()),
            (_, None) => format!("Deleted {}", path.display()),
            _ => format!("Changed {}", path.display()),
        });
        Ok(report.collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn apply_to_text(old_content: &str, patch: &str) -> Result<String, String> {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("f");
        std::fs::write(&file, old_content).unwrap();
        let result = apply_patch(&WorkspaceRoot::open(directory.path()).unwrap(), patch);
        let new_content = std::fs::read_to_string(file).unwrap();
        assert!(result.is_ok() || new_content == old_content);
        result.map(|_| new_content).map_err(|error| error.0)
    }

    #[test]
    fn every_diff_that_git_writes_applies() {
        let mut random = fastrand::Rng::with_seed(7);
        let directory = tempfile::tempdir().unwrap();
        for round in 0..90 {
            let [old_content, new_content] = ["a", "b"].map(|side| {
                let lines = (0..random.usize(..14)).map(|_| ["x", "y", "", " x", "-- z", "@@ w"][random.usize(..6)]);
                let text = lines.collect::<Vec<_>>().join("\n") + ["\n", "\n", "", side][random.usize(..4)];
                std::fs::create_dir_all(directory.path().join(side)).unwrap();
                std::fs::write(directory.path().join(side).join("f"), &text).unwrap();
                text
            });
            let context = format!("-U{}", [0, 1, 3][round % 3]);
            let arguments = ["diff", "--no-index", "--no-prefix", &context, "a/f", "b/f"];
            let mut git = Command::new("git");
            git.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(&directory).args(arguments);
            let diff = String::from_utf8(git.output().unwrap().stdout).unwrap();
            if old_content != new_content {
                assert_eq!(apply_to_text(&old_content, &diff), Ok(new_content), "{diff}");
            }
        }
    }

    #[test]
    fn patches_apply_as_models_write_them() {
        let file = "fn a() {\r\n    one  \r\n\r\n    two\r\n}\r\nfn b() {\r\n    two\r\n}";
        let first_replaced = file.replacen("two", "2", 1);
        let second_replaced = file.replace("b() {\r\n    two", "b() {\r\n    2");
        let cases = [
            (
                "```diff\n--- a/f\n+++ b/f\n@@ -90,1 +90,7 @@\n     one\n\n-    two\n+    2\n\n```\nDone.",
                &first_replaced,
            ),
            ("--- f\t2026-01-01\r\n+++ f\r\n@@ ... @@\r\n     one\r\n \r\n-    two\r\n+    2\r\n", &first_replaced),
            ("--- f.orig\n+++ f\n@@ -4 +4 @@\n-    two\n+    2\n", &first_replaced),
            ("--- f\n+++ f.new\n@@ -4 +4 @@\n-    two\n+    2\n", &first_replaced),
            ("*** Begin Patch\n*** Update File: f\n@@ fn b() {\n-    two\n+    2\n*** End Patch", &second_replaced),
            ("*** Update File: f\n-    two\n+    2\n }\n*** End of File\n", &second_replaced),
        ];
        for (patch, expected) in cases {
            assert_eq!(apply_to_text(file, patch).as_ref(), Ok(expected), "{patch}");
        }
    }

    #[test]
    fn a_hunk_applies_at_the_position_in_its_header() {
        let classes = "class UserError:\n  def f\n    x\nclass User:\n  def f\n    x\n";
        let second_replaced = "class UserError:\n  def f\n    x\nclass User:\n  def f\n    y\n";
        for (file, header, expected) in [
            (classes, "@@ class User", second_replaced),
            (classes, "@@ class UserError\n@@ def f", &classes.replacen('x', "y", 1)),
            ("# see b\n    x\nb\n    x\n", "@@ b", "# see b\n    x\nb\n    y\n"),
            ("a\n    x \nb\n    x\n", "@@ a", "a\n    y\nb\n    x\n"),
            ("a\n    x \nb\n    x\n", "@@ -2 +2 @@", "a\n    y\nb\n    x\n"),
            ("a\n    x \nb\n    x\n", "@@ -3 +3 @@", "a\n    x \nb\n    y\n"),
        ] {
            let patch = format!("*** Update File: f\n{header}\n-    x\n+    y\n");
            assert_eq!(apply_to_text(file, &patch).as_deref(), Ok(expected), "{header}");
        }
        for (header, expected_error) in [("@@ def f", "more than one place"), ("@@ class Use", "is not there")] {
            let error = apply_to_text(classes, &format!("*** Update File: f\n{header}\n-    x\n+    y\n")).unwrap_err();
            assert!(error.contains(expected_error), "{error}");
        }
    }

    #[test]
    fn a_rejected_patch_changes_nothing_and_names_the_cause() {
        let valid_patch = "*** Update File: f\n-b\n+c\n";
        let cases = [
            ("*** Update File: f\n-a\n+c\n".to_owned(), "more than one place"),
            ("*** Update File: f\n-z\n+c\n".to_owned(), "hunk 1 does not match"),
            ("*** Update File: f\nb\n".to_owned(), "Line 2 of the patch must begin"),
            ("*** Update File: f\n-  b\n+  c\n".to_owned(), "hunk 1 does not match"),
            (format!("{valid_patch}@@\n-a\n+c\n"), "hunk 2 fits in more than one place"),
            ("--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-z\n".to_owned(), "does not match"),
            ("--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n".to_owned(), "more lines than the patch deletes"),
            (format!("{valid_patch}```\n@@\n a\n+c\n"), "Line 5 of the patch is a change outside"),
            (format!("{valid_patch}```\n-a\n"), "Line 5 of the patch is a change outside"),
            ("diff --git a/g b/g\nnew file mode 100644\n+x\n".to_owned(), "Line 3 of the patch is a change outside"),
            ("please fix it".to_owned(), "has no change"),
            (format!("{valid_patch}*** Add File: f\n+x\n"), "exists already"),
            (format!("{valid_patch}*** Delete File: g\n"), "g does not exist"),
            (format!("{valid_patch}*** Add File: ../g\n+x\n"), "outside the workspace"),
            (format!("{valid_patch}*** Add File: g\n+x\n*** Add File: g/h\n+x\n"), "Nothing of the patch"),
        ];
        for (patch, expected) in cases {
            let error = apply_to_text("a\nb\na\na\n", &patch).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
