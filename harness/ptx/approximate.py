"""The approximate instructions, bit for bit as an H100 gives them.

Its special function unit (MUFU in SASS) reduces the argument to a position in a table. The high bits of the position
choose a quadratic, the low 17 are that quadratic's argument, and the sum is cut to float32. The coefficients come from
tools/probe_approximations.py. The scaling around the unit is what ptxas emits, alike from sm_80 to sm_120.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from harness.numerics import Array, codes, widen
from harness.ptx.floats import finished
from harness.ptx.opcodes import Inexact, Opcode, instruction, semantics_of, split

TABLES = Path(__file__).with_name("tables")
SEGMENT_BITS = 17
# The coefficients are multiples of 2^-POINT.
POINT = 40
# lg2 keeps fewer of the sum's fraction bits.
LOGARITHM_POINT = 36
# tanh has its own segments for each of these exponents. Below them it is x, and above them 1.
TANH_EXPONENTS = range(-8, 3)
_TANH_SEGMENT_BITS = np.array([0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3])
_TANH_FIRST_SEGMENT = np.cumsum(1 << _TANH_SEGMENT_BITS) - (1 << _TANH_SEGMENT_BITS)

_ONE = 1 << 23
_FRACTION = _ONE - 1
_LEAST_NORMAL_32, _LEAST_NORMAL_64 = 2.0**-126, 2.0**-1022
_TURNS_PER_RADIAN = float(np.uint32(0x3E22F983).view(np.float32))


@cache
def _table(name: str) -> Array:
    return np.asarray(np.load(TABLES / f"{name}.npy"))


@cache
def squares() -> Array:
    """x^2 / 2^19 for each 17-bit x, from a squarer that leaves out its partial products below 2^19."""
    x = np.arange(1 << SEGMENT_BITS)
    total = np.zeros_like(x)
    for i in range(10, SEGMENT_BITS):
        bit, below = x & 1 << i, x & (1 << i) - 1
        total += bit * (bit + 2 * below) >> 19
    return total


def _quadratic(name: str, position: Array) -> Array:
    constant, linear, square = _table(name).take(position >> SEGMENT_BITS, axis=1)
    x = position & (1 << SEGMENT_BITS) - 1
    return np.asarray(constant + linear * x + square * squares()[x])


def _cut(x: Array, fraction_bits: int = 23) -> Array:
    """Round float64 toward zero, with no limit on the exponent."""
    return np.asarray(codes(x) >> 52 - fraction_bits << 52 - fraction_bits).view(np.float64)


def _interpolated(name: str, position: Array) -> Array:
    return _cut(_quadratic(name, position) * 2.0**-POINT)


def _fields(x: Array) -> tuple[Array, Array]:
    """A float64's exponent, and the first 23 bits of its fraction."""
    bits = x.view(np.int64)
    return (bits >> 52 & 0x7FF).astype(np.int32) - 1023, bits >> 29 & _FRACTION


def _flushed(x: Array, least: float = _LEAST_NORMAL_32) -> Array:
    return np.where(np.abs(x) < least, np.copysign(0.0, x), x)


def _is_positive(x: Array) -> Array:
    return (x > 0) & (x < np.inf)


# The unit's functions. Each takes and gives float64, in which all its results are exact.


def _rcp(x: Array) -> Array:
    exponent, fraction = _fields(x)
    value = np.where(fraction == 0, 1.0, _interpolated("rcp", fraction << 1))
    return np.where(_is_positive(np.abs(x)), np.copysign(np.ldexp(value, -exponent), x), 1 / x)


def _rsqrt(x: Array) -> Array:
    exponent, fraction = _fields(x)
    position = (exponent & 1) << 23 | fraction
    value = np.where(position == 0, 1.0, _interpolated("rsqrt", position))
    return np.where(_is_positive(x), np.ldexp(value, -(exponent >> 1)), 1 / np.sqrt(x))


def _sqrt(x: Array) -> Array:
    exponent, fraction = _fields(x)
    value = _interpolated("sqrt", (exponent & 1) << 23 | fraction)
    return np.where(_is_positive(x), np.ldexp(value, exponent >> 1), np.sqrt(x))


