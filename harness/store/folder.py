"""Reads and writes the records of one case."""

import atexit
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from harness.core import tensors
from harness.core.errors import DamagedError
from harness.core.files import locked, write_atomically, write_together
from harness.core.golden import Entry, Golden, Provenance
from harness.core.records import digest
from harness.store.ledger import format_evidence, format_ledger, parse_evidence, parse_ledger

if TYPE_CHECKING:
    from harness.declare.cell import Cell

INPUTS, TESTS = "_inputs", "_tests"
LEDGER, EVIDENCE, TENSORS = ".ledger", ".evidence", ".safetensors"
NO_INPUTS = tensors.content_digest({})


@dataclass(frozen=True)
class CaseStore:
    """The folder `snapshots/<file>/<case>`. Targets are given as text, since a test's may be just `any`."""

    root: Path
    folder: Path

    @classmethod
    def of(cls, root: Path, cell: "Cell") -> "CaseStore":
        return _store(root, cell.file.name, cell.case.name)

    def ledger_path(self, target: str) -> Path:
        return _ledger_path(self.folder, target)

    def output_path(self, point: str, bits: str) -> Path:
        return self.folder / f"{point}.{bits}{TENSORS}"

    def inputs_path(self, name: str) -> Path:
        return self.root / INPUTS / (name + TENSORS)

    def targets(self) -> list[str]:
        """As of the first look and this process's own writes: a case's folder may hold thousands of files."""
        return _targets(self.folder)

    def entries(self, target: str) -> dict[str, Entry]:
        return _parsed(self.ledger_path(target), parse_ledger)

    def provenances(self, target: str) -> dict[str, Provenance]:
        return _parsed(self.ledger_path(target).with_suffix(EVIDENCE), parse_evidence)

    def golden(self, target: str, point: str) -> Golden | None:
        entry = self.entries(target).get(point)
        if entry is None:
            return None
        provenance = self.provenances(target).get(point)
        return Golden(target, entry, provenance if provenance and provenance.entry == digest(entry.lines) else None)

    def goldens(self, point: str) -> list[Golden]:
        return [golden for target in self.targets() if (golden := self.golden(target, point))]

    def outputs(self, point: str, bits: str) -> tensors.Tensors:
        return tensors.read(self.output_path(point, bits), bits)

    def inputs(self, name: str) -> tensors.Tensors:
        return {} if name == NO_INPUTS else tensors.read(self.inputs_path(name), name)

    def _files(self, point: str, entry: Entry) -> Iterator[tuple[Path, str]]:
        yield from ((self.output_path(point, bits), bits) for bits in sorted(entry.files))
        if entry.inputs != NO_INPUTS:
            yield self.inputs_path(entry.inputs), entry.inputs

    def damage(self, point: str, entry: Entry) -> str | None:
        """What is wrong with the files that an entry names."""
        return next(filter(None, (_damage(*file) for file in self._files(point, entry))), None)

    def keep_files(self, point: str, entry: Entry, load: Callable[[str], tensors.Tensors]) -> None:
        """Hold a shared lock on the root until a ledger names them, or a prune may take them for strays."""
        for path, name in self._files(point, entry):
            if _damage(path, name):
                write_atomically(path, tensors.encode(load(name)))

    def record(self, target: str, entries: Mapping[str, Entry], provenances: Mapping[str, Provenance]) -> None:
        """All or none. The ledger goes last, and a provenance counts only once the ledger has its lines."""
        ledger = self.ledger_path(target)
        with locked(self.folder):
            is_first = not ledger.exists()
            parts: list[Any] = [
                (ledger.with_suffix(EVIDENCE), self.provenances(target), provenances, format_evidence),
                (ledger, self.entries(target), entries, format_ledger),
            ]
            changed = [(path, old | new, form) for path, old, new, form in parts if not new.items() <= old.items()]
            write_together({path: formatter(records) for path, records, formatter in changed})
            for path, records, _ in changed:
                _remember(path, path.open("rb"), records)
        if is_first:
            _targets.cache_clear()

    def forget(self, target: str, points: Iterable[str]) -> None:
        ledger, gone = self.ledger_path(target), set(points)
        files: list[Any] = [
            (ledger, self.entries(target), format_ledger),
            (ledger.with_suffix(EVIDENCE), self.provenances(target), format_evidence),
        ]
        for path, records, formatter in files:
            if kept := {point: record for point, record in records.items() if point not in gone}:
                write_atomically(path, formatter(kept))
            else:
                path.unlink(missing_ok=True)


def target_of(ledger: Path) -> str:
    return ":".join(ledger.stem.rsplit(".", 1))


def case_ledgers(root: Path) -> list[Path]:
    """The ledgers of cases, without those of ordinary tests."""
    return sorted(
        Path(folder, name)
        for top in root.glob("[!_]*/")
        for folder, _, names in os.walk(top)
        for name in names
        if name.endswith(LEDGER)
    )


@lru_cache(64)
def _store(root: Path, file: str, case: str) -> CaseStore:
    return CaseStore(root, root / file / case)


@lru_cache(256)
def _ledger_path(folder: Path, target: str) -> Path:
    """Kept, since making and hashing a path costs more than looking up an entry."""
    return folder / (target.replace(":", ".") + LEDGER)


@lru_cache(64)
def _targets(folder: Path) -> list[str]:
    names = os.listdir(folder) if folder.is_dir() else ()  # noqa: PTH208
    return sorted(target_of(Path(name)) for name in names if name.endswith(LEDGER))


_T = TypeVar("_T")
_MOST_OPEN = 64
# A write makes a new file. While the old one is held open, the new one cannot get its inode, so no clock is needed.
_open: dict[Path, tuple[BinaryIO, tuple[int, ...], dict[str, Any]]] = {}


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parsed(path: Path, parse: Callable[[bytes, Path], dict[str, _T]]) -> dict[str, _T]:
    try:
        if path in _open and _open[path][1] == _identity(path.stat()):
            return _open[path][2]
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            records = parse(file.read(), path)
            stack.pop_all()
    except FileNotFoundError:
        return {}
    _remember(path, file, records)
    return records


def _remember(path: Path, file: BinaryIO, records: dict[str, Any]) -> None:
    if path in _open or len(_open) == _MOST_OPEN:
        _open.pop(path if path in _open else next(iter(_open)))[0].close()
    _open[path] = file, _identity(os.fstat(file.fileno())), records


@atexit.register
def _close_all() -> None:
    while _open:
        _open.popitem()[1][0].close()


def _damage(path: Path, name: str) -> str | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return f"{path} is missing"
    return _damage_at(path, name, status.st_ino, status.st_ctime_ns)


@lru_cache(256)
def _damage_at(path: Path, name: str, *_stamp: int) -> str | None:
    try:
        tensors.read(path, name)
    except DamagedError as error:
        return str(error)
    return None


def recorded_versions(root: Path) -> dict[str, set[str]]:
    """The versions of each package that made some record, found without parsing the evidence."""
    found = defaultdict(set)
    for ledger in case_ledgers(root):
        with contextlib.suppress(FileNotFoundError):
            for toolchain in set(
                re.findall(r'"([^"=]+=[^"]+)"', ledger.with_suffix(EVIDENCE).read_text(errors="replace"))
            ):
                for package, _, version in (pair.partition("=") for pair in toolchain.split()):
                    found[package].add(version)
    return found
