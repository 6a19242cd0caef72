"""Builds cells: every variant is lowered in a pool, and then the sources are compiled many at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness import backends
from harness.backends.base import Compiled, Source, installed
from harness.build import cache, limits
from harness.build.lowering import Pending, Prepared, compile_batch, prepare
from harness.build.trial import try_builder
from harness.core.cell import Cell
from harness.core.inputs import NOT_REPEATABLE
from harness.core.points import keywords
from harness.core.records import Native, Outcome, Program, Task
from harness.core.targets import Target
from harness.pool.pool import Pool
from harness.session.workspace import Workspace

# Below the first, a call's time is mostly headers. Above the others, a failure would waste much.
_SMALLEST_SHARE = 40_000
_MOST_BYTES = 400_000
_MOST_KERNELS = 300
_VARIANTS_PER_WORKER = 6

# A target, and the environment variables to compile under.
_Compiler = tuple[Target, tuple[tuple[str, str], ...]]


def build(
    cells: Sequence[Cell], workspace: Workspace, tried: Sequence[Cell] = ()
) -> tuple[list[Task], dict[Cell, dict[str, Outcome]]]:
    """And, by variant, how the builders of the `tried` cells failed. Those are only run, by the same workers."""
    compiled = [cell for cell in cells if backends.get(cell.target.backend).builds]
    prepared: dict[tuple[Cell, str], Prepared | Outcome] = {}
    codes: dict[str, Compiled | Outcome] = {}
    jobs: dict[tuple[Cell, str], Callable[..., object]] = {
        (cell, name): prepare for cell in compiled for name in cell.variants
    }
    # Cells that would call a builder with the same arguments share one job.
    calls = {_builder_call(*pair): pair for pair in jobs} if tried else {}
    stand_ins = {
        (cell, name): calls.setdefault(_builder_call(cell, name), (cell, name))
        for cell in tried
        for name in cell.variants
    }
    jobs |= {pair: try_builder for pair in stand_ins.values() if pair not in jobs}
    if jobs:
        with workspace.pool("building", len(jobs) / _VARIANTS_PER_WORKER) as pool:
            # File by file, since a worker that a file has patched must give way to a fresh one.
            for cell, variant in sorted(jobs, key=lambda pair: pair[0].folder.rpartition("/")[0]):
                pool.submit((cell, variant), jobs[cell, variant], workspace, (cell.origin, cell.target), variant)
            prepared = dict(pool.finished())
            pending = [
                (cell.target, each.value)
                for (cell, _), each in prepared.items()
                if isinstance(each, Prepared) and isinstance(each.value, Pending)
            ]
            codes = _compile(pending, pool, workspace)
        if codes or tried or not all(getattr(each, "was_cached", True) for each in prepared.values()):
            cache.trim()
    failures: dict[Cell, dict[str, Outcome]] = defaultdict(dict)
    for (cell, name), pair in stand_ins.items():
        if isinstance(failure := getattr(prepared[pair], "value", prepared[pair]), Outcome) and failure.kind == "error":
            failures[cell][name] = failure
    return [_task(cell, prepared, codes, workspace) for cell in cells], failures


def _builder_call(cell: Cell, variant: str) -> object:
    named = keywords(cell.builder)[0]
    where = [getattr(cell.target, name) for name in ("backend", "arch") if name in named]
    return cell.point, cell.builder, variant, *where


def unbuilt(cell: Cell, value: Native | Outcome, workspace: Workspace) -> Task:
    assert workspace.settings is not None
    return Task(
        cell.id,
        str(cell.target),
        cell.origin.stamp,
        "",
        {},
        dict.fromkeys(cell.variants, value),
    )


def _task(
    cell: Cell,
    prepared: dict[tuple[Cell, str], Prepared | Outcome],
    codes: dict[str, Compiled | Outcome],
    workspace: Workspace,
) -> Task:
    task = unbuilt(cell, Native(f"{cell.target.backend} runs through its own launcher"), workspace)
    replies = {name: prepared[cell, name] for name in cell.variants if (cell, name) in prepared}
    variants = dict(task.variants)
    for name, reply in replies.items():
        value = reply.value if isinstance(reply, Prepared) else reply
        if isinstance(value, Pending):
            code = codes[value.key]
            value = Program(code.code, value.plan) if isinstance(code, Compiled) else code
        if isinstance(value, Program) and cell.target.is_gpu and (reason := limits.breach(value, cell.target.arch)):
            value = Outcome("crashed", reason)
        variants[name] = value
    whole = [reply for reply in replies.values() if isinstance(reply, Prepared)]
    if len({reply.inputs for reply in whole}) > 1:
        return unbuilt(cell, Outcome("error", f"{cell.place}: {NOT_REPEATABLE}"), workspace)
    toolchain = whole[0].toolchain if whole else _versions(cell.target.backend, workspace.front)
    return Task(task.id, task.target, task.stamp, whole[0].inputs if whole else "", toolchain, variants)


@functools.cache
def _versions(backend: str, front: tuple[Path, ...]) -> dict[str, str]:
    """For cells whose every worker died, so that a fault's version range can still cover them."""
    return installed(*backends.get(backend).packages, front=front).versions


def _compile(pending: list[tuple[Target, Pending]], pool: Pool, workspace: Workspace) -> dict[str, Compiled | Outcome]:
    """A batch's failure is no kernel's outcome: suspects are retried alone, and with none the batch is halved."""
    groups: dict[tuple[_Compiler, object], dict[str, Source]] = defaultdict(dict)
    for target, each in sorted(pending, key=lambda pair: pair[1].key):
        source = each.source
        groups[(target, each.settings), (source.preamble, source.options, source.alone and each.key)][each.key] = source

    def submit(compiler: _Compiler, batch: dict[str, Source]) -> None:
        if batch:
            pool.submit((compiler, batch), compile_batch, workspace, *compiler, batch)

    share = max(_SMALLEST_SHARE, sum(map(_size, groups.values())) / workspace.cores)
    batches = [(compiler, batch) for (compiler, _), group in groups.items() for batch in _split(group, share)]
    for compiler, batch in sorted(batches, key=lambda pair: -_size(pair[1])):
        submit(compiler, batch)

    codes: dict[str, Compiled | Outcome] = {}
    for (compiler, batch), reply in pool.finished():
        if isinstance(reply, Outcome):
            reply = dict.fromkeys(batch, reply) if len(batch) == 1 or reply.kind == "unchecked" else {}
        codes |= {key: value for key, value in reply.items() if value is not None}
        for key in reply.keys() - codes.keys():
            submit(compiler, {key: batch[key]})
        rest = {key: source for key, source in batch.items() if key not in reply}
        for part in [rest] if reply else _dealt(rest, 2):
            submit(compiler, part)
    return codes


def _size(sources: dict[str, Source]) -> int:
    return sum(len(source.body) for source in sources.values())


def _split(group: dict[str, Source], share: float) -> Iterator[dict[str, Source]]:
    return _dealt(group, math.ceil(max(_size(group) / min(share, _MOST_BYTES), len(group) / _MOST_KERNELS)))


def _dealt(sources: dict[str, Source], hands: int) -> Iterator[dict[str, Source]]:
    items = list(sources.items())
    return (dict(items[hand::hands]) for hand in range(hands))
