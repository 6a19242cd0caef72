"""Takes cells through the stages: build, run and judge."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from msgspec.structs import replace

from harness import backends
from harness.build import batches, shortcuts
from harness.build.lowering import Pending, Prepared
from harness.build.shortcuts import Unaccountable
from harness.core import Blobs, Cell, Evidence, Native, Outcome, Program, Result, Target, Task
from harness.core.cache import trim
from harness.core.errors import UncheckedError
from harness.core.settings import cores as all_cores
from harness.declare.project import project_of
from harness.pool.pool import Pool
from harness.pool.process import Job
from harness.run import runner
from harness.session import jobs, router, trials
from harness.session.checking import Checked, nothing_to_judge, without_judge
from harness.session.context import Context
from harness.session.diagnosis import Block
from harness.session.workers import Overlay, Workers

# A worker pays for loading its case files, or for a CUDA context, before its first job.
_VARIANTS_PER_BUILDER = 6
_PROGRAMS_PER_WORKER = 300
_MOST_GPU_WORKERS = 6
_LAUNCHES_PER_WORKER = {"torch": 300}
_RUNNING = "running"

Variant = tuple[Cell, str]
_Wish = Callable[[Target], bool]
_StandIns = dict[Cell, Native | Outcome]
# The tasks, and by variant how the builders failed that were only tried.
_Built = tuple[list[Task], dict[Cell, dict[str, Outcome]]]


@dataclass(frozen=True)
class _Launcher:
    """A variant that goes through its toolchain's own launcher, on hardware or else under the stand-in for a GPU."""

    cell: Cell
    variant: str
    is_modelled: bool

    @property
    def pool(self) -> str:
        """A @tilelang.jit kernel remembers its first target, and the stand-in never leaves its worker."""
        return f"simulating {self.cell.target}" if self.is_modelled else f"{_RUNNING} {self.cell.target.backend}"

    @property
    def job(self) -> Job:
        if self.is_modelled:
            return jobs.model_wrapper, self.cell.origin, self.cell.target, self.variant
        return _job(self.cell, self.variant, jobs.run_launcher)


