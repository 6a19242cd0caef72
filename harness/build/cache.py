"""The build cache. Any doubt about an entry is a miss, and runs may share the folder."""

import os
from functools import cache

import msgspec

from harness.backends import headers
from harness.backends.base import Compiled, Lowered
from harness.core import Blobs, Native, Outcome, digest
from harness.core.cache import cache_folder
from harness.core.errors import DamagedError
from harness.core.files import write_atomically

Cached = Lowered | Compiled | Native | Outcome
_DECODER = msgspec.json.Decoder(Cached)


def _blob_names(entry: Cached) -> list[str]:
    unit = entry.unit if isinstance(entry, Lowered) else entry
    code = [unit.code.binary, unit.code.ptx] if isinstance(unit, Compiled) else []
    return [name for name in [*code, getattr(unit, "includes", None)] if name]


def load(key: str, blobs: Blobs) -> Cached | None:
    """On a hit, the entry's blobs are copied into `blobs`, out of reach of another run's clean-up."""
    try:
        if (text := load_bytes(key)) is None:
            return None
        entry: Cached = _DECODER.decode(text)
        for name in _blob_names(entry):
            if not blobs.path(name).exists():
                blobs.put(_stored().get(name))
                os.utime(_stored().path(name))
        includes = getattr(entry, "includes", None)
        return entry if includes is None or headers.are_unchanged(includes, blobs) else None
    except (FileNotFoundError, DamagedError, msgspec.DecodeError):
        return None


def save(key: str, entry: Cached, blobs: Blobs) -> None:
    for name in _blob_names(entry):
        _keep(name, blobs)
    save_bytes(key, msgspec.json.encode(entry))


def load_bytes(key: str) -> bytes | None:
    # A warm run reads thousands, and pathlib would take longer than the disk.
    try:
        with open(f"{cache_folder()}/entries/{key}", "rb", buffering=0) as file:  # noqa: PTH123
            checksum, _, data = file.read().partition(b"\n")
            os.utime(file.fileno())
    except FileNotFoundError:
        return None
    return data if checksum == digest(data).encode() else None


def save_bytes(key: str, data: bytes) -> None:
    write_atomically(cache_folder() / "entries" / key, digest(data).encode() + b"\n" + data)


def _stored() -> Blobs:
    return Blobs(cache_folder() / "blobs")


@cache
def _keep(name: str, blobs: Blobs) -> None:
    # Always written, which mends a damaged copy.
    write_atomically(_stored().path(name), blobs.get(name))
