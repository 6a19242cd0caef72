"""Stored outputs of one point, laid over the same inputs so that they can be compared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from harness.core import Tensors, sweeps
from harness.core.abridged import Abridged
from harness.core.errors import AbridgedError
from harness.core.inputs import output_name
from harness.core.tolerance import differs
from harness.explain.difference import Difference, difference
from harness.numerics import Array


@dataclass(frozen=True)
class Frame:
    """For an exhaustive case, `index` holds the inputs looked at, and `weights` how many each stands for."""

    values: list[Any]
    index: Array | None = None
    weights: Array | None = None


class Outputs:
    """It knows no reference, as for `golden diff`. The judge's subclass does."""

    def __init__(self, load: Callable[[str], Tensors], inputs: str, stored: Iterable[str]) -> None:
        """`load` takes a digest: that of the `inputs`, or one of `stored`, which has all that will be looked at."""
        self.load, self._inputs, self._stored = cache(load), inputs, sorted(set(stored))

    @cached_property
    def frame(self) -> Frame:
        inputs, stored = self.if_whole(self._inputs), list(map(self.if_whole, self._stored))
        values = [inputs[name] for name in sorted(inputs, key=lambda name: (len(name), name))]
        if any(sweeps.STARTS in each or sweeps.DIGESTS in each for each in stored):
            return sweep_frame([each.dtype.name for each in values], stored, lambda _: None)
        return Frame(values)

    def if_whole(self, name: str) -> Tensors:
        """Empty if it is abridged."""
        try:
            return self.load(name)
        except AbridgedError:
            return {}

    def abridged(self, bits: str) -> Abridged:
        try:
            return Abridged.of(self.load(bits))
        except AbridgedError as error:
            return error.abridged  # type: ignore[no-any-return]

    def named(self, bits: str) -> dict[int | str, Array]:
        """A kernel's outputs go by number, and those of `tensor_snapshot` by their path in the result."""
        stored = self.load(bits)
        if sweeps.STARTS in stored and (index := self.frame.index) is not None:
            return {0: stored[output_name(0)][np.searchsorted(stored[sweeps.STARTS], index, "right") - 1]}
        if output_name(0) not in stored:
            return dict(stored.items())
        return {index: stored[name] for index in range(len(stored)) if (name := output_name(index)) in stored}

    def outputs(self, bits: str) -> list[Array]:
        return list(self.named(bits).values())

    def layouts(self, bits: str) -> dict[int | str, str]:
        try:
            arrays = self.named(bits)
        except AbridgedError as error:
            arrays = {label_of(name): each.zeros() for name, each in error.abridged.layouts.items()}
        return {name: f"{each.dtype.name}{list(each.shape)}" for name, each in arrays.items()}

    def rejected(self, bits: str) -> list[Array] | None:
        """For each output, where the reference rejects it."""
        return None

    def may_race(self, variant: str) -> bool:
        return False

    def difference(
        self, output: int | str, got: Array, expected: Array, *, bits: str, old: Array | None
    ) -> Difference | None:
        """`got` is that output of `bits`."""
        return difference(output, got, expected, self.frame.values, old=old, weights=self.frame.weights)


def label_of(name: str) -> int | str:
    return int(name.removeprefix("out")) if name.startswith("out") else name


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
