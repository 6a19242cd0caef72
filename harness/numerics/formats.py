"""Number formats as data. An array holds one element to a byte at least, also for the sub-byte formats."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


def dtype_named(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    # It takes 0.4 s to import, which a process that meets only NumPy's own types need not pay.
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class Format:
    name: str
    kind: Literal["bool", "int", "float"]
    bits: int
    signed: bool = True
    mantissa: int = 0
    bias: int = 0
    has_inf: bool = False
    has_nan: bool = False
    has_zero: bool = True

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias if self.has_zero else -self.bias

    @cached_property
    def max(self) -> Any:
        """The largest finite value, as a Python number."""
        if self.is_float:
            import ml_dtypes

            return float(ml_dtypes.finfo(self.dtype).max)
        return 1 if self.kind == "bool" else 2 ** (self.bits - self.signed) - 1

    @property
    def min(self) -> Any:
        """The most negative finite value, or the smallest of an unsigned format."""
        if self.signed:
            return -self.max if self.is_float else -self.max - 1
        return 0 if self.has_zero else 2.0**self.min_exponent


FORMATS = {
    each.name: each
    for each in [
        Format("bool", "bool", 8, signed=False),
        *(Format(f"int{bits}", "int", bits) for bits in (4, 8, 16, 32, 64)),
        *(Format(f"uint{bits}", "int", bits, signed=False) for bits in (4, 8, 16, 32, 64)),
        Format("float64", "float", 64, mantissa=52, bias=1023, has_inf=True, has_nan=True),
        Format("float32", "float", 32, mantissa=23, bias=127, has_inf=True, has_nan=True),
        Format("float16", "float", 16, mantissa=10, bias=15, has_inf=True, has_nan=True),
        Format("bfloat16", "float", 16, mantissa=7, bias=127, has_inf=True, has_nan=True),
        Format("float8_e5m2", "float", 8, mantissa=2, bias=15, has_inf=True, has_nan=True),
        Format("float8_e4m3fn", "float", 8, mantissa=3, bias=7, has_nan=True),
        Format("float8_e8m0fnu", "float", 8, signed=False, bias=127, has_nan=True, has_zero=False),
        Format("float8_e5m3fnu", "float", 8, signed=False, mantissa=3, bias=15, has_nan=True),
        Format("float6_e2m3fn", "float", 6, mantissa=3, bias=1),
        Format("float6_e3m2fn", "float", 6, mantissa=2, bias=3),
        Format("float4_e2m1fn", "float", 4, mantissa=1, bias=1),
    ]
}
# TileLang's float8_e4m3 is the finite format, unlike ml_dtypes' of that name.
_ALIASES = {"float8_e4m3": "float8_e4m3fn", "ue5m3": "float8_e5m3fnu"}


@cache
def _of_dtype(dtype: np.dtype[Any]) -> Format | None:
    return FORMATS.get(dtype.name) if dtype.isnative else None


def format_of(what: str | Format | Array | np.dtype[Any]) -> Format:
    """The format of a name, a dtype or an array."""
    if isinstance(what, Format):
        return what
    if isinstance(what, str):
        found = FORMATS.get(_ALIASES.get(what, what))
    else:
        what = np.dtype(getattr(what, "dtype", what)) if not isinstance(what, type) else np.dtype(what)
        found = _of_dtype(what)
    if found is None:
        raise ValueError(f"unknown dtype {str(what)!r}; choose from {', '.join(FORMATS)}")
    return found


def codes(values: Array) -> Array:
    """A view of the bit patterns, as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def from_codes(patterns: npt.ArrayLike, dtype: str | Format) -> Array:
    """The values with these bit patterns."""
    target = format_of(dtype).dtype
    return np.asarray(patterns, dtype=f"u{target.itemsize}").view(target)


def is_nan(values: Array) -> Array:
    """Like `np.isnan`, for every format, and silent on signalling NaNs."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values != values)


def ulp_distance(first: Array, second: Array) -> Array:
    """How many values of their format lie between two arrays. The two zeros are no distance apart."""
    a, b = _ranks(first), _ranks(second)
    return np.asarray(np.maximum(a, b) - np.minimum(a, b))


def _ranks(values: Array) -> Array:
    form, patterns = format_of(values), codes(values).astype(np.uint64)
    if not form.signed:
        return patterns
    sign = np.uint64(1 << (form.bits - 1))
    if form.is_float:
        magnitude = patterns & (sign - np.uint64(1))
        return np.where(patterns & sign, sign - magnitude, sign + magnitude)
    return patterns ^ sign
