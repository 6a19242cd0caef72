"""Takes cells through the stages: build, run and judge."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from harness import backends
from harness.core import Blobs, Cell, Outcome, Result, Target, Task
from harness.core.errors import UncheckedError
from harness.core.settings import cores as all_cores
from harness.session import jobs, router, trials
from harness.session.building import Build, StandIns, Variant, builders
from harness.session.checking import Checked, nothing_to_judge, without_judge
from harness.session.context import Context
from harness.session.diagnosis import Block
from harness.session.running import Running
from harness.session.trying import Trying
from harness.session.workers import Calls, Overlay, Workers

_Wish = Callable[[Target], bool]


class Session:
    """Its workers last until it is closed."""

    def __init__(self, context: Context, overlay: Overlay | None = None, cores: int | None = None) -> None:
        self.context, self.blobs, self.cores = context, context.blobs, cores or all_cores()
        self.workers = Workers(context, self.cores, overlay or Overlay())
        self._running = Running(self.workers)
        # Why each of these was traced anew, as its last trace told.
        self.unaccountable: dict[Variant, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def results(
        self,
        cells: Sequence[Cell],
        *,
        native: bool = False,
        is_asked_for: _Wish = lambda _: True,
        then: Callable[[Cell, Result], None] = lambda *_: None,
    ) -> list[Result]:
        """By each cell's strongest evidence. Unless they are asked for, cells that cannot run here are not built.

        `then` gets each as soon as it is final. They lack the stamp that they need to travel, which is slow to take.
        """
        memo, stand_ins = trials.Trials(), self._stand_ins(cells, native=native, is_asked_for=is_asked_for)
        present = {name for name in {cell.target.backend for cell in cells} if not backends.get(name).missing()}
        idle = [cell for cell, each in stand_ins.items() if isinstance(each, Outcome)]
        tried = [cell for cell in idle if cell.target.backend in present and memo.is_due(cell)]
        on_gpu = [] if self.context.simulates else [cell for cell in cells if cell.target.is_gpu]
        # A warm run waits longest for its CUDA context.
        for way, count in Counter(router.way_to_run(cell.target) for cell in on_gpu if cell not in stand_ins).items():
            if way:
                self._running.start_cuda(way, count)
        build = Build(self.workers, cells, stand_ins, tried)
        # Ahead of the judges, since the first server gets the head start.
        if targets := build.toolchains(will_run=True):
            self.workers.expect(targets)
        if judged := [cell for cell in cells if not isinstance(stand_ins.get(cell), Outcome)] + tried:
            self.workers.judges(judged[0], len(judged))
        results = dict[Cell, Result]()

        def run(cell: Cell, task: Task) -> None:
            way = router.route(task, cell, self.context.store, simulates=self.context.simulates)
            self._running.start(task, cell, way, partial(receive, cell), self.blobs)

        def receive(cell: Cell, result: Result) -> None:
            result = replace(result, is_native=native)
            if result.kinds <= {"unchecked", "refused"} and cell.target.backend in present and memo.is_due(cell):
                trying.add(cell, result, was_built=cell not in stand_ins)
            else:
                self.workers.in_next_stage(keep, cell, result)

        def keep(cell: Cell, result: Result) -> None:
            results[cell] = result
            then(cell, result)

        trying = Trying(self.workers, memo, keep)
        build.start(partial(self.workers.in_next_stage, run))
        self.workers.wait()
        trying.finish(build.failures())
        return [results[cell] for cell in cells]

    def build(self, cells: Sequence[Cell], *, is_draft: bool = False) -> list[Task]:
        """Whether or not this machine can run them. A draft is quicker, but may compile what TileLang would not."""
        build = Build(self.workers, cells, self._stand_ins(cells, native=False, is_asked_for=lambda _: True))
        self.unaccountable |= build.unaccountable
        tasks: dict[Cell, Task] = {}
        self.workers.expect(build.toolchains(will_run=False))
        build.start(tasks.__setitem__, is_draft=is_draft)
        self.workers.wait()
        return [replace(tasks[cell], stamp=cell.origin.stamp) for cell in cells]

    def sources(self, variants: Sequence[Variant]) -> dict[Variant, str | Outcome]:
        """What the compiler generates for each. They are lowered anew, since a build keeps only machine code."""
        self.workers.expect({cell.target for cell, _ in variants})
        pool = builders(self.workers, len(variants))
        for cell, name in variants:
            pool.submit((cell, name), jobs.with_kernel, cell.origin, cell.target, jobs.generated, name)
        return dict(pool.replies.finished())

    def _stand_ins(self, cells: Sequence[Cell], *, native: bool, is_asked_for: _Wish) -> StandIns:
        folders = self.workers.overlay.folders
        missing = {name: backends.get(name).missing(folders) for name in {cell.target.backend for cell in cells}}
        asked = {target: is_asked_for(target) for target in {cell.target for cell in cells}}
        found = {
            cell: router.instead_of_build(
                cell, missing[cell.target.backend], native=native, is_asked_for=asked[cell.target]
            )
            for cell in cells
        }
        return {cell: each for cell, each in found.items() if each is not None}

    def run(
        self,
        tasks: Sequence[Task],
        cells: Sequence[Cell] | None = None,
        *,
        source: Blobs | None = None,
        block: int | None = None,
        simulates: bool = False,
    ) -> list[Result]:
        """Give the `cells` of the tasks, or else the `source` that holds their bundle's programs and inputs."""
        known: Sequence[Cell | None] = cells or [None for _ in tasks]
        results: dict[int, Result] = {}
        for index, (task, cell) in enumerate(zip(tasks, known, strict=True)):
            way = router.route(task, cell, None, simulates=simulates or self.context.simulates)
            self._running.start(task, cell, way, partial(results.__setitem__, index), source or self.blobs, block)
        self.workers.wait()
        return [results[index] for index in range(len(tasks))]

    def check(self, results: Sequence[tuple[Cell, Result, Blobs]]) -> list[Checked]:
        """Judges each result, whose bits lie in those blobs."""
        judging = Judging(self, len(results))
        for each in results:
            judging.add(*each)
        return [checked for *_, checked in judging.finish()]

    def run_block(self, cell: Cell, block: Block) -> dict[str, str]:
        """Each variant's bits, if this machine is of that target."""
        with contextlib.suppress(UncheckedError):
            if router.way_to_run(target := Target.parse(block.target)) == "ran":
                cells = [cell.origin.cell(target)]
                (result,) = self.run(self.build(cells), cells, block=block.number)
                return {name: each.bits for name, each in result.outcomes.items() if each.bits}
        return {}


