"""The snapshot folder, and the records of each case in it."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from harness.core import Blobs, Cell, Entry, Golden, Provenance, digest, tensors
from harness.core.abridged import ALWAYS_WHOLE, Abridged
from harness.core.cache import cache_folder, trim_after
from harness.core.errors import AbridgedError, DamagedError
from harness.core.files import locked, write_atomically, write_together
from harness.store.ledger import format_evidence, format_ledger, parse_evidence, parse_ledger
from harness.store.parse_cache import ParsedFiles

INPUTS, TESTS = "_inputs", "_tests"
LEDGER, EVIDENCE, TENSORS = ".ledger", ".evidence", ".safetensors"
NO_INPUTS = tensors.content_digest({})


@dataclass(frozen=True)
class Limits:
    """The bytes of a file beyond which it is abridged, unless its tensors have no more than `always_whole`."""

    outputs: int
    inputs: int
    always_whole: int = ALWAYS_WHOLE


class Store:
    def __init__(self, root: Path) -> None:
        self.root, self._parsed = root, ParsedFiles()
        self._cases: dict[str, CaseStore] = {}

    def case(self, folder: str) -> "CaseStore":
        """`folder` is `<file>/<case>`."""
        if folder not in self._cases:
            self._cases[folder] = CaseStore(self.root, self.root / folder, self._parsed)
        return self._cases[folder]

    def case_of(self, ledger: Path) -> "CaseStore":
        return self.case(ledger.parent.relative_to(self.root).as_posix())

    def golden(self, cell: Cell) -> Golden | None:
        return self.case(cell.folder).golden(str(cell.target), cell.point.name)

    def case_ledgers(self) -> list[Path]:
        """Without those of ordinary tests."""
        folders = (each for top in self.root.glob("[!_]*/") for each in os.walk(top))
        return sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(LEDGER))

    def test_ledgers(self) -> list[Path]:
        return sorted((self.root / TESTS).rglob(f"*{LEDGER}"))

    def recorded_versions(self) -> dict[str, set[str]]:
        """The versions of each package that made some record, found without parsing the evidence."""
        found = defaultdict(set)
        for ledger in self.case_ledgers():
            with contextlib.suppress(FileNotFoundError):
                text = ledger.with_suffix(EVIDENCE).read_text(errors="replace")
                for toolchain in set(re.findall(r'"([^"=]+=[^"]+)"', text)):
                    for package, _, version in (pair.partition("=") for pair in toolchain.split()):
                        found[package].add(version)
        return found


store_at = cache(Store)


class CaseStore:
    """The records of one case. Targets are given as text, as ledgers are named."""

    def __init__(self, root: Path, folder: Path, parsed: ParsedFiles) -> None:
        self.root, self.folder, self._parsed = root, folder, parsed
        # Making and hashing a path costs more than looking up an entry.
        self._paths = cache(lambda target, suffix: folder / (target.replace(":", ".") + suffix))

    def ledger_path(self, target: str) -> Path:
        return self._paths(target, LEDGER)  # type: ignore[no-any-return]

    def output_path(self, point: str, bits: str) -> Path:
        return self.folder / f"{point}.{bits}{TENSORS}"

    def inputs_path(self, name: str) -> Path:
        return self.root / INPUTS / (name + TENSORS)

    @cached_property
    def targets(self) -> list[str]:
        """As of the first look and this process's own writes: a case's folder may hold thousands of files."""
        return sorted(map(target_of, self.folder.glob(f"*{LEDGER}")))

    def entries(self, target: str) -> dict[str, Entry]:
        return self._parsed.get(self.ledger_path(target), parse_ledger)

    def provenances(self, target: str) -> dict[str, Provenance]:
        return self._parsed.get(self._paths(target, EVIDENCE), parse_evidence)

    def golden(self, target: str, point: str) -> Golden | None:
        entry = self.entries(target).get(point)
        if entry is None:
            return None
        provenance = self.provenances(target).get(point)
        return Golden(target, entry, provenance if provenance and provenance.entry == digest(entry.lines) else None)

    def goldens(self, point: str, prefix: str = "") -> list[Golden]:
        return [each for name in self.targets if name.startswith(prefix) and (each := self.golden(name, point))]

    def outputs(self, point: str, bits: str) -> tensors.Tensors:
        """Raises AbridgedError if the golden is abridged, and the cache does not have it whole."""
        try:
            return tensors.read(self.output_path(point, bits), bits)
        except AbridgedError:
            with contextlib.suppress(DamagedError, OSError):
                os.utime(path := _whole_path(bits))
                return tensors.read(path, bits)
            raise

    def cache_whole(self, point: str, bits: str, load: Callable[[str], tensors.Tensors]) -> None:
        """If this golden is abridged, so that a later change can be told in full."""
        if isinstance(_flaw(self.output_path(point, bits), bits), AbridgedError) and not _whole_path(bits).exists():
            _cache_whole(bits, tensors.encode(load(bits)))

    def load(self, point: str, entry: Entry, name: str) -> tensors.Tensors:
        """The inputs of the entry, or one of its outputs."""
        if name != entry.inputs:
            return self.outputs(point, name)
        return {} if name == NO_INPUTS else tensors.read(self.inputs_path(name), name)

    def _files(self, point: str, entry: Entry) -> Iterator[tuple[Path, str]]:
        yield from ((self.output_path(point, bits), bits) for bits in sorted(entry.files))
        if entry.inputs != NO_INPUTS:
            yield self.inputs_path(entry.inputs), entry.inputs

    def damage(self, point: str, entry: Entry) -> str | None:
        """What is wrong with the files that an entry names."""
        flaws = (_flaw(*file) for file in self._files(point, entry))
        return next((str(each) for each in flaws if isinstance(each, DamagedError)), None)

    def keep_files(
        self,
        point: str,
        entry: Entry,
        load: Callable[[str], tensors.Tensors],
        limits: Limits,
        made: Blobs | None = None,
    ) -> None:
        """Hold a shared lock on the root until a ledger names them, or a prune may take them for strays.

        `made` has those that this run has encoded already.
        """
        for path, name in self._files(point, entry):
            if isinstance(_flaw(path, name), DamagedError):
                if made and made.path(name).exists():
                    # Reading the tensors checks the file against its digest.
                    arrays, data = made.get_tensors(name), made.path(name).read_bytes()
                else:
                    data = tensors.encode(arrays := load(name))
                write_atomically(path, _within_limits(arrays, data, name, limits, is_output=name in entry.files))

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
                self._parsed.put(path, records)
        if is_first:
            vars(self).pop("targets", None)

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


def _within_limits(arrays: tensors.Tensors, data: bytes, name: str, limits: Limits, *, is_output: bool) -> bytes:
    """`data` is their whole file."""
    most = limits.outputs if is_output else limits.inputs
    if len(data) <= most or sum(each.nbytes for each in arrays.values()) <= limits.always_whole:
        return data
    if is_output:
        _cache_whole(name, data)
    return min(data, tensors.encode_abridged(Abridged.of(arrays, with_values=is_output), name), key=len)


def target_of(ledger: Path) -> str:
    return ":".join(ledger.stem.rsplit(".", 1))


def _whole_path(bits: str) -> Path:
    return cache_folder() / "whole" / bits


def _cache_whole(bits: str, data: bytes) -> None:
    with contextlib.suppress(OSError):  # Only a diagnosis rests on it.
        write_atomically(_whole_path(bits), data)
        trim_after(len(data))


def _flaw(path: Path, name: str) -> DamagedError | AbridgedError | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return DamagedError(f"{path} is missing")
    return _flaw_at(path, name, status.st_ino, status.st_ctime_ns)


@lru_cache(256)
def _flaw_at(path: Path, name: str, *_stamp: int) -> DamagedError | AbridgedError | None:
    try:
        tensors.read(path, name)
    except DamagedError as error:
        return DamagedError(str(error))  # Without the frames, which hold the tensors.
    except AbridgedError:
        return AbridgedError(None)
    return None
