"""Reads and writes the records of one case."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from harness import tensors
from harness.errors import DamagedError
from harness.files import locked, write_atomically
from harness.records import digest
from harness.store.ledger import Entry, Proof, format_evidence, format_ledger, parse_evidence, parse_ledger

if TYPE_CHECKING:
    from harness.declare.cell import Cell

INPUTS, TESTS = "_inputs", "_tests"
LEDGER, EVIDENCE, TENSORS = ".ledger", ".evidence", ".safetensors"
NO_INPUTS = tensors.content_digest({})


@dataclass(frozen=True)
class Golden:
    """`proof` is None where the evidence file is missing, or speaks of other lines."""

    target: str
    entry: Entry
    proof: Proof | None


@dataclass(frozen=True)
class Shelf:
    """The folder `snapshots/<file>/<case>`. Targets are given as text, since a test's may be just `any`."""

    root: Path
    folder: Path

    @classmethod
    def of(cls, root: Path, cell: "Cell") -> "Shelf":
        return _shelf(root, cell.file.name, cell.case.name)

    def ledger_path(self, target: str) -> Path:
        return _ledger_path(self.folder, target)

    def output_path(self, point: str, bits: str) -> Path:
        return self.folder / f"{point}.{bits}{TENSORS}"

    def inputs_path(self, name: str) -> Path:
        return self.root / INPUTS / (name + TENSORS)

    def targets(self) -> list[str]:
        # Not a glob, which takes ten times as long over a case's many files.
        names = os.listdir(self.folder) if self.folder.is_dir() else ()  # noqa: PTH208
        return sorted(target_of(Path(name)) for name in names if name.endswith(LEDGER))

    def entries(self, target: str) -> dict[str, Entry]:
        return _parsed(self.ledger_path(target), parse_ledger)

    def proofs(self, target: str) -> dict[str, Proof]:
        return _parsed(self.ledger_path(target).with_suffix(EVIDENCE), parse_evidence)

    def golden(self, target: str, point: str) -> Golden | None:
        entry = self.entries(target).get(point)
        if entry is None:
            return None
        proof = self.proofs(target).get(point)
        return Golden(target, entry, proof if proof and proof.entry == digest(entry.lines) else None)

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

    def record(
        self, target: str, point: str, entry: Entry, proof: Proof | None, load: Callable[[str], tensors.Tensors]
    ) -> None:
        """The files first, then the ledger that names them. A prune waits for the shared lock."""
        with locked(self.root, shared=True), locked(self.folder):
            for path, name in self._files(point, entry):
                if _damage(path, name):
                    write_atomically(path, tensors.encode(load(name)))
            _at_rest.clear()  # What is written back rests on no clock.
            entries, proofs = self.entries(target), self.proofs(target)
            if entries.get(point) != entry:
                _replace(self.ledger_path(target), entries | {point: entry}, format_ledger)
            if proof is not None and proofs.get(point) != proof:
                _replace(self.ledger_path(target).with_suffix(EVIDENCE), proofs | {point: proof}, format_evidence)

    def forget(self, target: str, points: Iterable[str]) -> None:
        ledger, gone = self.ledger_path(target), set(points)
        files: list[Any] = [
            (ledger, self.entries(target), format_ledger),
            (ledger.with_suffix(EVIDENCE), self.proofs(target), format_evidence),
        ]
        for path, records, formatter in files:
            if kept := {point: record for point, record in records.items() if point not in gone}:
                _replace(path, kept, formatter)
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
def _shelf(root: Path, file: str, case: str) -> Shelf:
    return Shelf(root, root / file / case)


@lru_cache(256)
def _ledger_path(folder: Path, target: str) -> Path:
    """Kept, since making and hashing a path costs more than looking up an entry."""
    return folder / (target.replace(":", ".") + LEDGER)


_T = TypeVar("_T")
_known: dict[Path, tuple[bytes, dict[str, Any]]] = {}
# The inode and change time of files that had long been still when they were read.
_at_rest: dict[Path, tuple[int, int]] = {}
# Longer than the coarsest clock of a file system.
_RESTING_NS = 3_000_000_000


def _parsed(path: Path, parse: Callable[[bytes, Path], dict[str, _T]]) -> dict[str, _T]:
    """The file is parsed only if its bytes are new, and read only if it may have been written since the last look."""
    try:
        with path.open("rb") as file:
            now, status = time.time_ns(), os.fstat(file.fileno())
            if _at_rest.get(path) == (stamp := (status.st_ino, status.st_ctime_ns)):
                return _known[path][1]
            _at_rest.pop(path, None)
            data = file.read()
    except FileNotFoundError:
        return {}
    if path not in _known or _known[path][0] != data:
        _known[path] = data, parse(data, path)
    if now - status.st_ctime_ns > _RESTING_NS:
        _at_rest[path] = stamp
    return _known[path][1]


def _replace(path: Path, records: Any, formatter: Callable[[Any], bytes]) -> None:
    data = formatter(records)
    write_atomically(path, data)
    _at_rest.pop(path, None)
    _known[path] = data, records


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
