"""Keeps what was parsed from a file for as long as that very file stands at its path."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MOST_OPEN = 64


@dataclass(frozen=True)
class _Parsed:
    descriptor: int
    identity: tuple[int, ...]
    records: dict[str, Any]


class ParsedFiles:
    """A write makes a new file. While the old one is held open, the new one cannot get its inode."""

    def __init__(self) -> None:
        self._files: dict[Path, _Parsed] = {}
        weakref.finalize(self, _close_all, self._files)

    def get[T](self, path: Path, parse: Callable[[bytes, Path], dict[str, T]]) -> dict[str, T]:
        """Empty where there is no file."""
        try:
            if (known := self._files.get(path)) and known.identity == _identity(path.stat()):
                return known.records
            with path.open("rb") as file:
                return self._keep(path, file.fileno(), parse(file.read(), path))
        except FileNotFoundError:
            return {}

    def put(self, path: Path, records: dict[str, Any]) -> None:
        """For a file that was just written, under a lock."""
        with path.open("rb") as file:
            self._keep(path, file.fileno(), records)

    def _keep[T](self, path: Path, descriptor: int, records: dict[str, T]) -> dict[str, T]:
        if path in self._files or len(self._files) == _MOST_OPEN:
            os.close(self._files.pop(path if path in self._files else next(iter(self._files))).descriptor)
        self._files[path] = _Parsed(os.dup(descriptor), _identity(os.fstat(descriptor)), records)
        return records


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _close_all(files: dict[Path, _Parsed]) -> None:
    for each in files.values():
        os.close(each.descriptor)
