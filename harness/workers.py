"""Expendable worker processes. A job that kills its worker fails alone."""

import ctypes
import gc
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pebble
from tqdm import tqdm

from harness import backends
from harness.backends.base import Toolchain, locate
from harness.backends.refusals import gist
from harness.errors import CrashedError, GoldenError, RefusedError, UncheckedError, explain, is_skip
from harness.files import write_atomically
from harness.processes import LEFT, context_for
from harness.records import Outcome
from harness.targets import Target

_RETIRED = 75
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OWN_FAULT = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS, signal.SIGTRAP}
_retired = False
_front: Sequence[Path] = ()
# Its threads notice a death or a stop only this often.
pebble.CONSTS.sleep_unit = 0.01


class Pool:
    """Jobs are submitted with a tag. `finished` yields each tag with the job's value, or an Outcome if it failed."""

    def __init__(self, scratch: Path, *, echo: bool = False, front: Sequence[Path] = ()) -> None:
        """It has one worker until `working` asks for more. Workers import from `front` before anywhere else."""
        self._scratch = scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._done: queue.SimpleQueue[tuple[Any, tuple[Any, ...], Future[Any]]] = queue.SimpleQueue()
        self._waiting = 0
        context: Any = context_for(front)
        self._pool = pebble.ProcessPool(1, initializer=_enter, initargs=[scratch, echo, front], context=context)

    @property
    def is_whole(self) -> bool:
        """Pebble gives up a pool whose worker dies between jobs."""
        return self._pool.active

    def warm_up(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A job whose answer nobody awaits. Its failure shows again, and is reported, in the first real job."""
        self._pool.schedule(attempt, [function, *arguments])

    @contextmanager
    def working(self, size: int, title: str) -> Iterator["Pool"]:
        self._pool._pool_manager.worker_manager.workers_number = max(size, 1)
        try:
            with tqdm(total=0, desc=title, unit="job", delay=2, leave=False, disable=None) as self._bar:
                yield self
        finally:
            self.close()

    def close(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        # All at once: Pebble would wait for each in turn, and a CUDA context takes a while to go.
        for worker in list(self._pool._pool_manager.worker_manager.workers.values()):
            worker.kill()
        self._pool.join()
        # Its semaphores go now, and not in whichever thread collects garbage as Python exits.
        del self._pool

    def submit(self, tag: Any, function: Callable[..., Any], *arguments: Any) -> None:
        self._waiting += 1
        self._bar.total = (self._bar.total or 0) + 1
        job = (function, *arguments)
        self._pool.schedule(_work, list(job)).add_done_callback(lambda future: self._done.put((tag, job, future)))

    def finished(self) -> Iterator[tuple[Any, Any]]:
        """Jobs may be submitted meanwhile."""
        while self._waiting:
            tag, job, future = self._done.get()
            self._waiting -= 1
            self._bar.update()
            try:
                value = future.result()
            except pebble.ProcessExpired as death:
                if death.exitcode == _RETIRED:
                    self.submit(tag, *job)
                    continue
                value = self._cause_of(death)
            yield tag, value

    def _cause_of(self, death: pebble.ProcessExpired) -> Outcome:
        number = -death.exitcode
        if number == signal.SIGALRM:
            return Outcome("timed-out", "it ran past its time limit (the ini option golden_timeout)")
        log = self._scratch / f"{death.pid}.log"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        last_words = f": {gist(lines[-1])}" if lines else ""
        starting = self._scratch / f"{death.pid}.starting"
        if starting.exists():
            # Told to the other workers, each of which would take seconds to die of it too.
            text = f"{starting.read_text()} is installed but dies as it starts{last_words}"
            write_atomically(self._scratch / f"{starting.read_text()}.broken", text.encode())
            return Outcome("error", text)
        if number in _OWN_FAULT:
            return Outcome("crashed", signal.Signals(number).name + last_words * (number == signal.SIGABRT))
        how = (
            f"was killed by {signal.Signals(number).name}"
            if number > 0
            else f"exited with status {death.exitcode % LEFT}"
        )
        return Outcome("error", f"the worker {how}{last_words}")


def _enter(scratch: Path, echo: bool, front: Sequence[Path]) -> None:
    global _front
    if _front := front:
        sys.path[:0] = map(str, front)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    for name in backends.names():
        os.environ.update(backends.get(name).environment)
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Compilers free and retake memory all the time, and faulting it in again took a fifth of a build.
    for option, size in ((_M_TRIM_THRESHOLD, 1 << 29), (_M_MMAP_THRESHOLD, 1 << 25), (_M_TOP_PAD, 1 << 26)):
        ctypes.CDLL(None).mallopt(option, size)
    gc.freeze()
    gc.set_threshold(50_000)
    # TileLang logs through tqdm, whose default lock is a semaphore that a killed worker would leak.
    tqdm.set_lock(threading.RLock())
    if not echo:
        log = os.open(scratch / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _work(function: Callable[..., Any], *arguments: Any) -> Any:
    if _retired:
        os._exit(_RETIRED)
    return attempt(function, *arguments)


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's value, or the Outcome that its exception stands for."""
    try:
        return function(*arguments)
    except BaseException as error:  # Workers ignore Ctrl-C, so this is an exit or one of pytest's outcomes.
        return outcome_of(error)


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, RefusedError):
        return Outcome("refused", gist(str(error)))
    if isinstance(error, CrashedError):
        retire()
        return Outcome("crashed", gist(str(error)))
    return Outcome("unchecked", str(error)) if is_skip(error) else Outcome("error", explain(error))


def retire() -> None:
    """Hand the next job to a fresh worker: a CUDA fault is sticky, and a stray write may have hit anything."""
    global _retired
    _retired = True


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The signal's default action ends the process, which works even inside native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@cache
def started(target: Target) -> Toolchain | Outcome:
    """Import a backend, once for each worker."""
    scratch = Path(tempfile.gettempdir())
    if (broken := scratch / f"{target.backend}.broken").exists():
        return Outcome("error", broken.read_text())
    (starting := scratch / f"{os.getpid()}.starting").write_text(target.backend)
    try:
        backend = backends.get(target.backend)
        # The finder of an editable install can come before sys.path.
        for package in backend.packages if _front else ():
            if (found := locate(package)) != locate(package, _front):
                raise GoldenError(f"Python finds {package} at {found and found[1]}, and not in {_front[0]}")
        return backend.start(target)
    except (UncheckedError, GoldenError) as error:
        return outcome_of(error)
    except Exception as error:
        return Outcome("error", f"{target.backend} is installed but does not start: {explain(error)}")
    finally:
        starting.unlink()
