"""How a worker comes to be: spawned, or forked from a server that has imported the heavy libraries once."""

import contextlib
import multiprocessing.forkserver
import os
import threading
from collections.abc import Sequence
from multiprocessing import connection, popen_forkserver
from multiprocessing.context import BaseContext, ForkServerContext, ForkServerProcess, SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

LEFT = 256
_has_server = False
_polling = threading.Lock()


class _Worker(BaseProcess):
    """Pebble overlooks an exit with status 0, and would wait for that worker's job for ever."""

    @property
    def exitcode(self) -> int | None:
        return LEFT if super().exitcode == 0 else super().exitcode


class _Spawned(_Worker, SpawnProcess):
    pass


class _Forked(_Worker, ForkServerProcess):
    class _Popen(popen_forkserver.Popen):
        def poll(self, flag: int = os.WNOHANG) -> int | None:
            """The status can be read once, and any thread that starts a process polls all the others."""
            if flag != os.WNOHANG:
                connection.wait([self.sentinel])
            with _polling:
                return super().poll()

    def run(self) -> None:
        os.environ.pop("PYTHONSAFEPATH", None)
        super().run()


def share_imports() -> None:
    """From now on, workers start with torch imported. For commands only: a process has one fork server.

    Nothing that a cache key covers may be imported there, since a worker could not tell that it has changed since.
    """
    from unittest import mock

    global _has_server
    multiprocessing.set_forkserver_preload(["ml_dtypes", "torch"])
    # A safe path keeps the files of the working folder from hiding the modules that torch imports.
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {"PYTHONSAFEPATH": "1"}
    # Its socket's path has a length limit, which a long TMPDIR passes.
    with mock.patch.dict(os.environ, environment), contextlib.suppress(OSError):
        multiprocessing.forkserver.ensure_running()
        _has_server = True


def context_for(front: Sequence[Path]) -> BaseContext:
    """Never a fork of this process, since neither CUDA nor the threads of a test run survive one."""
    is_forked = _has_server and not any((folder / "torch").exists() for folder in front)
    context: Any = ForkServerContext() if is_forked else SpawnContext()
    context.Process = _Forked if is_forked else _Spawned
    return context  # type: ignore[no-any-return]
