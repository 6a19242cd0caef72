"""The second stage: gives each task its result, from a run, the simulator or the record."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.core import Blobs, Cell, Evidence, Outcome, Program, Result, Target, Task
from harness.pool.pool import Pool
from harness.pool.process import Job
from harness.run import runner
from harness.session import jobs, router
from harness.session.awaited import Awaited
from harness.session.workers import Workers

_MOST_GPU_WORKERS = 7
_TORCH_JOBS_PER_WORKER = 500


@dataclass(frozen=True)
class _Lane:
    """A pool, which gets a worker for so many waiting jobs: a worker first pays for case files or a CUDA context."""

    title: str
    jobs_per_worker: int
    most_workers: int | None = None
    runs_builders: bool = False


# Plain launches queue for one GPU, while the driver's compiler and the simulator work on the CPU.
_LAUNCHING = _Lane("running", 180, _MOST_GPU_WORKERS)
_TRANSLATING = _Lane("simulating", 30)


def _lane_of(way: Evidence) -> _Lane:
    return _LAUNCHING if way == "ran" else _TRANSLATING


@dataclass(frozen=True, eq=False)
class _Launcher:
    """A variant that goes through its toolchain's own launcher, on hardware or else under the stand-in for a GPU."""

    cell: Cell
    variant: str
    is_modelled: bool
    is_cached: bool

    @property
    def lane(self) -> _Lane:
        """A @tilelang.jit kernel remembers its first target, and the stand-in never leaves its worker."""
        target = self.cell.target
        title = f"simulating {target}" if self.is_modelled else f"running {target.backend}"
        return _Lane(title, _TORCH_JOBS_PER_WORKER if target.backend == "torch" else 3, runs_builders=True)

    @property
    def job(self) -> Job:
        if self.is_modelled:
            return jobs.model_wrapper, self.cell.origin, self.cell.target, self.variant
        if self.is_cached:
            return jobs.run_cached_launcher, self.cell.origin, self.cell.target, self.variant
        return jobs.with_kernel, self.cell.origin, self.cell.target, jobs.run_launcher, self.variant


class Running:
    """The very same program on the same inputs runs once."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._replies, self._sent = Awaited[object, Any](), set[object]()
        self._backlog = Counter[_Lane]()

    def start_cuda(self, way: Evidence, programs: int) -> None:
        """Opens the contexts for about so many."""
        lane = _lane_of(way)
        size = min(programs / lane.jobs_per_worker, _MOST_GPU_WORKERS)
        self._workers.plain_pool(lane.title, size, (runner.start_cuda,))

    def start(
        self,
        task: Task,
        cell: Cell | None,
        way: Result | Evidence | None,
        then: Callable[[Result], None],
        source: Blobs,
        block: int | None = None,
    ) -> None:
        """`way` is the router's. `then` gets the result, now or while the workers are waited for."""
        if isinstance(way, Result):
            return then(way)
        steps = {name: _step(task, name, cell, way, source, block) for name in task.variants}
        awaited = [each for each in steps.values() if not isinstance(each, Outcome)]
        for step in awaited:
            if step not in self._sent:
                self._send(step)

        def finish() -> None:
            replies = {name: it if isinstance(it, Outcome) else self._replies.values[it] for name, it in steps.items()}
            then(runner.result_of(task, way, replies))

        self._replies.when(awaited, finish)

    def _send(self, step: runner.Run | _Launcher) -> None:
        if isinstance(step, _Launcher):
            lane, job = step.lane, step.job
        else:
            lane, job = _lane_of(step.evidence), (jobs.run_program, step)
        self._sent.add(step)
        self._backlog[lane] += 1
        self._pool(lane).submit(partial(self._receive, lane, step), *job)

    def _receive(self, lane: _Lane, step: object, reply: object) -> None:
        self._backlog[lane] -= 1
        if not self._backlog[lane]:
            # The others get its cores.
            for each in +self._backlog:
                self._pool(each)
        elif isinstance(reply, Outcome) and reply.kind in ("crashed", "timed-out"):
            # Its worker is gone, and a new one needs a second or two for its CUDA context.
            pool = self._pool(lane)
            pool.grow(min(pool.size + 1, self._workers.cores, _MOST_GPU_WORKERS))
        self._replies.put(step, reply)

    def _pool(self, lane: _Lane) -> Pool:
        """Pools work side by side. Where they want more than all cores, they share."""
        cores = self._workers.cores
        wishes = {
            each: min(count / each.jobs_per_worker, each.most_workers or cores, cores)
            for each, count in self._backlog.items()
        }
        size = wishes[lane] * min(1, 1.25 * cores / sum(wishes.values()))
        return (self._workers.pool if lane.runs_builders else self._workers.plain_pool)(lane.title, size)


def _step(
    task: Task, variant: str, cell: Cell | None, way: Evidence | None, source: Blobs, block: int | None
) -> Outcome | runner.Run | _Launcher:
    """The variant's outcome, if that is known already, or else a program or a launcher to run."""
    value, target = task.variants[variant], cell.target if cell else Target.parse(task.target)
    if isinstance(value, Outcome):
        return value
    if isinstance(value, Program):
        if way is None:
            return router.cannot_run(target, "it compiles, but ")
        return runner.Run(value, task.inputs, source, target, way, block)
    if cell is None:
        return Outcome("unchecked", f"it cannot travel in a bundle: {value.reason}")
    if way == "ran" or (way == "model" and router.is_wrapper(target, value)):
        return _Launcher(cell, variant, way == "model", router.may_cache_launcher(target, value))
    return router.cannot_run(target, f"{value.reason}, and ")
