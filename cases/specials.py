"""Narrow-float specials: every code of every format up to 16 bits, and the maximum, the overflow tie, inf and NaN."""

import operator

from _elementwise import FLOATS, FP8, bits, elementwise, padded, values_of

from harness import inputs, tolerance

LANES = {"lanes": [1, 2, 4, 8]}
NARROW = ["float16", "bfloat16", *FP8, "float8_e8m0fnu", "float4_e2m1fn"]


def whole_bytes(dst, lanes):
    """Two threads that each wrote half a byte would race."""
    return bits(dst) * lanes >= 8


@elementwise(
    params={"src": NARROW, "dst": FLOATS},
    variants=LANES,
    inputs=lambda src: values_of(src),
    is_cast=True,
    # A cast to the same dtype is a copy.
    when=lambda src, dst: src != dst,
)
def decode(m, a, dst):
    """Every code, to each wider or equally wide format."""
    return m.cast(a, dst)


@elementwise(
    params={"src": FLOATS, "dst": [*FP8, "float4_e2m1fn"]},
    variants=LANES,
    inputs=values_of,
    is_cast=True,
    when=whole_bytes,
)
def encode(m, a, dst):
    """Every 16-bit code, or every tie of the destination and its neighbours."""
    return m.cast(a, dst)


@elementwise(
    params={"src": FP8, "dst": FP8},
    variants=LANES,
    inputs=values_of,
    is_cast=True,
    # A cast to the same dtype is a copy.
    when=lambda src, dst: src != dst,
)
def fp8_to_fp8(m, a, dst):
    """Equal widths tempt a compiler to copy the bits."""
    return m.cast(a, dst)


@elementwise(params={"src": ["float32", "float16"], "dst": FP8}, variants={"lanes": [1, 4]}, inputs=values_of, dsls=())
def unsaturated(m, a, dst):
    """With sat=False, overflow gives infinity, or NaN where there is none."""
    return m.cast(a, dst, sat=False)


@elementwise(
    params={"dtype": [*FLOATS, *FP8], "test": ["isnan", "isinf", "isfinite"]},
    inputs=lambda dtype: values_of(dtype),
    dsls=["torch"],
)
def classify(m, a, test):
    """NaNs of both signs and every payload."""
    return m.cast(getattr(m, test)(a), "int32")


@elementwise(
    params={
        "dtype": [*FLOATS, *FP8],
        "op": {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    },
    variants={"lanes": [1, 4]},
    inputs=lambda dtype: padded(*inputs.pairs(dtype)),
)
def float_compare(m, a, b, op):
    """NaN is unordered, and the two zeros are equal."""
    return m.cast(op(a, b), "int32")


@elementwise(
    params={"dtype": [*FLOATS, *FP8], "op": {"neg": lambda m, a: -a, "abs": lambda m, a: m.abs(a)}},
    variants={"lanes": [1, 2, 4]},
    inputs=lambda dtype: values_of(dtype),
)
def float_sign(m, a, op):
    """Only the sign bit moves, also on zero and infinity."""
    return op(m, a)


def without_opposite_zeros(dtype):
    a, b = inputs.pairs(dtype)
    keep = (a != 0) | (b != 0)
    return padded(a[keep], b[keep])


@elementwise(
    params={"dtype": FLOATS, "op": ["min", "max"]},
    variants={"lanes": [1, 2, 4]},
    inputs=without_opposite_zeros,
    tolerance=tolerance(ulps=0),
)
def float_min_max(m, a, b, op):
    """With NaN in either operand. Which of two zeros is the larger is left open."""
    return getattr(m, op)(a, b)
