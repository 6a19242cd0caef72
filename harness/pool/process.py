"""One worker process: spawned, or forked from a server that has imported the heavy libraries once.

Each has a pipe of its own, so it is certain which job a death belongs to. In a pool with one shared queue, a worker
that dies as it takes a job can lose that job, and hang the run.
"""

import contextlib
import multiprocessing.connection
import multiprocessing.forkserver
import operator
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Job = tuple[Any, ...]

_has_server = False
# An exit status can be read once, and a thread that starts a process reads those of all the others.
_statuses = threading.Lock()


class DiedError(Exception):
    """A worker ended before it answered. A negative `status` is a signal."""

    def __init__(self, pid: int, status: int) -> None:
        self.pid, self.status = pid, status


class Worker:
    """Runs `first`, and then each job that it is asked. A job is a function and its arguments."""

    def __init__(self, first: Job, front: Sequence[Path]) -> None:
        # Never a fork of this process, since neither CUDA nor the threads of a test run survive one.
        is_forked = _has_server and not any((folder / "torch").exists() for folder in front)
        context: Any = multiprocessing.get_context("forkserver" if is_forked else "spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs, dict(os.environ), first])
        with theirs, _statuses:
            self._process.start()

    @property
    def status(self) -> int | None:
        with _statuses:
            return self._process.exitcode  # type: ignore[no-any-return]

    def ask(self, job: Job) -> Any:
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(job)
            # A child of the worker may hold the pipe open after its death.
            while not self._pipe.poll(0.1) and self.status is None:
                pass
            if self._pipe.poll():
                return self._pipe.recv()
        raise DiedError(self._process.pid, self.join())

    def kill(self) -> None:
        with _statuses:
            if self._process.exitcode is None:
                self._process.kill()

    def join(self) -> int:
        while (status := self.status) is None:
            multiprocessing.connection.wait([self._process.sentinel], 0.01)
        self._pipe.close()
        return status


def _serve(pipe: multiprocessing.connection.Connection, environment: dict[str, str], first: Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, daemon=True).start()
    # The server's own is from before the case files could change it.
    os.environ.clear()
    os.environ.update(environment)
    operator.call(*first)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(operator.call(*pipe.recv()))


def _follow_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def share_imports() -> None:
    """From now on, workers start with torch imported. For commands only: a process has one fork server."""
    from unittest import mock

    global _has_server
    multiprocessing.set_forkserver_preload(["harness.preloaded"])
    # A safe path keeps the files of the working folder from hiding the modules that torch imports.
    environment = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Its socket's path has a length limit, which a long TMPDIR passes.
    with mock.patch.dict(os.environ, environment), contextlib.suppress(OSError):
        multiprocessing.forkserver.ensure_running()
        _has_server = True
