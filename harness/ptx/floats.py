"""Floating-point arithmetic, comparisons and conversions. NaN results are the canonical ones of NVIDIA's GPUs."""

import ctypes
import operator
from functools import cache
from typing import Any

import numpy as np

from harness.numerics import FORMATS, Array, codes, convert, format_of, from_codes, is_nan, widen
from harness.numerics import ROUNDINGS as WHOLE
from harness.ptx.errors import UnmodelledError
from harness.ptx.integers import BITS, INTEGERS
from harness.ptx.opcodes import ROUNDINGS, TYPES, Inexact, Opcode, instruction

FLOATS = "f16 f16x2 bf16 bf16x2 f32 f64"
_ROUNDED = "rn rz rm rp"
_NATIVE: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "sqrt": np.sqrt}
_ORDERED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMBINED = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_COMPARISONS = " ".join([*_ORDERED, *(f"{each}u" for each in _ORDERED), *_UNSIGNED, *_COMBINED, "num nan ftz"])


def _sign(values: Array) -> Any:
    return codes(values).dtype.type(1 << (8 * values.itemsize - 1))


def flushed(op: Opcode, values: Array) -> Array:
    if "ftz" not in op:
        return values
    tiny = np.abs(widen(values)) < 2.0 ** format_of(values).min_exponent
    return np.where(tiny, codes(values) & _sign(values), codes(values)).view(values.dtype)


def finished(op: Opcode, values: Array) -> Array:
    form = format_of(values)
    nan = is_nan(values)
    if "sat" in op:
        return convert(np.where(nan, 0, np.clip(widen(values), 0, 1)) + 0.0, form)
    if "relu" in op:
        values = np.where(np.signbit(widen(values)) & ~nan, from_codes(0, form), values)
    if form.bits < 64 and nan.any():
        values = np.where(nan, from_codes(2 ** (form.bits - form.signed) - 1, form), values)
    return values


