"""Finds the kernels that tests will compile, and builds them in batches before the first test.

A fork of the pytest process runs each test on tensors with no values, and stops it before it can touch anything
outside. It is only a guess: a kernel that it misses is compiled when its test asks for it.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from harness import backends
from harness.backends.patches import watch
from harness.build import batches, lowering
from harness.build import cache as build_cache
from harness.core import Outcome, Target, digest
from harness.core.cache import cache_folder, trim
from harness.core.errors import GoldenError, UncheckedError
from harness.core.files import file_digest
from harness.core.settings import cores
from harness.intercept import current, failures
from harness.pool import worker
from harness.pool.pool import Pool
from harness.pool.process import Process
from harness.pool.server import Server

# With fewer, a batch saves less than it costs.
_FEWEST_TESTS = 4
_SECONDS = 30
# About what one more call of nvcc costs.
_GRACE_SECONDS = 2
# Each kernel loads a copy of its whole library.
_MOST_HOSTS = 40
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit events, and the positions of the paths that they change.
_CHANGES_FILES: dict[str, tuple[int, ...]] = {
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "shutil.rmtree": (0,),
}
_CHANGES_FILES |= {f"os.{name}": (0,) for name in ("mkdir", "remove", "rmdir", "truncate", "chmod", "chown", "utime")}
_REACHES_OUT = ("socket.", "sqlite3.", "subprocess.", "os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.system")
# The device code and the host code that a test would have compiled.
_Found = tuple[list[tuple[Target, lowering.Pending]], dict[str, Any]]
_items: Sequence[pytest.Item] = ()
_is_in_test = False


class _EndedError(BaseException):
    """The test would do what must be done only once."""


class _ThisProcess:
    """The parent of a server, forked while this process has no threads of a pool yet."""

    def __init__(self) -> None:
        self._forks = [Process.copy_of_this()]

    def fork(self) -> Process:
        if not self._forks:
            raise GoldenError("the rehearsal has died")
        return self._forks.pop()


def build_for(items: Sequence[pytest.Item], folder: Path, let_tests_start: Callable[[], None]) -> None:
    global _items
    backend = backends.get("tilelang-cuda")
    texts = {path: path.read_bytes() for path in {each.path for each in items}}
    items = [each for each in items if "tilelang" in sys.modules or b"tilelang" in texts[each.path]]
    if len(items) < _FEWEST_TESTS or backend.missing() or _shares_a_file():
        return
    import tilelang  # noqa: F401

    from harness.intercept import tilelang_build

    try:
        identity = lowering.identify(Target(backend.name, current().arch), tilelang_build.toolchain())[0]
    except (GoldenError, UncheckedError):
        return
    memos = {path: digest("rehearsed", identity, file_digest(path)) for path in texts}
    done = {path: (build_cache.load_bytes(key) or b"").decode().split() for path, key in memos.items()}
    _items = [each for each in items if digest(ascii(each.nodeid)) not in done[each.path]]
    if len(_items) < _FEWEST_TESTS:
        return
    _build(folder, let_tests_start)
    for each in _items:
        done[each.path].append(digest(ascii(each.nodeid)))
    for path, key in memos.items():
        build_cache.save_bytes(key, " ".join(done[path]).encode())
    trim()


def _shares_a_file() -> bool:
    """A fork would write to it through the mapping, as of a module's `np.memmap`, where no guard sees that."""
    mapped = re.findall(rb"(?m)^\S+ rw.s \S+ \S+ \d+ +(/.*)", Path("/proc/self/maps").read_bytes())
    return any(Path(os.fsdecode(each)).is_file() for each in mapped)


def _build(folder: Path, let_tests_start: Callable[[], None]) -> None:
    """A few slow tests or batches must not keep the other cores waiting, so each stage starts as the last thins out."""
    parent: Any = _ThisProcess()
    server = Server(folder, (_enter,), parent=parent)
    rehearsing, building = Pool(server, "rehearsing"), Pool(server, "building")
    with contextlib.closing(server), rehearsing.staffed(cores()), building.staffed(cores()):
        for index in range(len(_items)):
            rehearsing.submit(index, _rehearse, index)
        replies = (each for _, each in rehearsing.finished())
        found = list(itertools.islice(replies, max(0, len(_items) - cores())))
        (slowest := threading.Thread(target=found.extend, args=[replies], daemon=True)).start()
        slowest.join(_GRACE_SECONDS)
        _compile(early := found.copy(), building, let_tests_start)
        slowest.join()
        _compile(found[len(early) :], building, let_tests_start)


