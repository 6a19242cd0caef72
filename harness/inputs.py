"""Input generators that give the same bits on every machine, and the marks for in-out buffers and outputs."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from harness.core import Input, sweeps
from harness.core.tensors import as_array, check_size
from harness.numerics import FORMATS, Array, Format, codes, convert, format_of, from_codes, is_nan, widen

__all__ = ["edges", "every", "inout", "integers", "normal", "out", "pairs", "scratch", "sweep", "uniform"]

Shape = int | Sequence[int]

_CHUNK = 1 << 14


def inout(array: Any) -> Input:
    """A buffer that the kernel updates: it starts as `array`, and counts as an output."""
    return Input("inout", as_array(array, "the inputs"))


def out(shape: Shape | None = None, dtype: str | None = None) -> Input:
    """An output at this place among the parameters. Give shape and dtype where no kernel or reference tells them."""
    return _made("out", shape, dtype)


def scratch(shape: Shape | None = None, dtype: str | None = None) -> Input:
    """Like `out`, for memory that the kernel only works in. It is neither stored nor compared."""
    return _made("scratch", shape, dtype)


def _made(role: Literal["out", "scratch"], shape: Shape | None, dtype: str | None) -> Input:
    if (shape is None) != (dtype is None):
        raise ValueError(f"inputs.{role}() takes both a shape and a dtype, or neither")
    return Input(role, None if shape is None or dtype is None else np.broadcast_to(from_codes(0, dtype), shape))


def sweep(*dtypes: str) -> list[Input]:
    """All 2^32 inputs, made on the GPU: of one 32-bit operand, or of two 16-bit ones. See docs/exhaustive.md."""
    if [format_of(dtype).bits for dtype in dtypes] not in ([32], [16, 16]):
        raise ValueError(f"inputs.sweep() takes one 32-bit dtype or two 16-bit ones, not {dtypes}")
    return [Input("sweep", np.broadcast_to(from_codes(0, dtype), sweeps.CHUNK)) for dtype in dtypes]


@lru_cache(256)
def every(dtype: str, *, to: str | None = None) -> Array:
    """Every code of a format of up to 16 bits, in order.

    With `to`, values whose cast to that format is undefined become zero, so that the length stays a power of two.
    """
    form = format_of(dtype)
    if form.bits > 16:
        raise ValueError(f"{dtype} has too many codes for inputs.every(); use inputs.edges() or inputs.sweep()")
    values = from_codes(np.arange(2 if form.kind == "bool" else 2**form.bits), form)
    if to is not None:
        values = np.where(_castable(values, format_of(to)), values, from_codes(0, form))
    return _frozen(values)


@lru_cache(256)
def edges(dtype: str, *, to: str | None = None) -> Array:
    """Zeros, ones, extremes, specials, and powers of two at the widths of other formats, each with its neighbours.

    With `to`, also the rounding ties of that format and their neighbours (all ties up to 8 bits, some in each
    binade beyond), and no value whose cast is undefined.
    """
    form = format_of(dtype)
    if form.kind == "bool":
        return every(dtype)
    values = _float_edges(form) if form.is_float else _integer_edges(form)
    if to is not None:
        values = np.concatenate([values, _with_neighbours(_ties(form, format_of(to)))])
        values = values[_castable(values, format_of(to))]
    return _frozen(from_codes(np.unique(codes(values)), form))


@lru_cache(64)
def pairs(dtype: str, *, op: Literal["any", "divide", "shift"] = "any") -> tuple[Array, Array]:
    """Two operands: every pair up to 8 bits, and every pair of edges beyond.

    For integers, `op="divide"` leaves out a zero divisor and the one quotient that overflows, and `op="shift"`
    takes every count below the width as the second operand.
    """
    form = format_of(dtype)
    values = every(dtype) if form.bits <= 8 else edges(dtype)
    second = convert(np.arange(form.bits), form) if op == "shift" else values
    a, b = np.tile(values, second.size), np.repeat(second, values.size)
    if op == "divide" and not form.is_float:
        undefined = widen(b) == 0
        if form.signed:
            undefined |= (widen(a) == form.min) & (widen(b) == -1)
        a, b = a[~undefined], b[~undefined]
    return _frozen(a), _frozen(b)


def uniform(shape: Shape, dtype: str = "float32", low: float = 0.0, high: float = 1.0, *, seed: int = 0) -> Array:
    """Evenly spread from `low` to `high`, rounded to `dtype`."""
    return _drawn(shape, dtype, seed, lambda raw: low + (high - low) * _fractions(raw))


def normal(shape: Shape, dtype: str = "float32", scale: float = 1.0, *, seed: int = 0) -> Array:
    """Bell-shaped around zero. A sum of twelve uniform draws, since logarithms differ between machines."""
    return _drawn(shape, dtype, seed, lambda raw: scale * (_fractions(raw, 12) - 6), draws=12)


def integers(shape: Shape, dtype: str, low: int, high: int, *, seed: int = 0) -> Array:
    """Whole numbers from `low` to `high`, both included, in any format. Small ones keep float sums exact."""
    return _drawn(shape, dtype, seed, lambda raw: _span(raw, low, high))


def _span(raw: Array, low: int, high: int) -> Array:
    offsets = raw if high - low + 1 == 2**64 else raw % np.uint64(high - low + 1)
    return (offsets + np.uint64(low % 2**64)).view(np.int64 if low < 0 else np.uint64)


def _drawn(shape: Shape, dtype: str, seed: int, shaped: Callable[[Array], Array], draws: int = 1) -> Array:
    """`shaped` makes an element of every `draws` random words. A chunk at a time, since the words are far larger."""
    form, count = format_of(dtype), math.prod(np.atleast_1d(shape).tolist())
    check_size(count * form.dtype.itemsize, "the inputs")
    # NumPy promises a stable raw stream, but not stable distributions.
    values, stream = np.empty(count, form.dtype), np.random.PCG64(seed)
    for start in range(0, count, _CHUNK):
        chunk = values[start : start + _CHUNK]
        chunk[...] = convert(shaped(stream.random_raw(draws * chunk.size)), form, overflow="saturate")
    return values.reshape(shape)


def _fractions(raw: Array, summed: int = 1) -> Array:
    # With 48 bits, sums are exact as floats too.
    raw >>= np.uint64(16)
    return np.asarray(np.einsum("ij->i", raw.view(np.int64).reshape(-1, summed)) * 2.0**-48)


def _frozen(values: Array) -> Array:
    values.setflags(write=False)
    return values


def _castable(values: Array, target: Format) -> Array:
    wide = widen(values)
    if target.kind == "int" and format_of(values).is_float:
        with np.errstate(invalid="ignore"):
            return np.asarray((np.trunc(wide) >= float(target.min)) & (wide < float(target.max + 1)))
    defined = np.ones(values.shape, bool)
    if target.is_float and not target.has_nan:
        defined &= ~is_nan(wide)
    if target.is_float and not target.signed:
        defined &= ~np.signbit(wide.astype(np.float64))
    return defined


def _with_neighbours(values: Array) -> Array:
    form, patterns = format_of(values), codes(values)
    return from_codes(np.concatenate([patterns - 1, patterns, patterns + 1]) & (2**form.bits - 1), form)


def _integer_edges(form: Format) -> Array:
    around = [2**power + step for power in (7, 8, 15, 16, 31, 32, 63) for step in (-1, 0, 1)]
    magnitudes = [0, 1, 2, 3, 7, 100, 200, 2**24 + 1, 2**40, 2**53 + 1, *around]
    wanted = {*magnitudes, *(-each for each in magnitudes), form.min, form.min + 1, form.max - 1, form.max}
    wanted |= {form.max // 3, form.max - 55}
    return from_codes([each % 2**form.bits for each in sorted(wanted) if form.min <= each <= form.max], form)


def _float_edges(form: Format) -> Array:
    smallest, normal_start = 2.0 ** (form.min_exponent - form.mantissa), 2.0**form.min_exponent
    step = 2.0**-form.mantissa
    magnitudes = [0, smallest, normal_start - smallest, normal_start, 0.1, 0.5, 1 - step / 2, 1, 1 + step, 1.5, 2.5, 3]
    magnitudes += [7, 2.0**form.mantissa + 1, form.max / 2, form.max, math.inf, math.nan]
    positive = convert(magnitudes, form)
    if not form.signed:
        return positive
    return from_codes(np.concatenate([codes(positive), codes(positive) | 1 << (form.bits - 1)]), form)


def _ties(source: Format, target: Format) -> Array:
    """Values of `source` at which a cast to `target` changes its answer."""
    if target.is_float and target.bits <= 8:
        steps = np.unique(np.abs(widen(every(target.name))))
        steps = steps[np.isfinite(steps)]
        steps = np.append(steps, 2 * steps[-1] - steps[-2])
        points = np.concatenate([steps, (steps[1:] + steps[:-1]) / 2]).astype(np.longdouble)
    elif target.is_float:
        exponents = np.arange(max(target.min_exponent, -150), min(math.frexp(target.max)[1], 130))
        half = np.longdouble(2) ** -(target.mantissa + 1)
        fractions = np.array([1, 1 + half, 1 + 3 * half, 2 - half])
        subnormal = np.ldexp(half * np.array([1, 2, 3, 5]), target.min_exponent)
        points = np.concatenate([np.ldexp(fractions, exponents[:, None]).reshape(-1), subnormal])
    else:
        whole = widen(_integer_edges(target if target.kind == "int" else FORMATS["int8"])).astype(np.longdouble)
        points = np.abs(np.concatenate([whole, whole + 0.5]))
    points = np.concatenate([points, -points])
    if source.is_float:
        return convert(points.astype(np.float64), source)
    points = points[(points >= source.min) & (points < float(source.max + 1))]
    return convert(points.astype(np.int64 if source.signed else np.uint64), source)
