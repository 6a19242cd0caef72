"""What a run has met that keeps its bits from being certain."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.numerics import Array
from harness.ptx.errors import HazardError


@dataclass
class Doubts:
    """What PTX leaves open is filled from `poison`. Another run, on another one, shows whether the result rests on it.

    `inexact` is why the bits need not be the hardware's, and `blank_read` the first read of unwritten shared memory.
    """

    poison: int
    shared_fill: int
    met_junk: bool = False
    computed_junk: bool = False
    met_open_nan: bool = False
    met_blank_buffer: bool = False
    inexact: str | None = None
    blank_read: HazardError | None = None
    # By time.monotonic, when to give up.
    deadline: float = math.inf

    def junk(self, dtype: Any) -> Any:
        return np.bool_(self.poison & 1) if dtype == np.bool_ else np.full(8, self.poison, np.uint8).view(dtype)[0]

    def doubt(self, reason: str) -> None:
        self.inexact = self.inexact or reason


class FloatSums:
    """The terms that atomics added at each place. `is_unordered` says that some came in an open order."""

    def __init__(self) -> None:
        self._terms, self.is_unordered = list[tuple[Array, Array, Array, int]](), False

    def add(self, places: Array, before: Array, terms: Array, mantissa: int) -> None:
        self._terms.append((places, before, terms, mantissa))

    def depend_on_order(self) -> bool:
        """Two terms commute. More do if no partial sum can be rounded."""
        if not self.is_unordered:
            return False
        places, before, terms = (np.concatenate([each[field] for each in self._terms]) for field in (0, 1, 2))
        _, first, slots = np.unique(places, return_index=True, return_inverse=True)
        counts = np.bincount(slots, terms != 0) + (before[first] != 0)
        finest, largest = np.full(first.size, np.inf), np.zeros(first.size)
        np.minimum.at(finest, slots, np.minimum(_lowest_bit(before), _lowest_bit(terms)))
        np.maximum.at(largest, slots, np.abs(before))
        # What was there at first may have been overwritten since.
        reach = np.maximum(largest, np.abs(before[first]) + np.bincount(slots, np.abs(terms)))
        fits = reach <= np.ldexp(finest, min(each[3] for each in self._terms) + 1)
        return not ((counts <= 2) | (fits & (finest >= 2.0**-126) & np.isfinite(reach))).all()


def _lowest_bit(values: Array) -> Array:
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 1))
    whole = np.ldexp(fraction, 53).astype(np.int64)
    return np.where(values == 0, np.inf, np.ldexp((whole & -whole).astype(float), exponent - 53))
