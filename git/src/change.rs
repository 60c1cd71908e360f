//! Parses git's raw diff output.

/// One path that differs, as `git diff-tree` and `git diff-files` print it with `--raw -z --no-renames`.
#[derive(Debug, PartialEq, Eq)]
pub struct Change<'a> {
    /// The path, relative to the root of the tree.
    pub path: &'a [u8],
    /// The entry's kind before the change.
    pub kind_before: TreeEntryKind,
    /// The entry's kind after the change.
    pub kind_after: TreeEntryKind,
}

/// The kind of a tree entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TreeEntryKind {
    /// The path does not exist.
    Absent,
    /// A pointer to a commit of another repository.
    Submodule,
    /// A file or a symbolic link.
    File,
}

impl<'a> Change<'a> {
    /// The options that make git print what [`Change::parse`] reads. They also keep it from running in submodules.
    pub const DIFF_OPTIONS: [&'static str; 4] = ["--raw", "-z", "--no-renames", "--ignore-submodules=dirty"];

    /// Reads git's output.
    pub fn parse(output: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut fields = output.split(|byte| *byte == 0);
        std::iter::from_fn(move || {
            let mut entries = fields.next()?.get(1..)?.split(|byte| *byte == b' ').map(|mode| match mode {
                b"000000" => TreeEntryKind::Absent,
                b"160000" => TreeEntryKind::Submodule,
                _ => TreeEntryKind::File,
            });
            Some(Self { kind_before: entries.next()?, kind_after: entries.next()?, path: fields.next()? })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_with_special_bytes_are_parsed_intact() {
        let output = b":100644 000000 a 0 D\0a b\0:000000 160000 0 b A\0:x\n\xff\0:100644 120000 a b T\0link\0";
        let changes: Vec<_> = Change::parse(output).map(|change| (change.path, change.kind_after)).collect();
        assert_eq!(
            changes,
            [
                (&b"a b"[..], TreeEntryKind::Absent),
                (b":x\n\xff", TreeEntryKind::Submodule),
                (b"link", TreeEntryKind::File)
            ]
        );
    }
}
