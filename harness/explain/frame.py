"""The inputs and outputs over which a cell is judged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.core import sweeps
from harness.core.inputs import output_name
from harness.core.tensors import Tensors
from harness.core.tolerance import differs
from harness.numerics import Array


@dataclass(frozen=True)
class Frame:
    """For an exhaustive case, `index` holds the inputs looked at, and `weights` how many each stands for."""

    values: list[Any]
    index: Array | None = None
    weights: Array | None = None

    def outputs(self, stored: Tensors) -> list[Array]:
        if sweeps.STARTS in stored and self.index is not None:
            return [stored[output_name(0)][np.searchsorted(stored[sweeps.STARTS], self.index, "right") - 1]]
        return [stored[name] for index in range(len(stored)) if (name := output_name(index)) in stored]


def sweep_frame(
    dtypes: list[str], stored: Iterable[Tensors], reference: Callable[[list[Any]], list[Array] | None]
) -> Frame:
    """For runs, inputs between which neither an output nor a monotonic reference moves. For digests, the probes."""
    stored = list(stored)
    if not stored or any(sweeps.STARTS not in each for each in stored):
        return Frame(sweeps.operands(sweeps.PROBES, dtypes), sweeps.PROBES)
    starts = np.concatenate([sweeps.BOUNDARIES, *{id(each): each[sweeps.STARTS] for each in stored}.values()])
    index = _distinct(np.concatenate([starts, starts - np.uint32(1)]))
    low, high = index[:-1], index[1:]
    added = [index]
    while (wide := high - low > 1).any() and reference(sweeps.operands(low[:1], dtypes)) is not None:
        low, high = low[wide], high[wide]
        a, b = ((reference(sweeps.operands(each, dtypes)) or [])[0] for each in (low, high))
        moves = differs(a, b)
        low, high = low[moves], high[moves]
        added.append(middle := low + (high - low) // 2)
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    index = _distinct(np.concatenate(added))
    return Frame(sweeps.operands(index, dtypes), index, np.diff(index.astype(np.int64), append=sweeps.TOTAL))


def _distinct(values: Array) -> Array:
    values = np.sort(values)
    return np.compress(np.concatenate([[True], values[1:] != values[:-1]]), values)


def stored_frame(inputs: Tensors, stored: list[Tensors]) -> Frame:
    """From the snapshot folder alone, with no case to ask."""
    values = [inputs[name] for name in sorted(inputs, key=lambda name: (len(name), name))]
    if any(sweeps.STARTS in each or sweeps.DIGESTS in each for each in stored):
        return sweep_frame([each.dtype.name for each in values], stored, lambda _: None)
    return Frame(values)
