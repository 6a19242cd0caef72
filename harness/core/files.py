"""File operations that survive a kill and a second process."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash

# Every process imports this module ahead of any compiler.
STARTED = time.time_ns()

PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    write_together({path: data})


def write_together(files: Mapping[Path, bytes]) -> None:
    """None is replaced until all have been written, so a full disk leaves them all as they were."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}{PARTIAL}") for path in files}
    try:
        for path, partial in partials.items():
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(files[path])
        for path, partial in partials.items():
            partial.replace(path)
    except BaseException:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
        raise


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Lock the folder itself, which leaves no lock file to commit or to go stale."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def file_digest(path: Path | str) -> str:
    state = xxhash.xxh3_64()
    with open(path, "rb") as file:  # noqa: PTH123
        while chunk := file.read(1 << 22):
            state.update(chunk)
    return state.hexdigest()
