"""Workers that take jobs from one queue. A job that kills its worker fails alone."""

import contextlib
import functools
import itertools
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any

from tqdm import tqdm

from harness.core import Outcome
from harness.core.errors import explain
from harness.pool import worker
from harness.pool.process import NOTHING, DiedError, Job, Process
from harness.pool.server import Server


class Replies:
    """What one pool or several have finished. It is for one thread."""

    def __init__(self) -> None:
        self.done: queue.SimpleQueue[tuple[Pool, Any, Any]] = queue.SimpleQueue()
        self.waiting = Counter["Pool"]()

    def finished(self) -> Iterator[tuple[Any, Any]]:
        """Each job's tag with its value, or with an Outcome if it failed. Jobs may be submitted meanwhile."""
        with tqdm(unit="job", delay=2, leave=False, disable=None) as bar:
            while count := self.waiting.total():
                if not bar.disable:
                    bar.desc, bar.total = ", ".join(each.title for each in +self.waiting), bar.n + count
                pool, tag, value = self.done.get()
                self.waiting[pool] -= 1
                bar.update()
                yield tag, value
                if self.waiting[pool] < pool.size / 2:
                    pool.on_idle()
        # The next stage's workers may need what these ones' fixtures hold.
        for pool in self.waiting:
            pool.close_fixtures()

    def wait(self) -> None:
        """For jobs whose tags are functions, each of which gets its job's value."""
        for then, value in self.finished():
            then(value)


class Pool:
    """Jobs are submitted with a tag, which comes back through `replies`.

    A worker runs `warm_up` as it is hired, before it takes a job. A failure there shows again in the first real one.
    Pools that are given the same `turns` together run no more jobs at once than that has threads.
    """

    def __init__(
        self,
        server: Server,
        title: str = "",
        warm_up: Job = NOTHING,
        turns: Executor | None = None,
        replies: Replies | None = None,
    ) -> None:
        self._server, self._warm_up, self._turns = server, warm_up, turns
        self.title, self.replies = title, replies or Replies()
        self._jobs, self._places = queue.PriorityQueue[tuple[bool, int, tuple[Any, Job] | None]](), itertools.count()
        self._is_closed = False
        # Called whenever a job ends and leaves most workers with nothing to do.
        self.on_idle: Callable[[], None] = lambda: None
        self._threads: list[threading.Thread] = []
        # By worker, whether it has the project's fixtures to tear down.
        self._workers: dict[Process, bool] = {}

    @property
    def size(self) -> int:
        return len(self._threads)

    def grow(self, size: int) -> None:
        while len(self._threads) < max(size, 1):
            self._threads.append(threading.Thread(target=self._feed, daemon=True))
            self._threads[-1].start()

    @contextlib.contextmanager
    def staffed(self, size: int) -> Iterator[None]:
        try:
            self.grow(size)
            yield
        finally:
            self.dismiss()
            self.join()

    def submit(self, tag: Any, *job: Any, is_urgent: bool = False) -> None:
        """Jobs start in the order in which they come, but urgent ones ahead of all others."""
        self.replies.waiting[self] += 1
        self._jobs.put((not is_urgent, next(self._places), (tag, job)))

    def close_fixtures(self) -> None:
        for process in [each for each, has_closers in dict(self._workers).items() if has_closers]:
            with contextlib.suppress(DiedError):
                process.ask((worker.close,))

    def dismiss(self) -> None:
        """Starts to end the workers, all at once, since a CUDA context takes a while to go."""
        self._is_closed = True
        for process in list(self._workers):
            process.kill()
        for _ in self._threads:
            self._jobs.put((False, next(self._places), None))

    def join(self) -> None:
        """After `dismiss`. A server that is still starting is not waited for."""
        for thread in self._threads if self._workers else ():
            thread.join()

    def _feed(self) -> None:
        """Give one worker a job at a time, and replace it when it is gone."""
        process = self._run(None, self._warm_up)[0]
        while (item := self._jobs.get()[-1]) and not self._is_closed:
            run = functools.partial(self._run, process, item[1])
            process, value = self._turns.submit(run).result() if self._turns else run()
            self.replies.done.put((self, item[0], value))
            if process is None and not (self._jobs.empty() or self._is_closed):
                # No job should wait for a warm-up while other workers could take it.
                process = self._run(None, self._warm_up)[0]
        self._let_go(process)

    def _run(self, process: Process | None, job: Job) -> tuple[Process | None, Any]:
        """The worker that is left, and the job's value."""
        try:
            while True:
                if process is None or process.has_hung_up():
                    self._let_go(process)
                    self._workers[process := self._server.fork()] = False
                if self._is_closed:
                    return process, None
                reply = process.ask((worker.work, *job))
                self._workers[process] = reply.has_closers
                if reply.is_retired:
                    self._let_go(process)
                    process = None
                if not reply.is_unfit:
                    return process, reply.value
        except DiedError as death:
            self._let_go(process)
            return None, worker.attempt(self._server.cause_of, death)
        except Exception as error:
            return process, Outcome("error", f"no worker could take it: {explain(error)}")

    def _let_go(self, process: Process | None) -> None:
        if process:
            process.end()
            self._workers.pop(process, None)
