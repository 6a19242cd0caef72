"""Watches a toolchain's own function that calls a compiler: the command that it gives, and the Python that it runs."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

_thread = threading.local()


def command_of(call: Callable[[], object], suffix: str) -> list[str] | None:
    """The one with which `call` starts a compiler on a file with this suffix. None if it does something else.

    The source's text stands for its name, the output's name is left out, and changes to the environment are added.
    """
    _listen()
    _thread.suffix, _thread.command = suffix, None
    try:
        with suppress(Exception):
            call()
    finally:
        _thread.suffix = None
    return _thread.command  # type: ignore[no-any-return]


@functools.cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "subprocess.Popen" or not (suffix := getattr(_thread, "suffix", None)):
            return
        _, given, folder, environment = arguments
        words = list(map(str, given))
        if any(each.endswith(suffix) for each in words):
            pairs = zip(["", *words], words, strict=False)
            changes = sorted((environment or os.environ).items() ^ os.environ.items())
            named = [word for before, word in pairs if before != "-o"]
            kept = [Path(word).read_text() if word.endswith(suffix) else word for word in named]
            _thread.command = [*(_thread.command or ()), *kept, str(folder), *map(str, changes)]
            # It need not really compile. To stop it by an error would cost a second, for TVM's native backtrace.
            if "-o" in words:
                Path(words[words.index("-o") + 1]).write_bytes(b"nothing")
                given[1:] = ["--version"]

    sys.addaudithook(hook)


@contextmanager
def noting_scripts() -> Iterator[set[str]]:
    """Gathers the files of the Python functions that this thread calls, other than the standard library's and ours."""
    files, previous = set[str](), sys.getprofile()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in sys.stdlib_module_names and package != "harness":
                files.add(frame.f_code.co_filename)

    sys.setprofile(note)
    try:
        yield files
    finally:
        sys.setprofile(previous)
