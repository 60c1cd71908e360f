"""Tests the import cycle check on small crates."""

import tempfile
import unittest
from pathlib import Path

from check_imports import find_cycles


def count_cycles(files: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory() as directory:
        for name, code in files.items():
            Path(directory, name).parent.mkdir(exist_ok=True)
            Path(directory, name).write_text(code)
        return len(list(find_cycles(Path(directory, "lib.rs"))))


class ImportCycleTests(unittest.TestCase):
    def test_only_a_reverse_import_in_code_is_a_cycle(self) -> None:
        crate = {"lib.rs": "mod a;\nmod b;\npub use a::A;", "a.rs": "use crate::{b::{self, B}};"}
        for code, expected in [
            ("use std::fmt;", 0),
            ('// crate::a::A\nconst TEXT: &str = "crate::a::A";', 0),
            ("#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}", 0),
            ("use super::a::A as Other;", 1),
            ("use crate::A;", 1),
            ("fn run() { crate::a::run() }", 1),
        ]:
            with self.subTest(code):
                self.assertEqual(count_cycles(crate | {"b.rs": code}), expected)

    def test_a_parent_may_reexport_but_not_use_a_child_that_imports_it(self) -> None:
        parent = "mod a;\npub use a::A;\nstruct Parent;"
        self.assertEqual(count_cycles({"lib.rs": parent, "a.rs": "use super::Parent;"}), 0)
        self.assertEqual(count_cycles({"lib.rs": parent + "\nfn run(_: A) {}", "a.rs": "use super::Parent;"}), 1)

    def test_directories_form_a_cycle_through_different_files(self) -> None:
        crate = {"lib.rs": "mod a;\nmod b;", "a/mod.rs": "mod x;\nmod y;", "b.rs": "use crate::a::y::Y;"}
        self.assertEqual(count_cycles(crate | {"a/x.rs": "use crate::b::B;", "a/y.rs": ""}), 1)


if __name__ == "__main__":
    unittest.main()
