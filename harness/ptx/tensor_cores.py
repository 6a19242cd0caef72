"""The arithmetic of tensor cores. docs/simulator.md gives the rule."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from harness.numerics import FORMATS, Array, codes, from_codes, widen
from harness.ptx.errors import UnmodelledError
from harness.ptx.floats import fma64

_ZERO_EXPONENT = -10_000


class Rule(NamedTuple):
    """So many products are added at once, each cut to `kept` bits below the largest exponent or the `floor`."""

    length: int
    kept: int
    floor: int


def _rule(sm: int, inputs: str, sums: str) -> Rule:
    if sm not in (80, 86, 89, 90, 100, 120):
        raise UnmodelledError(f"the tensor cores of sm_{sm} are not known")
    is_old, bits = sm < 90, FORMATS[inputs].bits
    kept = 13 if bits == 8 and sm in (89, 90) else 24 if is_old else 25
    return Rule((128 if is_old else 256) // bits, kept, (-132 if sums == "float32" else -20) - (not is_old))


@njit(cache=True)  # type: ignore[untyped-decorator]
def rounded(value: float, mantissa: int, min_exponent: int, largest: float, cuts: bool) -> Any:
    """To a format with so many fraction bits: toward zero if it `cuts`, and else to nearest-even."""
    if value == 0 or not math.isfinite(value) or mantissa == 52:
        return value
    step = _power(max(_exponent(value), min_exponent) - mantissa)
    result = (np.trunc(value / step) if cuts else np.rint(value / step)) * step
    return result if abs(result) <= largest else value * np.inf


@njit(cache=True)  # type: ignore[untyped-decorator]
def _exponent(value: float) -> Any:
    return (np.float64(value).view(np.int64) >> 52 & 2047) - 1023


@njit(cache=True)  # type: ignore[untyped-decorator]
def _power(exponent: int) -> Any:
    return np.int64(exponent + 1023 << 52).view(np.float64)


@njit(cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
def _accumulate(a: Array, a_exponents: Array, b: Array, b_exponents: Array, c: Array, rule: Rule, form: Any) -> None:
    width, min_exponent = c.shape[2], form[1]
    tops, scales, sums = np.empty(width, np.int32), np.empty(width), np.empty(width)
    for batch in range(len(c)):
        for row in range(c.shape[1]):
            d = c[batch, row]
            for start in range(0, a.shape[2], rule.length):
                stop = min(start + rule.length, a.shape[2])
                for n in range(width):
                    tops[n] = max(min(_exponent(d[n]), 128), min_exponent) if d[n] else rule.floor
                for k in range(start, stop):
                    exponent, others = a_exponents[batch, row, k], b_exponents[batch, k]
                    for n in range(width):
                        tops[n] = max(tops[n], exponent + others[n])
                for n in range(width):
                    scales[n] = _power(rule.kept - tops[n])
                    sums[n] = np.trunc(d[n] * scales[n])
                for k in range(start, stop):
                    value, others = a[batch, row, k], b[batch, k]
                    for n in range(width):
                        sums[n] += np.trunc(value * others[n] * scales[n])
                for n in range(width):
                    d[n] = rounded(sums[n] / scales[n], *form) + 0.0


def _unpacked(values: Array) -> tuple[Array, Array]:
    wide = np.ascontiguousarray(widen(values))
    exponents = np.maximum(np.frexp(wide)[1] - 1, FORMATS[values.dtype.name].min_exponent)
    return wide, np.where(wide == 0, _ZERO_EXPONENT, exponents).astype(np.int32)


def _fused(sm: int, a: Array, b: Array, c: Array) -> Array:
    form, rule = FORMATS[c.dtype.name], _rule(sm, a.dtype.name, c.dtype.name)
    sums = np.ascontiguousarray(widen(c))
    rounding = min(form.mantissa, rule.kept), form.min_exponent, float(form.max), form.bits == 32
    _accumulate(*_unpacked(a), *_unpacked(b), sums, rule, rounding)
    return sums.astype(c.dtype)


def multiply(sm: int, a: Array, b: Array, c: Array, *, is_wgmma: bool) -> Array:
    """Stacks of a @ b + c, in the dtype of c. float32 operands stand for tf32."""
    if c.dtype == np.int32:
        return np.asarray((np.matmul(widen(a).astype(float), widen(b).astype(float)) + c).astype(np.int64))
    if c.dtype == np.float64:
        for k in range(a.shape[2]):
            c = fma64()(a[:, :, k, None], b[:, None, k], c)
        return c
    if a.dtype == np.float32:
        a, b = ((codes(each) & 0xFFFFE000).view(np.float32) for each in (a, b))
    if a.itemsize == 1 and sm in (90, 100) and not is_wgmma:
        # These go through the unit for halves, in two turns.
        a, b, total = a.astype(np.float16), b.astype(np.float16), np.zeros_like(c)
        for is_first in (True, False):
            chosen = (np.arange(a.shape[2]) % 4 < 2) == is_first
            total = _fused(sm, a[:, :, chosen], b[:, chosen], total)
        result = total + c
    else:
        result = _fused(sm, a, b, c)
    return np.where(np.isnan(result), from_codes(2 ** (8 * c.itemsize - 1) - 1, c.dtype.name), result)
