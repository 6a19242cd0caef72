"""References, and how far a result may lie from one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.errors import GoldenError, UncheckedError
from harness.numerics import Array, codes, format_of, is_nan, ulp_distance, widen


@dataclass(frozen=True)
class Tolerance:
    ulps: int = 0
    rel: float = 0.0
    abs: float = 0.0


Tolerances = Tolerance | Sequence[Tolerance | None] | Callable[..., Any] | None


def tolerance(*, ulps: int = 0, rel: float = 0.0, abs: float = 0.0) -> Tolerance:
    """Accept a finite result within `ulps` of the reference, or within `abs + rel * |reference|`.

    Infinity and NaN must still match. Even `ulps=0` accepts a zero of either sign.
    """
    if not all(0 <= bound < float("inf") for bound in (ulps, rel, abs)):
        raise GoldenError("the bounds of a tolerance must be finite and not negative")
    return Tolerance(ulps, rel, abs)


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


def torch_reference(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a reference that takes and returns torch tensors. It runs on the CPU."""

    @functools.wraps(function)
    def reference(*values: Any, **params: Any) -> Any:
        try:
            from harness.backends.torch_bridge import to_torch
        except ModuleNotFoundError:
            raise UncheckedError("the reference needs torch, which is not installed") from None
        return function(*(to_torch(each) if isinstance(each, np.ndarray) else each for each in values), **params)

    return reference
