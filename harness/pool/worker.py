"""The inside of a worker."""

import ctypes
import gc
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from harness.core import Outcome, digest
from harness.core.errors import CrashedError, GoldenError, RefusedError, explain, is_skip
from harness.core.messages import gist
from harness.pool import garbage

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_retired = False
_closers: set[Callable[[], None]] = set()
_CLOSING_SECONDS = 30
# Not initialised, the toolkit's stub, and no device.
_DRIVER_IS_IDLE = (3, 34, 100)


class UnfitError(BaseException):
    """This worker's past bars it from the job, which goes to a fresh one."""


@dataclass(frozen=True)
class Reply:
    """`is_unfit` says that the job has no value, and must go to a fresh worker."""

    value: Any
    is_unfit: bool
    is_retired: bool
    has_closers: bool


def enter_server(scratch: Path, environment: dict[str, str], path: list[str]) -> None:
    # A server that was forked has its parent's, and a spare one has those of an earlier time.
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    # Compilers free and retake memory all the time, and faulting it in again took a fifth of a build.
    for option, size in ((_M_TRIM_THRESHOLD, 1 << 29), (_M_MMAP_THRESHOLD, 1 << 25), (_M_TOP_PAD, 1 << 26)):
        ctypes.CDLL(None).mallopt(option, size)
    gc.freeze()
    gc.set_threshold(50_000)
    # TileLang logs through tqdm, whose default lock is a semaphore that a killed worker would leak.
    tqdm.set_lock(threading.RLock())


def log_output() -> None:
    """Its last line may explain this process's death."""
    log = os.open(Path(tempfile.gettempdir(), f"{os.getpid()}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)


def preload(*job: Any) -> bool:
    """Whether this process can still be forked after the job. A fork cannot use a CUDA driver that has started."""
    with garbage.making_lasting_objects():
        attempt(*job)
    sys.stdout.flush()
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return not _retired
    return not _retired and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) in _DRIVER_IS_IDLE


def work(*job: Any) -> Reply:
    try:
        value, is_unfit = attempt(*job), False
    except UnfitError:
        value, is_unfit = None, True
        retire()
    if _retired:
        close()
    return Reply(value, is_unfit, _retired, bool(_closers))


def at_close(closer: Callable[[], None]) -> None:
    """It runs when the pool has no more jobs, or this worker retires."""
    _closers.add(closer)


def close() -> None:
    with time_limit(_CLOSING_SECONDS):
        while _closers:
            attempt(_closers.pop())


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's value, or the Outcome that its exception stands for."""
    try:
        return function(*arguments)
    except UnfitError:
        raise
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
    """The signal's default action ends the process, which works even inside native code. An outer limit is paused."""
    outer = signal.setitimer(signal.ITIMER_REAL, seconds)[0]
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)


@contextmanager
def importing(if_it_dies: str) -> Iterator[None]:
    """A worker's death inside is an error with these words, and no kernel's outcome."""
    scratch, words = Path(tempfile.gettempdir()), os.fsencode(if_it_dies)
    if (broken := scratch / f"{digest(words)}.broken").exists():
        raise GoldenError(os.fsdecode(broken.read_bytes()))
    (marker := scratch / f"{os.getpid()}.importing").write_bytes(words)
    try:
        yield
    finally:
        marker.unlink()
