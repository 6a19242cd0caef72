"""Tells the records of tests that are gone from those of tests that only this machine does not collect."""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.session.pytest_runs import SETS_PARAMS, CollectedFile
from harness.session.recorded_tests import Names, TestRecord
from harness.store.places import safe

# With these, a file may define a test that its text does not name.
_MAKES_NAMES = re.compile(r"(?<![\w.])(globals|locals|vars|setattr|exec)\(|import\s+\*")


def sort_out(
    root: Path, records: Collection[TestRecord], names: Names
) -> tuple[dict[TestRecord, str], dict[TestRecord, str]]:
    """With the reasons: the records that are gone for sure, and those that have no test here but may elsewhere."""
    gone, doubtful = {}, {}
    collected = names.collected({each.file for each in records})
    sources = {file: _Source(root / file, found) for file, found in collected.items()}
    for record in records:
        if source := sources.get(record.file):
            is_gone, reason = source.fate(record)
        elif _may_exist(root, record.file):
            is_gone, reason = False, f"pytest does not collect all of {record.file} here"
        else:
            is_gone, reason = True, "the test is gone"
        if is_gone:
            gone[record] = reason
        elif reason:
            doubtful[record] = reason
    return gone, doubtful


def _may_exist(root: Path, file: str) -> bool:
    """The store drops a file's suffix, and writes `..` as `__`. A link may lead to a disk that is not mounted."""
    path = root / file
    if "__" in file or any(each.is_symlink() and not each.exists() for each in path.parents):
        return True
    return path.parent.is_dir() and any(each.stem == path.stem and not each.is_dir() for each in path.parent.iterdir())


class _Source:
    def __init__(self, path: Path, collected: CollectedFile) -> None:
        tree = ast.parse(path.read_bytes())
        text = _with_neighbours(ast.unparse(tree), path.parent)
        self._places = {(each.folder, each.point) for each in collected.tests}
        self._params = {each.folder: set(each.params) for each in collected.tests}
        self._makes_names = bool(_MAKES_NAMES.search(text))
        self._sets_params = collected.is_generated or bool(SETS_PARAMS.search(text))
        self._words = re.findall(r"\w+", text)
        classes = {tuple(each.id.partition("[")[0].split("::")[1:-1]) for each in collected.tests} | {()}
        self._named = {safe(".".join([*chain, word])) for chain in classes for word in set(self._words)}
        # A class that is not collected here, or that has a base, may have any test elsewhere.
        defined = [each for each in ast.walk(tree) if isinstance(each, ast.ClassDef)]
        known = {each.name for each in defined if _is_plain(each)} - {
            each.name for each in defined if not _is_plain(each)
        }
        known &= {name for chain in classes for name in chain}
        possible = {each for each in self._words if each[0].isupper()} | {each.name for each in defined}
        self._open = tuple(f"{each}_"[:60] for each in possible - known)
        self._inner = tuple("_".join([*chain, ""]) for chain in classes if chain)
        self._literal = dict(self._with_literal_params(tree.body, ()))

    def fate(self, record: TestRecord) -> tuple[bool, str]:
        """Whether it is gone, and why it is or may be. A test that is collected needs no words."""
        name = record.folder.rpartition("/")[2]
        if (record.folder, record.place.point) in self._places:
            return False, ""
        if record.folder in self._params:
            if not self._sets_params and self._literal.get(name) == self._params[record.folder]:
                return True, "the params are gone"
            return False, "its params may depend on the machine"
        is_open = any(name.removeprefix(outer).startswith(self._open) for outer in ("", *self._inner))
        if self._makes_names or name in self._named or is_open:
            return False, "its file may define it on another machine"
        return True, "the test is gone"

    def _with_literal_params(self, body: list[ast.stmt], chain: tuple[str, ...]) -> Iterator[tuple[str, set[str]]]:
        """The tests that are defined once and under no condition, with the names of their parameters."""
        for node in body:
            if isinstance(node, ast.ClassDef) and _is_plain(node) and self._words.count(node.name) == 1:
                yield from self._with_literal_params(node.body, (*chain, node.name))
            elif isinstance(node, ast.FunctionDef) and self._words.count(node.name) == 1:
                given = list(map(_literal_params, node.decorator_list))
                if None not in given:
                    yield safe(".".join([*chain, node.name])), {name for each in given for name in each or ()}


def _with_neighbours(text: str, folder: Path) -> str:
    """The text of a module in this folder takes the place of an `import *` from it."""

    def source(found: re.Match[str]) -> str:
        path = folder / f"{found[1]}.py"
        return path.read_text(errors="replace") if path.is_file() else found[0]

    return re.sub(r"from \.?(\w+) import \*", source, text)


def _is_plain(node: ast.ClassDef) -> bool:
    """Whether its body is all there is to it."""
    has_base = any(ast.unparse(each) not in ("object", "TestCase", "unittest.TestCase") for each in node.bases)
    return not (has_base or node.decorator_list or node.keywords)


def _literal_params(decorator: ast.expr) -> list[str] | None:
    """None unless it is a mark, and gives the same parameters on every machine."""
    mark = re.match(r"(?:pytest\.)?mark\.(\w+)", ast.unparse(decorator))
    if mark and mark[1] != "parametrize":
        return []
    if not (mark and isinstance(decorator, ast.Call) and decorator.args):
        return None
    try:
        names, *_ = map(ast.literal_eval, [*decorator.args, *(each.value for each in decorator.keywords)])
    except (ValueError, TypeError):
        return None
    return re.findall(r"\w+", names) if isinstance(names, str) else list(names)
