"""Narrows differing digests of an exhaustive case down to input ranges, and then to single inputs."""

from collections.abc import Callable, Iterable

import numpy as np

from harness.core import sweeps
from harness.core.tolerance import differs
from harness.explain import wording
from harness.explain.difference import difference
from harness.judge.examine import Examiner
from harness.numerics import Array

# Runs one block again, for a target and a variant (or any). It returns the block's digest and its outputs.
Fetch = Callable[[str, str | None, int], tuple[int, Array] | None]


def narrow(
    examiner: Examiner,
    variant: str,
    ours: Array,
    theirs: Array,
    witnesses: Iterable[tuple[str, str | None]],
    fetch: Fetch,
) -> list[str]:
    """`ours` and `theirs` are digests. A witness is a target and a variant that may still give `theirs`."""
    cell = examiner.cell
    dtypes = [each.dtype.name for each in cell.inputs.values]
    blocks = np.flatnonzero(ours != theirs)
    ranges = [_range(part, dtypes) for part in np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)]
    lines = [
        f"{blocks.size} of {ours.size} blocks differ: {wording.listing([each + ';' for each in ranges], 3).rstrip(';')}"
    ]
    block = int(blocks[0])
    fetched = fetch(str(cell.target), variant, block)
    if fetched is None or fetched[0] != ours[block]:
        return lines
    got = fetched[1]
    operands = sweeps.operands(np.arange(sweeps.BLOCK, dtype=np.uint32) + np.uint32(block * sweeps.BLOCK), dtypes)
    right = next(iter(cell.expected(examiner.policy, operands) or []), None)
    right = None if right is None else examiner.fitted([right], [got])[0]
    found, held_to = None, ""
    for target, other in witnesses:
        if (witness := fetch(target, other, block)) and witness[0] == theirs[block]:
            found, held_to = difference(0, got, witness[1], operands, right=right), other or target
            break
    if found is None and right is not None:
        found = difference(0, got, right, operands, mask=differs(got, right, cell.tolerances(1)[0]), right=right)
    if found is None:
        return [
            *lines,
            "no target here gives the other bits"
            + ("" if right is None else "; the reference accepts the first block"),
        ]
    return [*lines, f"in the first block, {wording.extent(found)}:", *wording.group_lines(found, held_to)]


def _range(blocks: Array, dtypes: list[str]) -> str:
    ends = np.array([blocks[0] * sweeps.BLOCK, (blocks[-1] + 1) * sweeps.BLOCK - 1], np.uint32)
    first = sweeps.operands(ends, dtypes)[0]
    return f"{wording.with_bits(first, 0)} to {wording.with_bits(first, 1)}"
