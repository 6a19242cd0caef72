"""Where two outputs differ, cut down to a sample that is cheap to describe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.core import tolerance
from harness.core.buffers import POISONS
from harness.core.tolerance import Tolerance
from harness.explain.places import Place, map_of, place_of
from harness.numerics import FORMATS, Array, codes

_SAMPLE = 1 << 16
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Difference:
    """All arrays are flat and cover `positions`: differing elements, marked in `differs`, and some that agree.

    `expected` is what `got` is held to: `right`, `old` or another variant's output.
    """

    output: int | str
    shape: tuple[int, ...]
    count: int
    total: int
    positions: Array
    differs: Array
    weights: Array
    got: Array
    expected: Array
    right: Array | None
    old: Array | None
    operands: list[Array]
    # The reference's answer for other operands, where it works element by element.
    reference: Callable[[list[Array]], Array] | None = None
    # For a matrix.
    place: Place | None = None
    map: Sequence[str] = ()


def difference(
    output: int | str,
    got: Array,
    expected: Array,
    inputs: Sequence[Any],
    *,
    mask: Array | None = None,
    ignored: Array | None = None,
    right: Array | None = None,
    old: Array | None = None,
    weights: Array | None = None,
    reference: Callable[[list[Array]], Array] | None = None,
    allowed: Tolerance | None = None,
) -> Difference | None:
    """Without a `mask`, bits are compared. `weights` says how many inputs each element stands for."""
    a, b = codes(got).reshape(-1), codes(expected).reshape(-1)

    def differing(part: slice | Array) -> Array:
        return np.asarray(a[part] != b[part] if mask is None else mask.reshape(-1)[part])

    found, count, starts = [], 0, range(0, got.size, _CHUNK)
    for start in starts:
        where = np.flatnonzero(differing(slice(start, start + _CHUNK))) + start
        count += where.size if weights is None else int(weights[where].sum())
        found.append(where[:: max(1, where.size * len(starts) // (4 * _SAMPLE))].copy())
    if not count:
        return None
    # np.union1d would hash them, and take many times as long as this merge of two sorted runs.
    positions = np.sort(np.concatenate([*found, np.arange(0, got.size, max(1, got.size // _SAMPLE))]), kind="stable")
    positions = positions[np.diff(positions, prepend=-1) > 0]
    if ignored is not None:
        positions = positions[~ignored.reshape(-1)[positions]]
    differs, place, patches = differing(positions), None, []
    if got.squeeze().ndim == 2:
        whole = differing(slice(None)).reshape(got.squeeze().shape)
        place = place_of(
            whole, got.squeeze(), expected.squeeze(), lambda a, b: not tolerance.differs(a, b, allowed).any()
        )
        patches = map_of(whole)

    def picked(array: Array) -> Array:
        return np.asarray(array.reshape(-1)[positions])

    return Difference(
        output=output,
        shape=got.shape,
        count=count,
        total=got.size if weights is None else int(weights.sum()),
        positions=positions,
        differs=differs,
        weights=np.full(positions.size, count / differs.sum()) if weights is None else weights[positions],
        got=picked(got),
        expected=picked(expected),
        right=None if right is None else picked(right),
        old=picked(old) if old is not None and (old.shape, old.dtype) == (got.shape, got.dtype) else None,
        operands=[picked(each) for each in inputs if _is_operand(each, got)],
        reference=reference,
        place=place,
        map=patches,
    )


def _is_operand(given: Any, got: Array) -> bool:
    """A captured launch has its outputs among its inputs, still full of poison."""
    if not isinstance(given, np.ndarray) or given.shape != got.shape:
        return False
    poison = int.from_bytes(bytes(POISONS[:1]) * given.itemsize)
    return given.size < 4 or given.dtype.name not in FORMATS or bool((codes(given) != poison).any())
