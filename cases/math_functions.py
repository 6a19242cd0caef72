"""Math functions: plain, fast and IEEE forms, with special arguments in each operand and a bound in ULPs."""

import math
from fractions import Fraction

import numpy as np
from _elementwise import FLOATS, bits, elementwise, padded

from harness import inputs, numerics, tolerance

FUNCTIONS = [
    "exp",
    "exp2",
    "exp10",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "sigmoid",
]
MISSING = {"torch": {"exp10"}, "cute": {"exp10", "sigmoid"}}
MODES = {"rn": "nearest-even", "rz": "toward-zero", "ru": "up", "rd": "down"}


def arguments(dtype):
    """At 16 bits every fifth code, which reaches every binade and keeps the goldens small."""
    spread = inputs.every(dtype)[::5] if bits(dtype) == 16 else inputs.normal(200, dtype, 4.0)
    return padded(
        np.concatenate([inputs.edges(dtype), numerics.convert([-104, -88, -20, 20, 88, 1e4], dtype), spread]),
        multiple=256,
    )


@elementwise(
    params={"dtype": FLOATS, "function": FUNCTIONS},
    variants={"lanes": [1, 4]},
    inputs=arguments,
    # CUDA documents at most 4 ULPs for any of these, and a composed one such as sigmoid adds roundings.
    tolerance=tolerance(ulps=4),
    # A function that a DSL lacks cannot be written, so there is nothing to refuse.
    when=lambda backend, function: function not in MISSING.get(backend, ()),
)
def plain(m, a, function):
    """Accurate over the whole range, with the right special values."""
    return getattr(m, function)(a)


@elementwise(
    params={
        "dtype": ["float32"],
        "function": ["__exp", "__exp10", "__log", "__log2", "__log10", "__sin", "__cos", "__tan"],
    },
    variants={"lanes": [1, 4]},
    inputs=lambda: [inputs.uniform(256, "float32", 0.05, 1.4)],
    tolerance=tolerance(rel=2**-18, abs=2**-20),
    dsls=(),
    archs=["gpu"],
)
def fast(m, a, function):
    """The right function, within the error that CUDA documents for this range."""
    return getattr(m, function)(a)


def exactly(function, operands, mode):
    """Rational arithmetic, rounded to odd in float64 and then as `mode` says."""
    results = []
    for values in zip(*(each.tolist() for each in operands), strict=True):
        exact = function(*map(Fraction, values))
        near = float(exact)
        if near != exact and np.float64(near).view(np.uint64) % 2 == 0:
            near = math.nextafter(near, math.inf if exact > near else -math.inf)
        results.append(near)
    return numerics.convert(results, "float32", rounding=MODES[mode])


IEEE = {
    "ieee_add": (2, lambda a, b: a + b),
    "ieee_sub": (2, lambda a, b: a - b),
    "ieee_mul": (2, lambda a, b: a * b),
    "ieee_fdiv": (2, lambda a, b: a / b),
    "ieee_fmaf": (3, lambda a, b, c: a * b + c),
    "ieee_frcp": (1, lambda a: 1 / a),
    "ieee_fsqrt": (1, lambda a: Fraction(math.sqrt(a))),
}


@elementwise(
    params={"function": list(IEEE), "mode": list(MODES)},
    inputs=lambda function: [
        np.abs(each) if function == "ieee_fsqrt" else each
        for seed in range(IEEE[function][0])
        for each in [inputs.normal(128, seed=seed)]
    ],
    reference=lambda *operands, function, mode: exactly(IEEE[function][1], operands, mode),
    dsls=(),
    archs=["gpu"],
)
def ieee(m, *operands, function, mode):
    """Exact in each rounding mode."""
    return getattr(m, function)(*operands, mode)


def special_pairs(dtype):
    values = numerics.convert([0, -0.0, 0.5, 1, -1, 2, -2.5, 3, -3, 7.25, math.inf, -math.inf, math.nan], dtype)
    return padded(np.tile(values, values.size), np.repeat(values, values.size), multiple=256)


