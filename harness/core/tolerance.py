"""How far a result may lie from what it is held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.numerics import Array, codes, format_of, is_nan, ulp_distance, widen


@dataclass(frozen=True)
class Tolerance:
    ulps: int = 0
    rel: float = 0.0
    abs: float = 0.0
    may_miss: float = 0.0
    accepts: Callable[..., Any] | None = None

    def forgives(self, missed: Array, got: Array, right: Array) -> bool:
        """Whether so few elements miss, and none for an infinity or a NaN."""
        if not self.may_miss or np.count_nonzero(missed) > self.may_miss * missed.size:
            return False
        return all(np.isfinite(widen(each[missed])).all() for each in (got, right))


Tolerances = Tolerance | Sequence[Tolerance | None] | Callable[..., Any] | None


def differs(got: Array, right: Array, allowed: Tolerance | None = None) -> Array:
    """Where two arrays of one format disagree. Any NaN stands for any other."""
    mask = np.asarray(codes(got) != codes(right))
    if not mask.any():
        return mask
    a, b = got[mask], right[mask]
    still = ~(is_nan(a) & is_nan(b))
    if allowed is not None:
        x, y = widen(a).astype(np.float64), widen(b).astype(np.float64)
        with np.errstate(all="ignore"):
            distance = ulp_distance(a, b)
            gap = np.abs(x - y) if format_of(a).is_float else distance
            near = (distance <= allowed.ulps) | (gap <= allowed.abs + allowed.rel * np.abs(y))
        still &= ~(near & np.isfinite(x) & np.isfinite(y))
    mask[mask.copy()] = still
    return mask
