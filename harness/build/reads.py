"""Notes all that the project's code reads in a worker, so that a later run can tell whether any of it has changed.

The notes last as long as the worker, since one builder may use what another has left in a module.
"""

import os
import re
import stat
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any

from harness import backends
from harness.build.accountable import is_function, is_seeding, passes_key, unknown_call
from harness.build.development import is_installed
from harness.build.fingerprint import VOLATILE, stamp
from harness.core import Record, digest
from harness.core.files import STARTED

_TOOL = 4
# To watch so many calls of one job takes about a quarter of a second.
_MOST_CALLS = 200_000
_MOST_REMEMBERED = 10_000
# The compilers and the harness import these only as they need them.
_LOADED_LATE = ("cuda", "elftools", "lark", "ml_dtypes", "mpmath", "sympy", "z3")
# A case file may import pytest, which reads the clock as it loads. No call into it is accountable.
_OF_PYTEST = ("_pytest", "iniconfig", "pluggy", "py", "pygments")
_OF_TOOLCHAINS = ("harness", "__main__", "tvm_ffi", *backends.DSL_MODULES)
_INSTALLED = (".dist-info", ".egg-info", ".egg-link", ".pth")
WRITES = os.O_WRONLY | os.O_RDWR


class UnsteadyError(Exception):
    """What was read of a file may not be what it holds now."""


class Reads(Record, frozen=True):
    """`sought` has, by folder, the names of the modules that were looked for in it."""

    files: list[str]
    sought: dict[str, list[str]]

    def state(self) -> str:
        """A digest of them as they are now."""
        found = [_found(folder, names) for folder, names in sorted(self.sought.items())]
        stamps = []
        for path in (*self.files, *(each for paths in found for each in paths if each[-1] != "/")):
            stamps.append(now := stamp(path))
            if now and now[0] >= STARTED:
                raise UnsteadyError(f"{path} changes during the run")
        return digest(ascii(found), stamps)


def _found(folder: str, names: Iterable[str]) -> list[str]:
    """What could answer for these modules, and the packages that are installed there. A folder ends with a slash."""
    entries = _listing(folder)
    return sorted(path for name in (*names, "") for path in entries.get(name, ()))