class Judging:
    """The last stage, for about so many results. Judges start on the first while the others are still being made.

    `then` gets each verdict as it comes, but for those that need a further run.
    """

    def __init__(
        self, session: Session, count: int, then: Callable[[Cell, Result, Checked], None] = lambda *_: None
    ) -> None:
        self._session, self._calls, self._then = session, Calls(session.workers, jobs.check, count), then
        self._added: list[tuple[Cell, Result, Blobs, Outcome | None]] = []

    def add(self, cell: Cell, result: Result, source: Blobs) -> None:
        self._added.append((cell, result, source, stop := nothing_to_judge(result)))

        def announce(reply: Checked | Outcome) -> None:
            if isinstance(reply, Outcome) or not reply.wanted_blocks:
                self._then(cell, result, self._settled(cell, result, source, reply))

        if stop:
            announce(stop)
        else:
            self._calls.add(cell, result, source, {}, then=announce)

    def finish(self) -> list[tuple[Cell, Result, Blobs, Checked]]:
        """In the order in which they were added."""
        replies = iter(self._calls.values())
        return [
            (cell, result, source, self._settled(cell, result, source, stop or next(replies)))
            for cell, result, source, stop in self._added
        ]

    def _settled(self, cell: Cell, result: Result, source: Blobs, reply: Any) -> Checked:
        if isinstance(reply, Checked) and reply.wanted_blocks:
            blocks = {block: self._session.run_block(cell, block) for block in reply.wanted_blocks}
            (reply,) = self._session.workers.with_references(jobs.check, [(cell, result, source, blocks)])
        return without_judge(cell, reply) if isinstance(reply, Outcome) else reply
