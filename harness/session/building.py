"""The first stage: gives each cell its task, from the cache or from the compilers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from harness import backends
from harness.backends.base import Compiled
from harness.build import batches, shortcuts
from harness.build.lowering import Pending, Prepared
from harness.build.shortcuts import Unaccountable
from harness.core import Cell, Native, Outcome, Target, Task
from harness.core.cache import trim
from harness.declare.project import project_of
from harness.pool.pool import Pool
from harness.pool.process import Job
from harness.session import jobs, trials
from harness.session.awaited import Awaited
from harness.session.workers import Workers

# A worker pays for loading its case files before its first job.
_VARIANTS_PER_BUILDER = 6
# One that looks for shortcuts first checks the toolchain's files for itself.
_KEYS_PER_WORKER, _KEYS_PER_JOB = 1000, 250
# So many take as long to lower as the largest batch does to compile.
_VARIANTS_PER_BATCH = 100

Variant = tuple[Cell, str]
StandIns = Mapping[Cell, Native | Outcome]


def builders(workers: Workers, variants: int) -> Pool:
    return workers.pool("building", variants / _VARIANTS_PER_BUILDER)


def _is_batched(variant: Variant) -> bool:
    return backends.get(variant[0].target.backend).compiles_in_batches


def _variants(cells: Iterable[Cell]) -> list[Variant]:
    return [(cell, name) for cell in cells for name in cell.variants]


class Build:
    """Cells with `stand_ins` are not built. Those among them that are `tried` still have their builders run."""

    def __init__(
        self, workers: Workers, cells: Sequence[Cell], stand_ins: StandIns, tried: Sequence[Cell] = ()
    ) -> None:
        self._workers, self._cells, self._stand_ins, self._tried = workers, cells, stand_ins, tried
        self._built = _variants(cell for cell in cells if cell not in stand_ins)
        self._replies, self._codes = Awaited[Variant, Any](), Awaited[str, Compiled | Outcome]()
        # By variant that is only tried, one that calls the same builder in the same way.
        self._proxies: dict[Variant, Variant] = {}
        self._keys = self._shortcut_keys()
        # Why each of these is traced anew, as its last trace told.
        self.unaccountable: dict[Variant, str] = {}
        for variant, found in zip(self._keys, self._look_up(list(self._keys.values())), strict=True):
            if isinstance(found, Unaccountable):
                self.unaccountable[variant] = found.reason
            elif found:
                self._replies.put(variant, found)

    def _shortcut_keys(self) -> dict[Variant, str]:
        """No key holds pytest's arguments, on which a project's set-up may act. With -s, builders should be heard."""
        context = self._workers.context
        if context.sets_builders_up or context.echo or self._workers.overlay.folders or not context.takes_shortcuts:
            return {}
        # A new case file may change, as it loads, what another one's builders use.
        setting = shortcuts.setting(list(project_of(context.settings).paths) if context.settings else [])
        return {each: shortcuts.key_of(setting, *each) for each in self._built} if setting else {}

    def _look_up(self, keys: list[str]) -> list[Prepared | Unaccountable | None]:
        """A part whose worker dies counts as not found."""
        if (count := min(self._workers.cores - 1, len(keys) // _KEYS_PER_WORKER)) < 2:
            return shortcuts.find_all(keys, self._workers.context.blobs)
        found: list[Prepared | Unaccountable | None] = [None] * len(keys)

        def keep(part: slice, reply: list[Prepared | Unaccountable | None] | Outcome) -> None:
            if not isinstance(reply, Outcome):
                found[part] = reply

        pool = self._workers.plain_pool("finding", count)
        for start in range(0, len(keys), _KEYS_PER_JOB):
            part = slice(start, start + _KEYS_PER_JOB)
            pool.submit(partial(keep, part), shortcuts.find_all, keys[part], self._workers.context.blobs)
        self._workers.wait()
        return found

    def toolchains(self, *, will_run: bool) -> set[Target]:
        """The targets whose compilers must be imported."""
        recalled = self._replies.values
        traced = [cell for cell in self._tried if backends.get(cell.target.backend).builds]
        traced += [cell for cell, name in self._built if (cell, name) not in recalled]
        launched = [cell for cell, each in self._stand_ins.items() if isinstance(each, Native)]
        launched += [cell for (cell, _), each in recalled.items() if will_run and isinstance(each.value, Native)]
        return {cell.target for cell in (*launched, *traced)}

    def start(self, then: Callable[[Cell, Task], None], *, is_draft: bool = False) -> None:
        """`then` gets each cell's task, now or while the workers are waited for."""
        if work := self._work():
            self._prepare(work)
            batched = [each for each in self._built if each in work and _is_batched(each)]
            self._replies.when(batched, partial(self._compile, batched, work, is_draft=is_draft))
            self._replies.when(work, partial(self._trim_cache, work))
        for cell in self._cells:
            own = [] if cell in self._stand_ins else _variants([cell])
            self._replies.when(own, partial(self._await_code, cell, own, then))

    def _work(self) -> dict[Variant, Job]:
        work: dict[Variant, Job] = {
            (cell, name): (jobs.prepare, cell.origin, cell.target, name, self._keys.get((cell, name)))
            for cell, name in self._built
        }
        calls = {trials.builder_call(*each): each for each in work} if self._tried else {}
        self._proxies = {each: calls.setdefault(trials.builder_call(*each), each) for each in _variants(self._tried)}
        for cell, name in self._proxies.values():
            work.setdefault((cell, name), (trials.try_builder, cell.origin, cell.target, name))
        return {each: job for each, job in work.items() if each not in self._replies.values}

    def _prepare(self, work: Mapping[Variant, Job]) -> None:
        pool, doubtful = builders(self._workers, len(work)), {cell.file for cell, _ in self.unaccountable}

        def turn(each: Variant) -> tuple[int, str, bool]:
            """File by file, since a worker that a file has patched must give way to a fresh one.

            A job that cannot be accounted for bars shortcuts for the rest of its worker's, so it goes late.
            Those that give batches go early, so that the others can fill the cores while these compile.
            """
            if work[each][0] is not jobs.prepare:
                stage = 3
            elif each[0].file in doubtful:
                stage = 2
            else:
                stage = 0 if _is_batched(each) else 1
            return stage, each[0].file, each in self.unaccountable

        for variant in sorted(work, key=turn):
            pool.submit(partial(self._replies.put, variant), *work[variant])

    def _prepared(self, variants: Iterable[Variant]) -> list[tuple[Target, Prepared]]:
        replies = [(cell.target, self._replies.values[cell, name]) for cell, name in variants]
        return [(target, each) for target, each in replies if isinstance(each, Prepared)]

    def _compile(self, batched: Sequence[Variant], work: Mapping[Variant, Job], *, is_draft: bool) -> None:
        """Only now, since a call of the compiler takes long however few kernels it has."""
        pending = [(target, each.value) for target, each in self._prepared(batched) if isinstance(each.value, Pending)]
        pending = batches.with_common_headers(pending) if is_draft else pending
        busy_cores = len(work.keys() - self._replies.values.keys()) // _VARIANTS_PER_BATCH
        pool, cores = builders(self._workers, len(work)), max(1, self._workers.cores - busy_cores)
        batches.start(pending, pool, (jobs.compile_batch,), cores, self._codes.put)

    def _trim_cache(self, work: Mapping[Variant, Job]) -> None:
        prepared = [each for _, each in self._prepared(work)]
        keys = [each.value.key for each in prepared if isinstance(each.value, Pending)]
        if keys or len(prepared) < len(work) or not all(each.was_cached for each in prepared):
            self._codes.when(keys, trim)

    def _await_code(self, cell: Cell, own: Sequence[Variant], then: Callable[[Cell, Task], None]) -> None:
        replies = {name: self._replies.values[cell, name] for _, name in own}
        values = [each.value for each in replies.values() if isinstance(each, Prepared)]
        keys = [each.key for each in values if isinstance(each, Pending)]
        self._codes.when(keys, lambda: then(cell, self._task(cell, replies)))

    def _task(self, cell: Cell, replies: Mapping[str, Prepared | Outcome]) -> Task:
        versions = backends.versions(cell.target.backend, self._workers.overlay.folders)
        if (stand_in := self._stand_ins.get(cell)) is not None:
            return batches.unbuilt(cell, stand_in, versions if isinstance(stand_in, Native) else {})
        return batches.task_of(cell, replies, self._codes.values, versions)

    def failures(self) -> dict[Cell, dict[str, Outcome]]:
        """By variant, how the builders failed that were only tried."""
        failures: dict[Cell, dict[str, Outcome]] = defaultdict(dict)
        for (cell, name), proxy in self._proxies.items():
            value = reply.value if isinstance(reply := self._replies.values[proxy], Prepared) else reply
            if isinstance(value, Outcome) and value.kind == "error":
                failures[cell][name] = value
        return dict(failures)
