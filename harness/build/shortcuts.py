"""Finds a variant's program with no compiler and no trace, for as long as all that its last trace read stands."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

from harness import backends
from harness.backends.base import Toolchain
from harness.build import cache as build_cache
from harness.build import lowering
from harness.build.fingerprint import fingerprint, stamp, steady_environment
from harness.build.reads import Reads, UnsteadyError, reader
from harness.core import Blobs, Cell, Native, Outcome, Program, Record, digest
from harness.core.cache import cache_limit, trim_after
from harness.core.files import write_atomically
from harness.core.targets import hardware

# Inputs are kept too, unless they would take more than this share of the cache.
_LARGEST_SHARE = 1 / 64


class _Basis(Record, frozen=True):
    """What a worker had read, and the toolchain that it had found. `state` is a digest of both."""

    reads: Reads
    paths: list[str]
    versions: dict[str, str]
    state: str


class _Shortcut(Record, frozen=True, tag=True):
    """`basis` and `inputs` name entries of the cache. So do the `keys`, where no `value` came of the trace itself."""

    basis: str
    inputs: str
    keys: tuple[str, ...]
    value: Native | Outcome | None


class Unaccountable(Record, frozen=True, tag=True):
    reason: str


_DECODER = msgspec.json.Decoder(_Shortcut | Unaccountable)


def setting(case_files: Sequence[Path]) -> str | None:
    """A digest of what a worker inherits from this process. None where an import may rebuild what it loads."""
    if any(getattr(each, "rebuild_flag", False) or "Mesonpy" in type(each).__name__ for each in sys.meta_path):
        return None
    environment = steady_environment()
    # A tool that is new on the PATH changes its folder.
    tools = [stamp(each) for each in os.get_exec_path() if each.startswith("/")]
    # A compiler may ask a card for more than its arch, and the driver for its version.
    driver = Path("/proc/driver/nvidia")
    cards = [each.read_bytes() for each in sorted([*driver.glob("gpus/*/information"), *driver.glob("version")])]
    machine = hardware(), cards, os.uname().nodename
    python = sys.executable, sys.version, sys.flags, sys.path
    return digest(ascii([environment, tools, machine, python, Path.cwd(), case_files]))


def key_of(setting: str, cell: Cell, variant: str) -> str:
    """A checkout's version lies outside its package."""
    versions = backends.versions(cell.target.backend)
    return digest("shortcut", setting, ascii(cell.origin), str(cell.target), versions, variant)


def _state(reads: Reads, paths: Sequence[str], versions: dict[str, str]) -> str:
    return digest(reads.state(), _fingerprint(tuple(paths), tuple(versions.items())))


@cache
def _fingerprint(paths: tuple[str, ...], versions: tuple[tuple[str, str], ...]) -> str:
    return fingerprint(map(Path, paths), dict(versions))


class Saver:
    """A worker's part."""

    def __init__(self) -> None:
        self._bases: dict[object, tuple[Reads, str | None]] = {}
        self._inputs: set[str] = set()

    def save(self, key: str, prepared: lowering.Prepared, toolchain: Toolchain, blobs: Blobs) -> None:
        value, inputs = prepared.value, blobs.path(prepared.inputs)
        if inputs.stat().st_size > cache_limit() * _LARGEST_SHARE:
            return
        is_settled = isinstance(value, Native) or (isinstance(value, Outcome) and value.kind == "refused")
        if (prepared.keys or is_settled) and (basis := self._basis(toolchain)):
            if prepared.inputs not in self._inputs:
                self._inputs.add(prepared.inputs)
                if build_cache.load_bytes(name := digest("inputs", prepared.inputs)) is None:
                    build_cache.save_bytes(name, data := inputs.read_bytes())
                    trim_after(len(data))
            shortcut = _Shortcut(basis, prepared.inputs, prepared.keys, None if prepared.keys else value)  # type: ignore[arg-type]
            build_cache.save_bytes(key, msgspec.json.encode(shortcut))
        elif reader.reason:
            build_cache.save_bytes(
                key, msgspec.json.encode(Unaccountable(reader.reason.encode(errors="replace").decode()))
            )

    def _basis(self, toolchain: Toolchain) -> str | None:
        if (reads := reader.reads()) is None:
            return None
        if self._bases.get(id(toolchain), (None,))[0] is not reads:
            paths, name = list(map(str, toolchain.paths)), None
            try:
                state = _state(reads, paths, toolchain.versions)
                data = msgspec.json.encode(_Basis(reads, paths, toolchain.versions, state), order="sorted")
                build_cache.save_bytes(name := digest("basis", data), data)
            except UnsteadyError as reason:
                reader.give_up(str(reason))
            except UnicodeEncodeError:
                reader.give_up("it reads a file whose name is not UTF-8")
            self._bases[id(toolchain)] = reads, name
        return self._bases[id(toolchain)][1]


saver = Saver()


def find_all(keys: Sequence[str], blobs: Blobs) -> list[lowering.Prepared | Unaccountable | None]:
    return [_find(key, blobs) for key in keys]


def _find(key: str, blobs: Blobs) -> lowering.Prepared | Unaccountable | None:
    try:
        shortcut = _DECODER.decode(build_cache.load_bytes(key) or b"")
    except msgspec.DecodeError:
        return None
    if isinstance(shortcut, Unaccountable):
        return shortcut
    if (versions := _versions_if_it_stands(shortcut.basis)) is None:
        return None
    value: Program | Native | Outcome | None = shortcut.value or lowering.from_cache(shortcut.keys, blobs)
    if value is None or not _restore(shortcut.inputs, blobs):
        return None
    return lowering.Prepared(shortcut.inputs, versions, value)


@cache
def _versions_if_it_stands(name: str) -> dict[str, str] | None:
    try:
        basis = msgspec.json.decode(build_cache.load_bytes(name) or b"", type=_Basis)
        return basis.versions if _state(basis.reads, basis.paths, basis.versions) == basis.state else None
    except (msgspec.DecodeError, UnsteadyError):
        return None


def _restore(inputs: str, blobs: Blobs) -> bool:
    if not blobs.path(inputs).exists():
        if (data := build_cache.load_bytes(digest("inputs", inputs))) is None:
            return False
        write_atomically(blobs.path(inputs), data)
    return True
