"""The servers and pools of a session, which last as long as it does."""

import atexit
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness.core import Cell, Outcome, Target
from harness.pool import spare
from harness.pool.pool import Pool, Replies
from harness.pool.process import NOTHING, Job
from harness.pool.server import Server
from harness.session import jobs
from harness.session.context import Context

_CELLS_PER_JUDGE = 8
_MOST_CELLS_PER_JOB = 64


@dataclass(frozen=True)
class Overlay:
    """`folders` hold another release of a compiler, and go in front of the path. `with_torch` has imported torch."""

    folders: tuple[Path, ...] = ()
    label: str = ""
    with_torch: Server | None = None


class Workers:
    """Those that run builders are forked from a server that has imported the toolchain, and others from a plain one."""

    def __init__(self, context: Context, cores: int, overlay: Overlay) -> None:
        self.context, self.cores, self.overlay = context, cores, overlay
        self._replies, self._deferred = Replies(), list[Callable[[], None]]()
        self._toolchain: Server | None = None
        self._plain: Server | None = None
        self._judges: Server | None = None
        self._pools: dict[str, Pool] = {}
        # After Ctrl-C, the thread that owns them may never get to close them.
        atexit.register(self.close)

    def expect(self, targets: Iterable[Target]) -> Server:
        """The first call says what the server imports.

        It is no fork of the plain one: judges need another hash seed than builders, to notice inputs that rest on it.
        """
        if self._toolchain is None:
            context, parent = self.context, self.overlay.with_torch
            setup = jobs.enter_toolchain, context, self.overlay.folders, ["torch"] if parent else []
            preloads = [(jobs.started, target) for target in sorted(targets)]
            self._toolchain = Server(context.folder, setup, *preloads, echo=context.echo, parent=parent)
        return self._toolchain

    def pool(self, title: str, size: float, warm_up: Job = NOTHING, server: Server | None = None) -> Pool:
        """With at least so many workers, as far as there are cores."""
        if title not in self._pools:
            label = f"{title} {self.overlay.label}".strip()
            self._pools[title] = Pool(server or self.expect(()), label, warm_up, replies=self._replies)
        self._pools[title].grow(min(self.cores, round(size)))
        return self._pools[title]

    def _plain_server(self) -> Server:
        if self._plain is None:
            self._plain = Server(self.context.folder, (jobs.enter_plain, self.context), echo=self.context.echo)
        return self._plain

    def plain_pool(self, title: str, size: float, warm_up: Job = NOTHING) -> Pool:
        """For programs. In a fork that has the compilers loaded, the CUDA driver may die of a kernel's fault."""
        return self.pool(title, size, warm_up, self._plain_server())

    def judges(self, first: Cell, count: int, *, so_far: int = 1) -> Pool:
        """For about `count` cells, of which some are ready `so_far`. One judge loads the project meanwhile."""
        size = min(self.cores, math.ceil(count / _CELLS_PER_JUDGE))
        if self._judges is None:
            setup = jobs.enter_judges, self.context, self.cores // size
            plain, ready = self._plain_server(), spare.take_with_torch()
            self._judges = Server(self.context.folder, setup, echo=self.context.echo, parent=plain, ready=ready)
        warm_up = jobs.load_rules, first.origin, first.target
        return self.pool("judging", math.ceil(so_far / _CELLS_PER_JUDGE), warm_up, self._judges)

    def with_references(self, work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The value of `work` for each call, which is a cell and further arguments, or else an Outcome."""
        added = Calls(self, work, len(calls))
        for each in calls:
            added.add(*each)
        return added.values()

    def in_next_stage(self, function: Callable[..., None], *arguments: Any) -> None:
        """At once, or where stages may not overlap, when all jobs have ended and their fixtures are torn down."""
        if self.context.overlaps:
            function(*arguments)
        else:
            self._deferred.append(partial(function, *arguments))

    def wait(self) -> None:
        """Calls each job's tag with its value, until no job is left."""
        self._replies.wait()
        while self._deferred:
            due, self._deferred = self._deferred, []
            for each in due:
                each()
            self._replies.wait()

    def dismiss(self) -> None:
        """Starts to end them."""
        for pool in self._pools.values():
            pool.dismiss()

    def close(self) -> None:
        self.dismiss()
        while self._pools:
            self._pools.popitem()[1].join()
        for server in filter(None, [self._toolchain, self._judges, self._plain]):
            server.close()
        # Last, so that it is finished at exit if Ctrl-C comes meanwhile.
        atexit.unregister(self.close)


class Calls:
    """About so many calls of `work`, which runs references. They go to the judges in parts, as they are added."""

    def __init__(self, workers: Workers, work: Callable[..., Any], count: int) -> None:
        self._workers, self._work, self._count = workers, work, count
        self._calls: list[tuple[Cell, tuple[Any, ...]]] = []
        self._callbacks: list[Callable[[Any], None]] = []
        self._values: dict[int, Any] = {}
        # Neighbours share their inputs and ledgers.
        self._sent, self._step = 0, min(_MOST_CELLS_PER_JOB, math.ceil(count / (8 * workers.cores)))

    def add(self, cell: Cell, *arguments: Any, then: Callable[[Any], None] = lambda _: None) -> None:
        """`then` gets the value, while the workers are waited for."""
        self._calls.append((cell, arguments))
        self._callbacks.append(then)
        if len(self._calls) - self._sent >= self._step:
            self.send_the_rest()

    def values(self) -> list[Any]:
        """In order, with an Outcome for each that failed."""
        self.send_the_rest()
        self._workers.wait()
        return [self._values[index] for index in range(len(self._calls))]

    def send_the_rest(self) -> None:
        if indexes := range(self._sent, len(self._calls)):
            self._sent = indexes.stop
            self._send(indexes)

    def _send(self, indexes: range) -> None:
        part = [(cell.origin, cell.target, arguments) for cell, arguments in self._calls[indexes.start : indexes.stop]]
        pool = self._workers.judges(self._calls[0][0], self._count, so_far=len(self._calls))
        pool.submit(partial(self._receive, indexes), jobs.with_references, self._work, part)

    def _receive(self, indexes: range, reply: Any) -> None:
        if isinstance(reply, Outcome) and len(indexes) > 1:
            for index in indexes:
                self._send(range(index, index + 1))
        else:
            for index, value in zip(indexes, [reply] if isinstance(reply, Outcome) else reply, strict=True):
                self._values[index] = value
                self._callbacks[index](value)
