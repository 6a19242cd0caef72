"""Expendable worker processes. A job that kills its worker fails alone."""

import atexit
import ctypes
import gc
import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from harness import backends
from harness.backends.base import Toolchain, is_within, locate
from harness.backends.patches import watch
from harness.core.errors import CrashedError, GoldenError, RefusedError, UncheckedError, explain, is_skip
from harness.core.files import write_atomically
from harness.core.messages import gist
from harness.core.records import Outcome, digest
from harness.core.targets import Target
from harness.pool.process import DiedError, Job, Worker

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OWN_FAULT = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS, signal.SIGTRAP}
_retired = False
_front: Sequence[Path] = ()
_closers: list[Callable[[], None]] = []
_CLOSING_SECONDS = 30


class UnfitError(BaseException):
    """This worker's past bars it from the job, which goes to a fresh one."""


class Pool:
    """Jobs are submitted with a tag. `finished` yields each tag with the job's value, or an Outcome if it failed."""

    def __init__(self, scratch: Path, *, echo: bool = False, front: Sequence[Path] = ()) -> None:
        """It has one worker until `working` asks for more. Workers import from `front` before anywhere else."""
        self._scratch, self._echo, self._front = Path(tempfile.mkdtemp(dir=scratch)), echo, front
        self._jobs: queue.SimpleQueue[tuple[Job, Callable[[Any], None]] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._waiting = 0
        self._threads: list[threading.Thread] = []
        self._workers: set[Worker] = set()
        self._with_closers: set[Worker] = set()
        self._hiring, self._is_closed = threading.Lock(), False
        # After Ctrl-C, the thread that owns a pool may never get to close it.
        atexit.register(self.close)
        self._grow(1)

    def warm_up(self, *job: Any) -> None:
        """A job whose answer nobody awaits. Its failure shows again, and is reported, in the first real job."""
        self._jobs.put((job, lambda _: None))

    @contextmanager
    def working(self, size: int, title: str) -> Iterator["Pool"]:
        try:
            self._grow(size)
            with tqdm(total=0, desc=title, unit="job", delay=2, leave=False, disable=None) as self._bar:
                yield self
            self._dismiss()
        finally:
            self.close()

    def _dismiss(self) -> None:
        """Lets idle workers clean up after the project's fixtures."""
        for worker in list(self._with_closers) if not self._waiting else ():
            with suppress(DiedError):
                worker.ask((_close,))

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._hiring:
            self._is_closed = True
            # All at once, since a CUDA context takes a while to go.
            for worker in self._workers:
                worker.kill()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def submit(self, tag: Any, *job: Any) -> None:
        self._waiting += 1
        self._bar.total = (self._bar.total or 0) + 1
        self._jobs.put((job, lambda value: self._done.put((tag, value))))

    def finished(self) -> Iterator[tuple[Any, Any]]:
        """Jobs may be submitted meanwhile."""
        while self._waiting:
            reply = self._done.get()
            self._waiting -= 1
            self._bar.update()
            yield reply

    def _grow(self, size: int) -> None:
        while len(self._threads) < size:
            thread = threading.Thread(target=self._feed, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _feed(self) -> None:
        """Give one worker a job at a time, and replace it when it is gone."""
        worker = None
        while (item := self._jobs.get()) and not self._is_closed:
            job, answer = item
            try:
                value: Any = UnfitError
                while value is UnfitError:
                    if worker is None or worker.status is not None:
                        worker = self._replacement(worker)
                    value, is_retired, has_closers = worker.ask((_work, *job))
                    if is_retired:
                        worker.kill()
                        worker.join()
                    elif has_closers:
                        self._with_closers.add(worker)
            except DiedError as death:
                value = attempt(self._cause_of, death)
            except Exception as error:
                value = Outcome("error", f"no worker could take it: {explain(error)}")
            answer(value)
        if worker:
            worker.join()

    def _replacement(self, old: Worker | None) -> Worker:
        with self._hiring:
            if self._is_closed:
                raise GoldenError("the pool is closed")
            new = Worker((_enter, self._scratch, self._echo, self._front), self._front)
            self._workers = self._workers - {old} | {new}
            return new

    def _cause_of(self, death: DiedError) -> Outcome:
        number = -death.status
        if number == signal.SIGALRM:
            return Outcome("timed-out", "it ran past its time limit (the ini option golden_timeout)")
        log = self._scratch / f"{death.pid}.log"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        last_words = f": {gist(lines[-1])}" if lines else ""
        if (marker := self._scratch / f"{death.pid}.importing").exists():
            # Told to the other workers, each of which would take seconds to die of it too.
            text = os.fsdecode(marker.read_bytes()) + last_words
            write_atomically(self._scratch / f"{digest(marker.read_bytes())}.broken", os.fsencode(text))
            return Outcome("error", text)
        if number in _OWN_FAULT:
            return Outcome("crashed", signal.Signals(number).name + last_words * (number == signal.SIGABRT))
        how = f"was killed by {signal.Signals(number).name}" if number > 0 else f"exited with status {death.status}"
        return Outcome("error", f"the worker {how}{last_words}")


def _enter(scratch: Path, echo: bool, front: Sequence[Path]) -> None:
    if not scratch.exists():  # Ctrl-C came while this worker started.
        raise SystemExit(1)
    if front:
        _put_in_front(front)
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
    watch.start(preloaded=["torch"] * ("harness.preloaded" in sys.modules))
    if not echo:
        log = os.open(scratch / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)


def _put_in_front(folders: Sequence[Path]) -> None:
    global _front
    _front = folders
    sys.path[:0] = map(str, folders)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    for backend in map(backends.get, backends.names()):
        if backend.locators and is_within(backend.packages[0], folders):
            for name in backend.locators:
                os.environ.pop(name, None)
    # The harness has imported this environment's copy, which may be too old for the release.
    if any((folder / "typing_extensions.py").exists() for folder in folders):
        sys.modules.pop("typing_extensions", None)


def _work(*job: Any) -> tuple[Any, bool, bool]:
    try:
        value = attempt(*job)
    except UnfitError:
        value = UnfitError
        retire()
    if _retired:
        _close()
    return value, _retired, bool(_closers)


def at_close(closer: Callable[[], None]) -> None:
    _closers.append(closer)


def _close() -> None:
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
    """The signal's default action ends the process, which works even inside native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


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


@cache
def started(target: Target) -> Toolchain | Outcome:
    """Import a backend, once for each worker."""
    try:
        backend = backends.get(target.backend)
        # The finder of an editable install can come before sys.path.
        for package in backend.packages if _front else ():
            if (found := locate(package)) != locate(package, _front):
                raise GoldenError(f"Python finds {package} at {found and found[1]}, and not in {_front[0]}")
        with importing(f"{target.backend} is installed but dies as it starts"), watch.trusting():
            return backend.start(target)
    except (UncheckedError, GoldenError) as error:
        return outcome_of(error)
    except Exception as error:
        return Outcome("error", f"{target.backend} is installed but does not start: {explain(error)}")
