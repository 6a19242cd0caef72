"""The ids of the records of ordinary tests, and the paths by which a command chooses among them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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
    """Folders, files, and ids of tests or cells, from the project's `root` as in a cell's id. None means all."""

    root: Path
    given: tuple[str, ...] = ()

    @classmethod
    def parse(cls, root: Path, arguments: Sequence[str]) -> "Paths":
        """From the working folder, as pytest takes them, or else from the root, as ids are printed."""
        given = []
        for file, colons, rest in (each.partition("::") for each in arguments):
            is_from_root = not Path(file).exists() and ((root / file).exists() or not Path.cwd().is_relative_to(root))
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
