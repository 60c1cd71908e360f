"""Fails if the modules of a Rust crate import each other in a cycle.

At each level of the module tree, the nodes are the parent's own file and each child with all its descendants. A path
counts as an import of the module that defines the item, whichever re-exports it passes. Test modules are ignored.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

ModulePath = tuple[str, ...]

COMMENT_OR_LITERAL_PATTERN = re.compile(
    r"""//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
TEST_MODULE_PATTERN = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.DOTALL | re.MULTILINE)
MODULE_DECLARATION_PATTERN = re.compile(r"^(?:pub\S* )?mod (\w+);", re.MULTILINE)
USE_DECLARATION_PATTERN = re.compile(r"\b(pub(?:\([^)]*\))? )?use ([^;]+);")
PATH_EXPRESSION_PATTERN = re.compile(r"(?<![\w.])(?<!::)[A-Za-z_]\w*(?:::\w+)*")


@dataclass
class Module:
    file: Path
    # The path behind each name that a `use` declaration binds.
    bindings: dict[str, ModulePath] = field(default_factory=dict)
    # The paths that the module imports privately or mentions in its code.
    references: set[ModulePath] = field(default_factory=set)


def expand_use_tree(tree: str) -> Iterator[tuple[str, ModulePath]]:
    """Yields each name that a `use` tree binds, with its path."""
    prefixes: list[ModulePath] = [()]
    for leaf, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = leaf.strip().partition(" as ")
        path = prefixes[-1] + tuple(filter(None, path_text.split("::")))
        if delimiter == "{":
            prefixes.append(path)
        elif path_text:
            path = path[:-1] if path[-1] == "self" else path
            yield alias or path[-1], path
        if delimiter == "}":
            prefixes.pop()


def load_modules(file: Path, path: ModulePath = ()) -> dict[ModulePath, Module]:
    """Parses `file`, which holds the module `path`, and the files of its descendants."""
    code = TEST_MODULE_PATTERN.sub("", COMMENT_OR_LITERAL_PATTERN.sub('""', file.read_text()))
    modules = {path: (module := Module(file))}
    for visibility, tree in USE_DECLARATION_PATTERN.findall(code):
        for name, target in expand_use_tree(tree):
            module.bindings[name] = target
            if not visibility:
                module.references.add(target)
    for expression in PATH_EXPRESSION_PATTERN.findall(USE_DECLARATION_PATTERN.sub("", code)):
        if "::" in expression or expression in module.bindings:
            module.references.add(tuple(expression.split("::")))
    directory = file.parent if not path or file.name == "mod.rs" else file.with_suffix("")
    for name in MODULE_DECLARATION_PATTERN.findall(code):
        child = directory / f"{name}.rs"
        modules |= load_modules(child if child.exists() else directory / name / "mod.rs", (*path, name))
    return modules


def resolve_path(modules: dict[ModulePath, Module], scope: ModulePath, path: ModulePath) -> ModulePath | None:
    """Returns the module that defines `path` as written in the module `scope`, or None for another crate's item."""
    for index, segment in enumerate(path):
        binding = modules[scope].bindings.get(segment)
        if segment in ("crate", "super", "self"):
            scope = {"crate": (), "super": scope[:-1], "self": scope}[segment]
        elif (*scope, segment) in modules:
            scope = (*scope, segment)
        elif binding and binding[0] != segment:
            return resolve_path(modules, scope, binding + path[index + 1 :])
        else:
            return scope if index > 0 else None
    return scope


def find_cycles(root: Path) -> Iterator[list[str]]:
    """Yields, for each import cycle in the crate at `root`, the imports that form it."""
    modules = load_modules(root)
    graph: dict[ModulePath, dict[ModulePath, str]] = defaultdict(dict)
    for source, module in modules.items():
        for reference in sorted(module.references):
            target = resolve_path(modules, source, reference)
            if target is not None and target != source:
                depth = next(length for length in range(1, 99) if source[:length] != target[:length])
                graph[source[:depth]].setdefault(target[:depth], f"{module.file} imports {'::'.join(reference)}")
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            nodes = error.args[1][::-1]
            yield [graph[source].pop(target) for source, target in pairwise(nodes)]


def main() -> int:
    roots = [Path(argument) for argument in sys.argv[1:]]
    cycles = [cycle for root in roots for cycle in find_cycles(root)]
    for cycle in cycles:
        print("import cycle:", *cycle, sep="\n  ")
    return bool(cycles)


if __name__ == "__main__":
    sys.exit(main())
