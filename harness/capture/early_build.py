"""Builds the kernels that tests will compile, on every core and before the first test. A rehearsal finds them."""

import contextlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from harness import backends
from harness.build import batches, lowering
from harness.build import cache as build_cache
from harness.capture import rehearsal
from harness.capture.rehearsal import Found
from harness.core import Target, digest
from harness.core.cache import trim
from harness.core.errors import GoldenError, UncheckedError
from harness.core.files import file_digest
from harness.core.settings import cores
from harness.intercept import current
from harness.pool.pool import Pool
from harness.pool.process import NOTHING, Process
from harness.pool.server import Server
from harness.pool.worker import time_limit

# With fewer, a batch saves less than it costs.
_FEWEST_TESTS = 4
# About what one more call of nvcc costs.
_GRACE_SECONDS = 2
# Each kernel loads a copy of its whole library.
_MOST_HOSTS = 40
# A compiler that hangs here is outside any test, and so beyond a test's own timeout.
_LONE_JOB_SECONDS = 600


def build_for(items: Sequence[pytest.Item], folder: Path, let_tests_start: Callable[[], None]) -> None:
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
    rehearsal.items = [each for each in items if digest(ascii(each.nodeid)) not in done[each.path]]
    if len(rehearsal.items) < _FEWEST_TESTS:
        return
    with contextlib.ExitStack() as stack:
        _Build(folder, stack).run(let_tests_start)
    for each in rehearsal.items:
        done[each.path].append(digest(ascii(each.nodeid)))
    for path, key in memos.items():
        build_cache.save_bytes(key, " ".join(done[path]).encode())
    trim()


def _shares_a_file() -> bool:
    """A fork would write to it through the mapping, as of a module's `np.memmap`, where no guard sees that."""
    mapped = re.findall(rb"(?m)^\S+ rw.s \S+ \S+ \d+ +(/.*)", Path("/proc/self/maps").read_bytes())
    return any(Path(os.fsdecode(each)).is_file() for each in mapped)


class _ThisProcess:
    """The parent of a server, forked while this process has no threads of a pool yet."""

    def __init__(self) -> None:
        self._forks = [Process.copy_of_this()]

    def fork(self) -> Process:
        if not self._forks:
            raise GoldenError("the rehearsal has died")
        return self._forks.pop()


class _Build:
    """Its pools take turns on the cores. A worker that has rehearsed builds nothing: a test may have changed it."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        parent: Any = _ThisProcess()
        self._folder, self._stack, self._pools = folder, stack, list[Pool]()
        self._server = stack.enter_context(contextlib.closing(Server(folder, (rehearsal.enter,), parent=parent)))
        self._turns = stack.enter_context(ThreadPoolExecutor(cores()))

    def _pool(self, title: str, jobs: int, server: Server | None = None) -> Pool:
        pool = Pool(server or self._server, title, turns=self._turns)
        self._stack.enter_context(pool.staffed(min(jobs, cores())))
        self._pools.append(pool)
        # All at once, since each waits for turns that the others hold.
        self._stack.callback(self._dismiss)
        return pool

    def _dismiss(self) -> None:
        while self._pools:
            self._pools.pop().dismiss()

    @cached_property
    def _lone_pool(self) -> Pool:
        from harness.intercept import tilelang_cutedsl

        server = Server(self._folder, NOTHING, (tilelang_cutedsl.warm_up,), parent=self._server)
        return self._pool("building", cores(), self._stack.enter_context(contextlib.closing(server)))

    def run(self, let_tests_start: Callable[[], None]) -> None:
        """A few slow jobs must not keep the other cores waiting, so each stage starts as the last thins out."""
        replies = self._rehearsed()
        found = list(itertools.islice(replies, max(0, len(rehearsal.items) - cores())))
        slowest = _started(found.extend, replies)
        slowest.join(_GRACE_SECONDS)
        early = found.copy()

        def compile_the_rest() -> None:
            slowest.join()
            self._compile(found[len(early) :], lambda: None)

        rest = _started(compile_the_rest)
        self._compile(early, let_tests_start)
        let_tests_start()
        rest.join()
        if "_lone_pool" in vars(self):
            list(self._lone_pool.replies.finished())

    def _rehearsed(self) -> Iterator[Found]:
        """What cannot be batched starts at once, since one such kernel can take a minute."""
        pool = self._pool("rehearsing", len(rehearsal.items))
        for index in range(len(rehearsal.items)):
            pool.submit(index, rehearsal.rehearse, index)
        started = set[object]()
        for _, reply in pool.replies.finished():
            found = reply if isinstance(reply, Found) else Found()
            for job in () if current().stands_in else set(found.lone_jobs) - started:
                started.add(job)
                self._lone_pool.submit(None, _within_limit, *job)
            yield found

    def _compile(self, found: Sequence[Found], on_idle: Callable[[], None]) -> None:
        from harness.intercept import tilelang_build, tilelang_host

        hosts = [] if current().stands_in else list({k: v for each in found for k, v in each.hosts.items()}.items())
        count = min(len(hosts), max(cores(), len(hosts) // _MOST_HOSTS))
        sources = [source for each in found for source in each.sources]
        linking, compiling = self._pool("building", count), self._pool("building", len(sources))
        for first in range(count):
            linking.submit(first, tilelang_host.compile_all, dict(hosts[first::count]))
        compiling.on_idle = on_idle
        batches.start(sources, compiling, (tilelang_build.compile_batch,), cores(), lambda *_: None)
        compiling.replies.wait()
        list(linking.replies.finished())


def _within_limit(function: Callable[..., None], *arguments: object) -> None:
    with time_limit(_LONE_JOB_SECONDS):
        function(*arguments)


def _started(function: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
