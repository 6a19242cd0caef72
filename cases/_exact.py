"""TileLang's operation names on NumPy arrays, exactly: the reference side of an elementwise expression."""

import math
from dataclasses import dataclass

import numpy as np

from harness import numerics

_RENAMED = {"pow": "power", "nearbyint": "rint", "round": "rint", "atan2": "arctan2"}
_RENAMED |= {name: f"arc{name[1:]}" for name in ("acos", "asin", "atan", "acosh", "asinh", "atanh")}
_COMPOSED = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
}


@dataclass
class Exact:
    """The fields are policies. `nan` says what min and max make of one: ignore, propagate, first or second."""

    overflow: str = "ieee"
    rounding: str = "nearest-even"
    via: str | None = None
    nan: str = "ignore"
    ties: str = "nearest-even"

    abs, floormod, truncmod = np.abs, np.mod, np.fmod
    isnan, isinf, isfinite = np.isnan, np.isinf, np.isfinite
    if_then_else = Select = staticmethod(np.where)
    floordiv = np.floor_divide

    def cast(self, a, dtype, sat=True):
        overflow = self.overflow if sat else "ieee"
        return numerics.convert(a, dtype, overflow=overflow, rounding=self.rounding, via=self.via)

    def const(self, value, dtype):
        return numerics.convert([value], dtype)

    def reinterpret(self, a, dtype):
        return a.view(numerics.format_of(dtype).dtype)

    def truncdiv(self, a, b):
        return (a - np.fmod(a, b)) // b

    def ceildiv(self, a, b):
        return a // b + (a % b != 0).astype(a.dtype)

    def min(self, a, b):
        return self._pick(a, b, a < b)

    def max(self, a, b):
        return self._pick(a, b, a > b)

    def _pick(self, a, b, takes_a):
        a_nan, b_nan = numerics.is_nan(a), numerics.is_nan(b)
        on_nan = {"ignore": b_nan, "propagate": a_nan, "first": True, "second": False}[self.nan]
        return np.where(np.where(a_nan | b_nan, on_nan, takes_a), a, b)

    def clamp(self, a, low, high):
        return self.min(self.max(a, low), high)

    def round(self, a):
        return numerics.convert(
            np.copysign(numerics.ROUNDINGS[self.ties](_finite(a)), numerics.widen(a)) + _rest(a), a.dtype
        )

    def popcount(self, a):
        return np.bitwise_count(numerics.codes(a)).astype(a.dtype)

    def __getattr__(self, name):
        """A math function, in extended precision and rounded once."""
        name = name.removeprefix("__")
        function = _COMPOSED.get(name) or getattr(np, _RENAMED.get(name, name))

        def rounded(*arguments):
            holder = np.longdouble if arguments[0].itemsize == 8 else np.float64
            exact = function(*(numerics.widen(each).astype(holder) for each in arguments))
            return numerics.convert(exact.astype(np.float64), arguments[0].dtype)

        return rounded


def _finite(a):
    return np.where(np.isfinite(a), numerics.widen(a), 0)


def _rest(a):
    return np.where(np.isfinite(a), -0.0, numerics.widen(a))
