"""The files outside its own folders that a compiler in development opens. A lowering holds only while they stand.

They are known only afterwards. So a key leads to their list, and the entry's own key is of both.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
from functools import cache, partial
from types import FrameType
from typing import Any

from harness.backends.base import Toolchain
from harness.build import cache as build_cache
from harness.build.development import folders_in_development, is_installed, outside_modules
from harness.build.fingerprint import stamp
from harness.build.reads import WRITES, absolute
from harness.core import digest
from harness.core.files import STARTED

# Each as it was when this process first opened it.
_opened: dict[str, object] = {}


@cache
def follow(backend: str) -> None:
    """Call it before the compiler is imported."""
    if folders := folders_in_development(backend):
        own = *(f"{each}/" for each in folders), *map(str, outside_modules(backend))
        sys.addaudithook(partial(_on_event, own))


def _on_event(own: tuple[str, ...], event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or arguments[2] & WRITES:
        return
    with contextlib.suppress(OSError, TypeError, ValueError):
        path = absolute(os.fsdecode(arguments[0]))
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        # `is_installed` opens RECORD files itself.
        is_other = path.startswith((*own, "/proc/", "/sys/", "/dev/")) or path.endswith("/RECORD")
        if path in _opened or is_other or is_installed(path):
            return
        opener = _opener(sys._getframe(1), own)
        # A folder is opened only to sync it.
        if (opener.startswith(own) or opener in _opened) and not os.path.isdir(path):  # noqa: PTH112
            found = stamp(path)
            is_generated = found and found[0] >= STARTED and path.startswith(tempfile.gettempdir())
            if not is_generated:
                _opened[path] = found


def _opener(frame: FrameType | None, own: tuple[str, ...]) -> str:
    """The file of the nearest caller that is no library. A kernel's source counts by its trace, and so has none."""
    is_import = False
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) != "linecache":
        is_import |= "importlib" in package
        # The harness has hooks around each import.
        is_library = package in sys.stdlib_module_names or (package == "harness" and is_import)
        if (file := frame.f_code.co_filename).startswith(own) or not (is_library or is_installed(file)):
            return file
        frame = frame.f_back
    return ""


def key_to_save(key: str, toolchain: Toolchain) -> str:
    """For what has just been lowered."""
    covered = tuple(f"{each}/" for each in toolchain.paths)
    if not (files := sorted(each for each in _opened if not f"{each}/".startswith(covered))):
        return key
    build_cache.save_bytes(digest(key, "opens"), listed := b"\0".join(map(os.fsencode, files)))
    return digest(key, listed, [_opened[each] for each in files])


def count_as_opened(key: str) -> None:
    """The files of an entry that has been found, since what is made of it rests on them too."""
    for path in map(os.fsdecode, filter(None, (build_cache.load_bytes(digest(key, "opens")) or b"").split(b"\0"))):
        _opened.setdefault(path, stamp(path))


def key_to_load(key: str) -> str:
    if (listed := build_cache.load_bytes(digest(key, "opens"))) is None:
        return key
    return digest(key, listed, [stamp(os.fsdecode(each)) for each in listed.split(b"\0")])
