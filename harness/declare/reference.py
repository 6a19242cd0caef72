"""References, and how far a result may lie from one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.core.errors import GoldenError, UncheckedError
from harness.core.tolerance import Tolerance

Function = Callable[..., Any]


def tolerance(
    *, ulps: int = 0, rel: float = 0.0, abs: float = 0.0, may_miss: float = 0.0, accepts: Function | None = None
) -> Tolerance:
    """Accept a finite result within `ulps` of the reference, or within `abs + rel * |reference|`.

    Infinity and NaN must still match. Even `ulps=0` accepts a zero of either sign. `may_miss` is the share of the
    elements that may lie further off. In place of all these, `accepts(got, right)` may decide.
    """
    if not all(0 <= bound < float("inf") for bound in (ulps, rel, abs)):
        raise GoldenError("the bounds of a tolerance must be finite and not negative")
    if not 0 <= may_miss < 1:
        raise GoldenError("may_miss is a share of the elements, below 1: write 0.01 for one in a hundred")
    if accepts is not None and (ulps or rel or abs or may_miss or not callable(accepts)):
        raise GoldenError("accepts is a function of the output and the reference's, and takes the place of all bounds")
    return Tolerance(ulps, rel, abs, may_miss, accepts)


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