def _ex2(x: Array) -> Array:
    fixed = (np.fmin(np.abs(x), 200) * _ONE).astype(np.int64)
    # The unit negates by inverting bits, which leaves all but whole numbers one step low.
    fixed = np.where(x < 0, np.where(fixed & _FRACTION, ~fixed, -fixed), fixed)
    value = np.ldexp(_interpolated("ex2", fixed & _FRACTION), (fixed >> 23).astype(np.int32))
    return np.where(np.isnan(x), x, value)


def _lg2(x: Array) -> Array:
    exponent, fraction = _fields(x)
    fixed = (exponent.astype(np.int64) << LOGARITHM_POINT) + (_quadratic("lg2", fraction) >> POINT - LOGARITHM_POINT)
    value = _cut(np.where(fixed < 0, -~fixed, fixed) * 2.0**-LOGARITHM_POINT)
    return np.where(_is_positive(x) & (x != 1), value, np.log2(x))


def sine_position(radians: Array, quarters_ahead: int = 0) -> tuple[Array, Array]:
    """Where |radians| falls in the table of a quarter wave, and whether the wave is negative there."""
    turns = _cut(np.abs(np.where(np.isfinite(radians), radians, 0.0)) * _TURNS_PER_RADIAN)
    fixed = ((turns - np.floor(turns)) * 4 * _ONE).astype(np.int64) + quarters_ahead * _ONE
    return np.where(fixed & _ONE, ~fixed, fixed) & _FRACTION, fixed & 2 * _ONE != 0


def _sin(x: Array) -> Array:
    position, is_negative = sine_position(x)
    value = _interpolated("sin", position)
    return np.where(np.isfinite(x), np.where(is_negative != np.signbit(x), -value, value), np.nan)


def _cos(x: Array) -> Array:
    position, is_negative = sine_position(x, quarters_ahead=1)
    value = _interpolated("sin", position)
    return np.where(np.isfinite(x), np.where(is_negative, -value, value), np.nan)


def tanh_position(x: Array) -> Array:
    exponent, fraction = _fields(x)
    binade = np.clip(exponent - TANH_EXPONENTS.start, 0, len(TANH_EXPONENTS) - 1)
    unused_bits = 23 - SEGMENT_BITS - _TANH_SEGMENT_BITS[binade]
    return np.asarray((_TANH_FIRST_SEGMENT[binade] << SEGMENT_BITS) + (fraction >> unused_bits))


def _tanh(x: Array) -> Array:
    value = np.where(np.abs(x) < 2.0**TANH_EXPONENTS.stop, _interpolated("tanh", tanh_position(x)), 1.0)
    return np.where(np.abs(x) >= 2.0**TANH_EXPONENTS.start, np.copysign(value, x), x)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "rcp": _rcp,
    "rsqrt": _rsqrt,
    "sqrt": _sqrt,
    "ex2": _ex2,
    "lg2": _lg2,
    "sin": _sin,
    "cos": _cos,
}


def _unit32(name: str, a: Array) -> Array:
    """The unit knows no subnormals, coming or going."""
    return _flushed(_FUNCTIONS[name](_flushed(widen(a)))).astype(np.float32)


def _unit64(name: str, a: Array) -> Array:
    """The unit reads and writes only the high word."""
    value = _FUNCTIONS[name](_flushed(_cut(a, 20), _LEAST_NORMAL_64))
    nan = np.uint64(0x7FFFFFFF << 32).view(np.float64)
    return np.where(np.isnan(value), nan, _cut(_flushed(value, _LEAST_NORMAL_64), 20))


def _factor(condition: Array, factor: float) -> Array:
    return np.where(condition, np.float32(factor), np.float32(1))


