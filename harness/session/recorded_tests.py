"""The ids of the records of ordinary tests, and the paths by which a command chooses among them."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.points import UNNAMED
from harness.session.pytest_runs import CollectedFile, collect
from harness.store.folder import TESTS, Store, target_of
from harness.store.places import Place, safe

_RECORD = re.compile(r"(.+)::(launch\d+|snapshot(\+[\w.-]+)?)\[[\w.:-]+\]", re.S)


def record_id(nodeid: str, point: str, target: str) -> str:
    """A launch's is that of its cell. Only a launch has a backend in its target."""
    _, plus, name = point.partition("+")
    return f"{nodeid}::{name if ':' in target else f'snapshot{plus}{name}'}[{target}]"


def owner_of(name: str) -> str:
    """The test's id for that of one of its records, and anything else as it is."""
    found = _RECORD.fullmatch(name)
    return found[1] if found else name


@dataclass(frozen=True)
class Paths:
    """Folders, files, and ids of tests or cells, from the project's `root`. With none, all is chosen."""

    root: Path
    given: tuple[str, ...] = ()

    @classmethod
    def parse(cls, root: Path, arguments: Sequence[str]) -> "Paths":
        """From the working folder, as pytest takes them, or else from the root, as ids are printed."""
        given = []
        for file, colons, rest in (each.partition("::") for each in arguments):
            may_be_here = Path.cwd().is_relative_to(root) and Path(file).parent.is_dir()
            is_from_root = not Path(file).exists() and ((root / file).exists() or not may_be_here)
            path = Path(os.path.relpath(root / file if is_from_root else file, root))
            given.append(path.as_posix() + colons + rest)
        return cls(root, tuple(given))

    def holds(self, name: str) -> bool:
        return not self.given or any(_is_within(name, each) for each in self.given)

    def keeps(self, name: str) -> bool:
        """Of a test that pytest has chosen by these paths: all its cells, unless only some of them are named."""
        return self.holds(name) or not any(owner_of(each) == owner_of(name) for each in self.given)

    def reaches(self, file: str) -> bool:
        """Whether it may hold something in this file or folder."""
        files = [each.partition("::")[0] for each in self.given]
        return not files or any(_is_within(file, each) or _is_within(each, file) for each in files)

    @property
    def for_pytest(self) -> tuple[str, ...]:
        parts = (owner_of(each).partition("::") for each in self.given)
        return tuple(dict.fromkeys(os.path.normpath(self.root / file) + colons + rest for file, colons, rest in parts))


def _is_within(name: str, outer: str) -> bool:
    return outer in (".", name) or name.startswith((f"{outer}/", f"{outer}::", f"{outer}["))


@dataclass(frozen=True)
class TestRecord:
    """One point of the ledger for `target` in a test's `folder`."""

    folder: str
    target: str
    point: str

    @property
    def file(self) -> str:
        return self.folder.removeprefix(f"{TESTS}/").rpartition("/")[0] + ".py"

    @property
    def place(self) -> Place:
        return Place(self.folder, self.point.partition("+")[0])


class Names:
    """A name in the store may have lost characters. Then it takes pytest to tell the test, so that is asked once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[str, CollectedFile | None] = {}

    def collected(self, files: Collection[str]) -> dict[str, CollectedFile]:
        new = set(files) - self._files.keys()
        self._files |= dict.fromkeys(new) | collect(self._root, new)
        return {file: found for file in files if (found := self._files[file])}

    def ids(self, records: Collection[TestRecord]) -> dict[TestRecord, str]:
        """What cannot be told, as of a test that is gone, is written as the store has it."""
        files = self.collected({each.file for each in records if not _guess(each)[1]})
        known = {Place(each.folder, each.point): each.id for file in files.values() for each in file.tests}
        return {each: record_id(known.get(each.place) or _guess(each)[0], each.point, each.target) for each in records}


def records_in(store: Store, paths: Paths) -> list[TestRecord]:
    """Of the files that these paths reach."""
    found = []
    for ledger in store.test_ledgers():
        first = TestRecord(ledger.parent.relative_to(store.root).as_posix(), target_of(ledger), "")
        if paths.reaches(first.file):
            found += [replace(first, point=point) for point in store.case_of(ledger).entries(first.target)]
    return found


def _guess(record: TestRecord) -> tuple[str, bool]:
    """Its test's id, and whether that is sure."""
    name, point = record.folder.rpartition("/")[2], record.place.point
    stem, params = name.rpartition(".")[0], point.rpartition(".")[0]
    test = next((each for each in (name, stem, stem.replace("_test", ".test", 1)) if safe(each) == name), None)
    label = next((each for each in (point, params) if safe(each) == point), None)
    brackets = "" if point == UNNAMED else f"[{point if label is None else label}]"
    is_sure = test is not None and (point == UNNAMED or label is not None)
    return f"{record.file}::{test.replace('.', '::') if test else name}{brackets}", is_sure