def _compile(replies: Sequence[_Found | Outcome], pool: Pool, let_tests_start: Callable[[], None]) -> None:
    from harness.intercept import tilelang_build, tilelang_host

    found = [each for each in replies if not isinstance(each, Outcome)]
    hosts = list({key: each for _, met in found for key, each in met.items() if not current().stands_in}.items())
    count = min(len(hosts), max(cores(), len(hosts) // _MOST_HOSTS))
    for first in range(count):
        pool.submit(first, tilelang_host.compile_all, dict(hosts[first::count]))
    list(pool.finished())
    pool.on_idle = let_tests_start
    batches.compile_all([each for met, _ in found for each in met], pool, (tilelang_build.compile_batch,), cores())


def _enter() -> None:
    import torch
    from torch.fx.experimental import _config

    from harness.intercept import stand_in

    current().is_rehearsal = current().stands_in = True
    current().handle = _end
    torch.set_num_threads(1)
    with watch.trusting():
        stand_in.install()
    torch.save = _end
    # So that a mask can select.
    _config.meta_nonzero_assume_all_nonzero = True
    torch.testing.assert_close = lambda *_, **__: None
    # Importing these is most of what the first such operation costs.
    torch.empty(1, device="meta").add(1)
    _items[0].config._tmp_path_factory._given_basetemp = None  # type: ignore[attr-defined]
    sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(each, "w", closefd=False)) for each in (1, 2))
    sys.dont_write_bytecode = True
    sys.addaudithook(_guard)


def _end(*_: Any, **__: Any) -> NoReturn:
    raise _EndedError


@functools.cache
def _is_guarded(event: str) -> bool:
    return event == "open" or event in _CHANGES_FILES or event.startswith(_REACHES_OUT)


def _guard(event: str, arguments: tuple[Any, ...]) -> None:
    # Even id() is an event, so most must end here.
    if not (_is_in_test and _is_guarded(event)):
        return
    if getattr(sys.modules["harness.intercept.tilelang_build"].ours, "work", False):
        return
    if event.startswith(_REACHES_OUT):
        # TileLang asks its compilers for their versions.
        if not (event == "subprocess.Popen" and list(arguments[1])[1:] in (["--version"], ["-dumpmachine"])):
            _end()
        return
    positions = (0,) if event == "open" and arguments[2] & _WRITES else _CHANGES_FILES.get(event, ())
    if not positions:
        return
    own = tempfile.gettempdir(), str(cache_folder()), str(current().blobs.folder.parent), os.devnull
    for path in (arguments[each] for each in positions if not isinstance(arguments[each], int)):
        is_below = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        real = Path(f"/proc/self/fd/{arguments[1]}" if is_below else "", os.fsdecode(path)).resolve()
        if not any(real.is_relative_to(Path(each).resolve()) for each in own) and not (
            event == "os.mkdir" and real.is_dir()
        ):
            _end()


def _rehearse(index: int) -> _Found:
    global _is_in_test
    from harness.intercept import tilelang_build, tilelang_host

    item, state = _items[index], _items[index].session._setupstate
    if evaluate_skip_marks(item) or ((xfail := evaluate_xfail_marks(item)) and not xfail.run):
        return [], {}
    tilelang_build.pending.clear()
    tilelang_host.pending.clear()
    failures.forget()
    with worker.time_limit(_SECONDS):
        _is_in_test = True
        with contextlib.suppress(BaseException):
            item.config._tmp_path_factory._basetemp = Path(tempfile.mkdtemp())  # type: ignore[attr-defined]
            state.setup(item)
            item.runtest()
        with contextlib.suppress(BaseException):
            state.teardown_exact(None)
        _is_in_test = False
    return tilelang_build.pending, tilelang_host.pending
