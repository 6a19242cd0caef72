"""Dtype gaps: the whole grid of operation, dtype, lanes and backend. A refusal is an outcome like any other."""

from _elementwise import FLOATS, FP8, INTEGERS, elementwise

from harness import inputs, tolerance

ANY = {
    "add": lambda m, a, b, dtype: a + b,
    "sub": lambda m, a, b, dtype: a - b,
    "mul": lambda m, a, b, dtype: a * b,
    "min": lambda m, a, b, dtype: m.min(a, b),
    "abs": lambda m, a, b, dtype: m.abs(a),
    "ge": lambda m, a, b, dtype: a >= b,
    "select": lambda m, a, b, dtype: m.if_then_else(a > b, a, m.const(2, dtype)),
    "to_bool": lambda m, a, b, dtype: m.cast(a, "bool"),
    "from_bool": lambda m, a, b, dtype: m.cast(a < b, dtype),
    "through_int32": lambda m, a, b, dtype: m.cast(m.cast(a, "int32"), dtype),
}
WHOLE = {
    "shl": lambda m, a, b, dtype: a << b,
    "xor": lambda m, a, b, dtype: a ^ b,
    "floormod": lambda m, a, b, dtype: m.floormod(a, b),
}
REAL = {
    "div": lambda m, a, b, dtype: a / b,
    "sqrt": lambda m, a, b, dtype: m.sqrt(a),
    "exp2": lambda m, a, b, dtype: m.exp2(a),
    "floor": lambda m, a, b, dtype: m.floor(a),
}


@elementwise(
    params=[{"dtype": INTEGERS, "op": ANY | WHOLE}, {"dtype": [*FLOATS, *FP8], "op": ANY | REAL}],
    variants={"lanes": [1, 2, 8]},
    inputs=lambda dtype: [inputs.integers(128, dtype, 0, 3), inputs.integers(128, dtype, 1, 2, seed=1)],
    tolerance=lambda op: tolerance(ulps=2) if op in REAL.values() else None,
)
def operation(m, a, b, dtype, op):
    """Small whole operands that every format holds, so that only a gap can fail."""
    return op(m, a, b, dtype)
