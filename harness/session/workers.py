"""The servers and pools of a session, which last as long as it does."""

import atexit
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core import Cell, Outcome, Target
from harness.pool.pool import Pool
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
        self._context, self._cores, self._overlay = context, cores, overlay
        self._toolchain: Server | None = None
        self._plain = Server(context.folder, (jobs.enter_plain, context), echo=context.echo)
        self._judges: Server | None = None
        self._pools: dict[str, Pool] = {}
        # After Ctrl-C, the thread that owns them may never get to close them.
        atexit.register(self.close)

    def expect(self, targets: Iterable[Target]) -> Server:
        """The first call says what the server imports."""
        if self._toolchain is None:
            context, parent = self._context, self._overlay.with_torch
            setup = jobs.enter_toolchain, context, self._overlay.folders, ["torch"] if parent else []
            preloads = [(jobs.started, target) for target in sorted(targets)]
            self._toolchain = Server(context.folder, setup, *preloads, echo=context.echo, parent=parent)
        return self._toolchain

    def pool(self, title: str, size: float, warm_up: Job = NOTHING, server: Server | None = None) -> Pool:
        """With at least so many workers, as far as there are cores."""
        if title not in self._pools:
            self._pools[title] = Pool(server or self.expect(()), f"{title} {self._overlay.label}".strip(), warm_up)
        self._pools[title].grow(min(self._cores, round(size)))
        return self._pools[title]

    def runners(self, size: float, warm_up: Job = NOTHING) -> Pool:
        """For programs. In a fork that has the compilers loaded, the CUDA driver may die of a kernel's fault."""
        return self.pool("running", size, warm_up, self._plain)

    def judges(self, cells: Sequence[Cell], *, only_first: bool = False) -> Pool:
        """The first can load the project while the compilers work."""
        size = min(self._cores, math.ceil(len(cells) / _CELLS_PER_JUDGE))
        if self._judges is None:
            setup = jobs.enter_judges, self._cores // size
            self._judges = Server(self._context.folder, setup, echo=self._context.echo, parent=self._plain)
        warm_up = jobs.load_rules, cells[0].origin, cells[0].target
        return self.pool("judging", 1 if only_first else size, warm_up, self._judges)

    def with_references(self, work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The value of `work` for each call, which is a cell and further arguments, or an Outcome where it failed."""
        if not calls:
            return []
        pool, values = self.judges([each[0] for each in calls]), dict[int, Any]()

        def submit(indexes: range) -> None:
            part = [(calls[index][0].origin, calls[index][0].target, calls[index][1:]) for index in indexes]
            pool.submit(indexes, jobs.with_references, work, part)

        # Neighbours share their inputs and ledgers.
        step = min(_MOST_CELLS_PER_JOB, math.ceil(len(calls) / (8 * self._cores)))
        for start in range(0, len(calls), step):
            submit(range(len(calls))[start : start + step])
        for indexes, reply in pool.finished():
            if isinstance(reply, Outcome) and len(indexes) > 1:
                for index in indexes:
                    submit(range(index, index + 1))
            else:
                values.update(zip(indexes, [reply] if isinstance(reply, Outcome) else reply, strict=True))
        return [values[index] for index in range(len(calls))]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.dismiss()
        while self._pools:
            self._pools.popitem()[1].join()
        for server in filter(None, [self._toolchain, self._judges, self._plain]):
            server.close()
        # Last, so that it is finished at exit if Ctrl-C comes meanwhile.
        atexit.unregister(self.close)
