"""One process that runs jobs: spawned, or forked from another such process.

Each has a pipe of its own, so it is certain which job a death belongs to. In a pool with one shared queue, a worker
that dies as it takes a job can lose that job, and hang the run.
"""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import operator
import os
import select
import signal
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

from harness.pool import garbage

# A function and its arguments.
Job = tuple[Any, ...]
NOTHING: Job = (int,)

_PR_SET_PDEATHSIG = 1
# An exit status can be read once, and a thread that spawns a process reads those of all the others.
_spawning = threading.Lock()
# In a process that runs jobs, its end of the pipe.
_pipe: Connection


class DiedError(Exception):
    """A process ended before it answered. A negative `status` is a signal."""

    def __init__(self, pid: int, status: int) -> None:
        self.pid, self.status = pid, status


class Process:
    """Any thread may use it. One that has no `parent` is spawned, and first `imports` some modules."""

    def __init__(self, parent: "Process | None" = None, imports: Sequence[str] = ()) -> None:
        self._parent = parent
        self._status: int | None = None
        self._asking, self._reaping = threading.Lock(), threading.Lock() if parent else _spawning
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            if parent:
                self.pid: int = parent.ask((_fork,), handing_over=theirs)
                return
            # Never a fork of this process, since neither CUDA nor the threads of a test run survive one.
            self._spawned = multiprocessing.get_context("spawn").Process(target=_spawned, args=[theirs, imports])
            with _spawning:
                _spare_the_command()
                self._spawned.start()
            self.pid = self._spawned.pid or 0

    @classmethod
    def copy_of_this(cls) -> "Process":
        """It must leave CUDA alone, and can reach none of the files and sockets that are open here."""
        process = cls.__new__(cls)
        process._parent, process._status, process._asking, process._reaping = None, None, threading.Lock(), _spawning
        process._pipe, theirs = multiprocessing.Pipe()
        with theirs, _spawning, warnings.catch_warnings(action="ignore"):
            process._spawned = multiprocessing.get_context("fork").Process(target=_copied, args=[theirs])  # type: ignore[assignment]
            process._spawned.start()
        process.pid = process._spawned.pid or 0
        return process

    @property
    def status(self) -> int | None:
        with self._reaping:
            if self._status is None:
                self._status = self._parent._status_of(self.pid) if self._parent else self._spawned.exitcode
            return self._status

    def has_hung_up(self) -> bool:
        """Of one that is idle, and quicker than `status`."""
        return self._pipe.closed or self._is_readable(0)

    def _is_readable(self, milliseconds: int) -> bool:
        """The pipe's own `poll` builds a selector each time, which takes as long as a small job."""
        (waiter := select.poll()).register(self._pipe, select.POLLIN)
        return bool(waiter.poll(milliseconds))

    def _status_of(self, child: int) -> Any:
        try:
            pid, status = self.ask((os.waitpid, child, os.WNOHANG))
        except DiedError:  # It takes its children along.
            return -signal.SIGKILL
        return os.waitstatus_to_exitcode(status) if pid else None

    def ask(self, job: Job, handing_over: Connection | None = None) -> Any:
        with self._asking:
            with contextlib.suppress(EOFError, OSError):
                self._pipe.send(job)
                if handing_over:
                    send_handle(self._pipe, handing_over.fileno(), self.pid)
                # A child of the process may hold the pipe open after its death.
                while not (is_answered := self._is_readable(500)) and self.status is None:
                    pass
                if is_answered or self._is_readable(0):
                    return self._pipe.recv()
            raise DiedError(self.pid, self._join())

    def kill(self) -> None:
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._status is None and (self._parent or self._spawned.exitcode is None):
                os.kill(self.pid, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        with self._asking:
            self._join()

    def _join(self) -> int:
        start = time.monotonic()
        while (status := self.status) is None:
            # Each look is a job for the parent, and a CUDA context may take a second to go.
            time.sleep(0.002 + (time.monotonic() - start) / 8)
        self._pipe.close()
        return status


def _spare_the_command() -> None:
    """A spawned process runs the main script again, unless that passes for a package's. Ours only import much."""
    main = sys.modules["__main__"]
    script = Path(getattr(main, "__file__", ""))
    if script.name in ("pytest", "py.test", "golden") and script.parent == Path(sysconfig.get_path("scripts")):
        main.__spec__ = ModuleSpec("harness.__main__", None)


def _spawned(pipe: Connection, modules: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    with garbage.making_lasting_objects():
        for module in modules:
            importlib.import_module(module)
    _serve(pipe)


def _copied(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {nothing, pipe.fileno()}:  # noqa: PTH208
        os.dup2(nothing, descriptor)
    _serve(pipe)


def _follow_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _fork() -> int:
    with Connection(recv_handle(_pipe)) as pipe:
        # Or the collector would write to, and so copy, every page that the child shares.
        gc.freeze()
        if pid := os.fork():
            return pid
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            os.set_inheritable(pipe.fileno(), False)
            _pipe.close()
            _serve(pipe)
        finally:
            os._exit(1)


def _serve(pipe: Connection) -> None:
    global _pipe
    _pipe = pipe
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(operator.call(*pipe.recv()))
