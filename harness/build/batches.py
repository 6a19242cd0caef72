"""Compiles sources many at a time, and puts each cell's programs together."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from harness.backends import units
from harness.backends.base import Compiled
from harness.build import limits
from harness.build.lowering import Attempt, Batch, Pending, Prepared
from harness.core import Cell, Native, Outcome, Program, Target, Task
from harness.core.inputs import NOT_REPEATABLE
from harness.pool.pool import Pool
from harness.pool.process import Job

# A call spends as long on its headers as on so much source.
_HEADER_BYTES = 40_000
# Above these, a failure would waste much.
_MOST_BYTES = 400_000
_MOST_KERNELS = 300

Codes = dict[str, Compiled | Outcome]


def start(
    pending: Iterable[tuple[Target, Pending]],
    pool: Pool,
    job: Job,
    cores: int,
    then: Callable[[str, Compiled | Outcome], None],
) -> None:
    """`job` gets a batch as its last argument, and gives an Attempt. `then` gets each key and its code.

    A batch's failure is no kernel's outcome: suspects are retried alone, and with none the batch is halved.
    """
    groups: dict[object, Batch] = {}
    for target, each in sorted(pending, key=lambda pair: pair[1].key):
        likeness = each.compiler, each.source.preamble, each.source.alone and each.key
        groups.setdefault(likeness, Batch(target, each.settings, {})).sources[each.key] = each.source
    counts = _call_counts([(each.size, len(each.sources)) for each in groups.values()], cores)
    pairs = zip(groups.values(), counts, strict=True)
    batches = [batch for group, count in pairs for batch in _dealt(group, group.sources, count)]

    def send(batch: Batch) -> None:
        # They are long, and would leave cores idle at the end.
        pool.submit(partial(receive, batch), *job, batch, is_urgent=True)

    def receive(batch: Batch, attempt: Attempt | Outcome) -> None:
        if isinstance(attempt, Outcome):
            is_settled = len(batch.sources) == 1 or attempt.kind == "unchecked"
            attempt = Attempt(dict.fromkeys(batch.sources, attempt) if is_settled else {}, [])
        rest = [key for key in batch.sources if key not in attempt.settled and key not in attempt.suspects]
        alone = _dealt(batch, attempt.suspects, len(attempt.suspects))
        for part in alone + _dealt(batch, rest, 2 if len(rest) == len(batch.sources) else 1):
            send(part)
        for key, code in attempt.settled.items():
            then(key, code)

    for batch in sorted(batches, key=lambda each: (not any(one.alone for one in each.sources.values()), -each.size)):
        send(batch)


def _call_counts(groups: Sequence[tuple[int, int]], cores: int) -> list[int]:
    """Into how many calls to split each group, given its bytes and kernels, so that the last call ends soonest."""
    counts = [math.ceil(max(size / _MOST_BYTES, kernels / _MOST_KERNELS)) for size, kernels in groups]

    def end(counts: Sequence[int]) -> float:
        busy = [0.0] * cores
        shares = [size / count for (size, _), count in zip(groups, counts, strict=True) for _ in range(count)]
        for share in sorted(shares, reverse=True):
            heapq.heapreplace(busy, busy[0] + _HEADER_BYTES + share)
        return max(busy)

    choices = [counts.copy()]
    for _ in range(2 * cores):
        shares = {at: size / counts[at] for at, (size, kernels) in enumerate(groups) if counts[at] < kernels}
        if max(shares.values(), default=0) > _HEADER_BYTES:
            counts[max(shares, key=shares.__getitem__)] += 1
            choices.append(counts.copy())
    return min(choices, key=end)


def with_common_headers(pending: Sequence[tuple[Target, Pending]]) -> list[tuple[Target, Pending]]:
    sources = units.with_common_headers([each.source for _, each in pending])
    return [(target, replace(each, source=source)) for (target, each), source in zip(pending, sources, strict=True)]


def _dealt(batch: Batch, keys: Iterable[str], hands: int) -> list[Batch]:
    parts = (list(keys)[hand::hands] for hand in range(hands))
    return [replace(batch, sources={key: batch.sources[key] for key in part}) for part in parts if part]


def unbuilt(cell: Cell, value: Native | Outcome, toolchain: Mapping[str, str] = {}) -> Task:
    return Task(cell.id, str(cell.target), "", "", dict(toolchain), dict.fromkeys(cell.variants, value))


def task_of(cell: Cell, replies: Mapping[str, Prepared | Outcome], codes: Codes, installed: dict[str, str]) -> Task:
    """The `installed` versions are for a cell whose every worker died, so that a fault's range can still cover it."""
    whole = [reply for reply in replies.values() if isinstance(reply, Prepared)]
    if len({reply.inputs for reply in whole}) > 1:
        return unbuilt(cell, Outcome("error", f"{cell.place}: {NOT_REPEATABLE}"))
    variants: dict[str, Program | Native | Outcome] = {}
    for name, reply in replies.items():
        value = reply.value if isinstance(reply, Prepared) else reply
        if isinstance(value, Pending):
            code = codes[value.key]
            value = Program(code.code, value.plan) if isinstance(code, Compiled) else code
        if isinstance(value, Program) and cell.target.is_gpu and (reason := limits.breach(value, cell.target.arch)):
            value = Outcome("crashed", reason)
        variants[name] = value
    inputs, toolchain = (whole[0].inputs, whole[0].toolchain) if whole else ("", installed)
    return Task(cell.id, str(cell.target), "", inputs, toolchain, variants)