def _with_subnormals(name: str, a: Array) -> Array:
    if name == "ex2":
        is_low = a < -126
        value = _unit32(name, a * _factor(is_low, 0.5))
        return np.where(is_low, value * value, value)
    is_tiny = np.abs(a) < _LEAST_NORMAL_32
    scale = _factor(is_tiny, 2**24)
    if name == "rcp":
        scale = scale * _factor(np.abs(a) > 2.0**126, 0.25)
        return np.asarray(_unit32(name, a * scale) * scale)
    value = _unit32(name, a * scale)
    if name == "lg2":
        return np.where(is_tiny, value - 24, value)
    return np.asarray(value * _factor(is_tiny, 2**12 if name == "rsqrt" else 2**-12))


def _require(op: Opcode, *modifiers: str) -> None:
    if not all(each in op for each in modifiers):
        raise op.unknown()


@instruction("rcp rsqrt sqrt ex2 lg2 sin cos", "t", "f32", "approx ftz")
@np.errstate(all="ignore")
def _single(op: Opcode, a: Array) -> Array:
    _require(op, "approx")
    is_bare = "ftz" in op or op.name in ("sin", "cos")
    return finished(op, _unit32(op.name, a) if is_bare else _with_subnormals(op.name, a))


@instruction("tanh", "t", "f32", "approx")
@np.errstate(all="ignore")
def _single_tanh(op: Opcode, a: Array) -> Array:
    _require(op, "approx")
    return finished(op, _tanh(widen(a)).astype(np.float32))


@instruction("div", "tt", "f32", "approx full ftz")
@np.errstate(all="ignore")
def _divide(op: Opcode, a: Array, b: Array) -> Array | Inexact:
    if ("approx" in op) == ("full" in op):
        raise op.unknown()
    scale = _factor((np.abs(b) > 2.0**126) & ("full" in op), 0.25)
    if "ftz" not in op:
        scale = scale * _factor(np.abs(b) < _LEAST_NORMAL_32, 2**24)
        return finished(op, a * scale * _unit32("rcp", b * scale))
    exact = _flushed(widen(a) * scale) * _unit32("rcp", b * scale)
    rounded = exact.astype(np.float32)
    # The ISA does not say whether a product that rounds up to the smallest normal number is flushed.
    unsure = (np.abs(exact) < _LEAST_NORMAL_32) & (np.abs(rounded) == _LEAST_NORMAL_32)
    return Inexact(finished(op, _flushed(rounded).astype(np.float32)), unsure)


@instruction("ex2 tanh", "t", "f16 f16x2", "approx")
@instruction("tanh", "t", "bf16 bf16x2", "approx")
@instruction("ex2", "t", "bf16 bf16x2", "approx ftz")
def _half(op: Opcode, a: Array) -> Array:
    _require(op, "approx")
    name = f"{op.name}.{op.type.name.removesuffix('x2')}"
    if name == "ex2.bf16":
        _require(op, "ftz")
    return np.asarray(_table(name)[codes(a)]).view(a.dtype)


def _fma(*operands: Array | float) -> Array:
    op = split("fma.rn.f64")
    return np.asarray(semantics_of(op).function(op, *np.broadcast_arrays(*operands)))


def _refined_rsqrt(a: Array) -> Inexact:
    """ptxas follows the unit's estimate with one step of third order."""
    is_tiny = a < _LEAST_NORMAL_64
    x = np.where(_is_positive(a), a * np.where(is_tiny, 2.0**54, 1.0), 1.0)
    estimate = _unit64("rsqrt", x)
    error = _fma(x, -(estimate * estimate), 1.0)
    value = _fma(_fma(error, 0.375, 0.5), estimate * error, estimate) * np.where(is_tiny, 2.0**27, 1.0)
    invalid = np.uint64(0xFFF8 << 48).view(np.float64)
    special = np.where(np.isnan(a), a + a, np.where(a < 0, invalid, 1 / a))
    # A NaN goes through an addition, and the ISA does not say what becomes of its payload.
    return Inexact(np.where(_is_positive(a), value, special), np.isnan(a))


@instruction("rcp rsqrt", "t", "f64", "approx ftz")
@np.errstate(all="ignore")
def _double(op: Opcode, a: Array) -> Array | Inexact:
    _require(op, "approx")
    if op.name == "rsqrt" and "ftz" not in op:
        return _refined_rsqrt(a)
    _require(op, "ftz")
    return _unit64(op.name, a)