class Session:
    """Its workers last until it is closed."""

    def __init__(self, context: Context, overlay: Overlay | None = None, cores: int | None = None) -> None:
        self.context, self.blobs, self.cores = context, context.blobs, cores or all_cores()
        self.workers = Workers(context, self.cores, overlay or Overlay())
        self._overlay = overlay.folders if overlay else ()
        # The very same program on the same inputs runs once.
        self._outcomes: dict[object, Outcome] = {}
        # Why each of these was traced anew, as its last trace told.
        self.unaccountable: dict[Variant, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def results(
        self, cells: Sequence[Cell], *, native: bool = False, is_asked_for: _Wish = lambda _: True
    ) -> list[Result]:
        """By each cell's strongest evidence. Unless they are asked for, cells that cannot run here are not built."""
        memo, stand_ins = trials.Trials(), self._stand_ins(cells, native=native, is_asked_for=is_asked_for)
        present = {name for name in {cell.target.backend for cell in cells} if not backends.get(name).missing()}
        idle = [cell for cell, each in stand_ins.items() if isinstance(each, Outcome)]
        tried = [cell for cell in idle if cell.target.backend in present and memo.is_due(cell)]
        if judged := [cell for cell in cells if not isinstance(stand_ins.get(cell), Outcome)] + tried:
            self.workers.judges(judged, only_first=True)
        tasks, failures = self._build(cells, stand_ins, tried, will_run=True)
        results = dict(zip(cells, self.run(tasks, cells, use_records=True), strict=True))

        without_values = [cell for cell, result in results.items() if result.kinds <= {"unchecked", "refused"}]
        due = [cell for cell in without_values if cell.target.backend in present and memo.is_due(cell)]
        built = [cell for cell in due if cell not in failures]
        replies = self.workers.with_references(trials.try_reference, [(cell,) for cell in built])
        for cell, reply in zip(built, replies, strict=True):
            if reply and reply.kind != "unchecked":
                failures[cell] = dict.fromkeys(cell.variants, Outcome("error", reply.detail))
        for cell in failures.keys() & due:
            results[cell] = replace(results[cell], outcomes=results[cell].outcomes | failures[cell], evidence=None)
        memo.remember(cell for cell in due if cell not in failures)
        return [replace(each, is_native=native) for each in results.values()]

    def build(self, cells: Sequence[Cell], *, is_draft: bool = False) -> list[Task]:
        """Whether or not this machine can run them. A draft is quicker, but may compile what TileLang would not."""
        stand_ins = self._stand_ins(cells, native=False, is_asked_for=lambda _: True)
        return self._build(cells, stand_ins, [], will_run=False, is_draft=is_draft)[0]

    def sources(self, variants: Sequence[Variant]) -> dict[Variant, str | Outcome]:
        """What the compiler generates for each. They are lowered anew, since a build keeps only machine code."""
        self.workers.expect({cell.target for cell, _ in variants})
        pool = self.workers.pool("building", len(variants) / _VARIANTS_PER_BUILDER)
        for variant in variants:
            pool.submit(variant, *_job(*variant, jobs.generated))
        return dict(pool.finished())

    def _stand_ins(self, cells: Sequence[Cell], *, native: bool, is_asked_for: _Wish) -> _StandIns:
        missing = {name: backends.get(name).missing(self._overlay) for name in {cell.target.backend for cell in cells}}
        asked = {target: is_asked_for(target) for target in {cell.target for cell in cells}}
        found = {
            cell: router.instead_of_build(
                cell, missing[cell.target.backend], native=native, is_asked_for=asked[cell.target]
            )
            for cell in cells
        }
        return {cell: each for cell, each in found.items() if each is not None}

    def _build(
        self,
        cells: Sequence[Cell],
        stand_ins: _StandIns,
        tried: Sequence[Cell],
        *,
        will_run: bool,
        is_draft: bool = False,
    ) -> _Built:
        built = [cell for cell in cells if cell not in stand_ins]
        launched = [cell for cell, each in stand_ins.items() if isinstance(each, Native)]
        traced = [cell for cell in tried if backends.get(cell.target.backend).builds]
        keys = self._shortcut_keys(_variants(built))
        found = {each: shortcuts.find(key, self.blobs) for each, key in keys.items()}
        recalled = {each: value for each, value in found.items() if isinstance(value, Prepared)}
        self.unaccountable |= {each: it.reason for each, it in found.items() if isinstance(it, Unaccountable)}
        traced += [cell for cell, name in _variants(built) if (cell, name) not in recalled]
        launched += [cell for (cell, _), each in recalled.items() if will_run and isinstance(each.value, Native)]
        self.workers.expect({cell.target for cell in (*launched, *traced)})
        has_gpu = any(each.is_gpu and router.way_to_run(each) for each in {cell.target for cell in built})
        if will_run and has_gpu and not self.context.simulates:
            self.workers.runners(1, (runner.start_cuda,))

        work: dict[Variant, Job] = {
            (cell, name): (jobs.prepare, cell.origin, cell.target, name, keys.get((cell, name)))
            for cell, name in _variants(built)
        }
        calls = {trials.builder_call(*each): each for each in work} if tried else {}
        proxies = {each: calls.setdefault(trials.builder_call(*each), each) for each in _variants(tried)}
        for cell, name in proxies.values():
            work.setdefault((cell, name), (trials.try_builder, cell.origin, cell.target, name))
        work = {each: job for each, job in work.items() if each not in recalled}
        replies, codes = self._compile(work, is_draft=is_draft) if work else ({}, {})
        replies |= recalled

        failures: dict[Cell, dict[str, Outcome]] = defaultdict(dict)
        for (cell, name), proxy in proxies.items():
            value = reply.value if isinstance(reply := replies[proxy], Prepared) else reply
            if isinstance(value, Outcome) and value.kind == "error":
                failures[cell][name] = value

        def task(cell: Cell) -> Task:
            versions = backends.versions(cell.target.backend, self._overlay)
            if (stand_in := stand_ins.get(cell)) is not None:
                return batches.unbuilt(cell, stand_in, versions if isinstance(stand_in, Native) else {})
            return batches.task_of(cell, {name: replies[cell, name] for name in cell.variants}, codes, versions)

        return list(map(task, cells)), dict(failures)

    def _shortcut_keys(self, variants: Sequence[Variant]) -> dict[Variant, str]:
        """No key holds pytest's arguments, on which a project's set-up may act. With -s, builders should be heard."""
        context = self.context
        has_setup = context.pytest_arguments is not None and context.reaches_kernels
        if has_setup or context.echo or self._overlay or not context.takes_shortcuts:
            return {}
        # A new case file may change, as it loads, what another one's builders use.
        setting = shortcuts.setting(list(project_of(context.settings).paths) if context.settings else [])
        return {each: shortcuts.key_of(setting, *each) for each in variants} if setting else {}

    def _compile(self, work: Mapping[Variant, Job], *, is_draft: bool) -> tuple[dict[Variant, Any], batches.Codes]:
        pool = self.workers.pool("building", len(work) / _VARIANTS_PER_BUILDER)
        doubtful = {cell.file for cell, _ in self.unaccountable}

        def turn(each: Variant) -> tuple[object, ...]:
            """File by file, since a worker that a file has patched must give way to a fresh one.

            A job that cannot be accounted for bars shortcuts for the rest of its worker's, so it goes late.
            """
            return work[each][0] is not jobs.prepare, each[0].file in doubtful, each[0].file, each in self.unaccountable

        for variant in sorted(work, key=turn):
            pool.submit(variant, *work[variant])
        replies = dict(pool.finished())
        prepared = [(cell.target, each) for (cell, _), each in replies.items() if isinstance(each, Prepared)]
        pending = [(target, each.value) for target, each in prepared if isinstance(each.value, Pending)]
        pending = batches.with_common_headers(pending) if is_draft else pending
        codes = batches.compile_all(pending, pool, (jobs.compile_batch,), self.cores)
        if codes or len(prepared) < len(replies) or not all(each.was_cached for _, each in prepared):
            trim()
        return replies, codes

    def run(
        self,
        tasks: Sequence[Task],
        cells: Sequence[Cell] | None = None,
        *,
        source: Blobs | None = None,
        use_records: bool = False,
        block: int | None = None,
    ) -> list[Result]:
        """Give the `cells` of the tasks, or else the `source` that holds their bundle's programs and inputs."""
        store = self.context.store if use_records else None
        known: Sequence[Cell | None] = cells or [None for _ in tasks]
        simulates = self.context.simulates
        ways = [router.route(task, cell, store, simulates=simulates) for task, cell in zip(tasks, known, strict=True)]
        steps = {
            (task.id, name): _step(task, name, cell, way, source or self.blobs, block)
            for task, cell, way in zip(tasks, known, ways, strict=True)
            if not isinstance(way, Result)
            for name in task.variants
        }
        done = self._carry_out(each for each in steps.values() if not isinstance(each, Outcome))

        def result(task: Task, way: Evidence | None) -> Result:
            own = {name: steps[task.id, name] for name in task.variants}
            return runner.result_of(task, way, {name: done.get(step, step) for name, step in own.items()})

        return [way if isinstance(way, Result) else result(task, way) for task, way in zip(tasks, ways, strict=True)]

    def _carry_out(self, steps: Iterable[runner.Run | _Launcher]) -> dict[object, Any]:
        runs, launchers, sizes = [], [], defaultdict[str, float](float)
        for step in dict.fromkeys(steps):
            if isinstance(step, _Launcher):
                launchers.append(step)
                sizes[step.pool] += 1 / _LAUNCHES_PER_WORKER.get(step.cell.target.backend, 3)
            elif step not in self._outcomes:
                runs.append(step)
        if runs:
            # The driver's compiler and the simulator work on the CPU, while plain launches queue for one GPU.
            on_cpu = sum(each.evidence != "ran" for each in runs)
            sizes[_RUNNING] = max(on_cpu / 30, min(len(runs) / _PROGRAMS_PER_WORKER, _MOST_GPU_WORKERS))
        pools = self._staffed(sizes)
        for run in runs:
            pools[_RUNNING].submit(run, jobs.run_program, run)
        for each in launchers:
            pools[each.pool].submit(each, *each.job)
        done = {}
        # Plain launches tend to end first, and the other pools then get their cores.
        for title in sorted(pools, key=lambda each: each != _RUNNING):
            pool = self._staffed(sizes)[title]
            del sizes[title]
            for step, reply in pool.finished():
                done[step] = reply
                if isinstance(reply, Outcome) and reply.kind in ("crashed", "timed-out"):
                    # Its worker is gone, and a new one needs a second or two for its CUDA context.
                    pool.grow(min(pool.size + 1, self.cores, _MOST_GPU_WORKERS))
        self._outcomes |= {run: done[run] for run in runs}
        return done | self._outcomes

    def _staffed(self, sizes: Mapping[str, float]) -> dict[str, Pool]:
        """Pools work side by side. Where they want more than all cores, they share."""
        share = min(1, 1.25 * self.cores / (sum(min(size, self.cores) for size in sizes.values()) or 1))
        return {
            title: self.workers.runners(size) if title == _RUNNING else self.workers.pool(title, size)
            for title, size in ((title, min(size, self.cores) * share) for title, size in sizes.items())
        }

    def check(self, results: Sequence[tuple[Cell, Result, Blobs]]) -> list[Checked]:
        """Judges each result, whose bits lie in those blobs."""
        checked = self._check([(*each, {}) for each in results])
        for index, (cell, result, source) in enumerate(results):
            if wanted := checked[index].wanted_blocks:
                blocks = {block: self._run_block(cell, block) for block in wanted}
                (checked[index],) = self._check([(cell, result, source, blocks)])
        return checked

    def _check(self, calls: Sequence[tuple[Cell, Result, Blobs, object]]) -> list[Checked]:
        stops = [nothing_to_judge(result) for _, result, _, _ in calls]
        fit = [each for each, stop in zip(calls, stops, strict=True) if not stop]
        judged = iter(self.workers.with_references(jobs.check, fit))
        replies = [(call[0], stop or next(judged)) for call, stop in zip(calls, stops, strict=True)]
        return [without_judge(cell, each) if isinstance(each, Outcome) else each for cell, each in replies]

    def _run_block(self, cell: Cell, block: Block) -> dict[str, str]:
        """Each variant's bits, if this machine is of that target."""
        with contextlib.suppress(UncheckedError):
            if router.way_to_run(target := Target.parse(block.target)) == "ran":
                cells = [cell.origin.cell(target)]
                (result,) = self.run(self.build(cells), cells, block=block.number)
                return {name: each.bits for name, each in result.outcomes.items() if each.bits}
        return {}


def _variants(cells: Iterable[Cell]) -> list[Variant]:
    return [(cell, name) for cell in cells for name in cell.variants]


def _job(cell: Cell, variant: str, work: object) -> Job:
    return jobs.with_kernel, cell.origin, cell.target, work, variant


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
        return _Launcher(cell, variant, is_modelled=way == "model")
    return router.cannot_run(target, f"{value.reason}, and ")