def _odd_sum(a: Array, b: Array, rounding: str) -> Array:
    """The float64 sum, rounded to odd, from which any narrower format rounds as from the exact sum."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    inexact = np.isfinite(total) & (error != 0) & (codes(total) & 1 == 0)
    total = np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.where((total == 0) & (np.signbit(a) | np.signbit(b)), -0.0, total) if rounding == "down" else total


@cache
def fma64() -> Any:
    fma = ctypes.CDLL("libm.so.6").fma
    fma.restype, fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.vectorize(fma, otypes=[np.float64])


@instruction("add sub mul", "tt", FLOATS, f"{_ROUNDED} ftz sat")
@instruction("div", "tt", "f32 f64", f"{_ROUNDED} ftz")
@instruction("sqrt rcp", "t", "f32 f64", f"{_ROUNDED} ftz")
@instruction("fma", "ttt", FLOATS, f"{_ROUNDED} ftz sat relu")
def _arithmetic(op: Opcode, *sources: Array) -> Array:
    name, operands = op.name, [flushed(op, each) for each in sources]
    stated = len(op.modifiers & ROUNDINGS.keys())
    is_told = stated == 1 or (not stated and name in ("add", "sub", "mul"))
    if not is_told or (op.type.bits == 64 and op.rounding != "nearest-even"):
        raise op.unknown()
    if name == "rcp":
        name, operands = "div", [np.ones(1, op.type.dtype), *operands]
    is_plain = op.rounding == "nearest-even" and name != "fma" and "ftz" not in op
    if op.type.name == "f64" or (op.type.name == "f32" and is_plain):
        return finished(op, (fma64() if name == "fma" else _NATIVE[name])(*operands))
    wide = [widen(each) for each in operands]
    if name in ("add", "sub", "fma"):
        first = wide[0] * wide[1] if name == "fma" else wide[0]
        exact = _odd_sum(first, -wide[1] if name == "sub" else wide[-1], op.rounding)
    else:
        # A product is exact. A quotient or root that float64 rounds cannot land on a narrower number or tie.
        exact = _NATIVE[name](*wide)
    is_native = op.type.name == "f32" and op.rounding == "nearest-even"
    result = exact.astype(np.float32) if is_native else convert(exact, op.type.format, rounding=op.rounding)
    if "ftz" in op:
        smallest = 2.0 ** FORMATS[op.type.format].min_exponent
        # The ISA does not say whether a result that rounds up to the smallest normal number is flushed.
        unsure = (np.abs(exact) < smallest) & (np.abs(widen(result)) == smallest)
        return np.ma.array(codes(finished(op, flushed(op, result))), mask=unsure)
    return finished(op, result)


def are_round(values: Array) -> bool:
    """Whether all are powers of two, zeros or infinities."""
    return bool(np.isin(np.abs(np.frexp(widen(values))[0]), (0, 0.5, np.inf)).all())


def is_rounded(op: Opcode, sources: list[Array]) -> bool:
    """Whether a product, or the one that ends a division, has lost anything that a fused one would keep."""
    a, b = (widen(each) for each in sources)
    exact = a * b if op.name == "mul" else a / b
    is_plain = ~(np.isfinite(a) & np.isfinite(b)) | (a == 0) | (b == 0)
    result = widen(flushed(op, convert(exact, op.type.format)))
    fits = (result == exact) & np.isfinite(exact) & (exact != 0)
    if op.name == "div" or op.type.bits == 64:
        scales = [np.abs(np.frexp(each)[0]) == 0.5 for each in (a, b)]
        is_short = (a.astype(np.float32) == a) & (b.astype(np.float32) == b)
        fits &= scales[1] if op.name == "div" else (scales[0] | scales[1] | is_short) & (np.abs(exact) > 2.0**-960)
    return not (is_plain | fits).all()


@instruction("cvt", "t", "f32", "rna tf32 satfinite")
def _to_tf32(op: Opcode, a: Array) -> Any:
    if not op.modifiers >= {"rna", "tf32"} or not np.isfinite(a).all() or np.abs(a).max() > 2.0**127:
        raise op.unknown()
    return codes(a) + 0x1000 & 0xFFFFE000


@instruction("neg abs", "t", FLOATS, "ftz")
def _resign(op: Opcode, a: Array) -> Any:
    a = flushed(op, a)
    return codes(a) ^ _sign(a) if op.name == "neg" else codes(a) & ~_sign(a)


@instruction("copysign", "tt", "f32 f64")
def _copy_sign(op: Opcode, a: Array, b: Array) -> Any:
    return codes(a) & _sign(a) | codes(b) & ~_sign(b)


@instruction("min max", "tt", FLOATS, "ftz NaN")
def _extreme(op: Opcode, a: Array, b: Array) -> Array:
    a, b = flushed(op, a), flushed(op, b)
    x, y = widen(a), widen(b)
    is_less = (x < y) | ((x == y) & np.signbit(x))
    takes_a = np.where(is_nan(x) | is_nan(y), is_nan(x) == ("NaN" in op), is_less == (op.name == "min"))
    return finished(op, np.where(takes_a, a, b))


@instruction("min max", "tt", "f16 f16x2 bf16 bf16x2 f32", "ftz NaN xorsign abs")
def _extreme_magnitude(op: Opcode, a: Array, b: Array) -> Inexact:
    if not op.modifiers >= {"xorsign", "abs"}:
        raise op.unknown()
    sign = _sign(a)
    magnitude = _extreme(op, *((codes(each) & ~sign).view(a.dtype) for each in (a, b)))
    # The sign of a NaN that is passed over still counts, and the assembler may have changed it.
    is_open = (is_nan(a) | is_nan(b)) & ~is_nan(magnitude)
    signed = np.where(is_nan(magnitude), codes(magnitude), codes(magnitude) | (codes(a) ^ codes(b)) & sign)
    return Inexact(signed, is_open)


@instruction("testp", "t", "f32 f64", "finite infinite number notanumber")
def _classify(op: Opcode, a: Array) -> Any:
    tests = {"finite": np.isfinite(a), "infinite": np.isinf(a), "number": ~is_nan(a), "notanumber": is_nan(a)}
    if len(op.modifiers) != 1:
        raise op.unknown()
    return tests[next(iter(op.modifiers))]


@instruction("setp", "tt?p", f"{BITS} {INTEGERS} {FLOATS}", _COMPARISONS)
def _compare(op: Opcode, a: Array, b: Array, other: Array | None = None) -> Any:
    tests, joins = op.modifiers - _COMBINED.keys() - {"ftz"}, op.modifiers & _COMBINED.keys()
    if len(tests) != 1 or len(joins) != (other is not None):
        raise op.unknown()
    (test,) = tests
    if op.type.is_float:
        a, b = (widen(each) if each.itemsize < 4 else each for each in (flushed(op, a), flushed(op, b)))
    unordered = is_nan(a) | is_nan(b)
    if test in _UNSIGNED:
        result = _ORDERED[_UNSIGNED[test]](codes(a), codes(b))
    elif test in ("nan", "num"):
        result = unordered == (test == "nan")
    else:
        result = np.where(unordered, test.endswith("u"), _ORDERED[test[:2]](a, b))
    return (
        result if other is None else _COMBINED[next(iter(joins))](result, other[:, None] if result.ndim == 2 else other)
    )


@instruction("set", "tt?p", f"{BITS} {INTEGERS} {FLOATS}", _COMPARISONS, arity=2)
def _compare_to_number(op: Opcode, *sources: Array) -> Any:
    result, made = _compare(op, *sources), op.types[0]
    if made.is_float:
        return result.astype(made.dtype)
    return -result.astype(f"i{made.bits // 8 // op.type.lanes}")


@instruction(
    "cvt",
    "t?t",
    " ".join(name for name in TYPES if name[0] not in "p" and name[:2] not in ("b8", "b1", "b3", "b6")),
    f"{_ROUNDED} rni rzi rmi rpi ftz sat satfinite relu",
    arity=2,
)
def _convert(op: Opcode, *sources: Array) -> Any:
    made, source = op.types
    form = FORMATS[made.format]
    if made.lanes != source.lanes * len(sources) or (made.lanes == 2 and not (made.is_float and source.is_float)):
        raise op.unknown()
    # The first of two sources goes to the upper lane.
    values = np.stack(np.broadcast_arrays(*sources[::-1]), -1) if len(sources) == 2 else sources[0]
    values = flushed(op, values) if source.name == "f32" else values
    whole = [ROUNDINGS[each[:2]] for each in op.modifiers if each in ("rni", "rzi", "rmi", "rpi")]
    if len(whole) + len(op.modifiers & ROUNDINGS.keys()) > 1 or (whole and not source.is_float):
        raise op.unknown()
    if not source.is_float and not made.is_float:
        if "sat" in op:
            values = np.clip(values, max(form.min, format_of(values).min), min(form.max, format_of(values).max))
        return values.astype(made.dtype)
    if whole:
        values = WHOLE[whole[0]](widen(values))
    if not made.is_float:
        if not whole:
            raise op.unknown()
        is_wide = 64 in (made.bits, source.bits)
        return np.where(is_nan(values) & is_wide, from_codes(1 << (made.bits - 1), form), convert(values, form))
    if not form.signed and np.signbit(widen(values)).any():
        raise UnmodelledError(f"{op.text} of a negative number is not modelled")
    result = convert(values, form, rounding=op.rounding, overflow="clamp" if "satfinite" in op else "ieee")
    return finished(op, flushed(op, result) if made.name == "f32" else result)