@elementwise(
    params={"dtype": FLOATS, "function": ["pow", "atan2", "fmod", "copysign", "hypot"]},
    inputs=lambda dtype, function: [
        np.nan_to_num(b, posinf=np.inf, neginf=-np.inf) if function == "copysign" and i else b
        for i, b in enumerate(special_pairs(dtype))
    ],
    tolerance=tolerance(ulps=4),
    dsls=["torch"],
)
def two_arguments(m, a, b, function):
    """Zero, one, infinity and NaN in each operand. The sign of a NaN is not copied."""
    return getattr(m, function)(a, b)


@elementwise(
    params={"dtype": ["float16", "float32"], "exponent": [0, 1, 2, 3, -1, -2, 0.5, 2.0]},
    inputs=lambda dtype: special_pairs(dtype)[:1],
    reference=lambda a, dtype, exponent: numerics.convert(
        np.power(numerics.widen(a), np.full(a.shape, exponent)), dtype
    ),
    tolerance=tolerance(ulps=4),
    dsls=(),
)
def literal_power(m, a, exponent):
    """A literal exponent takes other code paths, which must keep pow's special values."""
    return m.pow(a, exponent)


@elementwise(
    params={
        "function": ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"],
        "argument": [0.0, 1.0, 4.0],
    },
    inputs=lambda: [np.ones(64, np.float32)],
    tolerance=tolerance(ulps=4),
    dsls=(),
)
def literal_argument(m, one, function, argument):
    """A call that the compiler may fold."""
    return getattr(m, function)(m.const(argument, "float32")) * one


@elementwise(
    params={"dtype": FLOATS, "unknown": ["value", "low", "high"]},
    variants={"lanes": [1, 4]},
    inputs=lambda dtype: special_pairs(dtype)[:1],
    tolerance=tolerance(ulps=0),
    dsls=(),
)
def clamp(m, a, dtype, unknown):
    """min(max(x, low), high), with NaN in each operand."""
    known = {"value": m.const(0.25, dtype), "low": m.const(-1, dtype), "high": m.const(1, dtype)}
    return m.clamp(*(known | {unknown: a}).values())


def stepped(a, b, dtype):
    """The neighbour of `a` on the side of `b`."""
    x, y, code = numerics.widen(a), numerics.widen(b), numerics.codes(a)
    moved = np.where((y > x) == (x > 0), code + 1, code - 1)
    from_zero = numerics.codes(numerics.convert(np.copysign(0, y), dtype)) + 1
    result = numerics.from_codes(np.where(x == 0, from_zero, moved), dtype)
    return np.where(np.isnan(x), a, np.where(np.isnan(y) | (x == y), b, result))


@elementwise(params={"dtype": FLOATS}, inputs=special_pairs, reference=stepped, tolerance=tolerance(ulps=0), dsls=())
def next_after(m, a, b):
    """One step of the operand's own type, which a detour through a wider type rounds away."""
    return m.nextafter(a, b)


@elementwise(
    params={"dtype": ["float16", "bfloat16", "float64"], "function": list(IEEE)},
    inputs=lambda dtype, function: [inputs.uniform(128, dtype, 0.5, 4, seed=seed) for seed in range(IEEE[function][0])],
    reference=lambda *operands, dtype, function: numerics.convert(
        [float(IEEE[function][1](*map(Fraction, each))) for each in zip(*map(numerics.widen, operands), strict=True)],
        dtype,
    ),
    # The half types have only approximate roots and reciprocals.
    tolerance=lambda dtype, function: tolerance(ulps=1) if bits(dtype) == 16 and IEEE[function][0] == 1 else None,
    dsls=(),
    archs=["gpu"],
)
def ieee_dtypes(m, *operands, function):
    """In the precision of the operands, and not that of float32."""
    return getattr(m, function)(*operands, "rn")