@cache
def _listing(folder: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = defaultdict(list)
    try:
        listed = list(os.scandir(folder))
    except OSError:
        # It may be an archive.
        return {"": [folder]}
    for each in listed:
        name = "" if each.name.endswith(_INSTALLED) else each.name.partition(".")[0] or "."
        entries[name] += [f"{each.path}/", f"{each.path}/__init__.py"] if each.is_dir() else [each.path]
    return entries


class _Arguments(list[str]):
    """Stands for sys.argv, which no key holds."""


for _name in ("__getitem__", "__iter__", "__contains__", "__len__", "__eq__", "__repr__"):

    def _noting(self: _Arguments, *arguments: Any, name: str = _name) -> Any:
        if reader.is_watched_code(_caller(sys._getframe(1))):
            reader.give_up("it reads sys.argv")
        return getattr(list, name)(self, *arguments)

    setattr(_Arguments, _name, _noting)


class Reader:
    """`reason` is why this job cannot be accounted for. After one such job, no later one can be."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._is_spoiled = self._has_begun = False
        self._trusted: set[str] = set()
        # The project's modules that were imported before any of this, as by sitecustomize.
        self._early: set[str] = set()
        # Where compilers put what they generate.
        self._scratch = ""
        self._opened: set[str] = set()
        self._sought: dict[str, set[str]] = defaultdict(set)
        self._seen: set[CodeType] = set()
        # By id, and kept so that no other object gets it.
        self._accountable: dict[int, object] = {}
        self._calls = 0
        self._last: tuple[object, Reads | None] = None, None

    def begin_job(self, *, is_fresh: bool) -> None:
        """The toolchain has been imported. The worker `is_fresh` if none of the project's code has run in it."""
        self.reason, self._calls = None, 0
        if not self._has_begun:
            self._has_begun, self._is_spoiled = True, not is_fresh or sys.monitoring.get_tool(_TOOL) is not None
            if not self._is_spoiled:
                self._begin()

    def _begin(self) -> None:
        loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__", "__mp_main__"}
        self._trusted = loaded | {*sys.stdlib_module_names, *backends.DSL_MODULES, *_LOADED_LATE, *_OF_PYTEST}
        self._early = set(filter(_is_projects, loaded))
        self._scratch = tempfile.gettempdir() + os.sep
        for name in loaded:
            self.find_spec(name)
        sys.meta_path.insert(0, self)
        sys.argv = _Arguments(sys.argv)
        sys.addaudithook(self._on_event)
        sys.monitoring.use_tool_id(_TOOL, "kernel-golden")
        sys.monitoring.register_callback(_TOOL, sys.monitoring.events.CALL, self._on_call)
        sys.monitoring.set_events(_TOOL, sys.monitoring.events.CALL)

    def give_up(self, reason: str) -> None:
        self.reason, self._is_spoiled = self.reason or reason, True

    def is_watched(self, module: str) -> bool:
        """A project's own module may have the name of one that is trusted."""
        return module.partition(".")[0] not in self._trusted or _is_projects(module)

    def is_watched_code(self, frame: FrameType) -> bool:
        return self.is_watched(_module_of(frame)) and not frame.f_code.co_filename.startswith(self._scratch)

    def check(self, function: Any) -> None:
        if id(function) in self._accountable:
            return
        if name := unknown_call(function, self.is_watched):
            self.give_up(f"it calls {name}")
        elif len(self._accountable) < _MOST_REMEMBERED:
            self._accountable[id(function)] = function

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        for folder in sys.path if path is None else path:
            if isinstance(folder, str):
                self._sought[absolute(folder)].add(name.rpartition(".")[2])

    def _on_call(self, code: CodeType, offset: int, callee: Any, first: Any) -> object:
        if code not in self._seen:
            if not self.is_watched_code(sys._getframe(1)):
                return sys.monitoring.DISABLE
            self._seen.add(code)
            for name in VOLATILE.intersection(each for each in code.co_consts if type(each) is str):
                self.give_up(f"it names {name}")
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.give_up("it makes too many calls to watch")
            return sys.monitoring.DISABLE
        if self.reason is None:
            try:
                self._check_call(code, offset, callee, first)
            except Exception:
                self.give_up(f"it calls a {type(callee).__name__} that cannot be told")
            if self.reason:
                self.reason = f"{code.co_filename}:{sys._getframe(1).f_lineno}: {self.reason}"
        return None

    def _check_call(self, code: CodeType, offset: int, callee: Any, first: Any) -> None:
        if not is_seeding(callee, first, code):
            self.check(callee)
        # Native code, such as `map` or `max`, calls a function that it is given with no event.
        if is_function(first):
            self.check(first)
        if passes_key(callee, code, offset):
            self.give_up("it gives a key= that is no lambda")

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and self._early and isinstance(code := arguments[0], CodeType):
            for name in self._early.intersection(_words_of(code)):
                self.give_up(f"{code.co_filename} names {name}, which was imported as Python started")
        elif event == "open" and not isinstance(arguments[0], int):
            try:
                self._note_open(absolute(os.fsdecode(arguments[0])), arguments[2], _caller(sys._getframe(1)))
            except (OSError, TypeError, ValueError):
                self.give_up(f"it opens {arguments[0]!a}")

    def _note_open(self, path: str, flags: int, caller: FrameType) -> None:
        package = _module_of(caller).partition(".")[0]
        if "/__pycache__/" in path:
            # A module need not be in sys.modules.
            if found := re.fullmatch(r"(.*)/__pycache__/(.*)\.cpython-.*\.pyc", path):
                self._opened.add(f"{found[1]}/{found[2]}.py")
        elif package != "harness":
            if not (flags & WRITES or path.startswith(("/proc/", "/sys/", self._scratch)) or _is_special(path)):
                self._opened.add(path)
            elif package == "numpy" or self.is_watched_code(caller):
                self.give_up(f"it opens {path}, and not as a plain file to read")

    def reads(self) -> Reads | None:
        """The same object for as long as nothing is added."""
        if self._is_spoiled or not self._has_begun:
            return None
        size = len(sys.modules), len(self._opened), sum(map(len, self._sought.values()))
        if size != self._last[0]:
            spaces = (object.__getattribute__(each, "__dict__") for each in list(sys.modules.values()) if each)
            files = {path for each in spaces if isinstance(path := each.get("__file__"), str)} | self._opened
            sought = {key: sorted(names) for key, names in self._sought.items() if not key.startswith(self._scratch)}
            self._last = size, Reads(sorted(each for each in files if not each.startswith(self._scratch)), sought)
        return self._last[1]


def _is_projects(module: str) -> bool:
    if module.partition(".")[0] in _OF_TOOLCHAINS or (loaded := sys.modules.get(module)) is None:
        return False
    path = object.__getattribute__(loaded, "__dict__").get("__file__")
    return isinstance(path, str) and _is_projects_file(path)


@cache
def _is_projects_file(path: str) -> bool:
    return not is_installed(path)


def _words_of(code: CodeType) -> Iterator[str]:
    """Those that could be the first of a module's name."""
    for each in (*code.co_names, *code.co_consts):
        if isinstance(each, CodeType):
            yield from _words_of(each)
        elif isinstance(each, str):
            yield each.partition(".")[0]


def absolute(path: str) -> str:
    """With any `..` left in, since it may follow a link."""
    return os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118


def _is_special(path: str) -> bool:
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)  # noqa: PTH116
    except OSError:
        return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller(frame: FrameType) -> FrameType:
    """The nearest that is not of the standard library."""
    while frame.f_back and _module_of(frame).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame


reader = Reader()
