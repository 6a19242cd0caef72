"""Conversions that round once, under named policies."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from harness.numerics.formats import Array, Format, format_of

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "nearest-even": np.rint,
    "nearest-away": lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x))),
    "toward-zero": np.trunc,
    "up": np.ceil,
    "down": np.floor,
}
OVERFLOWS = ("ieee", "saturate", "clamp")


def widen(values: npt.ArrayLike) -> Array:
    """The same numbers as float64, int64 or uint64."""
    values = np.asarray(values)
    form = format_of(values)
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64 if form.is_float else np.uint64 if form.name == "uint64" else np.int64)


def convert(
    values: npt.ArrayLike,
    dtype: str | Format,
    *,
    overflow: str = "ieee",
    rounding: str = "nearest-even",
    via: str | None = None,
) -> Array:
    """Convert to `dtype`, rounding once, or twice if `via` names a format to pass through (to nearest).

    To a float, `overflow` says what becomes of magnitudes beyond the largest finite one:

    - `ieee`: infinity, else NaN, else the maximum, whichever the format has first. Directed rounding
      towards zero stops at the maximum.
    - `saturate`: the maximum. An infinite input stays infinite if the format can say so.
    - `clamp`: the maximum, also for an infinite input.

    NaN stays NaN, or becomes the maximum where there is none. Zero keeps its sign where the format has one.
    A negative number in an unsigned float format is NaN, and zero in e8m0 is its smallest value.

    Between integers the low bits are kept. From a float to an integer the fraction is dropped, the range is
    clamped and NaN is 0. To bool, all but zero is true.
    """
    if overflow not in OVERFLOWS:
        raise ValueError(f"unknown overflow policy {overflow!r}; choose from {', '.join(OVERFLOWS)}")
    if rounding not in ROUNDINGS:
        raise ValueError(f"unknown rounding policy {rounding!r}; choose from {', '.join(ROUNDINGS)}")
    target = format_of(dtype)
    wide = widen(convert(values, via) if via else values)
    flat = wide.reshape(-1)
    with np.errstate(all="ignore"):
        if target.kind == "bool":
            result = flat != 0
        elif target.is_float:
            result = _to_float(flat, target, overflow, rounding)
        else:
            result = _to_integer(flat, target)
        return np.asarray(result.astype(target.dtype).reshape(wide.shape))


def _to_integer(values: Array, target: Format) -> Array:
    if values.dtype.kind != "f":
        spare = np.uint64(64 - target.bits)
        top = values.view(np.uint64) << spare
        return top.view(np.int64) >> np.int64(spare) if target.signed else top >> spare
    holder = np.int64 if target.signed else np.uint64
    # 2**63 - 1 is no float64, so the upper end is set apart from the cast.
    above = values >= float(target.max + 1)
    inside = np.where(above | np.isnan(values), 0, np.maximum(np.trunc(values), float(target.min)))
    return np.where(above, holder(target.max), inside.astype(holder))


def _to_float(values: Array, target: Format, overflow: str, rounding: str) -> Array:
    # A long double holds every 64-bit integer on Linux, so no source is rounded on its way in.
    exact = values if values.dtype.kind == "f" else values.astype(_holder_for(values))
    exponent = np.maximum(np.frexp(exact)[1] - 1, target.min_exponent)
    scaled = np.ldexp(exact, target.mantissa - exponent)
    # Scaling may flush a tiny number, which directed rounding must still see.
    scaled = np.where((scaled == 0) & (exact != 0), np.copysign(0.25, exact), scaled)
    whole = ROUNDINGS[rounding](scaled)
    if target.mantissa == 0 and rounding == "nearest-even":
        whole = np.where((scaled == 1.5) & ((exponent + target.bias) % 2 == 0), 1, whole)
    result = np.copysign(np.ldexp(whole, exponent - target.mantissa), exact)
    result = np.where(np.isfinite(exact), result, exact).astype(np.float64)

    beyond = np.abs(result) > target.max
    if beyond.any():
        result[beyond] = _overflowed(exact[beyond], target, overflow, rounding)
    if not target.signed:
        result = np.where(exact < 0, np.nan, np.maximum(np.abs(result), target.min))
    return result if target.has_nan else np.where(np.isnan(result), target.max, result)


def _holder_for(integers: Array) -> type[np.floating]:
    return np.longdouble if integers.size and max(int(integers.max()), -int(integers.min())) > 2**53 else np.float64


def _overflowed(exact: Array, target: Format, overflow: str, rounding: str) -> Array:
    infinite = np.isinf(exact)
    if overflow == "ieee":
        inward = {"toward-zero": True, "up": exact < 0, "down": exact > 0}.get(rounding, False)
        stops = ~infinite & inward
    else:
        stops = ~infinite | (overflow == "clamp" or not target.has_inf)
    escape = np.inf if target.has_inf else np.nan if target.has_nan else target.max
    return np.asarray(np.copysign(np.where(stops, target.max, escape), exact))
