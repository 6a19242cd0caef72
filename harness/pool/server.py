"""A process that imports the heavy libraries once, and from which workers are forked."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Self

from harness.core import Outcome, digest
from harness.core.errors import GoldenError
from harness.core.files import write_atomically
from harness.core.messages import gist
from harness.pool import spare, worker
from harness.pool.process import DiedError, Job, Process

_OWN_FAULT = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS, signal.SIGTRAP}


class Server:
    """It starts with its first worker, runs `setup` and then the `loads`, and is started anew if it dies.

    Those only save time: if one leaves it dead or unfit to fork, it does without them. With `echo`, workers print
    to the terminal. With a `parent`, it is itself forked from that server, unless it is given a `ready` process.
    """

    def __init__(
        self,
        scratch: Path,
        setup: Job,
        *loads: Job,
        echo: bool = False,
        parent: Self | None = None,
        ready: Process | None = None,
    ) -> None:
        self._scratch, self._environment = Path(tempfile.mkdtemp(dir=scratch)), dict(os.environ)
        self._setup, self._preloads, self._echo, self._parent = setup, loads, echo, parent
        self._process: Process | None = None
        self._path, self._spare = sys.path.copy(), ready if parent else spare.take()
        self._starting, self._is_closed = threading.Lock(), False

    def start(self) -> Process:
        with self._starting:
            while self._process is None or self._process.status is not None:
                self._start()
            return self._process

    def fork(self) -> Process:
        process = Process(self.start())
        if not self._echo:
            process.ask((worker.log_output,))
        return process

    def _start(self) -> None:
        if not self._is_closed:
            self._process = process = self._spare or (self._parent.fork() if self._parent else Process())
            self._spare = None
        if self._is_closed:
            self.close()
            raise GoldenError("the session has ended")
        process.ask((worker.enter_server, self._scratch, self._environment, self._path))
        if not self._echo:
            process.ask((worker.log_output,))
        process.ask(self._setup)
        try:
            if all(process.ask((worker.preload, *job)) for job in self._preloads):
                return
        except DiedError as death:
            # For the note that it leaves to the workers.
            with contextlib.suppress(OSError):
                self.cause_of(death)
        process.end()
        self._preloads = ()

    def close(self) -> None:
        """Its workers die with it."""
        self._is_closed = True
        for process in filter(None, [self._process, self._spare]):
            process.end()

    def cause_of(self, death: DiedError) -> Outcome:
        number = -death.status
        if number == signal.SIGALRM:
            return Outcome("timed-out", "it ran past its time limit (the ini option golden_timeout)")
        log = self._scratch / f"{death.pid}.log"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        last_words = f": {gist(lines[-1])}" if lines else ""
        if not self._is_closed and (marker := self._scratch / f"{death.pid}.importing").exists():
            # Told to the other workers, each of which would take seconds to die of it too.
            text = os.fsdecode(marker.read_bytes()) + last_words
            write_atomically(self._scratch / f"{digest(marker.read_bytes())}.broken", os.fsencode(text))
            return Outcome("error", text)
        if number in _OWN_FAULT:
            return Outcome("crashed", signal.Signals(number).name + last_words * (number == signal.SIGABRT))
        how = f"was killed by {signal.Signals(number).name}" if number > 0 else f"exited with status {death.status}"
        return Outcome("error", f"the worker {how}{last_words}")
