"""Gives a worker's job the project's set-up and its own file's patches, and those of no other file or job."""

import builtins
import itertools
import os
import posix
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import backends
from harness.backends.patches import Patches, flushes_to_zero, watch
from harness.core import Cell, Origin, Target
from harness.pool import worker
from harness.session.context import Context


@dataclass
class _Past:
    """What this worker has done so far."""

    files: set[Path] = field(default_factory=set)
    jobs: int = 0
    is_used: bool = False
    # The files and folders whose patches it carries.
    scopes: set[Path] = field(default_factory=set)
    # The imports, made by builders, whose patches it carries.
    imports: set[object] = field(default_factory=set)


_past = _Past()


@dataclass
class Watcher:
    """Looks for the patches that can reach one cell. `seen` has those of the last look."""

    cell: Cell
    seen: Patches | None = None

    def look(self) -> Patches:
        self.seen = self.peek()
        return self.seen

    def last_look(self) -> Patches:
        """Or a first one."""
        return self.look() if self.seen is None else self.seen

    def peek(self) -> Patches:
        return watch.look([*backends.get(self.cell.target.backend).modules, *watch.projects], while_running=True)


def is_fresh() -> bool:
    """Whether none of the project's code has run here."""
    return not _past.is_used


def run[T](context: Context, origin: Origin, target: Target, work: Callable[[Watcher], T]) -> T:
    """Raises UnfitError wherever this worker's past may have had a part in the result."""
    path = origin.path
    need_scope(path)
    _past.is_used = True
    if path not in _past.files:
        _load(context, origin, target)
    watcher = Watcher(origin.cell(target))
    if (setup := context.pytest_setup) is None or not setup.acts_on(watcher.cell):
        return _run_builder(watcher, work, watch.known)

    def in_test() -> T:
        if (granted := watch.known | watcher.peek()) != watch.known:
            _confine_to(path)
        return _run_builder(watcher, work, granted)

    environment = posix.environ.copy()
    try:
        return setup.as_test(watcher.cell, in_test)
    finally:
        # A fixture of wider scope has left its variables behind.
        if _changed_variables(environment) - {b"PYTEST_CURRENT_TEST"}:
            _past.scopes.add(path)


def _run_builder[T](watcher: Watcher, work: Callable[[Watcher], T], granted: Patches) -> T:
    environment, was_fresh, required = posix.environ.copy(), not _past.jobs, set(_past.imports)
    _past.jobs += 1
    watch.has_moved_state, flushed = False, flushes_to_zero()
    try:
        with _noting_imports(watcher) as imported:
            return work(watcher)
    finally:
        for key in _changed_variables(environment):
            os.environb.pop(key, None)
            os.environb.update({key: environment[key]} if key in environment else {})
        seen = watcher.last_look()
        is_patched = not seen.items() <= (granted | watch.known).items()
        # A library that was linked with -ffast-math turns that on as it loads.
        if is_patched or flushes_to_zero() != flushed:
            worker.retire()
        if watch.has_moved_state:
            _past.scopes.add(watcher.cell.origin.path)
        # A kernel may be remembered from before the patch.
        if ((is_patched or _past.imports != required) and not was_fresh) or not required <= imported:
            raise worker.UnfitError


@contextmanager
def _noting_imports(watcher: Watcher) -> Iterator[set[object]]:
    """A library may patch a compiler as it loads. The worker then stays fit for each builder that imports it too."""
    original, imported, is_importing = builtins.__import__, set[object](), False

    def noted(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not watch.may_patch(globals.get("__name__", "") if level else name):
            return original(name, globals, locals, fromlist, level)
        # A patch that a package makes as it loads comes with each of its modules, whatever is taken from them.
        if not level and not is_importing:
            is_new = name not in sys.modules
            for package in itertools.accumulate(name.split("."), "{}.{}".format):
                imported.add((package, 0, ()))
                if is_new:
                    load(package, globals, locals, (), 0)
        return load(name, globals, locals, fromlist, level)

    def load(name: str, globals: Any, locals: Any, fromlist: Any, level: int) -> Any:
        nonlocal is_importing
        imported.add(key := (name, level and globals.get("__package__"), tuple(fromlist or ())))
        is_loaded = not level and name in sys.modules and all(hasattr(sys.modules[name], each) for each in key[2])
        if is_loaded or is_importing:
            return original(name, globals, locals, fromlist, level)
        before, is_importing = watcher.peek(), True
        try:
            return original(name, globals, locals, fromlist, level)
        finally:
            is_importing = False
            if added := dict(watcher.peek().items() - before.items()):
                watch.known = watch.known | added
                _past.imports.add(key)

    builtins.__import__ = noted
    try:
        yield imported
    finally:
        builtins.__import__ = original


def _changed_variables(before: dict[bytes, bytes]) -> set[bytes]:
    """Not through os.environ, which decodes each entry and takes a tenth of a small job to copy."""
    changed = {key for key, _ in posix.environ.items() ^ before.items()}
    return {key for key in changed if os.fsdecode(key) not in watch.exported}


def need_scope(path: Path | None) -> None:
    """Hands the job to a fresh worker if this one has patches that are not meant for the file, or with None any."""
    if any(path is None or not path.is_relative_to(scope) for scope in _past.scopes) or (_past.imports and not path):
        raise worker.UnfitError


def _confine_to(scope: Path) -> None:
    _past.scopes.add(scope)
    # A kernel that another file has compiled may be remembered from before the patch.
    if not all(each.is_relative_to(scope) for each in _past.files):
        raise worker.UnfitError


def _load(context: Context, origin: Origin, target: Target) -> None:
    path = origin.path
    with worker.importing(f"{path} dies as it is imported"):
        with _patching(None):
            setup = context.pytest_setup
        for folder in reversed(path.parents):
            if setup and (folder / "conftest.py").exists():
                with _patching(folder):
                    setup.node(folder)
        with _patching(path):
            origin.cell(target)
    _past.files.add(path)


@contextmanager
def _patching(scope: Path | None) -> Iterator[None]:
    """Patches made inside are for the files within `scope`, or with None for all."""
    before, environment = watch.look(), dict(os.environ)
    try:
        yield
    finally:
        # pytest's process has run this code too, and a worker starts with the environment that came of it.
        os.environ.update({key: value for key, value in environment.items() if key not in watch.exported})
        watch.known = watch.look()
        if scope and watch.known != before:
            _confine_to(scope)
